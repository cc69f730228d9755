"""Random views of a patch for self-supervised learning, as bytes.

These are the steps of lightly's transforms, under its names. With OpenCV they take a fraction of the time of PIL.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from datamodules.declared import check_fields
from datamodules.pixels.stain_jitter import jitter_stains
from datamodules.ranges import NotNegative, Share

_LOG_ASPECT = math.log(4 / 3)
_LUMA = np.array([0.299, 0.587, 0.114])
_LEVELS = np.arange(256)
_SOLARIZED = np.minimum(_LEVELS, 255 - _LEVELS).astype(np.uint8)


@dataclass(frozen=True)
class View:
    """One kind of view. The defaults are SimCLR's, but that tissue has no up or down.

    Args:
        size: Its side in pixels.
        scale: The least and the largest share of the patch's area that it shows.
        hf_prob: The chance of a flip from left to right.
        vf_prob: The chance of a flip from top to bottom.
        rr_prob: The chance of a turn.
        rr_degrees: The largest angle of a turn, or a range. Left out, it is a quarter turn.
        stain: The largest relative change in the amount of each stain.
        cj_prob: The chance of a change of colour.
        cj_strength: Multiplies the next four.
        cj_bright: The largest relative change of brightness.
        cj_contrast: The same of contrast.
        cj_sat: The same of saturation.
        cj_hue: The largest change of hue, in whole circles.
        random_gray_scale: The chance of losing all colour.
        gaussian_blur: The chance of a blur.
        sigmas: The range of its width in pixels.
        solarization_prob: The chance that the bright half of the levels is inverted.
    """

    size: int
    scale: tuple[Share, Share] = (0.08, 1.0)
    hf_prob: Share = 0.5
    vf_prob: Share = 0.5
    rr_prob: Share = 0.5
    rr_degrees: float | tuple[float, float] | None = None
    stain: Share = 0.0
    cj_prob: Share = 0.8
    cj_strength: NotNegative = 1.0
    cj_bright: NotNegative = 0.8
    cj_contrast: NotNegative = 0.8
    cj_sat: NotNegative = 0.8
    cj_hue: NotNegative = 0.2
    random_gray_scale: Share = 0.2
    gaussian_blur: Share = 0.5
    sigmas: tuple[NotNegative, NotNegative] = (0.1, 2.0)
    solarization_prob: Share = 0.0

    def __post_init__(self) -> None:
        check_fields("model.views", self)

    def __call__(self, patch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        image = self._turned(self._cropped(patch, rng), rng)
        if self.stain:
            image = jitter_stains(image, self.stain, rng)
        if rng.random() < self.cj_prob:
            image = self._recoloured(image, rng)
        if rng.random() < self.random_gray_scale:
            image = _saturated(image, 0)
        if rng.random() < self.gaussian_blur:
            image = cv2.GaussianBlur(image, (0, 0), max(rng.uniform(*self.sigmas), 0.01))
        return cv2.LUT(image, _SOLARIZED) if rng.random() < self.solarization_prob else image

    def _cropped(self, patch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        side = len(patch)
        for _ in range(10):
            area, aspect = side**2 * rng.uniform(*self.scale), math.exp(rng.uniform(-_LOG_ASPECT, _LOG_ASPECT))
            width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < width <= side and 0 < height <= side:
                top, left = rng.integers(side - height + 1), rng.integers(side - width + 1)
                patch = patch[top : top + height, left : left + width]
                break
        # A linear step to less than half the size would pass over pixels.
        mode = cv2.INTER_AREA if max(patch.shape) > 2 * self.size else cv2.INTER_LINEAR
        return cv2.resize(patch, (self.size, self.size), interpolation=mode)

    def _turned(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        for axis, chance in ((1, self.hf_prob), (0, self.vf_prob)):
            image = cv2.flip(image, axis) if rng.random() < chance else image
        if rng.random() >= self.rr_prob:
            return image
        if (degrees := self.rr_degrees) is None:
            return cv2.rotate(image, cv2.ROTATE_90_COUNTERCLOCKWISE)
        angle = rng.uniform(-degrees, degrees) if isinstance(degrees, int | float) else rng.uniform(*degrees)
        return cv2.warpAffine(image, cv2.getRotationMatrix2D([(self.size - 1) / 2] * 2, angle, 1), image.shape[:2])

    def _recoloured(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        changes = [_brightened, _contrasted, _saturated, _with_hue_turned]
        reaches = [self.cj_bright, self.cj_contrast, self.cj_sat, self.cj_hue]
        for number in rng.permutation(len(changes)):
            if reach := self.cj_strength * reaches[number]:
                image = changes[number](image, rng.uniform(max(0, 1 - reach), 1 + reach))
        return image


def _brightened(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.convertScaleAbs(image, alpha=factor)


def _contrasted(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.addWeighted(image, factor, image, 0, (1 - factor) * float(_LUMA @ cv2.mean(image)[:3]))


def _saturated(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.transform(image, factor * np.eye(3) + (1 - factor) * _LUMA)


def _with_hue_turned(image: np.ndarray, circles: float) -> np.ndarray:
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 0] += round(256 * circles) % 256
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)
