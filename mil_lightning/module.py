"""The LightningModule that trains any aggregator."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from datamodules import Bag, BagData, PatchClips, Task, UserError
from datamodules.errors import WrongWidth
from datamodules.features.network import Concatenated
from datamodules.features.precision import autocast, encoder_dtype
from datamodules.patch_clips import PixelBag
from datamodules.ranges import DropoutRate
from datamodules.sampling import Sampling
from mil_lightning.aggregator import Aggregator, AggregatorFactory, Output
from mil_lightning.end_to_end import EndToEnd
from mil_lightning.layers import Dropout
from mil_lightning.pilot.survey import Pilot
from mil_lightning.standardize import Standardize
from mil_lightning.two_pass import encode

OptimizerFactory = Callable[[Iterable], Optimizer]
_HALF_FROM_VALUES = 2**20
_ANY_WIDTH = 64
END_TO_END = "end-to-end"


@dataclass
class Stage:
    """One `Trainer.fit` of a fold."""

    name: str = "fit"
    epochs: int | None = None
    """None leaves it to `trainer.max_epochs`, and 0 only validates."""
    may_keep_start: bool = False
    """Validation may prefer the model as the stage before left it."""
    competes: bool = False
    """It trains another model than the stage before, and validation keeps the better of the two."""
    required: bool = False
    """The next stage is built from this one's result, so it runs even with `frozen_epochs: 0`."""


@dataclass
class Prediction:
    """One slide's results, off the device."""

    probabilities: np.ndarray
    scores: np.ndarray
    maps: dict[str, np.ndarray]


