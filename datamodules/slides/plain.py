"""A PNG or JPEG file, which is one tile. Its dpi says nothing about the microscope."""

from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from datamodules.errors import UnusableSlide
from datamodules.slides.reader import Level, Reader, blaming


class PictureReader(Reader):
    def __init__(self, path: Path) -> None:
        self.path = path
        with Image.open(path) as image:
            # Pillow would keep the high byte of 16-bit colour, which is nearly black from a 12-bit camera.
            stored = str(image.tile[0].args) if image.format == "PNG" else image.mode
            if image.mode not in ("RGB", "RGBA", "P") or ";16" in stored:
                raise UnusableSlide(f"{path.name} is not 8-bit RGB: its mode is {stored}")
            self.levels = [Level(*image.size, 1, *image.size)]

    @cached_property
    def _pixels(self) -> np.ndarray:
        with blaming(self.path), Image.open(self.path) as image:
            return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))

    def tile(self, level: int, column: int, row: int) -> np.ndarray:
        return self._pixels

    def close(self) -> None:
        self.__dict__.pop("_pixels", None)
