"""Trains models on stored features at once, across this machine's cores and GPUs.

Each model has one device, and a number of threads that follows from its own study. So its result does not depend on
what runs beside it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch

from datamodules import BagData
from datamodules.bags.fold_bags import BagCache, useful_threads
from datamodules.files import digest
from datamodules.study import Study
from datamodules.threads import granted_cores
from mil_lightning.config.experiment import Experiment
from mil_lightning.execution.fit import Fit
from mil_lightning.execution.trainer import make_trainer
from mil_lightning.execution.workers import Seat, can_fork, run_on_seats

# A step on stored features keeps a GPU busy for only a part of its time.
_MODELS_PER_GPU, _CORES_PER_GPU_MODEL = 4, 2
_STEPS_TO_REPAY_A_START = 2000
"""A worker that is no fork imports the libraries anew."""


@dataclass(frozen=True)
class Seating:
    """Where the models of a run train. Those of runs with equal seatings can share their workers."""

    seats: tuple[Seat, ...]
    threads: int
    features: str
    """A digest of the files that they read."""

    @classmethod
    def of(cls, experiment: Experiment, study: Study) -> Self | None:
        """None where the user has said how devices are to share one model, or where a cluster does the work."""
        settings, source = experiment.settings, study.source
        if settings.cluster or settings.trainer.num_nodes > 1 or settings.trainer.strategy != "auto":
            return None
        trainer = make_trainer(experiment)
        cores = torch.get_num_threads()
        threads = max(1, min(useful_threads(study), cores // len(study.folds)))
        seats: list[Seat]
        if (kind := trainer.strategy.root_device.type) == "cpu":
            seats = [None] * (cores // threads)
        elif kind == "cuda":
            gpus = trainer.device_ids
            seats = [*gpus] * max(1, min(_MODELS_PER_GPU, granted_cores() // _CORES_PER_GPU_MODEL // len(gpus)))
        else:
            return None
        files = [(slide.slide_id, slide.mpp, *map(str, source.files(slide))) for slide in study.slides]
        return cls(tuple(seats[: settings.side_by_side]), threads, digest(files))

    def train(self, fits: Sequence[Fit[BagData]]) -> None:
        if not fits:
            return
        seats, budget = self.seats[: len(fits)], min(fit.data.cache_gb for fit in fits) * 2**30
        if can_fork(seats):
            cache = BagCache(budget)
            fits[0].data.with_cache(cache).bags.fill_cache()
        else:
            steps = sum(len(fit.data.bags.fold.train) * fit.experiment.settings.trainer.max_epochs for fit in fits)
            seats = seats[: max(1, steps // _STEPS_TO_REPAY_A_START)]
            cache = BagCache(budget / len(seats))
        calls = [partial(_train, replace(fit, data=fit.data.with_cache(cache))) for fit in fits]
        run_on_seats(calls, seats, self.threads)

    def report(self, calls: Sequence[Callable[[], None]]) -> None:
        """Writes the results of several runs at once, where that costs no start of a process."""
        seats = self.seats if can_fork(self.seats) else [None]
        run_on_seats([lambda _, call=call: call() for call in calls], seats, self.threads)  # type: ignore[misc]


def _train(fit: Fit[BagData], seat: Seat) -> None:
    replace(fit, experiment=fit.experiment.on_one_device(seat))()
