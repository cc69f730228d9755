"""ROC and precision-recall curves, as the mean of each fold's own. The area under each is the run's figure."""

from collections.abc import Callable

import numpy as np

from datamodules import Task
from mil_lightning.evaluation.auroc import rows_of_each
from mil_lightning.evaluation.cases import Cases

Curve = tuple[np.ndarray, np.ndarray]
_STEPS = 1000


def _folds_with_both(truth: np.ndarray, folds: np.ndarray) -> list[np.ndarray]:
    return [rows for rows in rows_of_each(folds) if 0 < truth[rows].sum() < len(rows)]


def roc(scores: np.ndarray, truth: np.ndarray, folds: np.ndarray) -> Curve | None:
    """Sensitivity over 1 − specificity. A fold weighs as much as it has pairs."""
    from sklearn.metrics import roc_curve

    if not (parts := _folds_with_both(truth, folds)):
        return None
    rates = (np.arange(_STEPS) + 0.5) / _STEPS
    each = [np.interp(rates, *roc_curve(truth[rows], scores[rows])[:2]) for rows in parts]
    pairs = [truth[rows].sum() * (1 - truth[rows]).sum() for rows in parts]
    return np.r_[0, rates, 1], np.r_[0, np.average(each, 0, pairs), 1]


def precision_recall(scores: np.ndarray, truth: np.ndarray, folds: np.ndarray) -> Curve | None:
    """Precision over recall. A fold weighs as much as it has positive cases."""
    from sklearn.metrics import precision_recall_curve

    if not (parts := _folds_with_both(truth, folds)):
        return None
    recalls, each = (np.arange(_STEPS) + 0.5) / _STEPS, []
    for rows in parts:
        precision, recall, _ = precision_recall_curve(truth[rows], scores[rows])
        each.append(precision[::-1][np.searchsorted(recall[::-1], recalls)])
    return recalls, np.average(each, 0, [truth[rows].sum() for rows in parts])


def named_curves(curve: Callable[..., Curve | None], cases: Cases, task: Task) -> dict[str, Curve]:
    """For each scored class that has one."""
    return {name: line for name, *column in cases.columns(task) if (line := curve(*column, cases.folds))}


def prauc(scores: np.ndarray, truth: np.ndarray, folds: np.ndarray) -> float:
    from sklearn.metrics import average_precision_score

    if not (parts := _folds_with_both(truth, folds)):
        return np.nan
    each = [average_precision_score(truth[rows], scores[rows]) for rows in parts]
    return float(np.average(each, weights=[truth[rows].sum() for rows in parts]))
