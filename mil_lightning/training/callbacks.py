"""Checkpoints and the progress bar."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from tqdm import tqdm

from datamodules.files import write_bytes


def save_tensors(path: Path, content: Any) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_bytes(path, buffer.getvalue())


def is_checkpoint(path: Path) -> bool:
    """torch writes a zip archive, whose index comes last. One that is cut short is trained again."""
    return zipfile.is_zipfile(path)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer moves its file in from the system's temporary folder, which a kill can interrupt."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save_tensors(Path(path), checkpoint)


class SaveEachEpoch(Callback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)


class Progress(Callback):
    """One bar for a whole fit, with the latest validation AUROC."""

    def __init__(self, title: str) -> None:
        self.title = title

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        steps = trainer.num_training_batches
        self.bar = tqdm(
            desc=self.title,
            total=steps * (trainer.max_epochs or 0),
            initial=steps * trainer.current_epoch,
            unit="step",
            disable=None if trainer.is_global_zero else True,
        )

    def on_train_batch_end(self, *_: Any) -> None:
        self.bar.update()

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        if (auroc := trainer.callback_metrics.get("val/slide_auroc")) is not None:
            self.bar.set_postfix_str(f"validation AUROC {auroc:.3f}", refresh=False)

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()
