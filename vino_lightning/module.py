"""VINO's LightningModule."""

from typing import Any

from mil_lightning.aggregator import AggregatorFactory
from mil_lightning.module import Mil
from vino_lightning.network import VinoNetwork


class Vino(Mil):
    """VINO-Feature on `FeatureBags`, and VINO-E2E on `PatchClips`.

    Args:
        aggregator: The network and its options.
        feature_dropout: Drops this share of the features in training.
    """

    def __init__(
        self,
        aggregator: AggregatorFactory = lambda width, task: VinoNetwork(width, task),
        feature_dropout: float = 0.25,
        **kwargs: Any,
    ) -> None:
        super().__init__(aggregator, feature_dropout=feature_dropout, **kwargs)
