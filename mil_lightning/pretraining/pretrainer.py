"""What the self-supervised methods share."""

import math
from abc import abstractmethod
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from datamodules import PatchViews, UserError
from datamodules.cohorts.seen import Seen
from datamodules.devices import send
from datamodules.encoders.encoder import Encoder
from datamodules.encoders.exported import network_arguments, record_of, untrained_encoder, write_encoder
from datamodules.pixels.views import View
from datamodules.ranges import Pixels, Share
from mil_lightning.models.model import Model, OptimizerFactory, seed_step


class Pretrainer(Model):
    """Trains an encoder on views of unlabelled patches, with a cosine schedule.

    Args:
        optimizer: Any torch optimiser. Its learning rate is used as given, whatever the batch size.
        view_size: The side of a view in pixels.
        warmup: The share of the steps over which the learning rate rises from zero.
        views: Changes to the method's views, by the names in its lightly transform, `stain` or `max_scale`.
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
        super().__init__(optimizer)
        self.view_size, self.warmup, self.view_options = view_size, warmup, views or {}
        self.history: list[float] = []
        """The mean loss of each epoch."""
        self.seen = Seen()
        self._encoder_arguments: dict[str, Any] | None = None
        self._losses: list[float] = []

    def setup(self, stage: str) -> None:
        if isinstance(data := getattr(self.trainer, "datamodule", None), PatchViews):
            self.seen |= record_of(data.study.slides, [data.encoder])
            if self._encoder_arguments is None:
                with isolate_rng():
                    torch.manual_seed(data.seed)
                    self.build(data.study.source.at_hand(data.encoder))
        elif self._encoder_arguments is None:
            raise UserError("Pretraining needs the DataModule PatchViews. With a loader of your own, call build first.")

    def build(self, encoder: Encoder) -> None:
        """Puts the method's heads on the encoder's network."""
        network = encoder.network()
        if (side := network.crop or network.input_size) not in (None, self.view_size):
            raise UserError(f"{encoder.name} takes {side} px, so model.view_size must be that too.")
        with torch.no_grad():
            width = network.backbone(torch.zeros(1, 3, self.view_size, self.view_size)).shape[1]
        self.backbone, self._encoder_arguments = network.backbone, network_arguments(encoder, network)
        self.add_heads(width)
        self.train()

    def record(self) -> dict[str, Any] | None:
        return self._encoder_arguments and {"encoder": self._encoder_arguments, "seen": self.seen.to_dict()}

    def restore(self, record: dict[str, Any]) -> None:
        if self._encoder_arguments is None:
            self.build(untrained_encoder(record["encoder"]))
        self.seen |= Seen.from_dict(record["seen"])

    def export(self, path: str | Path) -> None:
        """Writes the encoder as a `.safetensors` file, which `encoders` takes. It records the slides that it saw."""
        assert self._encoder_arguments is not None
        write_encoder(Path(path), self._encoder_arguments, self.backbone, self.seen)

    @property
    def views(self) -> list[View]:
        """The views of each patch. The DataModule reads them."""
        try:
            return self.make_views(**self.view_options)
        except TypeError as error:
            raise UserError(f"model.views: {error}") from error

    @abstractmethod
    def add_heads(self, width: int) -> None: ...

    @abstractmethod
    def make_views(self, **options: Any) -> list[View]: ...

    @abstractmethod
    def loss(self, views: list[Tensor]) -> Tensor: ...

    def training_step(self, views: list[Tensor], batch_idx: int) -> Tensor:
        if isinstance(data := getattr(self.trainer, "datamodule", None), PatchViews):
            seed_step(self.device, hash((data.seed, self.current_epoch, batch_idx, self.global_rank)) % 2**31)
        loss = self.loss(list(map(self._normalised, views)))
        self._losses.append(loss.item())
        if not math.isfinite(self._losses[-1]):
            raise UserError(f"The loss is not finite in epoch {self.current_epoch + 1}. Lower model.optimizer.lr.")
        return loss

    def _normalised(self, view: Tensor) -> Tensor:
        """Views travel as bytes, and become the network's input on the device. Others are taken to be that already."""
        if view.is_floating_point():
            return view
        assert self._encoder_arguments is not None
        mean, std = send(255 * torch.tensor([self._encoder_arguments[name] for name in ("mean", "std")]), view.device)
        return view.float().sub_(mean).div_(std).permute(0, 3, 1, 2)

    def on_train_epoch_end(self) -> None:
        self.history.append(sum(self._losses) / len(self._losses))
        self._losses = []
        self.log("train/loss", self.history[-1], prog_bar=True, sync_dist=self.trainer.world_size > 1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": [parameter for parameter in self.parameters() if parameter.requires_grad]}]

    def configure_optimizers(self) -> Any:
        return self.scheduled_optimizer(cosine=True, warmup=self.warmup)

    @property
    def progress(self) -> float:
        return self.global_step / self.trainer.estimated_stepping_batches


def frozen_copy(module: nn.Module) -> nn.Module:
    return deepcopy(module).requires_grad_(False)
