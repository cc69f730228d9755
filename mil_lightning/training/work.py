"""What `lightning run` needs to know of a kind of experiment."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from mil_lightning.run_folder import RunFolder
from mil_lightning.study import Study


class Work(ABC):
    fit: Callable[..., Any]
    """Takes the experiment and one piece. It runs on every device."""

    def __init__(self, study: Study) -> None:
        self.study, self.folder = study, RunFolder(study.experiment.output)

    @abstractmethod
    def describe(self) -> str:
        """Validates the split, and says what is about to happen."""

    @abstractmethod
    def is_complete(self) -> bool: ...

    @abstractmethod
    def record(self) -> None:
        """Writes what is known once the store is filled."""

    @abstractmethod
    def pieces(self) -> list[tuple]:
        """The fits that are still to do."""

    @abstractmethod
    def finish(self, results: list[Any]) -> None:
        """Writes metrics.json last, as the sign that the run is whole."""
