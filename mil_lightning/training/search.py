"""Tunes settings inside each fold, by the trials' scores on the fold's validation slides.

Optuna proposes the trials in rounds, each from the scores of the rounds before. So the result depends neither on where
the trials run nor on a restart.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from datamodules import Task, UserError
from mil_lightning.config.experiment import Experiment
from mil_lightning.config.search import Interval, Search
from mil_lightning.runs.trials import Trial, contenders, stored_trials, trial_folder

_RANDOM_TRIALS = 8


@dataclass
class Tuner:
    """The search of one experiment. `home` is always a fold's folder."""

    experiment: Experiment

    def __post_init__(self) -> None:
        self.search = Search(**self.experiment.plain()["search"])
        self.dimensions = self.search.dimensions()

    @property
    def count(self) -> int:
        """The trials of each fold: no more than there are combinations."""
        return int(min(self.search.trials, math.prod(map(_size, self.dimensions.values()))))

    def check(self, task: Task) -> None:
        """Tries out every choice, and both ends of every range."""
        for key, each in self.dimensions.items():
            for value in each if isinstance(each, list) else (each.low, each.high):
                try:
                    self.experiment.with_values({key: value}).make("model").check_settings(task)
                except UserError as error:
                    raise UserError(f"search.space has {value} for {key}. {error}") from error

    def next_round(self, home: Path) -> list[Trial]:
        """The trials that are to run now. None are left when the search is over."""
        trials, together = stored_trials(home), self.search.together
        kept = contenders(trials)
        for loser in (trial for trial in trials if trial.score and trial not in kept):
            for checkpoint in loser.folder.glob("*.ckpt"):
                checkpoint.unlink(missing_ok=True)
        first_open = next((trial.number for trial in trials if trial.score is None), len(trials))
        start = first_open - first_open % together
        if len(trials) < (end := min(start + together, self.count)):
            proposed = islice(self._proposals(trials[:start]), end - start)
            new = [Trial(trial_folder(home, start + place), values) for place, values in enumerate(proposed)]
            for trial in new[len(trials) - start :]:
                trial.save()
                trials.append(trial)
        return [trial for trial in trials[start:end] if trial.score is None]

    def winner(self, home: Path) -> Trial:
        if not (best := contenders(trials := stored_trials(home))):
            raise UserError(f"Every trial in {home} failed. The last: {(trials[-1].score or {})['failure']}")
        return best[0]

    def _proposals(self, finished: list[Trial]) -> Iterator[dict[str, Any]]:
        """Yields settings that have not been tried."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)  # its import sets a level of its own
        distributions = {key: _distribution(each) for key, each in self.dimensions.items()}
        seed = (self.experiment.seed * 100_003 + len(finished)) % 2**32
        by_chance = optuna.samplers.RandomSampler(seed)
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed, constant_liar=True)
        study, tried = optuna.create_study(sampler=sampler, direction="maximize"), [t.values for t in finished]
        for trial in finished:
            params = {key: self._as_param(key, value) for key, value in trial.values.items()}
            merit = (trial.score or {}).get("merit", -1.0)
            study.add_trial(optuna.create_trial(params=params, distributions=distributions, value=merit))
        while True:
            values = self._as_values((asked := study.ask(distributions)).params)
            while values in tried:  # among few choices, Optuna proposes its favourite again
                frozen = study.trials[asked.number]
                drawn = {key: by_chance.sample_independent(study, frozen, key, d) for key, d in distributions.items()}
                values = self._as_values(drawn)
            tried.append(values)
            yield values

    def _as_param(self, key: str, value: Any) -> Any:
        """Optuna gets a choice by its place, since it may be a list or a class."""
        return each.index(value) if isinstance(each := self.dimensions[key], list) else value

    def _as_values(self, params: dict[str, Any]) -> dict[str, Any]:
        return {
            key: each[params[key]] if isinstance(each, list) else params[key] for key, each in self.dimensions.items()
        }


def _is_whole(interval: Interval) -> bool:
    return isinstance(interval.low, int) and isinstance(interval.high, int)


def _size(dimension: list | Interval) -> float:
    if isinstance(dimension, list):
        return len(dimension)
    return dimension.high - dimension.low + 1 if _is_whole(dimension) else math.inf


def _distribution(dimension: list | Interval) -> Any:
    from optuna import distributions

    if isinstance(dimension, list):
        return distributions.CategoricalDistribution(range(len(dimension)))
    kind: Any = distributions.IntDistribution if _is_whole(dimension) else distributions.FloatDistribution
    return kind(dimension.low, dimension.high, log=dimension.log)
