"""What the self-supervised methods share."""

import math
from copy import deepcopy
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from datamodules import UserError
from datamodules.features.network import PatchNetwork
from datamodules.patch_views import Transform
from datamodules.ranges import Pixels, Share
from mil_lightning.module import OptimizerFactory, scheduled, seed_step

# Tissue has no up or down.
ANY_ORIENTATION = {"vf_prob": 0.5, "rr_prob": 0.5}


class Pretrainer(LightningModule):
    """Trains an encoder on views of unlabelled patches, with a cosine schedule.

    Args:
        optimizer: Any torch optimiser. Its learning rate is used as given, whatever the batch size.
        view_size: The side of a view in pixels.
        warmup: The share of the steps over which the learning rate rises from zero.
        views: Further arguments of the method's lightly transform.
    """

    backbone: Any
    """The network that is exported."""

    def __init__(
        self,
        optimizer: OptimizerFactory,
        view_size: Pixels = 224,
        warmup: Share = 0.0,
        views: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.make_optimizer, self.view_size, self.warmup, self.view_options = optimizer, view_size, warmup, views or {}
        self.history: list[float] = []
        self._losses: list[float] = []

    def build(self, network: PatchNetwork) -> Transform:
        """Puts the method's heads on the backbone, and returns what makes its views."""
        with torch.no_grad():
            width = network.backbone(torch.zeros(1, 3, self.view_size, self.view_size)).shape[1]
        self.backbone = network.backbone
        self.add_heads(width)
        normalize = {"mean": list(network.mean), "std": list(network.std)}
        return self.transform(ANY_ORIENTATION | self.view_options | {"normalize": normalize})

    def add_heads(self, width: int) -> None:
        raise NotImplementedError

    def transform(self, options: dict[str, Any]) -> Transform:
        raise NotImplementedError

    def loss(self, views: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def training_step(self, views: list[Tensor], batch_idx: int) -> Tensor:
        trainer = self.trainer
        seed_step(self.device, hash((self.current_epoch, batch_idx, trainer.global_rank)) % 2**31)
        loss = self.loss(views)
        self._losses.append(loss.item())
        if not math.isfinite(self._losses[-1]):
            raise UserError(f"The loss is not finite in epoch {self.current_epoch + 1}. Lower model.optimizer.lr.")
        return loss

    def on_train_epoch_end(self) -> None:
        self.log("train/loss", self._close_epoch())

    def _close_epoch(self) -> float:
        if self._losses:
            self.history.append(sum(self._losses) / len(self._losses))
            self._losses = []
        return self.history[-1]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._close_epoch()  # callbacks save before this module hears of the epoch's end
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": [parameter for parameter in self.parameters() if parameter.requires_grad]}]

    def configure_optimizers(self) -> Any:
        steps = self.trainer.estimated_stepping_batches
        return scheduled(self.make_optimizer(self.parameter_groups()), steps, cosine=True, warmup=self.warmup)

    @property
    def progress(self) -> float:
        return self.global_step / self.trainer.estimated_stepping_batches


def frozen_copy(module: nn.Module) -> nn.Module:
    return deepcopy(module).requires_grad_(False)
