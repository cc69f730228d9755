"""What is predicted: the classes and how labels become targets."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from datamodules.errors import UserError, listing

_NEGATIVE = re.compile(r"0|no|false|none|neg(ative)?|normal|benign|healthy|control|absent|wt|wild.?type|non?[ _-].+")
# Only of two classes: among several, `triple negative` or `HER2-` is a class like any other.
_OPPOSITE = re.compile(r"-1|.*[-−]|not[ _-].+|.+[ _-]neg(ative)?", re.IGNORECASE)


def means_negative(name: str) -> bool:
    return _NEGATIVE.fullmatch(name.casefold()) is not None


def natural_order(name: str) -> list[str | int]:
    """Sorts `G2` before `G10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name.casefold()))]


@dataclass(frozen=True)
class Task:
    """The classes in the order of every output. A binary task lists its positive class last."""

    kind: Literal["binary", "multiclass", "multilabel"]
    classes: tuple[str, ...]
    negative: str | None = None
    """The class whose slides show none of the other classes, if there is one."""

    @classmethod
    def from_labels(cls, labels: Iterable[Sequence[str]], positive: str | None, multilabel: bool = False) -> "Task":
        label_sets = {tuple(label) for label in labels}
        names = sorted({name for label in label_sets for name in label}, key=natural_order)
        if len(names) < 2:
            raise UserError(f"Training needs two classes or more, and the labels hold only: {listing(names)}.")
        multilabel = multilabel or any(len(label) > 1 for label in label_sets)
        if positive is not None and (multilabel or len(names) > 2):
            raise UserError(f"cohort.positive is for two classes, and the labels hold: {listing(names)}.")
        if multilabel:
            # A negative name stands for no label, unless it is used beside others as any class is.
            combined = {name for label in label_sets if len(label) > 1 for name in label}
            return cls("multilabel", tuple(name for name in names if name in combined or not means_negative(name)))
        negatives = [name for name in names if means_negative(name)]
        if len(names) > 2:
            return cls("multiclass", tuple(names), negatives[0] if len(negatives) == 1 else None)
        if positive is None:
            names.sort(key=lambda name: (name not in negatives, not _OPPOSITE.fullmatch(name)))
        elif positive.casefold() in [name.casefold() for name in names]:
            names.sort(key=lambda name: name.casefold() == positive.casefold())
        else:
            raise UserError(f"cohort.positive is {positive!r}, but the classes are: {listing(names)}.")
        return cls("binary", tuple(names), names[0])

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Task":
        return cls(saved["kind"], tuple(saved["classes"]), saved["negative"])

    @property
    def positive(self) -> str | None:
        return self.classes[1] if self.kind == "binary" else None

    @property
    def findings(self) -> list[int]:
        """The classes that a patch can show: all but the negative one."""
        return [index for index, name in enumerate(self.classes) if name != self.negative]

    @property
    def scored(self) -> list[int]:
        """The classes that slide metrics average over."""
        return [1] if self.kind == "binary" else list(range(len(self.classes)))

    def target(self, labels: Sequence[str]) -> np.ndarray:
        """1 for each class that the slide has, else 0."""
        return np.array([name in labels for name in self.classes], np.float32)

    def describe(self) -> str:
        if self.kind == "binary":
            return f"{self.classes[1]} (positive) against {self.classes[0]}"
        return f"{self.kind.replace('multi', 'multi-')}: {', '.join(self.classes)}"
