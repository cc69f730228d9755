"""Knows each slide by its content, and remembers headers so that unchanged files are not opened again."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from datamodules.cohorts.cohort import Slide
from datamodules.errors import UnusableSlide, listing
from datamodules.files import read_json, write_json
from datamodules.slides.formats import files_of, open_slide

_BLOCKS, _BLOCK_BYTES = 32, 16_384
_WHOLE_FILE_BYTES = 4_000_000


def fingerprint(path: Path) -> str:
    """A hash of each file's size, its two ends and blocks spread between them. Small files count whole."""
    content = hashlib.sha256()
    for part in files_of(path):
        size = part.stat().st_size
        content.update(str(size).encode())
        with part.open("rb", buffering=0) as file:
            if size <= _WHOLE_FILE_BYTES:
                content.update(file.read())
            else:
                for block in range(_BLOCKS):
                    file.seek(block * (size - _BLOCK_BYTES) // (_BLOCKS - 1))
                    content.update(file.read(_BLOCK_BYTES))
    return content.hexdigest()[:32]


@dataclass
class Header:
    slide_id: str
    path: str
    from_store: str
    """The path as seen from the store, which still holds when both are moved together."""
    stamp: list[int]
    fingerprint: str
    pixels: int
    stated_mpp: float | None
    scanner: str


class Catalog:
    """The headers of all slides that a store has seen."""

    def __init__(self, store: Path) -> None:
        self.store, self.file = store, store / "catalog.json"

    def _load(self) -> dict[str, Header]:
        return {entry["path"]: Header(**entry) for entry in (read_json(self.file) if self.file.exists() else [])}

    def headers(self, slides: Sequence[Slide]) -> tuple[dict[str, Header], dict[str, str]]:
        """Each slide's header, and for the others the reason why there is none."""
        known = self._load()
        by_id = defaultdict(list)
        for header in known.values():
            by_id[header.slide_id].append(header)
        found, skipped = {}, {}
        for slide in tqdm(slides, "Reading headers", unit="slide", delay=2, leave=False, disable=None):
            try:
                if slide.path is None:
                    found[slide.slide_id] = self._of_absent(slide, by_id[slide.slide_id])
                else:
                    found[slide.slide_id] = self._of_file(slide.slide_id, slide.path, known.get(str(slide.path)))
            except UnusableSlide as fault:
                skipped[slide.slide_id] = str(fault)
        if new := {header.path: header for header in found.values() if known.get(header.path) != header}:
            with FileLock(self.store / "catalog.lock"):
                write_json(self.file, [asdict(header) for header in (self._load() | new).values()], indent=None)
        return found, skipped

    def _of_file(self, slide_id: str, path: Path, known: Header | None) -> Header:
        # The time of the last change of status also shows a file that was replaced with its old date kept.
        statuses = [file.stat() for file in files_of(path)]
        stamp = [value for each in statuses for value in (each.st_size, each.st_mtime_ns, each.st_ctime_ns)]
        if known and known.stamp == stamp:
            return known
        with open_slide(path) as reader:
            return Header(
                slide_id,
                str(path),
                os.path.relpath(path, self.store),
                stamp,
                fingerprint(path),
                reader.size[0] * reader.size[1],
                reader.stated_mpp,
                reader.scanner,
            )

    def _of_absent(self, slide: Slide, namesakes: list[Header]) -> Header:
        """The slide that was last seen in the same folder. A name alone is not enough."""
        folders = [os.path.normpath(folder) for folder in slide.folders]
        for header in sorted(namesakes, key=lambda header: -header.stamp[1]):
            places = [Path(os.path.normpath(place)) for place in (header.path, self.store / header.from_store)]
            if any(place.is_relative_to(folder) for place in places for folder in folders):
                return header
        hint = f"; the store has one from {Path(namesakes[0].path).parent}" if namesakes else ""
        raise UnusableSlide(f"no slide file of this name under {listing(slide.folders)}{hint}")
