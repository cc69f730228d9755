"""How a process of this program behaves: its memory, its libraries' chatter and its failures."""

import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.seed import isolate_rng

from datamodules import UserError
from datamodules.threads import granted_cores, torch_threads
from mil_lightning.execution.memory import keep_freed_memory

TERMINATED = 128 + signal.SIGTERM
_CHATTY = dict.fromkeys(
    ("lightning", "lightning.pytorch", "lightning.fabric", "huggingface_hub", "timm"), logging.ERROR
)
_CHATTY["optuna"] = logging.WARNING
_CHATTY["tifffile"] = logging.CRITICAL  # a damaged slide gets one message, of ours
_SET_BY_LIBRARIES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")
_HARMLESS = (
    ".*LeafSpec.*",
    ".*module.s. in eval mode at the start of training",  # encoders stay in evaluation mode by design
    "Checkpoint directory .* exists and is not empty",  # a fold's folder holds its earlier stages
    "The dirpath has changed",  # a run folder may be moved
    ".*smaller than the logging interval",
    ".*weight_norm` is deprecated",  # in lightly's DINO head
    ".*(extension is not supported|no default style)",  # openpyxl, on parts of a workbook that hold no values
    "Image size .* decompression bomb",  # the reader has a limit of its own
    ".*available.* but (is )?not used",  # a GPU, or srun
    ".*have no `validation_step`",  # pretraining has none
)


@contextmanager
def tuned_process() -> Iterator[None]:
    """Sets threads and silences the libraries' chatter. A notebook gets its own settings back afterwards."""
    keep_freed_memory()  # glibc's thresholds cannot be read, so these alone stay
    with ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        undo.enter_context(isolate_rng(include_cuda=False))
        undo.callback(_restore_environment, {name: os.environ.get(name) for name in _SET_BY_LIBRARIES})
        if torch.get_num_threads() > granted_cores():
            undo.enter_context(torch_threads(granted_cores()))
        for name, level in _CHATTY.items():
            logger = logging.getLogger(name)
            undo.callback(_restore_level, logger, logger.level, level)
            logger.setLevel(level)
        for message in _HARMLESS:
            warnings.filterwarnings("ignore", message)
        yield


def _restore_level(logger: logging.Logger, before: int, ours: int) -> None:
    if logger.level == ours:  # else a library that was imported meanwhile has set its own
        logger.setLevel(before)


def _restore_environment(before: dict[str, str | None]) -> None:
    for name, value in before.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def expected_failures() -> Iterator[None]:
    """Gives failures of the machine a message that says what to do."""
    try:
        yield
    except SIGTERMException:  # which would exit as a success
        sys.exit(TERMINATED)
    except SystemExit as ending:
        if isinstance(ending.__context__, KeyboardInterrupt):  # Lightning's answer to Ctrl-C
            raise KeyboardInterrupt from None
        raise
    except (RuntimeError, MemoryError) as error:
        if re.search("shared memory|/torch_.*No space left", str(error)):
            raise UserError("Out of shared memory. Lower data.workers, or raise the container's --shm-size.") from error
        # Only CUDA's allocator has an exception of its own.
        if not re.search("out of memory|allocate memory", str(error)) and not isinstance(error, MemoryError):
            raise
        raise UserError(
            "Out of memory. Lower data.batch_size (patches encoded at a time), model.sampling.max_patches (patches of "
            "a bag in training) or data.cache_gb (features kept in main memory), and run again."
        ) from error
    except OSError as error:
        raise UserError(f"{error}\nFinished work is kept. Run again once this is mended.") from error


@contextmanager
def command() -> Iterator[None]:
    """Decorates each command, so that it behaves alike from the shell and from Python."""
    with tuned_process(), expected_failures():
        yield
