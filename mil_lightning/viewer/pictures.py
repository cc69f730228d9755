"""A heatmap on its slide as one picture, with its legend and a scale bar."""

import math
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from datamodules.slides.patches import read_patches
from datamodules.slides.reader import Reader
from mil_lightning.report.colours import COLOURS, TISSUE_PINK, ColourScale
from mil_lightning.report.heatmaps import Heatmap, Raster
from mil_lightning.viewer.scored_slides import ScoredSlide

_BLOCK, _MOST_READ_SIDE, _NARROWEST = 512, 4096, 600
_OUTLINE = (0, 0, 0)


def read_whole(reader: Reader, width: int, height: int) -> np.ndarray:
    """The slide at this size. It is read in blocks, so that no finer picture is ever in memory."""
    downsample = reader.size[0] / width
    shrink = downsample / reader.levels[reader.level_for(downsample)].downsample
    side = max(1, min(_BLOCK, int(_MOST_READ_SIDE / shrink)))
    extent = max(1, round(side * downsample))
    across, down = (-(-length // extent) for length in reader.size)
    whole = np.empty((down, side, across, side, 3), np.uint8)
    cells = np.array([(x, y) for y in range(down) for x in range(across)])
    for (x, y), (block,) in zip(cells, read_patches(reader, cells * extent, extent, side, batch_size=1), strict=True):
        whole[y, :, x] = block
    covered = [max(1, round(length * side / extent)) for length in reader.size]
    picture = whole.reshape(down * side, across * side, 3)[: covered[1], : covered[0]]
    return cv2.resize(picture, (width, height), interpolation=cv2.INTER_LINEAR)


def draw_heatmap(
    tissue: np.ndarray, downsample: float, slide: ScoredSlide, heatmap: Heatmap, scale: ColourScale, opacity: float
) -> Image.Image:
    """`tissue` is the whole slide at that downsample."""
    raster, colours = Raster.of(slide.grid), COLOURS[heatmap.kind] * np.array([1, 1, 1, opacity])
    painted = Image.fromarray(raster.paint(colours[scale.levels(heatmap.values)]))
    left, top, width, _ = raster.box
    step = raster.width / width
    to_raster = (downsample * step, 0, -left * step, 0, downsample * step, -top * step)
    picture = Image.fromarray(tissue)
    heat = painted.transform(picture.size, Image.Transform.AFFINE, to_raster, Image.Resampling.NEAREST)
    picture.paste(heat, mask=heat)
    unit = max(picture.width, _NARROWEST) / 60
    for ring in slide.record.outlines:
        ImageDraw.Draw(picture).line((np.array(ring) / downsample).ravel().tolist(), _OUTLINE, math.ceil(unit / 12))
    page = Image.new("RGB", (max(picture.width, _NARROWEST), picture.height + round(5.5 * unit)), "white")
    page.paste(picture)
    _draw_legend(page, picture.height, unit, f"{slide.slide_id}: {heatmap.title}", colours, scale)
    _draw_scale_bar(page, unit, downsample * (slide.record.mpp or 1), "µm" if slide.record.mpp else "px")
    return page


def _font(size: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def _draw_legend(page: Image.Image, top: int, unit: float, title: str, colours: np.ndarray, scale: ColourScale) -> None:
    """The colours lie on pink, as they do on tissue."""
    draw, font = ImageDraw.Draw(page), _font(unit)
    draw.text((unit, top + 0.6 * unit), title, "black", font)
    alpha = colours[:, 3:] / 255
    bar = Image.fromarray((colours[:, :3] * alpha + np.array(TISSUE_PINK) * (1 - alpha)).astype(np.uint8)[None])
    page.paste(bar.resize((round(40 * unit), round(unit))), (round(unit), round(top + 2.3 * unit)))
    for place, text, anchor in zip((1, 21, 41), scale.ticks(), ("la", "ma", "ra"), strict=True):
        draw.text((place * unit, top + 3.6 * unit), text, "black", font, anchor)


def _draw_scale_bar(page: Image.Image, unit: float, per_pixel: float, name: str) -> None:
    longest = 14 * unit * per_pixel
    power = 10 ** math.floor(math.log10(longest))
    length = next(step * power for step in (5, 2, 1) if step * power <= longest)
    draw, right, top = ImageDraw.Draw(page), page.width - unit, page.height - 2.7 * unit
    draw.rectangle((right - length / per_pixel + 1, top, right, top + 0.4 * unit), "black")
    text = f"{length / 1000:g} mm" if name == "µm" and length >= 1000 else f"{length:g} {name}"
    draw.text((right, top + 0.8 * unit), text, "black", _font(unit), "ra")
