"""Small pictures of a slide."""

import cv2
import imagecodecs
import numpy as np

from datamodules.slides.tiling import Grid

_OUTLINE = (0, 114, 178)


def jpeg(image: np.ndarray) -> bytes:
    return bytes(imagecodecs.jpeg8_encode(np.ascontiguousarray(image), level=85))


def at_most(image: np.ndarray, side: int) -> np.ndarray:
    scale = side / max(image.shape)
    if scale >= 1:
        return image
    size = max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def tissue_preview(thumbnail: np.ndarray, grid: Grid) -> np.ndarray:
    """The thumbnail with the patches outlined, and everything that is not read greyed."""
    scale = np.array(thumbnail.shape[1::-1]) / grid.slide_size
    kept = np.zeros(thumbnail.shape[:2], np.uint8)
    boxes = np.rint(np.hstack([grid.coords * scale, (grid.coords + grid.extent) * scale])).astype(int)
    for left, top, right, bottom in boxes.tolist():
        kept[top:bottom, left:right] = 1
    preview = cv2.copyTo(thumbnail, kept, cv2.convertScaleAbs(thumbnail, alpha=0.8))
    contours, _ = cv2.findContours(kept, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(preview, contours, -1, _OUTLINE, 2)
