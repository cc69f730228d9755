"""VINO's LightningModule."""

from typing import Any

from mil_lightning.aggregator import AggregatorFactory
from mil_lightning.module import Mil
from vino_lightning.network import VinoNetwork


class Vino(Mil):
    """VINO-Feature on `FeatureBags`, and VINO-E2E on `PatchClips`.

    Args:
        aggregator: The network and its options.
    """

    def __init__(
        self, aggregator: AggregatorFactory = lambda width, task: VinoNetwork(width, task), **kwargs: Any
    ) -> None:
        super().__init__(aggregator, **kwargs)
