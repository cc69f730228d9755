"""Overlapping reading with computing. Decoders and file reads release the GIL, so threads are enough."""

import os
import sys
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import joblib

T = TypeVar("T")
_END: Any = object()


@cache
def granted_cores() -> int:
    """The cores that this process may use, which in a container or under a scheduler are fewer than the machine's."""
    return min(joblib.cpu_count(), int(os.environ.get("SLURM_CPUS_PER_TASK", sys.maxsize)))


def prefetch(items: Iterator[T], ahead: int) -> Generator[T, None, None]:
    """Runs an iterator in a thread, up to `ahead` items before its consumer."""

    def pull() -> Any:
        return next(items, _END)

    with ThreadPoolExecutor(1) as thread:
        pending = [thread.submit(pull) for _ in range(ahead)]
        try:
            while (item := pending.pop(0).result()) is not _END:
                pending.append(thread.submit(pull))
                yield item
        finally:
            thread.shutdown(cancel_futures=True)
