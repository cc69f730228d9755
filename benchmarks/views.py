"""DINO's eight views of a patch on one core, beside lightly's transform."""

from pathlib import Path

import cv2
import numpy as np
from common import alternate, row, timed, tissue_image
from lightly.transforms import DINOTransform
from PIL import Image

from datamodules.threads import torch_threads
from mil_lightning.pretraining import Dino

PATCHES = 100


def views(source: Path | None) -> None:
    patch, rng = tissue_image(source, glass=False)[:256, :256].copy(), np.random.default_rng(0)
    kinds, transform = Dino().views, DINOTransform(vf_prob=0.5, rr_prob=0.5)
    makers = {"ours": lambda: [view(patch, rng) for view in kinds], "theirs": lambda: transform(Image.fromarray(patch))}
    cv2.setNumThreads(0)
    with torch_threads(1):
        ms = alternate(
            {
                name: lambda make=make: 1000 * timed(lambda: [make() for _ in range(PATCHES)]) / PATCHES
                for name, make in makers.items()
            }
        )
    cv2.setNumThreads(-1)
    row("DINO's views", "lightly's transform", ms["ours"], ms["theirs"], "ms a patch")
    sizes = (sum(view.nbytes for view in make()) / 1e6 for make in makers.values())
    row("DINO's views, their size", "lightly's transform", *sizes, "MB a patch")
