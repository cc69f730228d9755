"""The metrics of a set of slides or patients."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from datamodules import Task
from datamodules.ranges import Positive, Range
from mil_lightning.evaluation.auroc import auroc, number, resamples, rows_of_each
from mil_lightning.evaluation.cases import Cases
from mil_lightning.evaluation.curves import prauc
from mil_lightning.evaluation.intervals import Estimate, count_cases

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
    resamples: Annotated[int, Range(0, 1_000_000)] = 2000
    froc_mpp: Positive | None = None


def class_aurocs(cases: Cases, task: Task, weights: np.ndarray | None = None) -> np.ndarray:
    """Each scored class against the rest, along the first axis."""
    return np.array([auroc(cases.probabilities[:, c], cases.truth[:, c], weights, cases.folds) for c in task.scored])


def class_estimates(cases: Cases, task: Task, resample_count: int) -> list[Estimate]:
    blocks = [class_aurocs(cases, task, weights) for weights in resamples(cases.patients, resample_count)]
    resampled = np.hstack([np.empty((len(task.scored), 0)), *blocks])
    return [
        Estimate(value, draws, [count_cases(truth, 1 - truth, cases.patients, cases.folds)])
        for value, draws, truth in zip(class_aurocs(cases, task), resampled, cases.truth.T[task.scored], strict=True)
    ]


def rank(cases: Cases, task: Task, resample_count: int) -> dict[str, Any]:
    """The metrics that rest on the order of the scores. They compare only cases of one fold."""
    estimates, columns = class_estimates(cases, task, resample_count), cases.columns(task)
    classes = {
        name: {
            "auroc": estimate.value,
            "pooled_auroc": auroc(scores, truth),
            "prauc": prauc(scores, truth, cases.folds),
        }
        for (name, scores, truth), estimate in zip(columns, estimates, strict=True)
    }
    left_out = {
        name: idle
        for name, _, truth in columns
        if (idle := [str(cases.folds[rows[0]]) for rows in rows_of_each(cases.folds) if not np.ptp(truth[rows])])
    }
    return _numbers(_means(classes)) | {
        "auroc_ci": Estimate.mean(estimates).interval(),
        "one_class_folds": left_out,
        "classes": {
            name: _numbers(values) | {"auroc_ci": estimate.interval()}
            for (name, values), estimate in zip(classes.items(), estimates, strict=True)
        },
    }


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {name: number(value) for name, value in values.items()}


def _means(classes: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {key: np.mean([each[key] for each in classes.values()]) for key in next(iter(classes.values()))}


def log_losses(cases: Cases, task: Task) -> np.ndarray:
    likelihood = np.where(cases.truth == 1, cases.probabilities, 1 - cases.probabilities)
    losses = -np.log(likelihood.clip(_SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY))
    return losses.mean(1) if task.kind == "multilabel" else (losses * cases.truth).sum(1)


def score(cases: Cases, task: Task, resample_count: int) -> dict[str, Any]:
    """Averages are over the scored classes, and undefined if one of them is missing."""
    if not len(cases):
        return {"n": 0, "auroc": None, "auroc_ci": None}
    ranking, called = rank(cases, task, resample_count), cases.decisions(task)
    classes = {
        task.classes[c]: _one_class(cases.probabilities[:, c], cases.truth[:, c], called[:, c]) for c in task.scored
    }
    means = _means(classes)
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
    if task.ranks:
        means["quadratic_kappa"] = _quadratic_kappa(confusion[np.ix_(task.ranks, task.ranks)])
    return {
        "n": len(cases),
        "counts": dict(zip(task.classes, cases.truth.sum(0).astype(int).tolist(), strict=True)),
        **ranking,
        **_numbers(means),
        "confusion": None if task.kind == "multilabel" else confusion.tolist(),
        "classes": {name: ranking["classes"][name] | _numbers(values) for name, values in classes.items()},
    }


def calibration(probabilities: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each occupied tenth of the probability scale: its cases, their mean probability and their positive share."""
    bins = np.minimum(probabilities * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    counts, predicted, observed = (np.bincount(bins, weights) for weights in (None, probabilities, truth))
    used = counts > 0
    return counts[used], predicted[used] / counts[used], observed[used] / counts[used]


def _one_class(probabilities: np.ndarray, truth: np.ndarray, called: np.ndarray) -> dict[str, Any]:
    counts, predicted, observed = calibration(probabilities, truth)
    return {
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
