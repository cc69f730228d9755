"""Scores each epoch on the validation slides, and keeps the best weights."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from torch import Tensor

from datamodules import BagData, Task
from mil_lightning.evaluation.auroc import number
from mil_lightning.evaluation.cases import Cases
from mil_lightning.evaluation.metrics import class_aurocs, log_losses
from mil_lightning.evaluation.patches import LabelledPatches, score_patches, scored_classes
from mil_lightning.module import Prediction
from mil_lightning.tracking import Tracker
from mil_lightning.training.ranks import gather


def weights_of(module: torch.nn.Module) -> dict[str, Tensor]:
    return {name: value.detach().to("cpu", copy=True) for name, value in module.state_dict().items()}


class Validation(Callback):
    """Only slide labels pick the epoch. Patch AUROC, where outlines allow it, is logged and no more."""

    def __init__(self, data: BagData, task: Task, tracker: Tracker) -> None:
        self.data, self.task, self.tracker = data, task, tracker
        self.stage = ""
        self.history: list[dict[str, Any]] = []
        self.best: dict[str, Any] = {}
        """The chosen `epoch` with its `weights` and validation `probabilities`, and the `peak` merit so far."""
        self._predictions: dict[str, Prediction] = {}
        self._losses: dict[str, list[Tensor]] = defaultdict(list)
        self._outlined = data.outlined_classes(data.fold.val, task)
        self._truth = {slide.slide_id: data.patch_labels(slide, task) for slide in data.fold.val if self._outlined}

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        for name, loss in outputs.items():
            if name != "loss":
                self._losses[name].append(loss)

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        self._predictions |= outputs

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        predictions, self._predictions = gather(self._predictions), {}
        if trainer.sanity_checking:
            return
        task, slides = self.task, [slide for slide in self.data.fold.val if slide.slide_id in predictions]
        probabilities = {name: prediction.probabilities.tolist() for name, prediction in predictions.items()}
        cases = Cases.of(slides, probabilities, task, "")
        scored = scored_classes(task.with_negative(module.task.negative), self._outlined)
        patches = [
            LabelledPatches.of("", predictions[slide.slide_id].scores, module.aggregator.score_kind, truth, scored)
            for slide in slides
            if (truth := self._truth.get(slide.slide_id)) is not None
        ]
        aurocs, loss = class_aurocs(cases, task), float(log_losses(cases, task).mean())
        losses = {f"train/{name}_loss": torch.stack(values).mean().item() for name, values in self._losses.items()}
        self._losses.clear()
        metrics = losses | {
            "train/loss": sum(losses.values()),
            "val/loss": loss,
            "val/slide_auroc": number(aurocs.mean()),
            "val/patch_auroc": score_patches(patches, task, 0)["auroc"],
        }
        module.log_dict({name: value for name, value in metrics.items() if value is not None}, batch_size=1)
        earlier = max((entry["epoch"] for entry in self.history if entry["stage"] != self.stage), default=0)
        self.history.append({"epoch": (epoch := earlier + trainer.current_epoch + 1), "stage": self.stage, **metrics})
        if trainer.is_global_zero:
            self.tracker.log_epoch(self.history[-1])
        merit = {"auroc": float(np.nan_to_num(aurocs).mean()), "loss": -loss, "last": 0.0}[module.select]
        # On few slides an early epoch often leads by luck, so a later one wins unless it trails by a slide's worth.
        tolerance = 1 / len(slides) if module.select == "auroc" else 0
        peak = max(merit, self.best.get("peak", merit))
        if merit >= peak - tolerance:
            self.best = {"epoch": epoch, "peak": peak, "probabilities": probabilities, "weights": weights_of(module)}
            self.best |= {"auroc": float(np.nan_to_num(aurocs).mean()), "loss": loss}

    def keep_better(self, rival: dict[str, Any]) -> None:
        """By AUROC, or by loss where the two are within a slide's worth of each other."""
        lead = rival["auroc"] - self.best["auroc"]
        if (lead > 0) if abs(lead) > 1 / len(rival["probabilities"]) else (rival["loss"] < self.best["loss"]):
            self.best = rival

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "best": self.best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history, self.best = state_dict["history"], state_dict["best"]
