"""The colour scales of heatmaps. Cold patches are transparent, and hot ones have colours that no stain has."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mil_lightning.report.heatmaps import Heatmap, describe_value

_HOT = {0: (0, 150, 136, 0), 0.4: (20, 175, 110, 130), 0.7: (130, 215, 50, 215), 1: (255, 240, 0, 255)}
_SIGNED = {0: (0, 110, 230, 130), 0.5: (0, 170, 230, 0)} | {0.501 + 0.499 * at: rgba for at, rgba in _HOT.items()}
_COLD_PERCENTILE, _HOT_SLIDE = 5, 75
_LEAST_EVIDENCE = 2.0
"""A scale of evidence reaches at least this far to each side, so that faint evidence stays faint."""
_WIDEST_ATTENTION = 64.0
Ranges = Mapping[str, Sequence[float]]


def _table(stops: Mapping[float, tuple[int, ...]]) -> np.ndarray:
    channels = [np.interp(np.linspace(0, 1, 256), list(stops), each) for each in zip(*stops.values(), strict=True)]
    return np.rint(np.stack(channels, 1)).astype(np.uint8)


COLOURS = {"probability": _table(_HOT), "attention": _table(_HOT), "evidence": _table(_SIGNED)}
"""256 × RGBA for each kind of heatmap."""
TISSUE_PINK = (226, 180, 210)
"""A legend's colours lie on this, as a heatmap's do on tissue."""


class RangeFinder:
    """Finds the cold and the hot end of each heatmap over a run's slides."""

    def __init__(self) -> None:
        self._ends: dict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, heatmaps: Sequence[Heatmap]) -> None:
        for heatmap in heatmaps:
            self._ends[heatmap.title].append(_ends(heatmap))

    def ranges(self) -> dict[str, Sequence[float]]:
        """Some slides go beyond each end, so that one extreme patch does not leave all others pale."""
        sides = {title: np.transpose(ends) for title, ends in self._ends.items()}
        return {
            title: [float(np.percentile(cold, _COLD_PERCENTILE)), float(np.percentile(hot, _HOT_SLIDE))]
            for title, (cold, hot) in sides.items()
        }


def _ends(heatmap: Heatmap) -> np.ndarray:
    return np.percentile(heatmap.values, [_COLD_PERCENTILE, 100])


@dataclass
class ColourScale:
    """The values at the two ends of a scale and in its middle. Attention lies on a log scale between them."""

    kind: str
    stops: tuple[float, float, float]

    @classmethod
    def fit(cls, heatmap: Heatmap, ranges: Ranges) -> Self:
        """Attention gets its slide's own range. The other kinds get the run's, so that slides can be compared."""
        if heatmap.kind == "attention":
            low, high = _ends(heatmap).tolist()
            high = max(high, 1.01)
            low = min(max(low, 1 / _WIDEST_ATTENTION, min(1, high / _WIDEST_ATTENTION)), 0.99)
            return cls(heatmap.kind, (low, (low * high) ** 0.5, high))
        low, high = ranges.get(heatmap.title) or _ends(heatmap).tolist()
        if heatmap.kind == "evidence":
            return cls(heatmap.kind, (min(low, -_LEAST_EVIDENCE), 0, max(high, _LEAST_EVIDENCE)))
        # Some methods' probabilities all lie near one half. Low ones are never stretched until they look hot.
        low, high = (min(low, 0.5), max(high, 0.55)) if 0.25 < low < 0.55 else (0, 1)
        return cls(heatmap.kind, (low, (low + high) / 2, high))

    def levels(self, values: np.ndarray) -> np.ndarray:
        """Each value's row in the table of colours."""
        spaced = np.log if self.kind == "attention" else np.asarray
        return np.rint(np.interp(spaced(values.clip(self.stops[0])), spaced(self.stops), [0, 127.5, 255])).astype(
            np.uint8
        )

    def hidden(self, threshold: float) -> tuple[float | None, float]:
        """The values between which a threshold from 0 to 1 hides the patches. Evidence is hidden around 0."""
        low, _, high = self.stops
        if self.kind == "evidence":
            return threshold * low, threshold * high
        return None, low * (high / low) ** threshold if self.kind == "attention" else low + threshold * (high - low)

    def ticks(self) -> list[str]:
        """For the left end, the middle and the right end."""
        low, middle, high = (describe_value(value, self.kind) for value in self.stops)
        if self.kind == "evidence":
            return [f"{low} against", "0", f"for {high}"]
        return [low, f"{middle} an even share; not a probability" if self.kind == "attention" else middle, high]
