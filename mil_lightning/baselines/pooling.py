"""Mean and max pooling."""

from typing import Literal

from torch import nn

from datamodules import Bag, Task
from mil_lightning.aggregator import Aggregator, Output


class Pooling(Aggregator):
    """A linear layer on the feature-wise mean or maximum. The same layer on one patch gives its score.

    Args:
        statistic: Which of the two.
    """

    def __init__(self, in_features: int, task: Task, statistic: Literal["mean", "max"] = "mean") -> None:
        super().__init__(in_features, task)
        self.statistic = statistic
        self.head = nn.Linear(in_features, self.classes)

    def forward(self, bag: Bag) -> Output:
        pooled = bag.features.mean(0) if self.statistic == "mean" else bag.features.amax(0)
        return Output(self.head(pooled), self.probabilities(self.head(bag.features)), internals={"pooled": pooled})
