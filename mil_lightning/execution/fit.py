"""The unit of training work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from datamodules.slide_data import SlideData
from mil_lightning.config.experiment import Experiment

Data = TypeVar("Data", bound=SlideData)


@dataclass(frozen=True)
class Fit(Generic[Data]):
    """Trains one model when it is called. It can be pickled, and runs on every device of its experiment."""

    train: Callable[[Experiment, Data], Any]
    experiment: Experiment
    data: Data

    def __call__(self) -> Any:
        return self.train(self.experiment, self.data)
