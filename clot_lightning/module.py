"""Guided Attention-MIL's LightningModule."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from clot_lightning.checked import CheckedGuidance
from clot_lightning.guided import GuidedAttention
from datamodules import BagData
from datamodules.sampling import Sampling
from mil_lightning.aggregator import AggregatorFactory
from mil_lightning.module import Mil, Stage


class GuidedMil(Mil):
    """Guided attention, trained with weighted sampling and cosine annealing.

    Args:
        aggregator: The network and its options.
        sampling: Left out, each etiology is drawn equally often.
        check_guidance: Trains the unguided model first. Validation keeps it if the guided one trails it, as it does
            where the composition points away from the signal.
    """

    def __init__(
        self,
        aggregator: AggregatorFactory = lambda width, task: GuidedAttention(width, task),
        sampling: Sampling = Sampling("balanced"),  # noqa: B008 (the parser shows and overrides its fields)
        check_guidance: bool = True,
        **kwargs: Any,
    ) -> None:
        make = partial(CheckedGuidance.around, aggregator) if check_guidance else aggregator
        super().__init__(make, sampling=sampling, **kwargs)

    def frozen_stages(self, data: BagData) -> Iterator[Stage]:
        if not isinstance(self.aggregator, CheckedGuidance):
            yield Stage()
            return
        self.aggregator.is_guided.fill_(False)
        yield Stage("unguided")
        self.aggregator.is_guided.fill_(True)
        yield Stage("guided", competes=True)
