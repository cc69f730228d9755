"""Opens a slide with the reader for its format."""

from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from datamodules.errors import UnusableSlide, UserError
from datamodules.slides.reader import OPENSLIDE_FORMATS, PICTURE_SUFFIXES, Level, Reader, blaming, downsample_of

_OPENSLIDE_TILE = 512


def open_slide(path: Path) -> Reader:
    reader: Reader
    if path.suffix.lower() in OPENSLIDE_FORMATS:
        reader = OpenSlideReader(path)
    else:
        from datamodules.slides.tiff import TiffReader  # tiffslide is slow to import

        with blaming(path):
            reader = PictureReader(path) if path.suffix.lower() in PICTURE_SUFFIXES else TiffReader(path)
    try:
        reader.check_limits()
    except UnusableSlide:
        reader.close()
        raise
    return reader


class PictureReader(Reader):
    """A PNG or JPEG file, which is one tile. Its dpi says nothing about the microscope."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with Image.open(path) as image:
            if image.mode not in ("RGB", "RGBA", "P"):
                raise UnusableSlide(f"{path.name} is not 8-bit RGB: its mode is {image.mode}")
            self.levels = [Level(*image.size, 1, *image.size)]

    @cached_property
    def _pixels(self) -> np.ndarray:
        with blaming(self.path), Image.open(self.path) as image:
            return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))

    def tile(self, level: int, column: int, row: int) -> np.ndarray:
        return self._pixels

    def close(self) -> None:
        self.__dict__.pop("_pixels", None)


class OpenSlideReader(Reader):
    """The formats that tiffslide lacks or reads only in part."""

    def __init__(self, path: Path) -> None:
        try:
            import openslide
        except ImportError as error:
            raise UserError(
                f"{path} is a {OPENSLIDE_FORMATS[path.suffix.lower()]} slide, which needs OpenSlide: "
                "pip install openslide-python openslide-bin"
            ) from error
        self.path = path
        with blaming(path):
            self._slide = slide = openslide.OpenSlide(path)
        mpp = slide.properties.get(openslide.PROPERTY_NAME_MPP_X)
        self.stated_mpp = float(mpp) if mpp else None
        self.scanner = slide.properties.get(openslide.PROPERTY_NAME_VENDOR, "")
        self.levels = [
            Level(*size, downsample_of(size, slide.dimensions), _OPENSLIDE_TILE, _OPENSLIDE_TILE)
            for size in slide.level_dimensions
        ]

    def tile(self, level: int, column: int, row: int) -> np.ndarray:
        step = _OPENSLIDE_TILE * self._slide.level_downsamples[level]
        with blaming(self.path):
            corner = round(column * step), round(row * step)
            return np.asarray(self._slide.read_region(corner, level, (_OPENSLIDE_TILE, _OPENSLIDE_TILE)))

    def close(self) -> None:
        self._slide.close()
