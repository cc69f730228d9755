"""Tells stained tissue from glass, dirt and ink on a thumbnail.

Stain absorbs the three colours unequally, while shadows, bubbles and black absorb them alike. The threshold on that
difference is fixed, so no dark section or black border can move it and hide a faint one.
"""

import cv2
import numpy as np

from datamodules.slides.patches import Colour

_DENSITY_SCALE = 100
# Dark greys are noisy in optical density, so the threshold rises with darkness.
_CONTRAST_PER_DENSITY = 0.2
_BLACK = 30
_FLAT = 6
_DARKEST_GLASS, _STRONGEST_TINT = 110, 50
_SQUARE = np.ones((3, 3), np.uint8)
# HSV boxes (hue in half degrees): green and turquoise markers, then blue ones, which need more saturation than
# haematoxylin has.
_INKS = (((38, 50, 0), (98, 255, 255)), ((98, 128, 0), (124, 255, 255)))


def glass_colour(thumbnail: np.ndarray) -> Colour:
    """The most common colour among the flat, light pixels. White if there are hardly any."""
    step = max(1, int(np.sqrt(thumbnail.size / 3 / 60_000)))
    sample = np.ascontiguousarray(thumbnail[::step, ::step])
    flat = _brightest(cv2.morphologyEx(sample, cv2.MORPH_GRADIENT, _SQUARE)) <= _FLAT
    darkest = _darkest(sample)
    candidates = flat & (darkest >= _DARKEST_GLASS) & (_brightest(sample) - darkest <= _STRONGEST_TINT)
    # Scanners pad with pure white, which may outnumber the glass itself.
    if (unpadded := candidates & (darkest < 254)).mean() > 0.2:
        candidates = unpadded
    if candidates.sum() < max(1, 0.01 * np.count_nonzero(darkest)):
        return 255, 255, 255
    colours = sample[candidates]
    bins = (colours // 8).astype(np.int32) @ np.array([1024, 32, 1], np.int32)
    red, green, blue = np.median(colours[bins == np.bincount(bins).argmax()], axis=0).astype(int).tolist()
    return red, green, blue


def tissue_mask(thumbnail: np.ndarray, glass: Colour, min_stain: float, drop_ink: bool) -> np.ndarray:
    """1 on tissue, else 0."""
    transmitted = np.maximum(np.arange(256), 1)[:, None] / np.array(glass)
    density = cv2.LUT(thumbnail, _table(-np.log(transmitted) * _DENSITY_SCALE))
    least = _darkest(density)
    threshold = cv2.LUT(least, _table(min_stain * _DENSITY_SCALE + _CONTRAST_PER_DENSITY * np.arange(256)))
    mask = ((_brightest(density) - least > threshold) & (_brightest(thumbnail) > _BLACK)).view(np.uint8)
    # Closing joins the lace of fat and loose stroma.
    mask = cv2.morphologyEx(cv2.medianBlur(mask, 3), cv2.MORPH_CLOSE, _SQUARE)
    if drop_ink:
        hsv = cv2.cvtColor(cv2.LUT(thumbnail, _table(transmitted * 255)), cv2.COLOR_RGB2HSV)
        ink = np.bitwise_or.reduce([cv2.inRange(hsv, np.array(low), np.array(high)) for low, high in _INKS])
        mask[cv2.dilate(cv2.medianBlur(ink, 3), _SQUARE, iterations=2) > 0] = 0
    return mask


def _table(values: np.ndarray) -> np.ndarray:
    return np.rint(values).clip(0, 255).astype(np.uint8).reshape(256, 1, -1)


def _darkest(image: np.ndarray) -> np.ndarray:
    red, green, blue = cv2.split(image)
    return np.minimum(np.minimum(red, green), blue)


def _brightest(image: np.ndarray) -> np.ndarray:
    red, green, blue = cv2.split(image)
    return np.maximum(np.maximum(red, green), blue)
