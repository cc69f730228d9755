"""The metrics of a set of slides or patients."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from datamodules import Task
from mil_lightning.evaluation.auroc import auroc, interval, number, resamples
from mil_lightning.evaluation.cases import Cases

_CALIBRATION_BINS = 10
_SMALLEST_PROBABILITY = 1e-15


@dataclass
class Evaluation:
    """How predictions are scored.

    Args:
        patient_pooling: How a patient's probability follows from those of the slides.
        resamples: Bootstrap resamples of the patients behind each 95% interval.
        froc_mpp: The slides' mpp as the FROC assumes it. CAMELYON16's own script takes 0.243 for all.
    """

    patient_pooling: Literal["mean", "max"] = "mean"
    resamples: int = 2000
    froc_mpp: float | None = None


def class_aurocs(cases: Cases, task: Task, weights: np.ndarray | None = None) -> np.ndarray:
    """Each scored class against the rest, along the first axis."""
    return np.array([auroc(cases.probabilities[:, c], cases.truth[:, c], weights) for c in task.scored])


def log_losses(cases: Cases, task: Task) -> np.ndarray:
    likelihood = np.where(cases.truth == 1, cases.probabilities, 1 - cases.probabilities)
    losses = -np.log(likelihood.clip(_SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY))
    return losses.mean(1) if task.kind == "multilabel" else (losses * cases.truth).sum(1)


def score(cases: Cases, task: Task, resample_count: int) -> dict[str, Any]:
    """Averages are over the scored classes, and undefined if one of them is missing."""
    if not len(cases):
        return {"n": 0, "auroc": None, "auroc_ci": None}
    aurocs, called = class_aurocs(cases, task), cases.decisions(task)
    blocks = [class_aurocs(cases, task, weights) for weights in resamples(cases.patients, resample_count)]
    resampled = np.hstack([np.empty((len(aurocs), 0)), *blocks])
    classes = {
        task.classes[c]: {
            "auroc": aurocs[row],
            **_one_class(cases.probabilities[:, c], cases.truth[:, c], called[:, c]),
        }
        for row, c in enumerate(task.scored)
    }
    means = {name: np.mean([values[name] for values in classes.values()]) for name in next(iter(classes.values()))}
    losses = log_losses(cases, task)
    means["log_loss"] = losses.mean()
    if task.kind == "multilabel":
        means["balanced_accuracy"] = (means["sensitivity"] + means["specificity"]) / 2
    else:
        members = cases.truth.T.astype(bool)
        means["accuracy"] = called[members.T].mean()
        means["balanced_accuracy"] = np.mean([_mean(called[rows, c]) for c, rows in enumerate(members)])
        means["weighted_log_loss"] = np.mean([_mean(losses[rows]) for rows in members])
    confusion = (cases.truth.T @ called).astype(int)
    if task.kind == "multiclass" and all(re.fullmatch(r"\D*\d+", name) for name in task.classes):
        means["quadratic_kappa"] = _quadratic_kappa(confusion)
    return {
        "n": len(cases),
        "counts": dict(zip(task.classes, cases.truth.sum(0).astype(int).tolist(), strict=True)),
        **{name: number(value) for name, value in means.items()},
        "auroc_ci": interval(resampled.mean(0)),
        "confusion": None if task.kind == "multilabel" else confusion.tolist(),
        "classes": {
            name: {key: number(value) for key, value in values.items()} | {"auroc_ci": interval(row)}
            for (name, values), row in zip(classes.items(), resampled, strict=True)
        },
    }


def calibration(probabilities: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each occupied tenth of the probability scale: its cases, their mean probability and their positive share."""
    bins = np.minimum(probabilities * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    counts, predicted, observed = (np.bincount(bins, weights) for weights in (None, probabilities, truth))
    used = counts > 0
    return counts[used], predicted[used] / counts[used], observed[used] / counts[used]


def _one_class(probabilities: np.ndarray, truth: np.ndarray, called: np.ndarray) -> dict[str, Any]:
    from sklearn.metrics import average_precision_score

    counts, predicted, observed = calibration(probabilities, truth)
    return {
        "prauc": average_precision_score(truth, probabilities) if 0 < truth.sum() < len(truth) else np.nan,
        "sensitivity": _mean(called[truth == 1]),
        "specificity": _mean(~called[truth == 0]),
        "brier": np.mean((probabilities - truth) ** 2),
        "calibration_error": np.average(abs(predicted - observed), weights=counts),
    }


def _quadratic_kappa(confusion: np.ndarray) -> float:
    distance = np.subtract(*np.indices(confusion.shape)) ** 2
    by_chance = (np.outer(confusion.sum(1), confusion.sum(0)) * distance).sum() / confusion.sum()
    return 1 - (confusion * distance).sum() / by_chance if by_chance else np.nan


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else np.nan
