"""Finds files by slide id."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from unicodedata import normalize

from datamodules.errors import UserError, listing
from datamodules.slides.reader import DICOM_SUFFIX

_MARKERS = {"store.json", "run.json", "prediction.json"}
# Sheets name a TCGA slide with or without the uuid that its file has.
_GDC_UUID = re.compile(r"^(tcga-[^.]+)\.[0-9a-f-]{36}$")


def strip_suffix(name: str, suffixes: Sequence[str]) -> str:
    """Strips only a known suffix, so `a.1.svs` and `a.2.svs` stay two slides."""
    return next((name[: -len(suffix)] for suffix in suffixes if name.lower().endswith(suffix)), name)


def as_folders(given: str | Sequence[str] | None, default: Path) -> tuple[Path, ...]:
    names = [default] if given is None else [given] if isinstance(given, str) else given
    return tuple(Path(name).expanduser().absolute() for name in names)


class FileIndex:
    """The files with one of the suffixes, among some paths or at any depth under them. Letter case is ignored."""

    def __init__(
        self,
        folders: Sequence[Path],
        suffixes: Sequence[str],
        ignored: Sequence[str] = (),
        also_typed: Sequence[str] = (),
    ) -> None:
        """`ignored` are patterns of folder names. An id may be typed with one of `suffixes` or `also_typed`."""
        self.suffixes, self._typed = suffixes, (*suffixes, *also_typed)
        self._files: dict[str, list[Path]] = defaultdict(list)
        seen = set()
        for file in dict.fromkeys(filter(Path.is_file, folders)):
            self._add(file)
        for folder in filter(Path.is_dir, folders):
            for parent, children, names in os.walk(folder, followlinks=True, onerror=_raise):
                if (real := os.path.realpath(parent)) in seen or _is_ours(parent, names):
                    children.clear()
                    continue
                seen.add(real)
                children[:] = sorted(
                    child for child in children if not any(fnmatch(child, p) for p in (".*", *ignored))
                )
                for name in sorted(names):
                    self._add(Path(parent, name))

    def _add(self, path: Path) -> None:
        if path.name.lower().endswith(tuple(self.suffixes)) and not path.name.startswith("."):
            path = path.parent if path.suffix.lower() == DICOM_SUFFIX else path  # one file per level
            namesakes = self._files[_key(self.id_of(path))]
            if path not in namesakes:
                namesakes.append(path)

    def id_of(self, path: Path) -> str:
        return strip_suffix(path.name, self.suffixes)

    def find(self, name: str) -> Path | None:
        """The file of a slide id, which may be given with its suffix."""
        found = self._files.get(_key(name)) or self._files.get(_key(strip_suffix(name, self._typed)), [])
        if len(found) > 1:
            exact = [path for path in found if name in (path.name, self.id_of(path))]
            if len(exact) != 1:
                raise UserError(f"The slide id {name} fits several files: {listing(found)}. Keep one, or rename them.")
            return exact[0]
        return found[0] if found else None

    def all(self) -> list[Path]:
        return [path for paths in self._files.values() for path in paths]


def _is_ours(folder: str, names: list[str]) -> bool:
    """The pictures in a store or a run folder are no slides."""
    return any(Path(folder, name).read_bytes().startswith(b'{\n  "format": ') for name in _MARKERS.intersection(names))


def _key(slide_id: str) -> str:
    return _GDC_UUID.sub(r"\1", normalize("NFC", slide_id).casefold())


def _raise(error: OSError) -> None:
    raise error
