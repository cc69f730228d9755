"""Starts a run, and finishes it when its fits are done."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import TracebackType
from typing import Any

from mil_lightning.config.experiment import Experiment
from mil_lightning.execution.fit import Fit
from mil_lightning.execution.jobs import submitted
from mil_lightning.execution.ranks import is_secondary_node, on_devices
from mil_lightning.execution.trainer import describe_devices
from mil_lightning.runs.locks import locked
from mil_lightning.runs.results import Results
from mil_lightning.training.cross_validation import CrossValidation
from mil_lightning.training.pretrain import Pretraining
from mil_lightning.training.run import Run
from mil_lightning.training.side_by_side import Seating


def open_run(experiment: Experiment) -> Run:
    """Reads the sheet and the slides' headers."""
    return Pretraining.open(experiment) if experiment.pretrains else CrossValidation.open(experiment)


class Launch:
    """A run that holds its folder's lock. Leaving the context early cancels its jobs."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self._held = ExitStack()
        self._unfinished: Run | None = None
        self._wait: Callable[[], list[Any]] = list

    def __enter__(self) -> "Launch":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._held.close()

    def start(self) -> None:
        """Fills the store. With a cluster it also submits the fits, and without one they wait for `finish_all`."""
        print(describe_devices(self.experiment), flush=True)
        run = open_run(self.experiment)
        print(run.describe(), flush=True)
        if is_secondary_node(self.experiment):
            _train_on_secondary_node(run)
            return
        folder = run.folder
        self._held.enter_context(locked(folder))
        resumed = folder.claim(self.experiment, run.inputs)
        if run.is_complete():
            return
        if resumed:
            print(f"Resuming in {folder.path}.", flush=True)
        run.check()
        folder.metrics.unlink(missing_ok=True)
        run = run.with_features()
        folder.save_skipped(run.study.skipped)
        self._unfinished = run = run.recorded()
        if run.seating is None:
            self._wait = self._held.enter_context(submitted(self.experiment, _searched([run], self._train_and_wait)))

    def _train_and_wait(self, fits: Sequence[Fit]) -> None:
        with submitted(self.experiment, fits) as wait:
            wait()

    @property
    def seating(self) -> Seating | None:
        return None if self._unfinished is None else self._unfinished.seating

    @property
    def gains_by_waiting(self) -> bool:
        """Whether its fits could run beside those of later runs."""
        return bool(self.experiment.settings.cluster) or (self.seating is not None and len(self.seating.seats) > 1)

    @staticmethod
    def finish_all(launches: Sequence["Launch"]) -> None:
        """Trains the models of all runs with the same seating side by side, and writes the runs' results."""
        groups = defaultdict(list)
        for launch in launches:
            groups[launch.seating].append(launch)
        for seating, group in groups.items():
            if seating is not None:
                _finish_side_by_side([each._unfinished for each in group if each._unfinished], seating)
            for each in group:
                each._finish()

    def _finish(self) -> None:
        if self._unfinished is not None and self.seating is None:
            self._unfinished.finish(self._wait())
        self._unfinished, self._wait = None, list  # which frees the features in memory
        self._held.close()
        if not is_secondary_node(self.experiment):
            print(Results(self.experiment.output), flush=True)


def _searched(runs: Sequence[Run], train: Callable[[Sequence[Fit]], None]) -> list[Fit]:
    """Takes the runs through the rounds of their searches, and returns the fits that follow."""
    while trials := [trial for run in runs for trial in run.trials()]:
        train(trials)
    return [fit for run in runs for fit in run.fits()]


def _finish_side_by_side(runs: Sequence[Run], seating: Seating) -> None:
    seating.train(_searched(runs, seating.train))
    seating.report([partial(run.finish, []) for run in runs])


def _train_on_secondary_node(run: Run) -> None:
    def train(fits: Sequence[Fit]) -> None:
        for fit in fits:
            on_devices(run.experiment, fit)

    if not (run.folder.resumes(run.experiment, run.inputs) and run.is_complete()):
        train(_searched([run.with_features()], train))
