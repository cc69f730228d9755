"""Guided Attention-MIL's LightningModule."""

from typing import Any

from clot_lightning.guided import GuidedAttention
from datamodules.sampling import Sampling
from mil_lightning.aggregator import AggregatorFactory
from mil_lightning.module import Mil


class GuidedMil(Mil):
    """Guided attention, trained with weighted sampling and cosine annealing.

    Args:
        aggregator: The network and its options.
        sampling: Left out, each etiology is drawn equally often.
    """

    def __init__(
        self,
        aggregator: AggregatorFactory = lambda width, task: GuidedAttention(width, task),
        sampling: Sampling = Sampling("balanced"),  # noqa: B008 (the parser shows and overrides its fields)
        **kwargs: Any,
    ) -> None:
        super().__init__(aggregator, sampling=sampling, **kwargs)
