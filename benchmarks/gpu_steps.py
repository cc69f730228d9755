"""Each method's training step on a GPU: its time, and how often it waits for the device."""

import argparse
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from epochs import TASK, stored_bags
from folds import on_fold
from lightning import Callback, Trainer

from datamodules.cohorts.splits import Fold
from mil_lightning.config.experiment import Experiment
from mil_lightning.execution.process import tuned_process
from mil_lightning.execution.trainer import make_trainer

METHODS = ["vino", "abmil", "acmil", "clam_mb", "dsmil", "dtfd", "rtfm", "transmil"]


class Watch(Callback):
    """Times the second epoch, and has torch warn of each wait in the third."""

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        self.start = time.perf_counter()
        torch.cuda.set_sync_debug_mode("warn" if trainer.current_epoch == 2 else "default")

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_last_batch:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
            if trainer.current_epoch == 1:
                self.seconds = time.perf_counter() - self.start


def step_of(method: str, data: Any, slides: list) -> tuple[float, dict[str, float]]:
    """The seconds of a step, and its waits by the line that caused them."""
    experiment, watch = Experiment.load("my_slides", [f"--config=_methods/{method}"]), Watch()
    data = on_fold(data, data.feature_source(), Fold("fold", slides, slides[:1], []), TASK)
    trainer = make_trainer(experiment, [watch], max_epochs=3, limit_val_batches=0, enable_progress_bar=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.fit(experiment.make("model"), datamodule=data)
    waits = Counter(f"{Path(w.filename).name}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message))
    steps = trainer.num_training_batches
    return watch.seconds / steps, {line: count / steps for line, count in waits.items()}


@tuned_process()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--patches", type=int, default=10_000)
    args = parser.parse_args()
    data, slides, _ = stored_bags(32, args.patches, cache_gb=4)
    print("| Method | ms a step | Waits a step | Where |\n|---|---|---|---|")
    for method in args.methods:
        seconds, waits = step_of(method, data, slides)
        print(f"| {method} | {1000 * seconds:.1f} | {sum(waits.values()):.3g} | {', '.join(waits)} |", flush=True)


if __name__ == "__main__":
    main()
