"""Pictures of where patches lie."""

from collections.abc import Sequence
from pathlib import Path

import imagecodecs

from datamodules import BagData, Slide
from datamodules.files import file_name, write_bytes
from datamodules.slides.pictures import jpeg, tissue_preview


def write_previews(data: BagData, slides: Sequence[Slide], folder: Path) -> None:
    for slide in slides:
        if (grid := data.grid(slide)) and (thumbnail := data.thumbnail(slide)):
            preview = tissue_preview(imagecodecs.jpeg8_decode(thumbnail), grid)
            write_bytes(folder / "tissue" / file_name(slide.slide_id, ".jpg"), jpeg(preview))
