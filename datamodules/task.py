"""What is predicted: the classes and how labels become targets."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from datamodules.errors import UserError, listing

_NEGATIVE = re.compile(r"0|no|false|none|neg(ative)?|normal|benign|healthy|control|absent|wt|wild.?type|non?[ _-].+")
# Only of two classes: among several, `triple negative` or `HER2-` is a class like any other.
_OPPOSITE = re.compile(r"-1|.*[-−]|not[ _-].+|.+[ _-]neg(ative)?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+−]?[0-9]+")


def means_negative(name: str) -> bool:
    return _NEGATIVE.fullmatch(name.casefold()) is not None


def natural_order(name: str) -> list[str | int]:
    """Sorts `G2` before `G10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name.casefold()))]


def _named(key: str, wanted: str, names: Sequence[str]) -> str:
    if found := [name for name in names if name.casefold() == wanted.casefold()]:
        return found[0]
    raise UserError(f"{key} is {wanted!r}, but the classes are: {listing(names)}.")


@dataclass(frozen=True)
class Task:
    """What is predicted. Names decide only the order of the outputs, where a binary task lists its positive class last.

    A network gets the task from `for_training`, in an order that owes nothing to the names.
    """

    kind: Literal["binary", "multiclass", "multilabel"]
    classes: tuple[str, ...]
    negative: str | None = None
    """The class whose slides show none of the other classes, if there is one."""
    seeks_negative: bool = False
    """The user has not said which that is, so each fold's training slides are yet to decide."""
    output_order: tuple[str, ...] = ()
    """Set once `classes` are in a network's order."""

    @classmethod
    def from_labels(
        cls,
        labels: Iterable[Sequence[str]],
        positive: str | None,
        multilabel: bool = False,
        negative: str | None = None,
    ) -> "Task":
        """`positive` and `negative` are the cohort's settings."""
        label_sets = {tuple(label) for label in labels}
        names = sorted({name for label in label_sets for name in label}, key=natural_order)
        if len(names) < 2:
            raise UserError(f"Training needs two classes or more, and the labels hold only: {listing(names)}.")
        multilabel = multilabel or any(len(label) > 1 for label in label_sets)
        if positive is not None and (multilabel or len(names) > 2):
            raise UserError(f"cohort.positive is for two classes, and the labels hold: {listing(names)}.")
        seeks_negative = negative is None
        if negative is not None:
            # A class may itself be called None.
            has_none = negative.casefold() == "none" and "none" not in map(str.casefold, names)
            negative = None if has_none else _named("cohort.negative", negative, names)
        if multilabel:
            # Here a negative name stands for no label, unless it is used beside others as any class is.
            combined = {name for label in label_sets if len(label) > 1 for name in label}
            if negative in combined:
                raise UserError(f"cohort.negative is {negative}, and some slides have that label beside others.")
            blanks = set(filter(means_negative, names)) - combined if seeks_negative else {negative}
            return cls("multilabel", tuple(name for name in names if name not in blanks))
        if len(names) > 2:
            task = cls("multiclass", tuple(names), negative, seeks_negative)
            return replace(task, classes=tuple(names[index] for index in task.ranks)) if task.ranks else task
        if positive is None:
            names.sort(key=lambda name: (name != negative, not means_negative(name), not _OPPOSITE.fullmatch(name)))
        else:
            names.sort(key=_named("cohort.positive", positive, names).__eq__)
        return cls("binary", tuple(names), negative, seeks_negative)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Task":
        return cls(saved["kind"], tuple(saved["classes"]), saved["negative"])

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "classes": self.classes,
            "negative": self.negative,
            "positive": self.positive,
            "description": self.describe(),
        }

    def with_negative(self, negative: str | None) -> "Task":
        return replace(self, negative=negative, seeks_negative=False)

    def in_order_of(self, labels: Iterable[Sequence[str]]) -> list[str]:
        """The classes by the first of these slides that has each, then by the second, and so on."""
        labels = list(labels)
        return sorted(self.classes, key=lambda name: [name not in label for label in labels])

    def for_training(self, labels: Iterable[Sequence[str]]) -> "Task":
        """The negative class comes first, and the others as the training slides bring them.

        A network's first weights depend on the order of its classes, so renaming them would else change the model.
        """
        if self.output_order:
            return self
        return self.reordered(sorted(self.in_order_of(labels), key=lambda name: name != self.negative))

    def reordered(self, classes: Sequence[str]) -> "Task":
        return replace(self, classes=tuple(classes), output_order=self.reported)

    @property
    def reported(self) -> tuple[str, ...]:
        """The classes in the order of every output."""
        return self.output_order or self.classes

    @property
    def positive(self) -> str | None:
        return self.reported[1] if self.kind == "binary" else None

    @property
    def findings(self) -> list[int]:
        """The classes that a patch can show: all but the negative one."""
        return [index for index, name in enumerate(self.classes) if name != self.negative]

    @property
    def scored(self) -> list[int]:
        """The classes that slide metrics average over."""
        return [index for index, name in enumerate(self.classes) if self.positive in (name, None)]

    @property
    def thresholded(self) -> list[int]:
        """The classes that are called by a threshold. Of several exclusive ones, the likeliest is called instead."""
        return [] if self.kind == "multiclass" else self.scored

    @property
    def ranks(self) -> list[int] | None:
        """The indices of the classes from lowest to highest, if there are three or more and all are numbers."""
        if self.kind != "multiclass" or not all(map(_NUMBER.fullmatch, self.classes)):
            return None
        return sorted(range(len(self.classes)), key=lambda index: float(self.classes[index].replace("−", "-")))

    def target(self, labels: Sequence[str]) -> np.ndarray:
        """1 for each class that the slide has, else 0."""
        return np.array([name in labels for name in self.classes], np.float32)

    def describe(self) -> str:
        if self.kind == "binary":
            return f"{self.reported[1]} (positive) against {self.reported[0]}"
        return f"{self.kind.replace('multi', 'multi-')}: {', '.join(self.reported)}"
