"""Runs a function on every device.

Lightning's DDP starts its ranks by running the command line again. So work for several devices goes to a child process
that does this one thing, and the parent, which may be a notebook, only waits for it.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from torch import distributed

from datamodules import UserError
from mil_lightning.process import expected_failures, set_up_process

T = TypeVar("T")


def gather(mine: dict[str, T]) -> dict[str, T]:
    """All ranks' entries by id. One that two ranks hold counts once."""
    if not distributed.is_initialized():
        return mine
    parts: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(parts, mine)
    return {name: value for part in parts for name, value in part.items()}


def on_ranks(ranks: int, function: Callable[..., T], *arguments: Any) -> T:
    """Returns what the function returns on rank 0."""
    if ranks == 1:
        return function(*arguments)
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((function, arguments)))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        # Inside a SLURM allocation Lightning would wait for srun to start the ranks; this name tells it not to.
        environment["SLURM_JOB_NAME"] = "interactive"
        command = [sys.executable, "-m", __name__, name]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True) as child:
            try:
                child.wait()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        if (folder / "error").exists():
            raise UserError((folder / "error").read_text())
        if not (folder / "result").exists():
            raise UserError(f"A worker process ended with status {child.returncode}. Run again to resume.")
        return pickle.loads((folder / "result").read_bytes())


def _end_with_parent() -> None:
    """The pipe on standard input closes when the parent dies, however it dies."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _work(folder: Path) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    set_up_process()
    function, arguments = pickle.loads((folder / "job").read_bytes())
    try:
        with expected_failures():
            result = function(*arguments)
    except UserError as error:
        (folder / "error").write_text(str(error))
        os.killpg(0, signal.SIGKILL)  # the other ranks would wait for this one
    if distributed.get_rank() == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
