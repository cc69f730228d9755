"""An epoch on stored features, beside torchmil on large bags and a bare loop on small ones."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import WORK, alternate, peer, row, timed
from folds import on_fold
from lightning import Callback

from datamodules import Binary, FeatureBags, Slide
from datamodules.cohorts.splits import Fold
from datamodules.slides.tiling import Grid
from mil_lightning import Mil, baselines
from mil_lightning.config.experiment import Experiment
from mil_lightning.execution.trainer import make_trainer

TASK, WIDTH = Binary(("normal", "tumor"), "normal"), 1024
METHODS = {"ABMIL": baselines.Abmil, "DSMIL": baselines.Dsmil, "TransMIL": baselines.TransMil}


def stored_bags(count: int, size: int, cache_gb: float) -> tuple[FeatureBags, list[Slide], Path]:
    """Random features in a store, and the same in torchmil's layout."""
    folder, rng = WORK / f"bags_{count}x{size}", np.random.default_rng(0)
    data = FeatureBags(store=str(folder / "store"), cache_gb=cache_gb)
    slides = [Slide(str(n), str(n), (TASK.classes[n % 2],), fingerprint=str(n)) for n in range(count)]
    coords = 256 * np.stack(np.divmod(np.arange(size), 100)[::-1], 1)
    for number, slide in enumerate(slides):
        features = rng.standard_normal((size, WIDTH), np.float32)
        for precision, dtype in ((None, np.float16), (32, np.float32)):
            entry = data.feature_source(precision).entry(slide)
            entry.save_grid(Grid(coords, 256, 256, (25_600, 25_600)), 256)
            np.save(entry.file(data.encoders[0]), features.astype(dtype))
        for part, values in (("features", features), ("labels", np.float32([number % 2]))):
            (folder / part).mkdir(exist_ok=True)
            np.save(folder / part / f"{number}.npy", values)
    return data, slides, folder


class Clock(Callback):
    def on_train_epoch_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_epoch_end(self, *_: Any) -> None:
        self.seconds = time.perf_counter() - self.start


def our_epoch(name: str, data: FeatureBags, slides: list[Slide], precision: int | None = None) -> float:
    """Seconds per bag, through the Trainer."""
    model, clock = Mil(METHODS[name]), Clock()
    data = on_fold(data, data.feature_source(precision), Fold("fold", slides, slides[:1], []), TASK)
    options = {"max_epochs": 1, "limit_val_batches": 0, "accelerator": "cpu", "enable_progress_bar": False}
    trainer = make_trainer(Experiment.load("demo"), [clock], **options)
    trainer.fit(model, datamodule=data)
    return clock.seconds / len(slides)


def bare_epoch(name: str, data: FeatureBags, slides: list[Slide], fused: bool | None) -> float:
    model = METHODS[name](WIDTH, TASK)
    optimizer = torch.optim.Adam(model.parameters(), 2e-4, weight_decay=1e-4, fused=fused)
    bags = [replace(bag, features=bag.features.float()) for bag in map(data.feature_source().read, slides)]
    targets = torch.eye(2)

    def loop() -> None:
        for number in torch.randperm(len(bags)).tolist():
            optimizer.zero_grad()
            sum(model.losses(model(bags[number]), targets[number % 2]).values()).backward()
            optimizer.step()

    return timed(loop) / len(bags)


def large_bags(source: Path | None) -> None:
    for name, count in zip(METHODS, (16, 16, 2), strict=True):
        data, slides, folder = stored_bags(count, 10_000, cache_gb=0)
        seconds = alternate(
            {
                "ours": partial(our_epoch, name, data, slides),
                "float32": partial(our_epoch, name, data, slides, 32),
                "default": partial(peer, "epoch", folder, name, WIDTH, False),
                "tuned": partial(peer, "epoch", folder, name, WIDTH, True),
            }
        )
        ms, work = {key: 1000 * value for key, value in seconds.items()}, f"{name}, bags of 10,000 from disk"
        row(work, "torchmil", ms["ours"], ms["default"], "ms a bag")
        row(work, "torchmil tuned, equal precision", ms["ours"], ms["tuned"], "ms a bag")
        row(f"{work}, float32", "torchmil", ms["float32"], ms["default"], "ms a bag")


def small_bags(source: Path | None) -> None:
    data, slides, _ = stored_bags(200, 250, cache_gb=4)
    for name in ("ABMIL", "DSMIL"):
        bare = {"plain": partial(bare_epoch, name, data, slides, None)}
        bare["fused"] = partial(bare_epoch, name, data, slides, True)
        seconds = alternate({"ours": partial(our_epoch, name, data, slides)} | bare, rounds=5)
        ms, work = {key: 1000 * value for key, value in seconds.items()}, f"{name}, bags of 250"
        row(work, "a bare loop", ms["ours"], ms["plain"], "ms a bag")
        row(work, "a bare loop with fused Adam", ms["ours"], ms["fused"], "ms a bag")
