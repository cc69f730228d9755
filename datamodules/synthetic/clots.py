"""Clots in the colours of Martius Scarlet Blue, with a known composition."""

from dataclasses import dataclass
from typing import Annotated, Literal

import cv2
import numpy as np
import tifffile

from datamodules.ranges import Few, Range, Seed, Width
from datamodules.slides.stain import MSB_COLOURS
from datamodules.synthetic.painting import Painted, blob, filled, mottling, write_outlines

GLASS, RED_CELLS, FIBRIN, PLATELETS = range(4)
_TINTS = ((245, 245, 245), (196, 209, 197), (233, 214, 252), (225, 232, 245))
_SPOTS, _SPOTS_ON_RED_CELLS, _SPOT_RADIUS, _SPOT_SHADES = 3, 0.75, 16, (0.65, 0.85)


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
            label. With `spots`, a clot has many small islands of red cells, and an LAA clot a few faint spots, of which
            most lie on an island. With `none`, a slide shows only its center.
        seed: Seeds the painting.
    """

    def __init__(
        self,
        root: str = "data/demo_clot",
        count: Width = 64,
        centers: Few = 4,
        side: Annotated[int, Range(64, 16_384)] = 768,
        signal: Literal["red_cells", "spots", "none"] = "red_cells",
        seed: Seed = 0,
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
            signal = self.recipe["signal"]
            parts, islands = _lay_out(side, rng, many_islands=signal == "spots")
            image = paint_clot(parts, look, rng)
            shows_label = signal == "red_cells" and label == "LAA"
            speckled = ((parts == RED_CELLS) & shows_label) | ((parts > RED_CELLS) & (mottling(side, 96, rng) > 0.3))
            image[speckled & (mottling(side, 3, rng) > 1.3)] //= 2
            telling = islands if shows_label else []
            if signal == "spots" and label == "LAA":
                telling = _paint_spots(image, islands, rng)
            tifffile.imwrite(self.root / "slides" / f"{name}.tif", image, tile=(256, 256), compression="zlib")
            if telling:
                write_outlines(self.root / "annotations" / f"{name}.xml", [("LAA", outline) for outline in telling])
            shares = np.bincount(parts.ravel(), minlength=4) / np.count_nonzero(parts)
            rows.append(
                {"slide_id": name, "label": label, "patient_id": f"patient_{number:03}", "center": str(center + 1)}
                | {"true_red_cells": f"{shares[RED_CELLS]:.4f}", "true_fibrin": f"{shares[FIBRIN]:.4f}"}
            )
        return rows


def _lay_out(side: int, rng: np.random.Generator, many_islands: bool) -> tuple[np.ndarray, list[np.ndarray]]:
    """Fibrin and platelets, with two large islands of red cells or many small ones."""
    centre = np.full(2, side / 2)
    parts = np.where(mottling(side, 48, rng) > rng.uniform(0, 1), PLATELETS, FIBRIN)
    count, reach, radii = (12, 0.27, (0.015, 0.03)) if many_islands else (2, 0.2, (0.06, 0.1))
    islands = [
        blob(centre + side * rng.uniform(-reach, reach, 2), side * rng.uniform(*radii), rng) for _ in range(count)
    ]
    for island in islands:
        parts[filled(island, side)] = RED_CELLS
    return parts * filled(blob(centre, side * 0.42, rng), side), islands


def _paint_spots(image: np.ndarray, islands: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Stripes a few places of the clot, and returns their outlines."""
    side, spots = len(image), []
    stripes = np.arange(side)[:, None] % 4 < 2
    for island in islands[:_SPOTS]:
        place = island.mean(0) if rng.random() < _SPOTS_ON_RED_CELLS else side * rng.uniform(0.25, 0.75, 2)
        spots.append(blob(place, _SPOT_RADIUS, rng))
        striped = filled(spots[-1], side) & stripes
        image[striped] = image[striped] * rng.uniform(*_SPOT_SHADES)
    return spots
