"""The albumentations behind an augmentation. They are slow to import, and most runs need none."""

import os
from functools import cache
from typing import Any

import numpy as np

from datamodules.pixels.stain_jitter import jitter_stains

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # else importing it goes online

import albumentations


class StainJitter(albumentations.ImageOnlyTransform):
    """`jitter_stains` as a step of a pipeline."""

    def __init__(self, strength: float) -> None:
        super().__init__(p=1.0)
        self.strength = strength

    def apply(self, img: np.ndarray, *args: Any, **params: Any) -> np.ndarray:
        return jitter_stains(img, self.strength, self.random_generator)


@cache
def compose(flips: bool, colour: float, stain: float) -> albumentations.Compose:
    transforms: list[Any] = []
    if stain:
        transforms.append(StainJitter(stain))
    if colour:
        transforms.append(albumentations.ColorJitter(colour, colour, colour, colour / 4, p=0.5))
    if flips:
        transforms.append(albumentations.SquareSymmetry(p=1.0))
    return albumentations.Compose(transforms)
