"""MoCo v2 (Chen, Fan, Girshick and He, 2020)."""

from typing import Any

import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import MoCoProjectionHead
from lightly.models.utils import batch_shuffle, batch_unshuffle, update_momentum
from torch import Tensor, nn

from datamodules.pixels.views import View
from datamodules.ranges import Count, Positive, Share
from mil_lightning.models.model import OptimizerFactory
from mil_lightning.pretraining.pretrainer import Pretrainer, frozen_copy

_KEY_WIDTH = 128


class Moco(Pretrainer):
    """A view must find its partner, encoded by a slow copy of the network, among a queue of earlier ones.

    Args:
        temperature: Of the contrastive loss.
        queue: The number of earlier keys. Keep it below the budget of patches.
        momentum: How slowly the copy follows.
    """

    def __init__(
        self,
        optimizer: OptimizerFactory = lambda parameters: torch.optim.SGD(
            parameters, lr=0.03, momentum=0.9, weight_decay=1e-4
        ),
        temperature: Positive = 0.2,
        queue: Count = 65_536,
        momentum: Share = 0.999,
        **kwargs: Any,
    ) -> None:
        super().__init__(optimizer, **kwargs)
        self.momentum = momentum
        self.criterion = NTXentLoss(temperature, (queue, _KEY_WIDTH), gather_distributed=True)
        # lightly leaves the queue out of checkpoints, so a resumed run would start with a random one.
        for name, buffer in list(self.criterion.memory_bank.named_buffers()):
            self.criterion.memory_bank.register_buffer(name, buffer, persistent=True)

    def add_heads(self, width: int) -> None:
        self.query = nn.Sequential(self.backbone, MoCoProjectionHead(width, width, _KEY_WIDTH))
        self.key = frozen_copy(self.query)

    def make_views(self, min_scale: float = 0.2, max_scale: float = 1.0, **options: Any) -> list[View]:
        colours: Any = {"cj_bright": 0.4, "cj_contrast": 0.4, "cj_sat": 0.4, "cj_hue": 0.1}
        return [View(self.view_size, (min_scale, max_scale), **colours | options)] * 2

    def loss(self, views: list[Tensor]) -> Tensor:
        distributed = self.trainer.world_size > 1
        with torch.no_grad():
            update_momentum(self.query, self.key, self.momentum)
            # Else batch norm tells the network which keys share a device with the query.
            shuffled, order = batch_shuffle(views[1], distributed)
            keys = batch_unshuffle(self.key(shuffled), order, distributed)
        return self.criterion(self.query(views[0]), keys)
