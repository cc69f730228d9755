"""The task whose labels are times to an event, some of them censored."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from datamodules.devices import send
from datamodules.tasks.concordance import concordant_pairs
from datamodules.tasks.scalar import Scalar, as_label, quantile_bins
from datamodules.tasks.task import Headline, Labels, pooled

_MOST_INTERVALS, _EVENTS_OF_AN_INTERVAL = 8, 10
_LEAST_HAZARD = 0.005
"""Every slide has at least this cumulative hazard. An event at time 0 would else be served by an endless risk."""
_LINEAR_FROM = 3.0
"""Beyond this log of the expected events, the loss grows only linearly, so that one slide cannot wreck the weights."""


def survival_label(time: float, event: bool) -> str:
    """The field's own notation: `14+` is a patient who was followed for 14 without an event."""
    return as_label(time) + ("" if event else "+")


@dataclass(frozen=True)
class Survival(Scalar):
    """Proportional hazards: the output is a slide's log hazard against the average training slide, its `risk`.

    Cox's partial likelihood needs many slides in a step. The full likelihood needs only one, given a baseline hazard,
    which is fitted to the training slides beforehand. A target is the time, and 1 if it ended in the event.
    """

    kind = "survival"
    headline = Headline("c_index", "C-index")
    level = "patient"
    prediction_title = "Risk"

    baseline: Sequence[Sequence[float]] = ((0, 1e30, 1),)
    """The start, the length and the constant hazard of each interval of time."""

    def target(self, labels: Labels) -> np.ndarray:
        return np.array([float(labels[0].rstrip("+")), not labels[0].endswith("+")] if labels else [np.nan] * 2)

    def label_of(self, truth: np.ndarray) -> str:
        return survival_label(*truth)

    def aspects(self, labels: Sequence[Labels]) -> dict[str, list[Hashable]]:
        targets = [self.target(label) for label in labels]
        return {"time": [float(time) for time, _ in targets], "event": [bool(event) for _, event in targets]}

    def label_columns(self, labels: Sequence[str]) -> dict[str, list[Any]]:
        targets = [self.target([label]) if label else None for label in labels]
        return super().label_columns(labels) | {
            "time": [None if target is None else float(target[0]) for target in targets],
            "event": [None if target is None else int(target[1]) for target in targets],
        }

    def for_training(self, labels: Iterable[Labels]) -> Self:
        """Fits the baseline hazard, on intervals with equally many events."""
        times, events = np.array([self.target(label) for label in labels]).T
        count = int(np.clip(events.sum() // _EVENTS_OF_AN_INTERVAL, 1, _MOST_INTERVALS))
        starts = np.unique([0, *np.quantile(times[events == 1], np.arange(1, count) / count)])
        starts = starts[(starts < times.max()) | (starts == 0)]
        lengths = np.diff(starts, append=1e30)
        exposure = (times[:, None] - starts).clip(0, lengths).sum(0)
        counts = np.bincount(np.searchsorted(starts[1:], times), events, len(starts))
        intervals = np.stack([starts, lengths, counts / exposure.clip(1e-9)], 1)
        return replace(self, baseline=tuple(map(tuple, intervals.tolist())))

    def trained_with(self) -> dict[str, Any]:
        return super().trained_with() | {"baseline": self.baseline}

    def needed_to_predict(self) -> dict[str, Any]:
        """Leaves out the baseline, whose intervals start at training patients' times."""
        return super().trained_with()

    def cumulative_hazard(self, target: Tensor) -> Tensor:
        """The baseline's, up to each target's time."""
        starts, lengths, hazards = send(torch.tensor(self.baseline, dtype=target.dtype), target.device).T
        return (target[..., :1] - starts).clamp(min=0).minimum(lengths) @ hazards + _LEAST_HAZARD

    def losses(self, logits: Tensor, target: Tensor) -> Tensor:
        risk = self.upright(logits)[..., 0].to(target.dtype)
        log_expected = risk + self.cumulative_hazard(target).log()
        capped = log_expected.clamp(max=_LINEAR_FROM)
        return capped.exp() * (1 + log_expected - capped) - target[..., 1] * risk

    def height(self, target: Tensor) -> Tensor:
        """The share of patients who outlive this one. After censoring, that is expected to be half of those left."""
        return ((-self.cumulative_hazard(target)).exp() * (1 + target[..., 1]) / 2)[..., None]

    def predictions(self, logits: Tensor) -> Tensor:
        return self.upright(logits)

    def headline_scores(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        times, events = targets.T
        in_order, pairs = concordant_pairs(predictions[:, 0], times, events, np.ones((1, len(times)))).sum((1, 2))
        return np.array([in_order / pairs if pairs else np.nan])

    def group_predictions(self, truth: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Each group's events per time."""
        times, events = (np.bincount(groups, column) for column in truth.T)
        return (events / times.clip(1e-9))[groups, None]

    def strata(self, labels: Sequence[Labels]) -> list[Hashable]:
        """The censored are one stratum, and the early and the late events are two more."""
        targets = [self.target(label) for label in labels]
        bins = iter(quantile_bins([time for time, event in targets if event], most=2))
        return [next(bins) if event else -1 for _, event in targets]

    def lacking(self, labels: Sequence[Labels]) -> str | None:
        targets = [self.target(label) for label in labels]
        if not any(event for _, event in targets):
            return "slides with events"
        return "slides that differ in their time" if len({time for time, _ in targets}) < 2 else None

    def pool_slides(
        self, truth: np.ndarray, predictions: np.ndarray, starts: np.ndarray, pooling: str
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return truth[starts], pooled(predictions, starts, pooling), np.full(len(starts), True)

    def columns(self, predictions: np.ndarray) -> dict[str, list[float]]:
        return {"risk": predictions[:, 0].tolist()}

    @property
    def threshold_columns(self) -> dict[str, int]:
        return {"threshold": 0}

    def calls(self, predictions: np.ndarray, thresholds: np.ndarray) -> list[str | float]:
        return ["high" if is_high else "low" for is_high in (predictions > thresholds)[:, 0]]

    def errors(self, predictions: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return np.full(len(truth), np.nan)

    def category(self, labels: Labels) -> str:
        return "with an event" if self.target(labels)[1] else "censored"

    def summarise(self, labels: Sequence[Labels]) -> str:
        return f"{super().summarise(labels)}; the longest time is {max(self.target(each)[0] for each in labels):.5g}"

    def describe(self) -> str:
        return "survival"
