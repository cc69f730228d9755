"""Patch AUROC, pooled over slides, for tens of millions of patches."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules import Task
from mil_lightning.evaluation.auroc import auroc_of_counts, interval, number, resamples

_BINS = 512


def comparable(scores: np.ndarray, kind: str) -> np.ndarray:
    """Attention shrinks with the bag's size. As a multiple of an even share, it can be pooled over slides."""
    return scores * np.float32(len(scores)) if kind == "attention" else scores


def scored_classes(task: Task, outlined: Collection[str]) -> list[int]:
    """The outlined findings. If only the negative class is outlined, the model has it wrong, and that must show."""
    indices = [index for index, name in enumerate(task.classes) if name in outlined]
    return [index for index in indices if index in task.findings] or indices


@dataclass
class LabelledPatches:
    """One slide's scores, for each scored class as (those of true patches, those of other patches)."""

    patient: str
    by_class: dict[int, tuple[np.ndarray, np.ndarray]]

    @classmethod
    def of(cls, patient: str, scores: np.ndarray, kind: str, truth: np.ndarray, scored: list[int]) -> "LabelledPatches":
        scores = comparable(scores, kind)
        return cls(patient, {c: (scores[truth[:, c] == 1, c], scores[truth[:, c] == 0, c]) for c in scored})


def score_patches(slides: list[LabelledPatches], task: Task, resample_count: int) -> dict[str, Any]:
    """The AUROC is exact. Its interval resamples patients' histograms of the scores."""
    if not slides:
        return {"auroc": None, "auroc_ci": None}
    classes, aurocs, resampled = {}, [], []
    for finding in slides[0].by_class:
        pairs = [slide.by_class[finding] for slide in slides]
        positives, negatives = (np.concatenate(side) for side in zip(*pairs, strict=True))
        value, draws = np.nan, np.full(resample_count, np.nan)
        if len(positives) and len(negatives):
            positives.sort()
            negatives.sort()
            beaten = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))  # type: ignore[call-overload]
            value = beaten / 2 / len(positives) / len(negatives)
        if resample_count and not np.isnan(value):
            edges = np.unique(
                [side[np.linspace(0, len(side) - 1, _BINS // 2, dtype=int)] for side in (positives, negatives)]
            )
            hits, others = (_histograms(side, edges) for side in zip(*pairs, strict=True))
            blocks = resamples(np.array([slide.patient for slide in slides]), resample_count)
            draws = np.concatenate([auroc_of_counts(weights @ hits, weights @ others) for weights in blocks])
        aurocs.append(value)
        resampled.append(draws)
        counts = {"positive": len(positives), "negative": len(negatives)}
        classes[task.classes[finding]] = {"auroc": number(value), "auroc_ci": interval(draws), **counts}
    return {"auroc": number(np.mean(aurocs)), "auroc_ci": interval(np.mean(resampled, 0)), "classes": classes}


def _histograms(slides: tuple[np.ndarray, ...], edges: np.ndarray) -> np.ndarray:
    return np.array([np.bincount(np.searchsorted(edges, scores), minlength=len(edges)) for scores in slides], float)
