"""The tasks whose labels are classes."""

import re
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional.classification import binary_auroc

from datamodules.errors import listing
from datamodules.tasks.names import means_negative
from datamodules.tasks.task import Headline, Labels, Task, pooled

_NUMBER = re.compile(r"[-+−]?[0-9]+")
_SMALLEST_PROBABILITY = 1e-15


class Classification(Task):
    """A probability for each class. Arrays are cases × classes."""

    headline = Headline("auroc", "AUROC")
    has_classes = True

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        return cls(tuple(saved["classes"]), saved["negative"])

    def target(self, labels: Labels) -> np.ndarray:
        """1 for each class that the slide has, else 0."""
        return np.array([name in labels for name in self.classes], np.float32)

    def sheet_settings(self) -> dict[str, Any]:
        return {"outcome": "classes"}

    def label_of(self, truth: np.ndarray) -> str:
        return "|".join(sorted(compress(self.classes, truth))) or "none"

    def sides(self, labels: Sequence[Labels]) -> dict[str, np.ndarray]:
        """The classes in the order in which the slides bring them, so that their names play no part."""
        marks = {name: np.array([name in label for label in labels]) for name in self.classes}
        return dict(sorted(marks.items(), key=lambda item: (~item[1]).tolist()))

    def presence(self, target: Tensor) -> Tensor:
        return self.of_findings(target)

    def patch_scores(self, logits: Tensor) -> Tensor:
        return self.predictions(logits)

    def finding_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        present = self.presence(target).expand_as(logits)
        return F.binary_cross_entropy_with_logits(logits, present, reduction="none").mean(-1)

    def finding_scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    @abstractmethod
    def case_losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The log loss of each case, from its probabilities."""

    def strata(self, labels: Sequence[Labels]) -> list[Hashable]:
        return [tuple(name.casefold() for name in label) for label in labels]

    def lacking(self, labels: Sequence[Labels]) -> str | None:
        absent = [name for name in self.classes if not any(name in label for label in labels)]
        return f"slide of class {listing(absent)}" if absent else None

    def for_training(self, labels: Iterable[Labels]) -> Self:
        """Puts the negative class first, and the others as the training slides bring them.

        A network's first weights depend on the order of its classes, so renaming them would otherwise change the model.
        """
        if self.output_order:
            return self
        return self.reordered(sorted(self.sides(list(labels)), key=lambda name: name != self.negative))

    def reordered(self, classes: Sequence[str]) -> Self:
        return replace(self, classes=tuple(classes), output_order=self.reported)

    def trained_with(self) -> dict[str, Any]:
        return {"classes": self.classes, "negative": self.negative}

    def as_trained(self, trained_with: Mapping[str, Any]) -> Self:
        return self.with_negative(trained_with["negative"]).reordered(trained_with["classes"])

    def headline_scores(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        scores = []
        for index in self.scored:
            probabilities, truth = torch.tensor(predictions[:, index]), torch.tensor(targets[:, index]).long()
            # torchmetrics would give 0 where one of the two sides is absent.
            scores.append(binary_auroc(probabilities, truth).item() if 0 < truth.sum() < len(truth) else np.nan)
        return np.array(scores)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"positive": self.positive}

    @property
    def scored(self) -> list[int]:
        """The classes that slide metrics average over."""
        return list(range(len(self.classes)))

    @property
    def ranks(self) -> list[int] | None:
        """The indices of the classes from lowest to highest, if they have an order."""
        return None

    @abstractmethod
    def decisions(self, probabilities: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """True for each class that is called."""

    def mistakes(self, probabilities: np.ndarray, thresholds: np.ndarray, truth: np.ndarray) -> list[str]:
        pairs = zip(self.decisions(probabilities, thresholds), truth.astype(bool), strict=True)
        return [self._mistake(called, true) if (called != true).any() else "" for called, true in pairs]

    def _mistake(self, called: np.ndarray, true: np.ndarray) -> str:
        return f"{self.label_of(true)} called {self.label_of(called)}"

    def errors(self, probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return abs(probabilities - truth).max(1)

    @property
    def prediction_title(self) -> str:
        return f"p({self.positive})" if self.positive else "Highest p"

    def shown_prediction(self, probabilities: np.ndarray) -> float:
        return float(probabilities.max())

    def calls(self, probabilities: np.ndarray, thresholds: np.ndarray) -> list[str | float]:
        called = self.decisions(probabilities, thresholds)
        return ["|".join(compress(self.classes, row)) or "none" for row in called]

    def columns(self, probabilities: np.ndarray) -> dict[str, list[float]]:
        return dict(zip((f"p_{name}" for name in self.classes), probabilities.T.tolist(), strict=True))

    def _spelled(self, labels: Labels) -> tuple[str, ...]:
        spellings = {name.casefold(): name for name in self.classes}
        return tuple(spellings.get(name.casefold(), name) for name in labels)


class OneOfSeveral(Classification):
    """Each slide has exactly one class."""

    exclusive = True

    def losses(self, logits: Tensor, target: Tensor) -> Tensor:
        return -(logits.log_softmax(-1) * target).sum(-1)

    def predictions(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def patch_evidence(self, logits: Tensor) -> Tensor:
        """Each class's log odds against all others."""
        own = torch.eye(len(self.classes), dtype=torch.bool, device=logits.device)
        return logits - logits[..., None, :].masked_fill(own, -torch.inf).logsumexp(-1)

    def case_losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (_log_losses(predictions, targets) * targets).sum(1)

    def known_labels(self, labels: Labels) -> tuple[str, ...] | None:
        spelled = self._spelled(labels)
        return spelled if len(spelled) <= 1 and set(spelled) <= set(self.classes) else None

    def pool_slides(
        self, truth: np.ndarray, probabilities: np.ndarray, starts: np.ndarray, pooling: str
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A patient has each finding that any slide has. One with two different findings cannot be scored."""
        pooled_truth, joint = np.maximum.reduceat(truth, starts), pooled(probabilities, starts, pooling)
        if (name := self._without_findings) is not None:
            index = self.classes.index(name)
            pooled_truth[:, index] = 1 - np.delete(pooled_truth, index, 1).max(1)
            if pooling == "max":
                joint[:, index] = np.minimum.reduceat(probabilities[:, index], starts)
        return pooled_truth, joint / joint.sum(1, keepdims=True), pooled_truth.sum(1) == 1

    @property
    def _without_findings(self) -> str | None:
        """The class that a patient has only if all slides have it."""
        return self.negative


class Binary(OneOfSeveral):
    """Two classes. The second in the reported order is the positive one."""

    kind = "binary"

    @property
    def positive(self) -> str:
        return self.reported[1]

    @property
    def scored(self) -> list[int]:
        return [self.classes.index(self.positive)]

    @property
    def threshold_columns(self) -> dict[str, int]:
        return {"threshold": self.classes.index(self.positive)}

    @property
    def _without_findings(self) -> str:
        return self.negative or self.reported[0]

    def decisions(self, probabilities: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        is_positive = (probabilities >= thresholds)[:, self.scored]
        return is_positive == np.array([name == self.positive for name in self.classes])

    def _mistake(self, called: np.ndarray, true: np.ndarray) -> str:
        return "false positive" if called[self.scored[0]] else "false negative"

    def shown_prediction(self, probabilities: np.ndarray) -> float:
        return float(probabilities[self.classes.index(self.positive)])

    def describe(self) -> str:
        return f"{self.positive} (positive) against {self.reported[0]}"


class Multiclass(OneOfSeveral):
    """Three classes or more. The likeliest is called."""

    kind = "multiclass"

    @property
    def ranks(self) -> list[int] | None:
        if not all(map(_NUMBER.fullmatch, self.classes)):
            return None
        return sorted(range(len(self.classes)), key=lambda index: float(self.classes[index].replace("−", "-")))

    @property
    def threshold_columns(self) -> dict[str, int]:
        return {}

    def decisions(self, probabilities: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        return np.eye(len(self.classes), dtype=bool)[probabilities.argmax(1)]

    def describe(self) -> str:
        return f"multi-class: {', '.join(self.reported)}"


class Multilabel(Classification):
    """A slide has any number of the classes."""

    kind = "multilabel"
    exclusive = False

    def losses(self, logits: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, target.expand_as(logits), reduction="none").mean(-1)

    def predictions(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def case_losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return _log_losses(predictions, targets).mean(1)

    def known_labels(self, labels: Labels) -> tuple[str, ...] | None:
        spelled = self._spelled(labels)
        return spelled if all(name in self.classes or means_negative(name) for name in spelled) else None

    @property
    def threshold_columns(self) -> dict[str, int]:
        return {f"threshold_{name}": index for index, name in enumerate(self.classes)}

    def decisions(self, probabilities: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        return probabilities >= thresholds

    def _mistake(self, called: np.ndarray, true: np.ndarray) -> str:
        kinds = {"missed": true & ~called, "false": called & ~true}
        return ", ".join(f"{kind} {self.label_of(classes)}" for kind, classes in kinds.items() if classes.any())

    def pool_slides(
        self, truth: np.ndarray, probabilities: np.ndarray, starts: np.ndarray, pooling: str
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return np.maximum.reduceat(truth, starts), pooled(probabilities, starts, pooling), np.full(len(starts), True)

    def describe(self) -> str:
        return f"multi-label: {', '.join(self.reported)}"


def _log_losses(probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
    likelihood = np.where(truth == 1, probabilities, 1 - probabilities)
    return -np.log(likelihood.clip(_SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY))
