"""Lets a finished `lightning run` answer before any library is imported.

A receipt holds the results as text, and the sizes and times of every file that they rest on. It counts for as long as
none of those has changed, and no file has come or gone.
"""

import hashlib
import json
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import platformdirs

_MOST_FILES, _KEPT_RECEIPTS = 200_000, 100


class Receipt:
    """Of one command line in one folder."""

    def __init__(self, words: Sequence[str]) -> None:
        name = _digest([os.getcwd(), sys.prefix, __file__, *words])
        self.path = platformdirs.user_cache_path("mil-lightning") / "receipts" / f"{name}.json"
        self._watched: list[tuple[list[str], list[str], str | None]] = []
        # A file of such a name would take the place of a shipped experiment.
        self.watch(Path(f"{word.rpartition('=')[2]}.yaml") for word in words)

    def results(self) -> str | None:
        with suppress(OSError, ValueError):
            saved = json.loads(self.path.read_bytes())
            if all(_state(roots, without) == state for roots, without, state in saved["watched"]):
                return saved["results"]
        return None

    def watch(self, roots: Iterable[Path], without: Iterable[Path] = ()) -> None:
        """Notes the present state of these files, and of all below these folders."""
        named, left_out = (sorted(set(map(os.path.abspath, paths))) for paths in (roots, without))
        self._watched.append((named, left_out, _state(named, left_out)))

    @contextmanager
    def watching_reads(self) -> Iterator[None]:
        """Watches each file that is opened meanwhile, but for code. The parser does not tell which files it reads."""
        opened: list[Path] = []
        is_on = True

        def note(event: str, arguments: tuple) -> None:
            if is_on and event == "open" and isinstance(arguments[0], str | Path):
                opened.append(Path(arguments[0]).absolute())

        sys.addaudithook(note)
        try:
            yield
        finally:
            is_on = False  # a hook cannot be taken away
        files = (path for path in opened if path.suffix not in (".py", ".pyi") and "__pycache__" not in path.parts)
        self.watch(path for path in files if not any(map(path.is_relative_to, ("/proc", "/sys"))))

    def write(self, results: str) -> None:
        if all(state for *_, state in self._watched):
            with suppress(OSError):  # without a receipt, the run is checked the slow way
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                self.path.write_text(json.dumps({"watched": self._watched, "results": results}))
                for old in sorted(self.path.parent.iterdir(), key=os.path.getmtime)[:-_KEPT_RECEIPTS]:
                    old.unlink()


def _state(roots: Sequence[str], without: Sequence[str]) -> str | None:
    """None where there are too many files to tell."""
    stamps = list(islice(_stamps(roots, without), _MOST_FILES))
    return _digest(stamps) if len(stamps) < _MOST_FILES else None


def _stamps(roots: Sequence[str], without: Sequence[str]) -> Iterator[tuple]:
    waiting, seen = list(roots), set()
    while waiting:
        if (path := waiting.pop()) in without or path.endswith("__pycache__"):
            continue
        try:
            found = os.stat(path)
            if not stat.S_ISDIR(found.st_mode):
                yield path, found.st_size, found.st_mtime_ns, found.st_ctime_ns
            elif (real := os.path.realpath(path)) not in seen:  # links may lead in a circle
                seen.add(real)
                waiting += [os.path.join(path, name) for name in sorted(os.listdir(path))]
        except OSError as error:
            yield path, error.errno


def _digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
