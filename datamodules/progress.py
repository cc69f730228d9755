"""Progress: a bar on a terminal, and a line now and then where the output goes to a file."""

import multiprocessing
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")
_SECONDS_TO_FIRST_LINE, _SECONDS_BETWEEN_LINES = 10, 60
_LINE = "{desc}: {n:,} of {total:,} {unit}s{postfix}; {elapsed} so far, {remaining} left"


class _Lines(tqdm):
    """Prints at doubling intervals, up to a minute. A bar that is to be left also prints its end."""

    leave: bool
    _wait = _SECONDS_TO_FIRST_LINE
    _due = _SECONDS_TO_FIRST_LINE

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        elapsed = self.format_dict["elapsed"]
        if msg is None and not self.disable and elapsed >= self._due:
            self._wait = min(2 * self._wait, _SECONDS_BETWEEN_LINES)
            self._due = elapsed + self._wait
            print(self, flush=True)

    def close(self) -> None:
        if not self.disable and self.leave and self.n == self.total:
            print(self, flush=True)
        self.leave = False
        super().close()


def progress_bar(title: str, total: int, unit: str, shown: bool = True, **options: Any) -> tqdm:
    # tqdm's smoothing forgets the time before each `update(0)`, so the time left comes from the mean pace.
    options |= {"desc": title, "total": total, "unit": unit, "disable": not shown, "smoothing": 0}
    if sys.stderr.isatty() and multiprocessing.parent_process() is None:  # workers' bars would overwrite each other
        return tqdm(**options)
    return _Lines(bar_format=_LINE, file=_Nowhere(), miniters=0, mininterval=1, **options)


def counted(items: Iterable[T], title: str, unit: str = "slide") -> Iterable[T]:
    """Shows the progress of a loop, if it takes a while."""
    listed = list(items)
    return progress_bar(title, len(listed), unit, iterable=listed, delay=2, leave=False)


class _Nowhere:
    """Takes the carriage returns with which tqdm clears a bar."""

    def write(self, text: str) -> None: ...

    def flush(self) -> None: ...
