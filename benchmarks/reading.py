"""Patches per second on one core: our reader, OpenSlide's read_region, and JPEG decoding alone."""

import argparse
from collections import deque
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import openslide
import tifffile
from common import alternate, tiled_slide

from datamodules import Tiling
from datamodules.slides.formats import open_slide
from datamodules.slides.patches import read_patches
from mil_lightning.process import set_up_process

SIZE = 256


def compare(path: Path, mpp: float | None) -> dict[str, float]:
    with open_slide(path) as reader:
        grid, _ = Tiling(SIZE, mpp).lay(reader, reader.stated_mpp)

    def ours() -> None:
        with open_slide(path) as reader:
            deque(read_patches(reader, grid.coords, grid.extent, SIZE, batch_size=16), maxlen=0)

    def theirs() -> None:
        with openslide.OpenSlide(path) as slide:
            for corner in grid.coords.tolist():
                patch = np.asarray(slide.read_region(corner, 0, (grid.extent, grid.extent)).convert("RGB"))
                if grid.extent != SIZE:
                    cv2.resize(patch, (SIZE, SIZE), interpolation=cv2.INTER_AREA)

    def decoding() -> None:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            for data, _ in tiff.filehandle.read_segments(page.dataoffsets, page.databytecounts, buffersize=2**20):
                imagecodecs.jpeg8_decode(data)

    seconds = alternate({"ours": ours, "OpenSlide": theirs, "decoding": decoding})
    return {name: len(grid.coords) / value for name, value in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tissue", type=Path, help="a small real slide whose pixels fill the test slides")
    source = parser.parse_args().tissue
    set_up_process()
    cv2.setNumThreads(1)
    print("| Stored tile | Read at | Ours | OpenSlide | Ratio | Share of plain decoding |\n|---|---|---|---|---|---|")
    for tile, mpp in ((240, None), (256, None), (512, None), (240, 1.0), (240, 0.99), (256, 0.7)):
        rate = compare(tiled_slide(source, 15_360, 7_680, tile), mpp)
        print(
            f"| {tile} | {f'{0.5 / mpp:.3g}x' if mpp else 'native'} | {rate['ours']:,.0f} | {rate['OpenSlide']:,.0f} | "
            f"{rate['ours'] / rate['OpenSlide']:.1f}x | {rate['ours'] / rate['decoding']:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
