"""Clots in the colours of Martius Scarlet Blue, with a known composition."""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
import tifffile

from datamodules.slides.stain import MSB_COLOURS
from datamodules.synthetic.painting import Painted, blob, filled, mottling, write_outlines

GLASS, RED_CELLS, FIBRIN, PLATELETS = range(4)
_TINTS = ((245, 245, 245), (196, 209, 197), (233, 214, 252), (225, 232, 245))


@dataclass
class Look:
    """How one center's slides come out."""

    hue_shift: float = 0.0
    """Degrees."""
    brightness: float = 1.0
    glass: tuple[int, int, int] = _TINTS[0]


def paint_clot(parts: np.ndarray, look: Look, rng: np.random.Generator) -> np.ndarray:
    """A picture of a square map of GLASS, RED_CELLS, FIBRIN and PLATELETS."""
    side = len(parts)
    palette = cv2.cvtColor(np.array([[(255, 255, 255), *MSB_COLOURS]], np.float32) / 255, cv2.COLOR_RGB2HSV)[0]
    hsv, stained = palette[parts], parts != GLASS
    hsv[..., 0] = (hsv[..., 0] + look.hue_shift + 2 * mottling(side, 6, rng)) % 360
    hsv[..., 1] = (hsv[..., 1] * (1 + 0.12 * mottling(side, 4, rng))).clip(0, 1)
    hsv[..., 2] *= np.where(stained, look.brightness * (1 + 0.03 * mottling(side, 4, rng)), 1)
    return (
        np.rint(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB) * np.array(look.glass, np.float32)).clip(0, 255).astype(np.uint8)
    )


class SyntheticClots(Painted):
    """Single-level deflate slides from several centers, each with its own stain, glass and share of LAA.

    Args:
        root: Where the cohort is painted.
        count: The number of slides.
        centers: The number of centers.
        side: A slide's side in pixels.
        signal: With `red_cells`, the red cells of LAA clots are speckled. Specks on the rest of a clot come with either
            label. With `none`, a slide shows only its center.
        seed: Seeds the painting.
    """

    def __init__(
        self,
        root: str = "data/demo_clot",
        count: int = 64,
        centers: int = 4,
        side: int = 768,
        signal: Literal["red_cells", "none"] = "red_cells",
        seed: int = 0,
    ) -> None:
        super().__init__(root, positive="LAA")
        self.recipe = {"cohort": "clots", "count": count, "centers": centers, "side": side, "signal": signal}
        self.recipe["seed"] = seed

    def paint(self) -> list[dict[str, str]]:
        count, centers, side, seed = (self.recipe[key] for key in ("count", "centers", "side", "seed"))
        (self.root / "slides").mkdir(parents=True, exist_ok=True)
        rows = []
        for number in range(count):
            name, (turn, center) = f"clot_{number:03}", divmod(number, centers)
            rng, place = np.random.default_rng([seed, number]), center / max(1, centers - 1)
            look = Look(16 * place - 8, 0.72 + 0.28 * (center * 0.618 % 1), _TINTS[center % len(_TINTS)])
            share = 0.25 + 0.5 * place
            label = "LAA" if int((turn + 1) * share) > int(turn * share) else "CE"
            parts, islands = _lay_out(side, rng)
            image = paint_clot(parts, look, rng)
            shows_label = self.recipe["signal"] == "red_cells" and label == "LAA"
            speckled = ((parts == RED_CELLS) & shows_label) | ((parts > RED_CELLS) & (mottling(side, 96, rng) > 0.3))
            image[speckled & (mottling(side, 3, rng) > 1.3)] //= 2
            tifffile.imwrite(self.root / "slides" / f"{name}.tif", image, tile=(256, 256), compression="zlib")
            if shows_label:
                write_outlines(self.root / "annotations" / f"{name}.xml", [("LAA", island) for island in islands])
            shares = np.bincount(parts.ravel(), minlength=4) / np.count_nonzero(parts)
            rows.append(
                {"slide_id": name, "label": label, "patient_id": f"patient_{number:03}", "center": str(center + 1)}
                | {"true_red_cells": f"{shares[RED_CELLS]:.4f}", "true_fibrin": f"{shares[FIBRIN]:.4f}"}
            )
        return rows


def _lay_out(side: int, rng: np.random.Generator) -> tuple[np.ndarray, list[np.ndarray]]:
    """Fibrin and platelets, with two islands of red cells."""
    centre = np.full(2, side / 2)
    parts = np.where(mottling(side, 48, rng) > rng.uniform(0, 1), PLATELETS, FIBRIN)
    islands = [blob(centre + side * rng.uniform(-0.2, 0.2, 2), side * rng.uniform(0.06, 0.1), rng) for _ in range(2)]
    for island in islands:
        parts[filled(island, side)] = RED_CELLS
    return parts * filled(blob(centre, side * 0.42, rng), side), islands
