"""Overlapping reading with computing. Decoders and file reads release the GIL, so threads are enough."""

import os
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_END: Any = object()


def granted_cores() -> int:
    """The cores that this process may use, which under a scheduler are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
