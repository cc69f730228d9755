"""Corrections of stain and illumination, on batches of N × H × W × 3 uint8 patches."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from PIL import Image

from datamodules.errors import UserError
from datamodules.slides.patches import Colour

# Typical red cells, fibrin and platelets under Martius Scarlet Blue.
MSB_COLOURS = ((218, 170, 33), (233, 118, 148), (210, 146, 198))


def convert(patches: np.ndarray, code: int) -> np.ndarray:
    return cv2.cvtColor(patches.reshape(-1, *patches.shape[2:]), code).reshape(patches.shape)


def white_balance(patches: np.ndarray, glass: Colour) -> np.ndarray:
    """Divides out the light that empty glass lets through. What a patch holds has no say in it."""
    table = np.rint(np.arange(256)[:, None, None] * 255 / np.array(glass)).clip(0, 255).astype(np.uint8)
    return cv2.LUT(patches.reshape(-1, *patches.shape[2:]), table).reshape(patches.shape)


def lab_statistics(pixels: np.ndarray) -> list[float]:
    """The three means and the three deviations of an RGB image in OpenCV's 8-bit Lab."""
    return np.ravel(cv2.meanStdDev(cv2.cvtColor(pixels, cv2.COLOR_RGB2LAB))).tolist()


def reinhard(patches: np.ndarray, statistics: list[float]) -> np.ndarray:
    """Gives each patch the reference's Lab means and deviations (Reinhard et al. 2001)."""
    lab = convert(patches, cv2.COLOR_RGB2LAB)
    for patch in lab:
        mean, deviation = (values.ravel() for values in cv2.meanStdDev(patch))
        scale = statistics[3:] / np.maximum(deviation, 1e-3)
        patch[:] = cv2.transform(patch, np.column_stack([np.diag(scale), statistics[:3] - scale * mean]))
    return convert(lab, cv2.COLOR_LAB2RGB)


@dataclass
class Stain:
    """A correction of colour.

    Args:
        method: `glass` removes the tint and dimness of the slide's own glass. `reinhard` moves each patch to the
            reference's colours, which also erases differences in colour that are real.
        reference: For `reinhard`: a picture of typical tissue, or its six Lab statistics. Left out: equal parts of
            the three colours of a clot in Martius Scarlet Blue.
    """

    method: Literal["glass", "reinhard"] = "glass"
    reference: list[float] | str | None = None

    @cached_property
    def statistics(self) -> list[float]:
        if self.reference is None:
            return lab_statistics(np.array([MSB_COLOURS], np.uint8))
        if isinstance(self.reference, str):
            with Image.open(Path(self.reference).expanduser()) as picture:
                return lab_statistics(np.asarray(picture.convert("RGB")))
        if len(self.reference) != 6:
            raise UserError("A stain reference is a picture, or three Lab means and three deviations.")
        return self.reference

    def settings(self) -> dict:
        """Arguments for an equal correction that needs no file."""
        reference = [round(value, 4) for value in self.statistics] if self.method == "reinhard" else None
        return {"method": self.method, "reference": reference}

    def __call__(self, patches: np.ndarray, glass: Colour) -> np.ndarray:
        return white_balance(patches, glass) if self.method == "glass" else reinhard(patches, self.statistics)
