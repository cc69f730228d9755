"""The formats that tiffslide lacks or reads only in part, through OpenSlide."""

from pathlib import Path

import numpy as np
import openslide

from datamodules.slides.formats import files_of
from datamodules.slides.reader import Level, Reader, blaming, downsample_of

_TILE = 512


class OpenSlideReader(Reader):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._slide = slide = openslide.OpenSlide(path)
        mpp = slide.properties.get(openslide.PROPERTY_NAME_MPP_X)
        self.stated_mpp = float(mpp) if mpp else None
        self.scanner = slide.properties.get(openslide.PROPERTY_NAME_VENDOR, "")
        self.levels = [
            Level(*size, downsample_of(size, slide.dimensions), _TILE, _TILE) for size in slide.level_dimensions
        ]

    def tile(self, level: int, column: int, row: int) -> np.ndarray:
        step = _TILE * self._slide.level_downsamples[level]
        with blaming(self.path):
            try:
                return np.asarray(
                    self._slide.read_region((round(column * step), round(row * step)), level, (_TILE, _TILE))
                )
            except openslide.OpenSlideError:
                # OpenSlide does not say whether the slide or its disk failed. If the disk did, this raises too.
                for part in files_of(self.path):
                    with part.open("rb") as file:
                        file.read(1)
                raise

    def close(self) -> None:
        self._slide.close()
