"""SimCLR (Chen et al., ICML 2020), with the recipe of DSMIL."""

from typing import Any

import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from torch import Tensor

from datamodules.pixels.views import View
from datamodules.ranges import Positive
from mil_lightning.models.model import OptimizerFactory
from mil_lightning.pretraining.pretrainer import Pretrainer


class Simclr(Pretrainer):
    """Two views of a patch must find each other among the views of all devices' batches.

    Args:
        temperature: Of the contrastive loss.
    """

    def __init__(
        self,
        optimizer: OptimizerFactory = lambda parameters: torch.optim.Adam(parameters, lr=1e-5, weight_decay=1e-5),
        temperature: Positive = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(optimizer, **kwargs)
        self.criterion = NTXentLoss(temperature, gather_distributed=True)

    def add_heads(self, width: int) -> None:
        self.head = SimCLRProjectionHead(width, width, 256, batch_norm=False)

    def make_views(self, min_scale: float = 0.08, max_scale: float = 1.0, **options: Any) -> list[View]:
        return [View(self.view_size, (min_scale, max_scale), **options)] * 2

    def loss(self, views: list[Tensor]) -> Tensor:
        return self.criterion(*self.head(self.backbone(torch.cat(views))).chunk(2))
