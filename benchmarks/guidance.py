"""Guided against unguided attention on painted clots.

`spots` has large bags with a few faint telling patches. `centers` has small bags from centers with unequal shares of
LAA, with an obvious signal and with none.
"""

import argparse
import contextlib
import io
from typing import Any

import numpy as np
from common import WORK

from mil_lightning import Results, run

SEEDS = [0, 1, 2]
UNGUIDED = {"model.aggregator.guided": False}
LARGE = {"cohort.count": 240, "cohort.side": 1024, "data.tiling.patch_size": 32, "trainer.max_epochs": 10}
LARGE |= {"split.method": "kfold", "split.folds": 2}
# With the platelets' hue taken for the red cells', both branches are led away from most telling patches.
MISLED = {
    "data.extras": [{"class_path": "clot_lightning.Composition", "init_args": {"hues": {"red_cells": [270, 325]}}}]
}


def runs(name: str, signal: str, settings: dict[str, Any]) -> list[Results]:
    settings = settings | {"cohort.root": WORK / f"clots_{signal}", "cohort.signal": signal, "seed_everything": SEEDS}
    settings |= {"output": WORK / "guidance" / signal / name, "data.store": WORK / "store"}
    with contextlib.redirect_stdout(io.StringIO()):
        return run("demo_clot", settings)


def spread(values: list[float]) -> str:
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}"


def spots() -> None:
    print("| Model | Mean AUROC of the folds | Folds that kept the guidance |")
    for name, settings in (("unguided", UNGUIDED), ("guided", {}), ("misled", MISLED)):
        seeds = [each.metrics for each in runs(name, "spots", LARGE | settings)]
        kept = [fold["fitted"].get("guidance", 0) for each in seeds for fold in each["folds"].values()]
        auroc = spread([each["across_folds"]["auroc"]["mean"] for each in seeds])
        print(f"| {name} | {auroc} | {sum(kept):.0f} of {len(kept)} |", flush=True)


def centers() -> None:
    print("| Signal | Model | Mean AUROC of the centers | Center alone |")
    for signal, name, settings in (
        ("red_cells", "guided", {}),
        ("red_cells", "unguided", UNGUIDED),
        ("none", "guided", {}),
    ):
        seeds = [each.metrics for each in runs(name, signal, settings)]
        auroc = spread([each["across_centers"]["auroc"]["mean"] for each in seeds])
        print(f"| {signal} | {name} | {auroc} | {seeds[0]['confounding']['center']:.3f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["spots", "centers"])
    {"spots": spots, "centers": centers}[parser.parse_args().task]()
