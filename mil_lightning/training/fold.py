"""Trains one fold stage by stage, and predicts its test slides."""

import multiprocessing
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer, seed_everything
from torch import distributed

from datamodules import BagData, FoldBags, UserError
from datamodules.encoders.exported import export_encoder
from datamodules.errors import Diverged
from mil_lightning.config.experiment import Experiment
from mil_lightning.evaluation.cases import Cases
from mil_lightning.execution.checkpoints import ResumeCheckpoint, is_checkpoint, save_tensors
from mil_lightning.execution.memory import ReturnFreedMemory, return_freed_memory
from mil_lightning.execution.trainer import fastest_precision, make_trainer
from mil_lightning.models.mil import Mil
from mil_lightning.models.readout import PARTS
from mil_lightning.models.scoreboard import gather
from mil_lightning.models.selection import Choices
from mil_lightning.models.stages import Stage, fit_stage
from mil_lightning.report.tracking import Tracker
from mil_lightning.runs.fold_result import FoldResult
from mil_lightning.runs.patch_files import write_patches
from mil_lightning.runs.run_folder import RunFolder, encoder_file, write_history
from mil_lightning.runs.trials import Trial


def train_fold(experiment: Experiment, data: BagData, winner: Trial | None = None) -> None:
    """Leaves a fold's model and its test predictions in the run folder. A search's `winner` is already trained."""
    folder, fold, task = RunFolder(experiment.output), data.bags.fold, data.bags.task
    home = folder.fold(fold.name)
    tracker, title = Tracker(experiment, home, f"fold {fold.name}"), _title(experiment, data)
    if winner is None:
        model = _train(experiment, data, home if fold.is_tested else home / "validated", title, tracker)
    else:
        experiment = experiment.with_values(winner.values)
        model = _train(experiment, data, winner.folder, title)
    selection = model.selection
    if not fold.is_tested:
        model = _train(experiment, data.for_final_model(), home, "On all patients", choices=model.choices())
    writer = _PatchWriter(folder, data.bags)
    trainer = make_trainer(experiment, [writer], logger=False)
    if fold.test:
        trainer.predict(model, datamodule=data, return_predictions=False)
    test = gather(writer.predictions)
    if not trainer.is_global_zero:
        return
    if model.encoder is not None:
        for number, pair in enumerate(zip(data.trainable_encoders, model.encoder.networks, strict=True)):
            export_encoder(encoder_file(home, number), *pair, fold.train + fold.val)
    result = FoldResult(
        selection.best["epoch"],
        selection.history,
        val=selection.best["probabilities"],
        test={name: values for name, (values, _) in test.items()},
        seen=model.seen.to_dict(),
        trained_with=model.task.trained_with(),
        fitted=model.aggregator.fitted_settings(),
        readout=model.readout.to_dict(),
        parts={part: {name: own[part] for name, (_, own) in test.items()} for part in PARTS if model.readout.clinical},
    )
    if winner is not None:
        result.searched, result.model = winner.values, experiment.plain()["model"]
        for epoch in selection.history:
            tracker.log_epoch(epoch)
    folder.save_fold(fold.name, model, result)
    tracker.finish_fold(Cases.of(fold.test, result.test, task, fold.name), task)


def train_trial(experiment: Experiment, data: BagData, trial: Trial) -> None:
    """Trains one model of a search, and notes its validation score. It reads no test slide."""
    title = f"{_title(experiment, data)}, trial {trial.number}"
    try:
        selection = _train(experiment.with_values(trial.values), data, trial.folder, title).selection
    except Diverged as error:
        if distributed.is_initialized():  # the other ranks would wait for this one
            raise
        trial.save_score({"failure": str(error)})
        return
    best = selection.best
    trial.save_score({"merit": best["merit"], "loss": best["loss"], "cases": len(best["probabilities"])})


def _title(experiment: Experiment, data: BagData) -> str:
    """In a worker it names the run too, since the lines of several runs mix."""
    run = f"{experiment.output}: " if multiprocessing.parent_process() else ""
    names, own = [fold.name for fold in data.study.folds], data.bags.fold.name
    return f"{run}Fold {own}" + (f" ({names.index(own) + 1} of {len(names)})" if names[1:] else "")


def _train(
    experiment: Experiment,
    data: BagData,
    home: Path,
    title: str,
    tracker: Tracker | None = None,
    choices: Choices | None = None,
) -> Mil:
    """Takes a model through its stages. Those whose checkpoints in `home` say so are finished, and only loaded."""
    seed_everything(experiment.seed, verbose=False)  # for what an aggregator of the user's draws outside torch
    model: Mil = experiment.make("model")
    if choices is not None:
        model.repeat(choices)
    for stage in model.stages(data):
        return_freed_memory()
        finished = home / f"{stage.name}-finished.ckpt"
        if not is_checkpoint(finished):
            _fit(experiment, model, data, title if stage == Stage() else f"{title}, {stage.name}", tracker, finished)
        # Also after a fit: batch-norm statistics differ between ranks, and rank 0's are the ones saved.
        model.selection.load_state_dict(torch.load(finished, weights_only=True))
        model.finish_stage()
    return model


def _fit(
    experiment: Experiment, model: Mil, data: BagData, title: str, tracker: Tracker | None, finished: Path
) -> None:
    stage = model.selection.stage
    last = finished.with_name(f"{stage.name}-last.ckpt")
    options: dict[str, Any] = {"default_root_dir": finished.parent}
    if stage.epochs:
        options["max_epochs"] = stage.epochs
    if model.encoder is not None and fastest_precision(experiment) == "16-mixed":
        options["precision"] = "16-mixed"  # for its gradient scaler
    callbacks = [_RecordEpochs(finished.parent, tracker), ResumeCheckpoint(last)]
    if model.encoder is not None:
        callbacks.append(ReturnFreedMemory())
    trainer = make_trainer(experiment, callbacks, title, **options)
    fit_stage(trainer, model, data, str(last) if is_checkpoint(last) else None)
    if not model.selection.was_validated:
        raise UserError("No epoch was validated. Check trainer.max_epochs and the Trainer's validation settings.")
    if trainer.is_global_zero:
        save_tensors(finished, model.selection.state_dict())
    trainer.strategy.barrier()


class _RecordEpochs(Callback):
    """Adds each validated epoch to history.csv, and sends it to W&B."""

    def __init__(self, home: Path, tracker: Tracker | None) -> None:
        self.home, self.tracker = home, tracker

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero and not trainer.sanity_checking:
            write_history(self.home, pl_module.selection.history)
            if self.tracker:
                self.tracker.log_epoch(pl_module.selection.history[-1])


class _PatchWriter(Callback):
    """Writes each slide's patch scores as they come, and keeps its predicted values with their parts."""

    def __init__(self, folder: RunFolder, data: FoldBags) -> None:
        self.folder, self.data = folder, data
        self.slides = {slide.slide_id: slide for slide in data.fold.test}
        self.predictions: dict[str, tuple[list[float], dict[str, list[float]]]] = {}

    def on_predict_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        fold = self.data.fold
        for name, result in outputs.items():
            self.predictions[name] = result.values.tolist(), {part: own.tolist() for part, own in result.parts.items()}
            path = self.folder.patch_file(name, fold.name if name in fold.retested else None)
            grid = self.data.source.grid(self.slides[name])
            write_patches(path, result.patches, grid, pl_module.task)
