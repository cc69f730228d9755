"""AUROC for many resamples of the patients at once. Where a class is missing it is NaN, never 0."""

from collections.abc import Iterator

import numpy as np

_RESAMPLES_AT_ONCE = 100


def auroc_of_counts(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """From the count of each class at each distinct score, rising along the last axis. Ties count half."""
    below = negatives.cumsum(-1) - negatives / 2
    with np.errstate(invalid="ignore"):
        return (positives * below).sum(-1) / (positives.sum(-1) * negatives.sum(-1))


def auroc(scores: np.ndarray, truth: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """One AUROC, or one for each row of `weights` (resamples × cases)."""
    order = np.argsort(scores)
    starts = np.unique(scores[order], return_index=True)[1]
    weights = np.ones(len(scores)) if weights is None else weights[..., order]
    positives = np.add.reduceat(weights * truth[order], starts, axis=-1)
    return auroc_of_counts(positives, np.add.reduceat(weights, starts, axis=-1) - positives)


def resamples(patients: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Blocks of bootstrap weights, resamples × cases. The cases of a patient are drawn together."""
    names, patient = np.unique(patients, return_inverse=True)
    rng = np.random.default_rng(0)
    for done in range(0, count, _RESAMPLES_AT_ONCE):
        draws = rng.multinomial(len(names), np.full(len(names), 1 / len(names)), min(_RESAMPLES_AT_ONCE, count - done))
        yield draws[:, patient].astype(np.float64)


def interval(values: np.ndarray) -> list[float] | None:
    """The central 95% of the resamples in which the value is defined."""
    defined = values[~np.isnan(values)]
    return np.percentile(defined, [2.5, 97.5]).tolist() if len(defined) else None


def number(value: float | np.floating | np.ndarray) -> float | None:
    return None if np.isnan(value) else float(value)
