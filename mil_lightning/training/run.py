"""The steps that `lightning run` takes an experiment through."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from datamodules.encoders.precision import encoder_dtype
from datamodules.slide_data import SlideData
from datamodules.study import Study
from mil_lightning.config.experiment import Experiment
from mil_lightning.execution.extract import fill_store
from mil_lightning.execution.fit import Fit
from mil_lightning.execution.trainer import make_trainer
from mil_lightning.runs.inputs import input_digests
from mil_lightning.runs.run_folder import RunFolder
from mil_lightning.training.side_by_side import Seating


@dataclass(frozen=True)
class Run(ABC):
    """An experiment with one seed, and its study. It never changes: a step that finds something returns a new run."""

    experiment: Experiment
    data: SlideData
    study: Study

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.experiment.output)

    @cached_property
    def folder_format(self) -> int:
        return self.folder.format

    @cached_property
    def inputs(self) -> dict[str, str]:
        return input_digests(self.experiment, self.study, self.folder_format)

    def check(self) -> None:
        """Refuses all that can be refused before any long work."""
        check_trainer(self.experiment)

    def with_features(self) -> Self:
        """Fills the store, and leaves out the slides that turn out to be unusable."""
        return replace(self, study=fill_store(self.experiment, self.study))

    @abstractmethod
    def describe(self) -> str:
        """Says what is about to happen."""

    @abstractmethod
    def is_complete(self) -> bool: ...

    @abstractmethod
    def recorded(self) -> Self:
        """Writes what is known once the store is filled."""

    @cached_property
    def seating(self) -> Seating | None:
        """Where its fits train side by side, once the store is filled. With None, each takes all devices in turn."""
        return None

    def trials(self) -> list[Fit]:
        """The next round of a search. All rounds come before the `fits`."""
        return []

    @abstractmethod
    def fits(self) -> list[Fit]:
        """The fits that are still to do."""

    @abstractmethod
    def finish(self, results: list[Any]) -> None:
        """Takes the results of the `fits`. It writes metrics.json last, as the sign that the run is whole."""


def check_trainer(experiment: Experiment) -> None:
    """A cluster's devices are not at hand here, so its jobs check their own."""
    if experiment.settings.cluster is None:
        encoder_dtype(make_trainer(experiment).strategy.root_device, experiment.settings.trainer.precision)
