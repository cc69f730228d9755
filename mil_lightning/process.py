"""How a process of this program behaves: its memory, its libraries' chatter and its failures."""

import ctypes
import logging
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from datamodules import UserError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CHATTY = ("lightning", "lightning.pytorch", "lightning.fabric", "tifffile", "huggingface_hub", "timm")
_HARMLESS = (
    ".*LeafSpec.*",
    ".*module.s. in eval mode at the start of training",  # encoders stay in evaluation mode by design
    ".*sync_dist=True",  # validation is gathered before it is logged
    ".*smaller than the logging interval",
    ".*`srun` command is available",
    ".*available but not used",
    ".*have no `validation_step`",  # pretraining has none
)


def set_up_process() -> None:
    if platform.libc_ver()[0] == "glibc":
        # glibc hands each large tensor back to the kernel, and then faults it in again for the next batch.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**27)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)
    for name in _CHATTY:
        logging.getLogger(name).setLevel(logging.ERROR)
    for message in _HARMLESS:
        warnings.filterwarnings("ignore", message)


@contextmanager
def expected_failures() -> Iterator[None]:
    """Gives failures of the machine a message that says what to do."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The device ran out of memory. Lower data.batch_size (patches encoded at a time) or "
            "model.sampling.max_patches (patches of a bag in training), and run again."
        ) from error
    except OSError as error:
        raise UserError(f"{error}\nFinished work is kept. Run again once this is mended.") from error


@contextmanager
def command() -> Iterator[None]:
    """Decorates each command, so that it behaves alike from the shell and from Python."""
    set_up_process()
    with expected_failures():
        yield