class Mil(LightningModule):
    """Trains an aggregator on slide labels.

    Args:
        aggregator: The network over a bag.
        optimizer: Any torch optimiser.
        schedule: `cosine` lowers the learning rate to zero over the epochs.
        sampling: How training bags are drawn.
        standardize: Scales each feature by its mean and deviation on the training slides.
        feature_dropout: Drops this share of the features in training.
        select: What picks the epoch on the n validation slides. `auroc` keeps the latest whose AUROC is within 1/n of
            the best, `loss` the one with the lowest loss, and `last` the last.
        end_to_end: How the encoder is trained, if the data is `PatchClips`.
    """

    def __init__(
        self,
        aggregator: AggregatorFactory,
        optimizer: OptimizerFactory = lambda parameters: torch.optim.Adam(parameters, lr=2e-4, weight_decay=1e-4),
        schedule: Literal["cosine", "constant"] = "cosine",
        sampling: Sampling | None = None,
        standardize: bool = True,
        feature_dropout: DropoutRate = 0.0,
        select: Literal["auroc", "loss", "last"] = "auroc",
        end_to_end: EndToEnd | None = None,
    ) -> None:
        super().__init__()
        self.make_aggregator, self.make_optimizer, self.schedule = aggregator, optimizer, schedule
        self.sampling = sampling or Sampling()
        self.standardizes, self.select = standardize, select
        self.feature_dropout = Dropout(feature_dropout)
        self.end_to_end = end_to_end or EndToEnd()
        self.encoder: Concatenated | None = None
        self.asked_precision: str | int | None = None

    def build(self, in_features: int, task: Task) -> None:
        """Makes the network, whose shape follows from the data."""
        self.task = task
        self.standardize = Standardize(in_features)
        self.aggregator = self.make_aggregator(in_features, task)

    def learns_from_outlines(self, task: Task) -> bool:
        trial = self.try_settings(task)
        return trial is not None and trial.needs_patch_labels

    def try_settings(self, task: Task) -> Aggregator | None:
        """Builds the network and its optimiser, so that what they refuse is heard before any slide is encoded."""
        # The true width is not known yet, and an ensemble of given widths refuses any other.
        with torch.random.fork_rng(devices=[]), suppress(WrongWidth):
            try:
                self.make_optimizer([torch.nn.Parameter(torch.zeros(1, 1))])
                return self.make_aggregator(_ANY_WIDTH, task)
            except (AssertionError, RuntimeError, TypeError, ValueError) as error:
                raise UserError(f"model: {error}") from error
        return None

    def stages(self, data: BagData) -> Iterator[Stage]:
        """Readies the model for each fit in turn. After a `yield`, it holds the weights that validation chose."""
        mean, deviation = data.feature_statistics()
        standardize = Standardize(len(mean))
        if self.standardizes:
            standardize.fit(mean, deviation)
        pilot = Pilot(data, standardize)
        data.task = self._settled_task(data, pilot).for_training(slide.labels for slide in data.fold.train)
        self.build(len(mean), data.task)
        self.standardize = standardize
        self.aggregator.start_from(pilot)
        data.with_patch_labels, self.asked_precision = self.aggregator.needs_patch_labels, data.precision
        if not isinstance(data, PatchClips):
            yield from self.frozen_stages(data)
            return
        networks, frozen_epochs = [encoder.network() for encoder in data.trainable], self.end_to_end.frozen_epochs
        for network in networks:
            self.end_to_end.freeze_layers(network.backbone)
        for stage in self.frozen_stages(data):
            if frozen_epochs:
                yield replace(stage, epochs=frozen_epochs if stage.epochs is None else stage.epochs)
            elif stage.required:
                yield stage
        self.encoder, data.streaming = Concatenated(networks), True
        yield Stage(END_TO_END, may_keep_start=frozen_epochs > 0)

    def _settled_task(self, data: BagData, pilot: Pilot) -> Task:
        """With the negative class that the training slides show, unless the user has named it."""
        if not (task := data.task).seeks_negative:
            return task
        if self.learns_from_outlines(task):
            outlined = data.outlined_classes(data.fold.train, task)
            if len(bare := [name for name in task.classes if name not in outlined]) == 1:
                return task.with_negative(bare[0])
        return task.with_negative(pilot.survey().negative)

    def frozen_stages(self, data: BagData) -> Iterator[Stage]:
        """The fits on stored features. A method of several overrides this."""
        yield Stage()

    def forward(self, bag: Bag) -> Output:
        with self._aggregator_precision():
            return self.aggregator(self._with_features(bag))

    def _with_features(self, bag: Bag) -> Bag:
        features = self._encode(bag) if isinstance(bag, PixelBag) else bag.features
        return replace(bag, features=self.feature_dropout(self.standardize(features)))

    def _aggregator_precision(self, training_values: int = 0) -> AbstractContextManager:
        """In half precision scores would tie. So it serves only where it pays: in training on large stored bags."""
        if self.encoder is not None:
            return autocast(self.device, torch.float32)
        pays = training_values >= _HALF_FROM_VALUES and encoder_dtype(self.device) == torch.bfloat16
        if pays and self.asked_precision is None:
            return autocast(self.device, torch.bfloat16)
        return nullcontext()

    def _encode(self, bag: PixelBag) -> Tensor:
        assert self.encoder is not None and bag.pixels is not None
        settings, dtype = self.end_to_end, encoder_dtype(self.device, self.asked_precision)
        features = encode(self.encoder, bag.pixels, dtype, settings.samples if settings.gradient == "sampled" else None)
        if features.requires_grad:
            if settings.center_gradient and bag.reference is not None:
                # The gradient of the mean that standardisation takes off. The features keep their values.
                mean = encode(self.encoder, bag.reference, dtype).mean(0)
                features = features - (mean - mean.detach())
            if self.standardizes:
                self.standardize.observe(features)
        return features

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.standardize.follow(self.end_to_end.momentum)
        self.aggregator.on_step(self.global_step)

    def training_step(self, bags: list[Bag], batch_idx: int) -> dict[str, Tensor]:
        seed_step(self.device, bags[0].seed)
        targets = [bag.target for bag in bags if bag.target is not None]
        with self._aggregator_precision(max(bag.features.numel() for bag in bags)):
            outputs = self.aggregator.forward_step([self._with_features(bag) for bag in bags])
            losses = self.aggregator.step_losses(outputs, targets)
        first, *others = losses.values()
        loss = sum(others, first)
        if not math.isfinite(loss.item()):
            raise UserError(
                f"The loss is not finite on {', '.join(bag.name for bag in bags)}. "
                "Lower model.optimizer.lr, or try --trainer.precision 32."
            )
        return {"loss": loss} | {name: value.detach() for name, value in losses.items()}

    def validation_step(self, bags: list[Bag], batch_idx: int) -> dict[str, Prediction]:
        return self.predict_step(bags, batch_idx)

    def predict_step(self, bags: list[Bag], batch_idx: int = 0) -> dict[str, Prediction]:
        predictions, columns = {}, [self.task.classes.index(name) for name in self.task.reported]
        for bag in bags:
            output = self(bag)
            # In float32, confident slides would tie at 1.
            probabilities = self.aggregator.probabilities(output.logits.cpu().double()).numpy()[columns]
            if not np.isfinite(probabilities).all():
                raise UserError(f"The model's output is not finite on {bag.name}. Try --trainer.precision 32.")
            scores = output.scores.float().expand(-1, len(columns)).cpu().numpy()[:, columns]
            maps = {name: values.float().cpu().numpy() for name, values in output.maps.items()}
            start = 0
            for slide_id, count in bag.slides.items():
                rows = slice(start, start := start + count)
                # An even share of a patient's attention becomes an even share of each slide's.
                scale = np.float32(len(scores) / count if self.aggregator.score_kind == "attention" else 1)
                own_maps = {name: scale * values[rows] for name, values in maps.items()}
                predictions[slide_id] = Prediction(probabilities, scale * scores[rows], own_maps)
        return predictions

    def parameter_groups(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = [{"params": list(self.aggregator.parameters())}]
        if self.encoder is not None:
            rate = {} if self.end_to_end.encoder_lr is None else {"lr": self.end_to_end.encoder_lr}
            groups.append({"params": [weight for weight in self.encoder.parameters() if weight.requires_grad], **rate})
        return groups

    def configure_optimizers(self) -> Any:
        optimizer, steps = self.make_optimizer(self.parameter_groups()), self.trainer.estimated_stepping_batches
        warmup = 0 if self.encoder is None else self.end_to_end.warmup
        return scheduled(optimizer, steps, self.schedule == "cosine", warmup)


def cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def scheduled(optimizer: Optimizer, steps: float, cosine: bool, warmup: float) -> Any:
    """What `configure_optimizers` returns."""
    for group in optimizer.param_groups:
        # On small bags, the unfused update takes as long as the rest of the step.
        if group.get("fused", False) is None and not group.get("foreach"):
            group["fused"] = True

    def factor(step: int) -> float:
        return min(1, (step + 1) / max(warmup * steps, 1)) * (cosine_decay(step / max(steps, 1)) if cosine else 1)

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def seed_step(device: torch.device, seed: int) -> None:
    # `torch.manual_seed` would also record a stack trace for each absent accelerator, on every step.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
