"""Grids and features on disk, keyed by the slide's content and by every setting that shaped them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
from filelock import FileLock

from datamodules.cohorts.cohort import Slide
from datamodules.errors import UserError
from datamodules.features.encoders import TimmEncoder
from datamodules.features.exported import export_encoder
from datamodules.features.function import PatchFunction
from datamodules.files import atomic, digest, read_json, require_format, write_bytes, write_json
from datamodules.slides.pictures import at_most, jpeg
from datamodules.slides.tiling import Grid, Tiling

FORMAT = 1
_THUMBNAIL_SIDE = 2048


class Entry:
    """One slide under one tiling: its grid, its thumbnail and a file of rows per patch function."""

    def __init__(self, folder: Path, center: str, full_precision: bool) -> None:
        self.folder, self.center, self.full_precision = folder, center, full_precision
        self.thumbnail, self.coords = folder / "thumbnail.jpg", folder / "coords.npy"
        self._grid_file = folder / "grid.json"

    def lock(self) -> FileLock:
        """The system drops this lock with its process, so a killed writer blocks nobody."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "lock", thread_local=False)

    @property
    def has_grid(self) -> bool:
        return self._grid_file.exists()

    @property
    def patch_count(self) -> int:
        return read_json(self._grid_file)["patches"]

    def grid(self) -> Grid:
        saved = read_json(self._grid_file)
        coords = _load(self.coords).astype(np.int64)
        return Grid(coords, saved["extent"], saved["stride"], tuple(saved["size"]), saved["mpp"], tuple(saved["glass"]))

    def save_grid(self, grid: Grid, thumbnail: np.ndarray) -> None:
        write_bytes(self.thumbnail, jpeg(at_most(thumbnail, _THUMBNAIL_SIDE)))
        with atomic(self.coords) as partial:
            np.save(partial, grid.coords.astype(np.int32))
        facts = {"extent": grid.extent, "stride": grid.stride, "size": grid.slide_size, "mpp": grid.mpp}
        write_json(self._grid_file, facts | {"glass": grid.glass, "patches": len(grid.coords)})

    def file(self, function: PatchFunction) -> Path:
        settings = function.settings(self.center)
        name = re.sub(r"[^\w.]+", "_", str(settings.get("name", function.name)))[:60]
        return self.folder / f"{name}-{digest([settings, self.full_precision])}.npy"

    def rows(self, function: PatchFunction) -> np.ndarray:
        return _load(self.file(function))

    @contextmanager
    def writer(self, function: PatchFunction, count: int) -> Iterator[Callable[[np.ndarray], None]]:
        """Yields a function that appends rows, so that no slide's features need fit in memory."""
        with atomic(self.file(function)) as partial, partial.open("wb") as file:

            def append(rows: np.ndarray) -> None:
                if file.tell() == 0:
                    header = {"descr": rows.dtype.str, "fortran_order": False, "shape": (count, rows.shape[1])}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(rows.tobytes())

            yield append


def _load(path: Path) -> np.ndarray:
    try:
        return np.load(path)
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete its folder, and run again.") from error


class Store:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser().absolute()
        marker = self.root / "store.json"
        if not marker.exists():
            write_json(marker, {"format": FORMAT})
        require_format(marker, read_json(marker)["format"], FORMAT)

    def encoder_copy(self, encoder: TimmEncoder) -> Path:
        """The encoder as one file, which runs carry. Kept here, it is at hand wherever the features are."""
        path = self.root / "encoders" / f"{digest(encoder.settings(''))}.safetensors"
        if not path.exists():
            export_encoder(path, encoder, encoder.network(), seen=[])
        return path

    def entry(self, slide: Slide, tiling: Tiling, full_precision: bool = False) -> Entry:
        folder = self.root / "slides" / slide.fingerprint / digest([asdict(tiling), *slide.geometry])
        return Entry(folder, slide.center, full_precision)
