"""Runs calls at once in processes of this machine, which end with it however it ends."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any

import torch
from joblib.externals.loky.backend import get_context
from threadpoolctl import threadpool_limits

from datamodules.threads import torch_threads
from mil_lightning.execution.process import tuned_process

Seat = int | None
"""The number of a worker's GPU, or None for the CPU."""
Call = Callable[[Seat], object]
_work: tuple[dict[int, Call], Seat, int]
"""In a worker."""


def can_fork(seats: Sequence[Seat]) -> bool:
    """A fork starts at once, and shares its parent's memory. CUDA does not survive one, and any Trainer touches it."""
    return sys.platform == "linux" and seats[0] is None and not torch.cuda.is_available() and _a_fork_can_train()


def _a_fork_can_train() -> bool:
    """Autograd refuses in a fork once it has started threads, as it does after `torch.compile`. Only a trial tells."""
    if (child := os.fork()) == 0:
        try:
            with torch.enable_grad():
                torch.ones((), requires_grad=True).backward()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def run_on_seats(calls: Sequence[Call], seats: Sequence[Seat], threads: int) -> None:
    """Runs one call on each seat. If memory runs out, it goes on with fewer seats, so calls must be able to resume."""
    left = dict(enumerate(calls))
    while len(seats := seats[: len(left)]) > 1:
        try:
            _run_in_workers(left, seats, threads)
        except (BrokenProcessPool, MemoryError, torch.OutOfMemoryError):
            seats = seats[: len(seats) // 2]
            print(f"Note: A worker was killed or ran out of memory. Going on with {len(seats)} at a time.", flush=True)
    with _limited_to(threads):
        for call in left.values():
            call(seats[0])


@contextmanager
def _limited_to(threads: int) -> Iterator[None]:
    with torch_threads(threads), threadpool_limits(threads, "blas"):
        yield


def _run_in_workers(left: dict[int, Call], seats: Sequence[Seat], threads: int) -> None:
    """Takes each call out of `left` when it has finished."""
    # Unlike Python's own way to spawn, loky's does not run the user's script again.
    context: Any = multiprocessing.get_context("fork") if can_fork(seats) else get_context("loky")
    free_seats, (stop_signs, stop) = context.SimpleQueue(), context.Pipe(duplex=False)
    for seat in seats:
        free_seats.put(seat)
    futures: dict[Future, int] = {}
    sys.stdout.flush()
    with ProcessPoolExecutor(
        len(seats), context, _take_seat, (dict(left), free_seats, threads, stop_signs, os.getpid())
    ) as pool:
        try:
            # A fork of a thread that has used OpenMP hangs when it uses OpenMP itself, so a new thread starts them.
            starter = threading.Thread(target=lambda: futures.update({pool.submit(_run, n): n for n in left}))
            starter.start()
            starter.join()
            if not futures:
                raise BrokenProcessPool
            for future in as_completed(futures):
                future.result()
                del left[futures[future]]
        except BaseException:
            stop.send(None)
            raise


def _take_seat(calls: dict[int, Call], free_seats: Any, threads: int, stop_signs: Any, parent: int) -> None:
    global _work
    _work = calls, free_seats.get(), threads
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends all workers
    threading.Thread(target=_end_with_parent, args=(stop_signs, parent), daemon=True).start()


def _end_with_parent(stop_signs: Any, parent: int) -> None:
    try:
        while os.getppid() == parent and not stop_signs.poll(0.1):
            pass
    finally:
        os._exit(1)


def _run(number: int) -> None:
    calls, seat, threads = _work
    with tuned_process(), _limited_to(threads):
        calls[number](seat)
