"""A backbone as a function of raw pixels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from datamodules.encoders.precision import fused_attention_is_slow

Triple = tuple[float, float, float]


class PatchNetwork(nn.Module):
    """N × H × W × 3 uint8 patches in, one feature row per patch out. Pixels are normalised on the device.

    Patches are resized to `input_size`, and then cut down to their central `crop`. `config` is for a stored copy.
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self,
        backbone: Any,
        mean: Triple,
        std: Triple,
        input_size: int | None = None,
        token_and_mean: bool = False,
        config: dict[str, Any] | None = None,
        crop: int | None = None,
        interpolation: str = "bilinear",
    ) -> None:
        super().__init__()
        self.backbone, self.mean, self.std = backbone, mean, std
        self.input_size, self.token_and_mean = input_size, token_and_mean
        self.config, self.crop, self.interpolation = config, crop, interpolation
        self.register_buffer("scale", 1 / (255 * torch.tensor(std)).view(3, 1, 1), persistent=False)
        self.register_buffer("shift", -(torch.tensor(mean) / torch.tensor(std)).view(3, 1, 1), persistent=False)
        self._attentions = [layer for layer in backbone.modules() if getattr(layer, "fused_attn", False)]
        self.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def train(self, mode: bool = True) -> "PatchNetwork":
        """Stays in evaluation mode, so that a patch's feature depends neither on its batch nor on chance."""
        return super().train(False)

    def forward(self, patches: Tensor) -> Tensor:
        for layer in self._attentions:
            layer.fused_attn = not fused_attention_is_slow(patches.device)
        return self.encode(patches)

    def encode(self, patches: Tensor) -> Tensor:
        """The part of `forward` that can be compiled."""
        images = patches.permute(0, 3, 1, 2).to(self.scale.dtype)
        if self.input_size not in (None, images.shape[-1]):
            images = F.interpolate(images, self.input_size, mode=self.interpolation, antialias=True).clamp_(0, 255)
        if self.crop and self.crop != images.shape[-1]:
            kept = slice(start := (images.shape[-1] - self.crop) // 2, start + self.crop)
            images = images[..., kept, kept].contiguous(memory_format=torch.channels_last)
        images = images.mul_(self.scale).add_(self.shift)
        if not self.token_and_mean:
            return self.backbone(images).to(self.scale.dtype)
        tokens = self.backbone.forward_features(images).to(self.scale.dtype)
        return torch.cat([tokens[:, 0], tokens[:, self.backbone.num_prefix_tokens :].mean(1)], 1)


class Concatenated(nn.Module):
    """Several patch networks, with their features side by side."""

    def __init__(self, networks: list[PatchNetwork]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, patches: Tensor | list[Tensor]) -> Tensor:
        """Takes the same pictures for all networks, or each one's own."""
        each = patches if isinstance(patches, list) else [patches] * len(self.networks)
        return torch.cat([network(own) for network, own in zip(self.networks, each, strict=True)], 1)
