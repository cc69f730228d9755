"""Tunes glibc's allocator. Other C libraries are left as they are."""

import ctypes
import platform
from typing import Any

from lightning import Callback

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Else each large tensor goes back to the kernel, and is faulted in again for the next batch."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**27)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**29)


def return_freed_memory() -> None:
    """For the end of a phase of work. What its threads have freed would not serve the next phase."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


class ReturnFreedMemory(Callback):
    """For long steps on bags of ever other sizes, which leave holes in the heap."""

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        return_freed_memory()

    on_validation_batch_end = on_before_backward = on_train_batch_end
