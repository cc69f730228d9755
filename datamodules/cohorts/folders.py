"""Finds files by slide id."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

from datamodules.errors import UserError, listing


def strip_suffix(name: str, suffixes: Sequence[str]) -> str:
    """Strips only a known suffix, so `a.1.svs` and `a.2.svs` stay two slides."""
    return next((name[: -len(suffix)] for suffix in suffixes if name.lower().endswith(suffix)), name)


def as_folders(given: str | Sequence[str] | None, default: Path) -> tuple[Path, ...]:
    names = [default] if given is None else [given] if isinstance(given, str) else given
    return tuple(Path(name).expanduser().absolute() for name in names)


class FileIndex:
    """The files with one of the suffixes, at any depth under some folders. Letter case is ignored."""

    def __init__(self, folders: Sequence[Path], suffixes: Sequence[str]) -> None:
        self.suffixes = suffixes
        self._files: dict[str, list[Path]] = defaultdict(list)
        seen = set()
        for folder in filter(Path.is_dir, folders):
            for parent, children, names in os.walk(folder, followlinks=True, onerror=_raise):
                if (real := os.path.realpath(parent)) in seen:
                    children.clear()
                    continue
                seen.add(real)
                children[:] = sorted(child for child in children if not child.startswith("."))
                for name in sorted(names):
                    if name.lower().endswith(tuple(suffixes)) and not name.startswith("."):
                        self._files[_key(strip_suffix(name, suffixes))].append(Path(parent, name))

    def id_of(self, path: Path) -> str:
        return strip_suffix(path.name, self.suffixes)

    def find(self, name: str) -> Path | None:
        """The file of a slide id, which may be given with its suffix."""
        found = self._files.get(_key(name)) or self._files.get(_key(strip_suffix(name, self.suffixes)), [])
        if len(found) > 1:
            exact = [path for path in found if name in (path.name, self.id_of(path))]
            if len(exact) != 1:
                raise UserError(f"The slide id {name} fits several files: {listing(found)}. Keep one, or rename them.")
            return exact[0]
        return found[0] if found else None

    def all(self) -> list[Path]:
        return [path for paths in self._files.values() for path in paths]


def _key(slide_id: str) -> str:
    return normalize("NFC", slide_id).casefold()


def _raise(error: OSError) -> None:
    raise error
