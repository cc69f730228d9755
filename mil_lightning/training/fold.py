"""Trains one fold stage by stage, and predicts its test slides."""

from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer, seed_everything

from datamodules import BagData, PatchClips, Task, UserError
from datamodules.features.exported import export_encoder
from datamodules.splits import Fold
from mil_lightning.evaluation.cases import Cases
from mil_lightning.experiment import Experiment
from mil_lightning.module import Mil, Stage
from mil_lightning.run_folder import FoldResult, RunFolder, encoder_file
from mil_lightning.training.callbacks import SaveEachEpoch, is_checkpoint, save_tensors
from mil_lightning.training.ranks import gather
from mil_lightning.training.trainer import fastest_precision, make_trainer
from mil_lightning.training.validation import Validation, weights_of


def train_fold(experiment: Experiment, data: BagData, fold: Fold, task: Task) -> None:
    folder = RunFolder(experiment.output)
    home = folder.fold(fold.name)
    seed_everything(experiment.seed, verbose=False)
    model: Mil = experiment.make("model")
    data.use(fold, task, model.sampling, experiment.seed)
    validation = Validation(data, task, experiment.tracker(home, f"fold {fold.name}"))
    for stage in model.stages(data):
        finished = home / f"{stage.name}-finished.ckpt"
        if is_checkpoint(finished):
            validation.load_state_dict(torch.load(finished, weights_only=True))
        else:
            _fit(experiment, model, data, stage, validation, finished)
        model.load_state_dict(validation.best["weights"])
        torch.manual_seed(experiment.seed)  # the next stage starts alike, whether this one ran or was loaded
    recorder = _Recorder(folder, data)
    trainer = make_trainer(experiment, [recorder], logger=False)
    trainer.predict(model, datamodule=data, return_predictions=False)
    test = gather(recorder.probabilities)
    if trainer.is_global_zero:
        if isinstance(data, PatchClips) and model.encoder is not None:
            for number, (origin, network) in enumerate(zip(data.trainable, model.encoder.networks, strict=True)):
                export_encoder(encoder_file(home, number), origin, network, fold.train + fold.val)
        best, seen = validation.best, data.record_of(fold.train + fold.val).to_dict()
        result = FoldResult(best["epoch"], validation.history, best["probabilities"], test, seen)
        result.trained_with = {"classes": model.task.classes, "negative": model.task.negative}
        result.fitted = model.aggregator.fitted_settings()
        folder.save_fold(fold.name, model, result)
        validation.tracker.finish_fold(Cases.of(fold.test, test, task, fold.name), task)


def _fit(experiment: Experiment, model: Mil, data: BagData, stage: Stage, validation: Validation, done: Path) -> None:
    last, fold = done.with_name(f"{stage.name}-last.ckpt"), data.fold
    validation.stage, earlier = stage.name, validation.best
    validation.best = earlier | {"weights": weights_of(model)} if stage.may_keep_start else {}
    options: dict[str, Any] = {"default_root_dir": done.parent} | ({"max_epochs": stage.epochs} if stage.epochs else {})
    if model.encoder is not None and fastest_precision(experiment) == "16-mixed":
        options["precision"] = "16-mixed"  # for its gradient scaler
    trainer = make_trainer(experiment, [validation, SaveEachEpoch(last)], f"Fold {fold.name}, {stage.name}", **options)
    if stage.epochs == 0:
        trainer.validate(model, datamodule=data, verbose=False)
    else:
        trainer.fit(model.train(), datamodule=data, ckpt_path=last if is_checkpoint(last) else None, weights_only=True)
    if not validation.best:
        raise UserError("No epoch was validated. Check trainer.max_epochs and the Trainer's validation settings.")
    if stage.competes:
        validation.keep_better(earlier)
    if trainer.is_global_zero:
        save_tensors(done, validation.state_dict())
    # Batch-norm statistics differ between ranks, and rank 0's are the ones saved.
    trainer.strategy.barrier()
    validation.load_state_dict(torch.load(done, weights_only=True))


class _Recorder(Callback):
    """Writes each slide's patch scores as they come."""

    def __init__(self, folder: RunFolder, data: BagData) -> None:
        self.folder, self.data = folder, data
        self.slides = {slide.slide_id: slide for slide in data.fold.test}
        self.probabilities: dict[str, list[float]] = {}

    def on_predict_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        for name, prediction in outputs.items():
            self.probabilities[name] = prediction.probabilities.tolist()
            grid, fold = self.data.grid(self.slides[name]), self.data.fold
            path = self.folder.patch_file(name, fold.name if name in fold.retested else None)
            self.folder.save_patches(path, prediction, grid, pl_module.aggregator.score_kind, pl_module.task)
