"""The LightningModule that trains any aggregator."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any, Literal

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.optim import Optimizer

from datamodules import Bag, BagData, FoldBags, Sampling, Task, UserError
from datamodules.bags.bag_data import Needs
from datamodules.devices import columns_of
from datamodules.encoders.exported import record_of
from datamodules.errors import Diverged, WrongWidth
from datamodules.files import digest
from datamodules.ranges import DropoutRate
from mil_lightning.models.aggregator import AggregatorFactory
from mil_lightning.models.bag_model import BagModel
from mil_lightning.models.clinical import ClinicalModel
from mil_lightning.models.end_to_end import EndToEnd
from mil_lightning.models.model import OptimizerFactory, seed_step
from mil_lightning.models.pilot.survey import Pilot
from mil_lightning.models.prediction import Prediction, predictions_of
from mil_lightning.models.readout import Readout
from mil_lightning.models.scoreboard import ScoredSlide, Scores, gather, score_epoch, scored_slides
from mil_lightning.models.selection import Choices, Selection
from mil_lightning.models.stages import END_TO_END, EarlierStages, Stage
from mil_lightning.models.standardize import Standardize

Batch = Bag | Sequence[Bag]
_ANY_WIDTH = 64


class Mil(BagModel):
    """Trains an aggregator on slide labels. When a fit ends, it holds the weights of the epoch that `select` picks.

    Args:
        aggregator: The network over a bag.
        optimizer: Any torch optimiser.
        schedule: `cosine` lowers the learning rate to zero over the epochs.
        sampling: How training bags are drawn.
        standardize: Scales each feature by its mean and deviation on the training slides.
        feature_dropout: Drops this share of the features in training.
        select: What picks the epoch on the n validation slides. `auroc` keeps the latest whose AUROC, or other
            headline metric, is within 1/n of the best, `loss` the one with the lowest loss, and `last` the last.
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
        super().__init__(aggregator, optimizer, standardize, feature_dropout, _settings(EndToEnd, end_to_end))
        self.schedule, self.sampling = schedule, _settings(Sampling, sampling)
        self.selection = Selection(select)
        self._earlier_stages: EarlierStages | None = None
        self._repeated: Choices | None = None
        self._is_fitting = False
        self._data_classes: Sequence[str] = ()
        self._losses: dict[str, list[Tensor]] = defaultdict(list)
        self._scored: dict[str, ScoredSlide] = {}

    def stored_arguments(self) -> dict[str, Any]:
        settings = {"sampling": asdict(self.sampling), "end_to_end": asdict(self.end_to_end)}
        return super().stored_arguments() | settings | {"aggregator": self.make_aggregator.description}

    @property
    def needs(self) -> Needs:
        """What the present stage needs from the DataModule."""
        return Needs(self.sampling, self.aggregator.needs_patch_labels, pixels=self.encoder is not None)

    @property
    def learns_from_outlines(self) -> bool:
        return getattr(self.make_aggregator.product, "needs_patch_labels", False)

    def check_settings(self, task: Task) -> None:
        """Tries out the aggregator and the optimiser, so that they can refuse a setting before any slide is encoded."""
        # The true width is not known yet, and an ensemble of given widths refuses any other.
        with isolate_rng(include_cuda=False), suppress(WrongWidth):
            try:
                self.make_optimizer([torch.nn.Parameter(torch.zeros(1, 1))])
                self.build_aggregator(_ANY_WIDTH, task)
            except (AssertionError, RuntimeError, TypeError, ValueError) as error:
                raise UserError(f"model: {error}") from error

    def describe_method(self) -> str:
        """Sentences for a paper on what this module adds to its aggregator."""
        return ""

    # Stages

    def stages(self, data: BagData) -> Iterator[Stage]:
        """Builds the model for the data's fold, and readies it for each stage in turn. The caller trains each."""
        torch.manual_seed(data.seed)
        self._start_from(data.bags)
        for stage in self._planned_stages(data):
            self.selection.begin(stage, self.weights)
            yield stage
            torch.manual_seed(data.seed)  # the next stage starts alike, whether this one ran or was loaded

    def frozen_stages(self, data: FoldBags) -> Iterator[Stage]:
        """The stages on stored features. After a `yield`, the model holds the weights that validation chose."""
        yield Stage()

    def finish_stage(self) -> None:
        if (weights := self.selection.finish()) is not None:
            self.load_state_dict(weights)
            self.readout = Readout.from_dict(self.selection.best.get("readout", {}))

    def choices(self) -> Choices:
        """What the fold's slides have decided, once all stages are done."""
        return Choices(self.selection.chosen, self.readout.to_dict(), self.task.negative_side)

    def repeat(self, choices: Choices) -> None:
        """Makes the next training follow an earlier one's choices. Its validation slides then decide nothing."""
        self._repeated, self.selection = choices, Selection(self.selection.select, choices.epochs)

    def _planned_stages(self, data: BagData) -> Iterator[Stage]:
        if not data.trainable_encoders:
            yield from self.frozen_stages(data.bags)
            return
        frozen_epochs = self.end_to_end.frozen_epochs
        for stage in self.frozen_stages(data.bags):
            if frozen_epochs:
                yield replace(stage, epochs=frozen_epochs if stage.epochs is None else stage.epochs)
            elif stage.required:
                yield stage
        self.add_encoder(list(map(data.bags.source.at_hand, data.trainable_encoders)))
        yield Stage(END_TO_END, may_keep_start=frozen_epochs > 0)

    def _start_from(self, data: FoldBags) -> None:
        mean, deviation = data.feature_statistics()
        standardize = Standardize(len(mean))
        if self.standardizes:
            standardize.fit(mean, deviation)
        pilot = Pilot(data, standardize)
        self.build(len(mean), self._settled_task(data, pilot).for_training(s.labels for s in data.fold.train))
        self.standardize, self.asked_precision = standardize, data.source.precision
        self.features_digest = digest(data.source.settings())
        self.seen = record_of(data.fold.train + data.fold.val, data.source.encoders)
        self.aggregator.start_from(pilot)
        self.readout = Readout.from_dict(self._repeated.readout if self._repeated else {})
        if data.fold.train[0].covariates:
            self.readout = replace(self.readout, clinical=ClinicalModel.fit(data.fold.train, self.task))

    def _settled_task(self, data: FoldBags, pilot: Pilot) -> Task:
        """The task with the negative class that the training slides show, unless the user has named it."""
        if not (task := data.task).seeks_negative:
            return task
        if self._repeated is not None:
            return task.with_negative(self._repeated.negative)
        if self.learns_from_outlines and len(bare := set(task.classes) - data.outlined_classes()) == 1:
            return task.with_negative(bare.pop())
        return task.with_negative(pilot.survey().negative)

    # Lightning's hooks

    def setup(self, stage: str) -> None:
        data, self._is_fitting = getattr(self.trainer, "datamodule", None), stage == "fit"
        if self._is_fitting and not self.is_built and isinstance(data, BagData):
            untrained = deepcopy(self)
            with isolate_rng():
                # Passing through the stages untrained leaves the layers of the last, which the Trainer is to train.
                *earlier, _ = self.stages(data)
            self._earlier_stages = EarlierStages(untrained, len(earlier)) if earlier else None
        elif self._is_fitting and not self.selection.is_open:
            self.selection = Selection(self.selection.select)
            self.selection.begin(Stage(), self.weights)

    def on_fit_start(self) -> None:
        data = self._meet_data()
        if data is not None:
            self.seen |= record_of(data.fold.train + data.fold.val, data.source.encoders)
        if (earlier := self._earlier_stages) is not None:
            self._earlier_stages = None
            trained = earlier.train(self.trainer, self.trainer.datamodule)  # type: ignore[attr-defined]
            self.load_state_dict(self.trainer.strategy.broadcast(trained.weights()))
            self.selection = trained.selection

    def on_fit_end(self) -> None:
        self._is_fitting = False
        self.finish_stage()

    def on_validation_start(self) -> None:
        if not self._is_fitting:
            self._meet_data()

    def on_test_start(self) -> None:
        if (data := self._meet_data()) is not None:
            self.seen.require_unseen(data.fold.test, data.study.slides, data.study.cohort.patient_ids, "This model")

    def on_predict_start(self) -> None:
        self._meet_data()

    def _meet_data(self) -> FoldBags | None:
        """Refuses a DataModule that does not fit the model. None stands for loaders of the user's own."""
        if not self.is_built:
            raise UserError(_NOT_BUILT)
        self._data_classes = self.task.reported
        if not isinstance(datamodule := getattr(self.trainer, "datamodule", None), BagData):
            return None
        data = datamodule.bags
        if not self.task.reads_like(data.task):
            raise UserError(f"The model knows {self.task.describe()}, and the data has {data.task.describe()}.")
        if self.encoder is not None and not datamodule.trainable_encoders:
            raise UserError("This model has trained its own encoder, so it needs the pixels of PatchClips.")
        if self.encoder is None and self.features_digest not in (None, digest(data.source.settings())):
            raise UserError(f"This model was trained on other features than these: {data.source.describe()}.")
        self._data_classes, self.asked_precision = data.task.classes, data.source.precision
        return data

    def configure_optimizers(self) -> Any:
        if not self.is_built:
            raise UserError(_NOT_BUILT)
        if self.selection.stage.epochs == 0:
            return None
        warmup = 0 if self.encoder is None else self.end_to_end.warmup
        return self.scheduled_optimizer(self.schedule == "cosine", warmup)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["selection"] = self.selection.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._is_fitting:
            self.selection.load_state_dict(checkpoint["selection"])
            self._earlier_stages = None

    def on_train_epoch_start(self) -> None:
        self._losses.clear()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        bags = [self._with_own_labels(bag) for bag in _bags_in(batch)]
        if bags[0].seed is not None:
            seed_step(self.device, bags[0].seed)
        with self.aggregator_precision(max(bag.features.numel() for bag in bags)):
            outputs = self.aggregator.forward_step([self.aggregator_input(bag) for bag in bags])
            losses = self.aggregator.step_losses(outputs, [bag.target for bag in bags if bag.target is not None])
        # Logged once an epoch: `log` in every step would add a tenth to a step on a small bag.
        for name, value in losses.items():
            self._losses[name].append(value.detach())
        first, *others = losses.values()
        loss = sum(others, first)
        if not math.isfinite(loss.item()):
            raise Diverged(
                f"The loss is not finite on {', '.join(bag.name for bag in bags)}. "
                "Lower model.optimizer.lr, or try --trainer.precision 32."
            )
        if not getattr(self.trainer.model, "find_unused_parameters", True):
            # Plain DDP waits for a gradient of every weight, and some methods leave weights idle on some bags.
            loss = loss + 0 * sum(weight.sum() for weight in self.aggregator.parameters())
        return loss

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.standardize.follow(self.end_to_end.momentum)
        self.aggregator.on_step(self.global_step)

    def on_train_epoch_end(self) -> None:
        for name, value in self._training_losses().items():
            self.log(name, value, prog_bar=name == "train/loss", sync_dist=self.trainer.world_size > 1)

    def _training_losses(self) -> dict[str, float]:
        """The means over the epoch so far. Ranks may have met different losses, so they are gathered by name."""
        own = {
            str(self.global_rank): {name: torch.stack(values).mean().item() for name, values in self._losses.items()}
        }
        ranks = (gather(own) if self.trainer.world_size > 1 else own).values()
        names = dict.fromkeys(name for rank in ranks for name in rank)
        means = {f"train/{name}_loss": fmean(rank[name] for rank in ranks if name in rank) for name in names}
        return means | {"train/loss": sum(means.values(), 0.0)}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        for bag in _bags_in(batch):
            slides = bag.slides or {f"{self.global_rank}.{len(self._scored)}": len(bag.features)}
            self._scored |= scored_slides(
                self(bag), replace(self._with_own_labels(bag), slides=slides), self.aggregator
            )

    def on_validation_epoch_end(self) -> None:
        counts = self.selection.is_open and not self.trainer.sanity_checking
        scores = self._log_scores("val", chooses=counts and self._repeated is None)
        if counts:
            metrics = self._training_losses() | {f"val/{name}": value for name, value in scores.metrics.items()}
            self.selection.add_epoch(self.current_epoch, metrics, scores, self.weights)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _log_scores(self, role: str, chooses: bool = False) -> Scores:
        scores, self._scored = (
            score_epoch(self._scored, self.task, self.readout, chooses, self.trainer.world_size > 1),
            {},
        )
        self.readout = scores.readout
        for name, value in scores.metrics.items():
            is_slide_metric = name.startswith("slide")
            # A monitored metric must be there even where it is undefined.
            if value is not None or is_slide_metric:
                shown = math.nan if value is None else value
                self.log(f"{role}/{name}", shown, is_slide_metric, sync_dist=self.trainer.world_size > 1)
        return scores

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> dict[str, Prediction]:
        """Predicts each slide of a batch, by its id.

        A bag that names no slide gets its batch's number and its place.
        """
        numbered = enumerate(_bags_in(batch))
        return {name: each for n, bag in numbered for name, each in self._predict(bag, f"{batch_idx}.{n}").items()}

    def _predict(self, bag: Bag, default_name: str) -> dict[str, Prediction]:
        slides = bag.slides or {default_name: len(bag.features)}
        return predictions_of(self(bag), slides, bag.covariates, self.aggregator, self.readout)

    def _with_own_labels(self, bag: Bag) -> Bag:
        """The bag with the columns of its labels in the network's order."""
        if bag.target is None:
            raise UserError(f"The bag {bag.name} has no target. Set it from `task.target(labels)`.")
        if not self.task.has_classes or self.task.classes == self._data_classes:
            return bag
        columns = [self._data_classes.index(name) for name in self.task.classes]
        patch_labels = None if bag.patch_labels is None else columns_of(bag.patch_labels, columns)
        return replace(bag, target=columns_of(bag.target, columns), patch_labels=patch_labels)


_NOT_BUILT = (
    "This model has no layers yet. Fit it on a DataModule such as FeatureBags, or load a checkpoint. With loaders of "
    "your own, call model.build(in_features, task) first."
)


def _bags_in(batch: Batch) -> Sequence[Bag]:
    return [batch] if isinstance(batch, Bag) else batch


def _settings(kind: type, given: Any) -> Any:
    """A checkpoint holds a dataclass as a dictionary."""
    return kind(**given or {}) if given is None or isinstance(given, dict) else given
