"""Back-propagation through an encoder for a bag of any size, in the memory of one chunk.

The forward pass encodes all patches without a graph. The backward pass gets the gradient of the features, encodes the
patches again chunk by chunk, and feeds each chunk its part. As one node of the autograd graph, this works unchanged
under any aggregator, DDP, gradient accumulation, clipping and fp16's scaler.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from datamodules.encoders.precision import autocast
from datamodules.pixels.patch_clips import PatchHandle


def encode(encoder: nn.Module, pixels: PatchHandle, dtype: torch.dtype, samples: int | None = None) -> Tensor:
    """The bag's features. Their gradient reaches the encoder exactly, or through `samples` patches without bias."""
    trained = [parameter for parameter in encoder.parameters() if parameter.requires_grad and torch.is_grad_enabled()]
    return _TwoPass.apply(encoder, pixels, dtype, samples, *trained)


class _TwoPass(torch.autograd.Function):
    """Encodes without a graph in the forward pass, and again in chunks in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, encoder: nn.Module, pixels: PatchHandle, dtype: torch.dtype, samples: int | None, *trained: Tensor
    ) -> Tensor:
        ctx.job = encoder, pixels, dtype, samples, trained
        device, features = next(encoder.parameters()).device, None
        # A part of a bag would hold too few of the samples to be worth its memory.
        keep = bool(trained) and (samples is None or pixels.capacity == len(pixels))
        with autocast(device, dtype):
            for rows, patches in pixels.first_pass(device, keep):
                encoded = encoder(patches)
                features = encoded.new_empty(len(pixels), encoded.shape[1]) if features is None else features
                features[rows] = encoded
        assert features is not None
        return features

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        encoder, pixels, dtype, samples, trained = ctx.job
        del ctx.job
        norms = gradient.norm(dim=1).cpu().double().numpy()
        if not np.isfinite(norms).all():  # fp16's scaler must see this, to skip the step
            return None, None, None, None, *(torch.full_like(parameter, torch.nan) for parameter in trained)
        weights = (norms > 0).astype(float) if samples is None else importance_weights(norms, samples)
        totals = [torch.zeros_like(parameter) for parameter in trained]
        for rows, patches in pixels.second_pass(weights > 0):
            # Weights cast during the first pass have no graph, so autocast must not reuse them.
            with torch.enable_grad(), autocast(gradient.device, dtype, cache=False):
                encoded = encoder(patches)
            share = gradient[rows] * gradient.new_tensor(weights[rows])[:, None]
            torch._foreach_add_(totals, torch.autograd.grad(encoded, trained, share, materialize_grads=True))
        return None, None, None, None, *totals


def importance_weights(norms: np.ndarray, samples: int) -> np.ndarray:
    """1 / chance for `samples` patches drawn without replacement in proportion to their norm, and 0 for the rest."""
    if np.count_nonzero(norms) <= samples:
        return (norms > 0).astype(float)
    # The largest norms are certain to be drawn, and the others share what is left.
    falling = np.sort(norms)[::-1]
    scales = (samples - np.arange(samples)) / np.cumsum(falling[::-1])[::-1][:samples]
    chances = np.minimum(1, norms * scales[np.argmax(falling[:samples] * scales <= 1 + 1e-12)])
    # Systematic sampling: marks at equal distances along the chances, from a random start.
    marks = np.floor(np.concatenate([[0], chances.cumsum()]) + torch.rand((), dtype=torch.float64).item())
    return np.divide(1, chances, out=np.zeros_like(chances), where=np.diff(marks) > 0)
