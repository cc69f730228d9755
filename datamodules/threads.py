"""Overlapping reading with computing. Decoders and file reads release the GIL, so threads are enough."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any, TypeVar

import joblib
import torch

T = TypeVar("T")
R = TypeVar("R")
_END: Any = object()


@cache
def granted_cores() -> int:
    """The cores that this process may use, which in a container or under a scheduler are fewer than the machine's."""
    return min(joblib.cpu_count(), int(os.environ.get("SLURM_CPUS_PER_TASK", sys.maxsize)))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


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


def map_ahead(function: Callable[[T], R], items: Sequence[T], ahead: int) -> Generator[R, None, None]:
    """Like `map`, with threads that wait for up to `ahead` results together."""
    if len(items) < 2:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(ahead) as threads:
        pending = deque(threads.submit(function, item) for item in items[:ahead])
        try:
            for item in items[ahead:]:
                result = pending.popleft().result()
                pending.append(threads.submit(function, item))
                yield result
            while pending:
                yield pending.popleft().result()
        finally:
            threads.shutdown(cancel_futures=True)


@contextmanager
def shared_map(threads: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yields a `map` that gives each thread one run of the items. A task for each would mostly wait for the GIL."""
    if threads == 1:
        yield map
        return

    def in_runs(function: Callable[..., R], *sequences: Sequence[Any]) -> Iterator[R]:
        length = -(-len(sequences[0]) // threads) or 1
        runs = ([each[start : start + length] for each in sequences] for start in range(0, len(sequences[0]), length))
        return chain.from_iterable(pool.map(lambda run: list(map(function, *run)), runs))

    with ThreadPoolExecutor(threads) as pool:
        yield in_runs
