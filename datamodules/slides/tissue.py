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
# Red and orange markers have the colours of blood, so their shape and place must tell them.
_REDS = (((0, 150, 0), (18, 255, 255)), ((168, 150, 0), (180, 255, 255)))
_STROKE_LENGTH, _STROKE_ON_GLASS = 5, 0.5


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
        ink = _within(hsv, _INKS) | _strokes(_within(hsv, _REDS), mask)
        mask[cv2.dilate(ink, _SQUARE, iterations=2) > 0] = 0
    return mask


def _within(hsv: np.ndarray, boxes: tuple) -> np.ndarray:
    inside = np.bitwise_or.reduce([cv2.inRange(hsv, np.array(low), np.array(high)) for low, high in boxes])
    return cv2.medianBlur(inside, 3)


def _strokes(coloured: np.ndarray, stained: np.ndarray) -> np.ndarray:
    """The coloured regions that are many times as long as wide, and border mostly on glass."""
    strokes = np.zeros_like(coloured)
    if not coloured.any():
        return strokes
    _, regions, boxes, _ = cv2.connectedComponentsWithStats(coloured)
    for number, (left, top, width, height, area) in enumerate(boxes.tolist()[1:], 1):
        window = slice(max(0, top - 4), top + height + 4), slice(max(0, left - 4), left + width + 4)
        region = (regions[window] == number).view(np.uint8)
        thickness = 2 * cv2.distanceTransform(region, cv2.DIST_L2, 3).max().item()
        if area > _STROKE_LENGTH * thickness**2:
            # The first pixels beyond a stroke still have some of its colour.
            rim = cv2.dilate(region, _SQUARE, iterations=4) > cv2.dilate(region, _SQUARE, iterations=2)
            if rim.any() and 1 - stained[window][rim].mean() > _STROKE_ON_GLASS:
                strokes[window] |= region
    return strokes


def _table(values: np.ndarray) -> np.ndarray:
    return np.rint(values).clip(0, 255).astype(np.uint8).reshape(256, 1, -1)


def _darkest(image: np.ndarray) -> np.ndarray:
    red, green, blue = cv2.split(image)
    return np.minimum(np.minimum(red, green), blue)


def _brightest(image: np.ndarray) -> np.ndarray:
    red, green, blue = cv2.split(image)
    return np.maximum(np.maximum(red, green), blue)
