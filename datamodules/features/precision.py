"""The number format in which encoders run."""

import torch

_ASKED = {"32": torch.float32, "64": torch.float32, "16": torch.float16, "bf16": torch.bfloat16}


def encoder_dtype(device: torch.device, precision: str | int | None = None) -> torch.dtype:
    """The format of a Trainer's `precision`, or without one the fastest that the device has natively."""
    if precision is not None:
        return _ASKED[str(precision).split("-")[0]]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if device.type == "cpu":
        # Emulated bfloat16 is slower than float32.
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    return torch.float16


def asks_full_precision(precision: str | int | None) -> bool:
    return precision is not None and encoder_dtype(torch.device("cpu"), precision) == torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)
