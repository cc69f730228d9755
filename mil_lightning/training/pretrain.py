"""Runs a pretraining experiment: slides in, an encoder file out."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from lightning import Callback, Trainer, seed_everything

from datamodules import PatchViews
from datamodules.cohorts.splits import Fold, apart_from_tests
from datamodules.errors import DamagedFile, UserError
from datamodules.features.store import Store
from datamodules.files import digest, holds_tensors, read_json, write_json
from datamodules.pixels.streaming import require_files
from mil_lightning.config.experiment import Experiment
from mil_lightning.execution.checkpoints import ResumeCheckpoint, is_checkpoint
from mil_lightning.execution.fit import Fit
from mil_lightning.execution.trainer import fastest_precision, make_trainer
from mil_lightning.runs.run_folder import FORMAT, RunFolder, write_history
from mil_lightning.training.run import Run

_FOLD = "pretraining"


@dataclass(frozen=True)
class Pretraining(Run):
    """Uses every slide, labelled or not, that the sheet does not mark for testing."""

    data: PatchViews

    @classmethod
    def open(cls, experiment: Experiment) -> Self:
        data = experiment.make("data")
        data.encoder.settings("")  # refuses an unknown encoder
        study = experiment.open_study(data, labelled_only=False)
        return cls(experiment, data, replace(study, identified=apart_from_tests(study.identified)))

    @cached_property
    def inputs(self) -> dict[str, str]:
        return super().inputs | {"encoders": digest([self.data.encoder.identity("", self.data.tiling)])}

    def describe(self) -> str:
        heading = f"{self.experiment.name}: pretraining on {len(self.study.slides):,} slides"
        return "\n".join([heading, *self.study.describe_warnings()])

    def check(self) -> None:
        super().check()
        if self.experiment.settings.search:
            raise UserError("Pretraining has no validation slides, so it cannot search.")
        require_files(self.study.slides)
        self.study.check_outlines(with_labels=False)

    def is_complete(self) -> bool:
        with suppress(DamagedFile):
            return bool(read_json(self.folder.metrics)) and holds_tensors(self.folder.frozen_encoder(0))
        return False

    def recorded(self) -> Self:
        self.study.check_skipped()
        if self.data.encoder.weights == "pretrained":  # a compute node may be unable to download them
            Store(self.data.store, self.folder.path / "store").encoder_copy(self.data.encoder)
        self.folder.save_splits([Fold(_FOLD, self.study.slides, [], [])])
        return self

    def fits(self) -> list[Fit]:
        return [Fit(_fit, self.experiment, self.data.for_study(self.study, self.experiment.seed))]

    def finish(self, results: list[Any]) -> None:
        write_json(self.folder.metrics, {"format": FORMAT, "pretraining": results[0], "skipped": self.study.skipped})
        (self.folder.fold(_FOLD) / "last.ckpt").unlink(missing_ok=True)


def _fit(experiment: Experiment, data: PatchViews) -> dict:
    folder = RunFolder(experiment.output)
    seed_everything(experiment.seed, verbose=False)
    model, last = experiment.make("model"), folder.fold(_FOLD) / "last.ckpt"
    options = {"precision": fastest_precision(experiment), "default_root_dir": last.parent}
    trainer = make_trainer(experiment, [_RecordEpochs(last.parent), ResumeCheckpoint(last)], "Pretraining", **options)
    trainer.fit(model, datamodule=data, ckpt_path=last if is_checkpoint(last) else None, weights_only=True)
    if trainer.is_global_zero:
        model.export(folder.frozen_encoder(0))
    patches = sum(len(request.coords) for request in data.chosen_patches())
    return {"slides": len(data.study.slides), "patches": patches, "loss": model.history}


class _RecordEpochs(Callback):
    """Writes history.csv before each epoch, and at the end."""

    def __init__(self, home: Path) -> None:
        self.home = home

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero and pl_module.history:
            write_history(self.home, [{"epoch": n, "train/loss": loss} for n, loss in enumerate(pl_module.history, 1)])

    on_train_end = on_train_epoch_start
