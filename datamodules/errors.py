"""Failures that a user can act on. The command line prints them without a traceback."""

from collections.abc import Iterable


class UserError(Exception):
    """Stops the command. The message names the file or setting, the cause and the fix."""


class UnusableSlide(UserError):
    """A lasting fault of one slide, which is skipped by name. Passing I/O failures stay `OSError`."""


def listing(names: Iterable[object], most: int = 8) -> str:
    """The first few names, and a count of the rest."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")
