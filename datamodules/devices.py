"""Moves tensors to a GPU without making the CPU wait for the work that is queued there."""

from collections.abc import Sequence

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned memory is queued like any other work."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def columns_of(values: Tensor, columns: Sequence[int]) -> Tensor:
    """`values[..., columns]`, which would wait while it copies the list."""
    return values.index_select(-1, send(torch.tensor(columns), values.device))
