"""Predictions as arrays: one row per slide or per patient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import compress

import numpy as np
from scipy.special import logit

from datamodules import Slide, Task

# In logits: a threshold this far from 0.5 must call one more case of the rarer class right.
THRESHOLD_REACH = 0.5


@dataclass
class Cases:
    patients: np.ndarray
    centers: np.ndarray
    folds: np.ndarray
    truth: np.ndarray
    """Cases × classes, 0 or 1."""
    probabilities: np.ndarray
    thresholds: np.ndarray
    """Cases × classes: those of the case's fold, chosen on its validation slides."""

    @classmethod
    def of(
        cls, slides: Sequence[Slide], probabilities: Mapping[str, Sequence[float]], task: Task, fold: str
    ) -> "Cases":
        return cls(
            np.array([slide.patient_id for slide in slides]),
            np.array([slide.center for slide in slides]),
            np.full(len(slides), fold),
            np.array([task.target(slide.labels) for slide in slides], np.float64),
            np.array([probabilities[slide.slide_id] for slide in slides], np.float64),
            np.full((len(slides), len(task.classes)), 0.5),
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Cases"]) -> "Cases":
        return cls(*(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(cls)))

    def __len__(self) -> int:
        return len(self.patients)

    def __getitem__(self, rows: np.ndarray) -> "Cases":
        return Cases(*(getattr(self, column.name)[rows] for column in fields(self)))

    def columns(self, task: Task) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """Each scored class's name, probabilities and truth."""
        return [(task.classes[c], self.probabilities[:, c], self.truth[:, c]) for c in task.scored]

    def by_patient(self, task: Task, pooling: str) -> "Cases":
        """A patient has each finding that any slide has. One with two exclusive findings is left out.

        Of two classes without a negative one, the finding is the class that is reported as positive. A patient
        whom several folds' models tested has a row for each.
        """
        if not len(self):
            return self
        ordered = self[np.lexsort((self.folds, self.patients))]
        keys = np.stack([ordered.patients, ordered.folds])
        starts = np.flatnonzero(np.r_[True, (keys[:, 1:] != keys[:, :-1]).any(0)])
        counts = np.diff(starts, append=len(ordered))
        patients = ordered[starts]
        patients.truth = np.maximum.reduceat(ordered.truth, starts)
        patients.thresholds = np.add.reduceat(ordered.thresholds, starts) / counts[:, None]
        if pooling == "mean":
            patients.probabilities = np.add.reduceat(ordered.probabilities, starts) / counts[:, None]
        else:
            patients.probabilities = np.maximum.reduceat(ordered.probabilities, starts)
        if task.kind == "multilabel":
            return patients
        if task.kind == "binary" and task.negative is None:
            task = task.with_negative(task.classes[0])
        if task.negative is not None:
            negative = task.classes.index(task.negative)
            patients.truth[:, negative] = 1 - patients.truth[:, task.findings].max(1)
            if pooling == "max":
                patients.probabilities[:, negative] = np.minimum.reduceat(ordered.probabilities[:, negative], starts)
        patients.probabilities /= patients.probabilities.sum(1, keepdims=True)
        return patients[patients.truth.sum(1) == 1]

    def decisions(self, task: Task) -> np.ndarray:
        """Cases × classes, true for each class that is called."""
        if task.kind == "multiclass":
            return np.eye(len(task.classes), dtype=bool)[self.probabilities.argmax(1)]
        called = self.probabilities >= self.thresholds
        return called if task.kind == "multilabel" else np.stack([~called[:, 1], called[:, 1]], 1)

    def calls(self, task: Task) -> list[str]:
        return ["|".join(compress(task.classes, called)) or "none" for called in self.decisions(task)]

    def best_thresholds(self, reach: float = THRESHOLD_REACH) -> np.ndarray:
        """Per class, the cut with the highest sensitivity plus specificity, less a price for leaving 0.5.

        The price is counted in cases. So a few cases leave the threshold near 0.5, and many decide it alone.
        """
        best = []
        for scores, truth in zip(self.probabilities.T, self.truth.T.astype(bool), strict=True):
            distinct = np.unique(scores)
            cuts = np.append((distinct[1:] + distinct[:-1]) / 2, 0.5)
            missed, cleared = (np.searchsorted(np.sort(scores[rows]), cuts) for rows in (truth, ~truth))
            gain = (cleared * truth.sum() - missed * (~truth).sum()) / max(truth.sum(), (~truth).sum(), 1)
            best.append(cuts[np.argmax(gain - (logit(cuts) / reach) ** 2)])
        return np.array(best)
