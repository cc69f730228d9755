"""The interface of a task."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from datamodules.devices import columns_of

Labels = Sequence[str]
"""One slide's labels."""


@dataclass(frozen=True)
class Headline:
    """The metric by which a task is judged, and by which an epoch is chosen. Higher is better."""

    key: str
    """Its name in `metrics.json`, and in logs after `val/slide_`."""
    title: str
    chance: float = 0.5


@dataclass(frozen=True)
class Task(ABC):
    """What is predicted: it turns labels into targets, logits into predictions, and both into a loss and a score.

    A network gets the task from `for_training`, with the outputs in an order that does not depend on their names.
    """

    kind: ClassVar[str]
    """Its name in `metrics.json`. Code asks the task what to do, and never for its kind."""
    headline: ClassVar[Headline]
    exclusive: ClassVar[bool]
    """Whether each slide has exactly one of the classes."""
    has_classes: ClassVar[bool]
    """Whether the outputs are classes, which a patch can show and an outline can mark. Else there is one number."""
    text_columns: ClassVar[tuple[str, ...]] = ("label", "call")
    """Its columns of `predictions.csv` that are no numbers, even if they look so."""
    level: ClassVar[str] = "slide"
    """Whose headline metric comes first: the slides' or the patients'."""

    classes: tuple[str, ...]
    """The name of each output of the network."""
    negative: str | None = None
    """The class whose slides show none of the other classes, if there is one."""
    seeks_negative: bool = False
    """The user has not named the negative class, so each fold's training slides are yet to decide it."""
    output_order: tuple[str, ...] = ()
    """The order of the reports. It is set once `classes` are in a network's order."""

    @classmethod
    @abstractmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Undoes `to_dict`."""

    @abstractmethod
    def target(self, labels: Labels) -> np.ndarray:
        """A slide's labels as the numbers that `losses` takes."""

    @abstractmethod
    def label_of(self, truth: np.ndarray) -> str:
        """Undoes `target`."""

    @abstractmethod
    def sides(self, labels: Sequence[Labels]) -> dict[str, np.ndarray]:
        """The sides that telling patches may be found on, and how far each of these slides is on each: 0 to 1."""

    def of_findings(self, values: Tensor) -> Tensor:
        """… × classes to … × findings."""
        return columns_of(values, self.findings)

    @property
    def telling_sides(self) -> list[str]:
        """The side that each of the `findings` stands for."""
        return [self.classes[index] for index in self.findings]

    @abstractmethod
    def presence(self, target: Tensor) -> Tensor:
        """How far each of the `findings` is present, from 0 to 1."""

    @abstractmethod
    def losses(self, logits: Tensor, target: Tensor) -> Tensor:
        """The training loss for each row of logits (… × outputs)."""

    @abstractmethod
    def predictions(self, logits: Tensor) -> Tensor:
        """What is reported for each row of logits, such as probabilities."""

    @abstractmethod
    def patch_scores(self, logits: Tensor) -> Tensor:
        """What a heatmap shows for each row of logits."""

    def patch_evidence(self, logits: Tensor) -> Tensor:
        """For each row of logits, how far it speaks for each output (above 0) or against it."""
        return logits

    @abstractmethod
    def finding_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        """As `losses`, for logits that each speak of one finding alone (… × findings)."""

    @abstractmethod
    def finding_scores(self, logits: Tensor) -> Tensor:
        """As `patch_scores`, for such logits."""

    @abstractmethod
    def headline_scores(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The headline metric of one model's cases, for each output that is scored. NaN where it is undefined."""

    @abstractmethod
    def strata(self, labels: Sequence[Labels]) -> list[Hashable]:
        """The stratum of each of these slides. Splits and balanced sampling spread a stratum's slides evenly."""

    @abstractmethod
    def lacking(self, labels: Sequence[Labels]) -> str | None:
        """What these slides lack for training or for the headline metric, in words that follow "has no"."""

    def aspects(self, labels: Sequence[Labels]) -> dict[str, list[Hashable]]:
        """The parts of these slides' outcomes that a covariate must not copy, by name. Measurements are floats."""
        return {"label": list(map(tuple, labels))}

    @abstractmethod
    def known_labels(self, labels: Labels) -> tuple[str, ...] | None:
        """A new slide's labels in this task's spelling, or None if the task cannot score them."""

    @abstractmethod
    def pool_slides(
        self, truth: np.ndarray, predictions: np.ndarray, starts: np.ndarray, pooling: str
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The truth and the predictions of each patient, and whether that patient can be scored.

        A patient's slides are the rows from one of `starts` to the next.
        """

    @abstractmethod
    def columns(self, predictions: np.ndarray) -> dict[str, list[float]]:
        """The predictions as columns of `predictions.csv`."""

    def from_columns(self, values: np.ndarray) -> np.ndarray:
        """Undoes `columns`."""
        return values

    def label_columns(self, labels: Sequence[str]) -> dict[str, list[Any]]:
        """The labels as columns of `predictions.csv`."""
        return {"label": list(labels)}

    @property
    @abstractmethod
    def threshold_columns(self) -> dict[str, int]:
        """The outputs that are called by a threshold, under the name of its column in `predictions.csv`."""

    @abstractmethod
    def calls(self, predictions: np.ndarray, thresholds: np.ndarray) -> list[str | float]:
        """What the model says of each case."""

    def mistakes(self, predictions: np.ndarray, thresholds: np.ndarray, truth: np.ndarray) -> list[str]:
        """The kind of each case's wrong call. It is empty if the call is right, or cannot be wrong."""
        return [""] * len(truth)

    @abstractmethod
    def errors(self, predictions: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """How far off each case is. NaN where that cannot be said."""

    def group_predictions(self, truth: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """The best predictions of someone who knows only each case's group, given as a number."""
        return np.stack([np.bincount(groups, column) / np.bincount(groups) for column in truth.T], 1)[groups]

    @property
    @abstractmethod
    def prediction_title(self) -> str:
        """The name of `shown_prediction`."""

    @abstractmethod
    def shown_prediction(self, predictions: np.ndarray) -> float:
        """The one number that stands for a case in a list."""

    @abstractmethod
    def describe(self) -> str: ...

    def category(self, labels: Labels) -> str:
        """What a slide counts as in a table of the cohort."""
        return "|".join(labels)

    def groups(self, labels: Sequence[Labels]) -> list[str]:
        """The group of each of these slides, among a few that differ in the outcome."""
        return list(map(self.category, labels))

    def summarise(self, labels: Sequence[Labels]) -> str:
        counts = Counter(map(self.category, labels))
        return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))

    def to_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, "classes": self.reported, "negative": self.negative, "description": self.describe()}

    def sheet_settings(self) -> dict[str, Any]:
        """The arguments with which a `Table` reads new slides' labels as this task has them."""
        return {"outcome": self.kind}

    def reads_like(self, other: "Task") -> bool:
        """Whether the other's targets mean the same, but for the order of the classes."""
        has_same_outputs = not self.has_classes or set(self.classes) == set(other.classes)
        return has_same_outputs and self.sheet_settings() == other.sheet_settings()

    @property
    def negative_side(self) -> str | None:
        """Undoes `with_negative`."""
        return self.negative

    def with_negative(self, negative: str | None) -> Self:
        return replace(self, negative=negative, seeks_negative=False)

    @abstractmethod
    def for_training(self, labels: Iterable[Labels]) -> Self:
        """The task as a network gets it that is trained on slides with these labels."""

    @abstractmethod
    def trained_with(self) -> dict[str, Any]:
        """What `for_training` has settled, as plain values."""

    def needed_to_predict(self) -> dict[str, Any]:
        """The part of `trained_with` that an export holds."""
        return self.trained_with()

    @abstractmethod
    def as_trained(self, trained_with: Mapping[str, Any]) -> Self:
        """Undoes `trained_with`."""

    def in_reported_order(self) -> Self:
        return replace(self, classes=self.reported)

    def as_reported(self, values: np.ndarray) -> np.ndarray:
        """Puts predictions or targets (… × outputs) from the order of `classes` into that of the reports."""
        return values[..., list(map(self.classes.index, self.reported))] if self.output_order else values

    @property
    def reported(self) -> tuple[str, ...]:
        """The classes in the order of every report and file."""
        return self.output_order or self.classes

    @property
    def positive(self) -> str | None:
        """Of two classes, the one that is reported as positive."""
        return None

    @property
    def findings(self) -> list[int]:
        """The indices of the classes that a patch can show: all but the negative one."""
        return [index for index, name in enumerate(self.classes) if name != self.negative]


def pooled(values: np.ndarray, starts: np.ndarray, pooling: str) -> np.ndarray:
    """The `mean` or the `max` of the rows from each of `starts` to the next."""
    if pooling == "max":
        return np.maximum.reduceat(values, starts)
    return np.add.reduceat(values, starts) / np.diff(starts, append=len(values))[:, None]
