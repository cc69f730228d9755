"""Checks the product on this machine's GPUs against its CPU, and prints one table. It fails if a result differs.

The slides are painted, so the times show the machine and not a cohort. They include each command's start.
"""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas
import torch

from datamodules import SyntheticLesions
from mil_lightning import predict, prepare, run
from mil_lightning.execution.gpus import unusable_gpu

Settings = dict[str, Any]
Work = Callable[[Path, Settings], np.ndarray]
CPU: Settings = {"trainer.accelerator": "cpu", "trainer.precision": 32}
# Without chance in the steps, two devices can be compared.
STEADY: Settings = {"model.aggregator.dropout": 0, "model.aggregator.views": 1, "model.select": "last"}


@dataclass
class Study:
    """Each method does one kind of work in a new folder, and returns what can be compared."""

    root: Path
    encoder: str

    def _settings(self, folder: Path, given: Settings) -> Settings:
        places = {"cohort.root": self.root / "cohort", "output": folder, "data.store": self.root / "store"}
        return places | {"data.encoders": [self.encoder], "data.tiling.patch_size": 128, "split.folds": 2} | given

    def fill_store(self, folder: Path, given: Settings) -> Any:
        prepare("my_slides", self._settings(folder, given))

    def extraction(self, folder: Path, given: Settings) -> np.ndarray:
        prepare("my_slides", self._settings(folder, given) | {"data.store": folder / "store"})
        return np.concatenate(list(map(np.load, pandas.read_csv(folder / "prepared" / "slides.csv").features_1)))

    def on_features(self, folder: Path, given: Settings) -> np.ndarray:
        results = run("my_slides", self._settings(folder, given) | STEADY | {"trainer.max_epochs": 10})
        return results.predictions.p_tumor.to_numpy()

    def end_to_end(self, folder: Path, given: Settings) -> np.ndarray:
        tuning = {"data": "datamodules.PatchClips", "model.end_to_end.gradient": "exact", "trainer.max_epochs": 1}
        return run("my_slides", tuning | self._settings(folder, given) | STEADY).predictions.p_tumor.to_numpy()

    def prediction(self, folder: Path, given: Settings) -> np.ndarray:
        trained, slides = self.root / "on_features" / "CPU", self.root / "cohort" / "slides"
        return predict(trained, slides, folder, given | {"data.store": folder / "store"}).predictions.p_tumor.to_numpy()


def agreement(found: np.ndarray, expected: np.ndarray, is_trained: bool, is_full: bool) -> tuple[str, bool]:
    """Half precision rounds to two or three digits, and training amplifies that, so those need only be close."""
    if found.ndim == 2:
        lowest = torch.cosine_similarity(*(torch.tensor(each).float() for each in (found, expected))).min().item()
        return f"cosine {lowest:.4f}", lowest >= (0.999 if is_full else 0.99)
    gap = float(abs(found - expected).mean())
    return f"probabilities differ by {gap:.4f}", gap < (0.2 if is_trained else 0.01 if is_full else 0.05)


def variants(accelerator: str) -> Iterator[tuple[str, Settings]]:
    device = {"trainer.accelerator": accelerator}
    for precision in ("32", "bf16-mixed", "16-mixed"):
        if precision != "bf16-mixed" or accelerator == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False):
            yield precision, device | {"trainer.precision": precision}
    if accelerator == "cpu" or torch.cuda.device_count() > 1:
        yield "two ranks", device | {"trainer.devices": 2, "trainer.strategy": "ddp"}


def timed(work: Work, folder: Path, given: Settings) -> tuple[np.ndarray, float]:
    start = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        return work(folder, given), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="gpu", help="cpu tries this script without a GPU")
    parser.add_argument("--encoder", default="resnet18.tv_in1k")
    parser.add_argument("--side", type=int, default=1536, help="of the 24 slides, in pixels")
    args, rows, all_agree = parser.parse_args(), [], True
    if args.accelerator != "cpu" and not torch.cuda.is_available():
        sys.exit(unusable_gpu() or "torch sees no GPU.")
    with TemporaryDirectory() as name:
        study = Study(Path(name), args.encoder)
        SyntheticLesions(str(study.root / "cohort"), count=24, side=args.side).read()
        timed(study.on_features, study.root / "warm-up", CPU)  # so that no time holds imports or a download
        works = {"Extraction": study.extraction, "Training on features": study.on_features}
        for title, work in (works | {"End to end": study.end_to_end, "Prediction": study.prediction}).items():
            home, is_trained = study.root / work.__name__, work in (study.on_features, study.end_to_end)
            if is_trained:  # so that the time is the training's
                timed(study.fill_store, home / "prepared", CPU)
            expected, on_cpu = timed(work, home / "CPU", CPU)
            for variant, given in variants(args.accelerator):
                # Two ranks take the steps of one process that accumulates two.
                halves = is_trained and "trainer.devices" in given
                accumulated = CPU | {"trainer.accumulate_grad_batches": 2}
                reference = timed(work, home / "accumulated", accumulated)[0] if halves else expected
                if is_trained:
                    timed(study.fill_store, home / "prepared", given)
                found, seconds = timed(work, home / variant, given)
                text, agrees = agreement(found, reference, is_trained, variant == "32")
                cells = title, variant, f"{seconds:.1f}", f"{on_cpu / seconds:.1f}x", text, "yes" if agrees else "NO"
                rows.append(f"| {' | '.join(cells)} |")
                all_agree &= agrees
    print("| Work | Precision or ranks | Seconds | Speed against the CPU in float32 | Against its result | Agrees |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")
    sys.exit(0 if all_agree else 1)


if __name__ == "__main__":
    main()
