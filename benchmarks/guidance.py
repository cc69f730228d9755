"""Guided against unguided attention on large painted clots, whose signal is a few faint spots."""

import contextlib
import io

import numpy as np
from common import WORK

from mil_lightning import run

CLOTS = {"cohort.root": WORK / "clots_spots", "cohort.signal": "spots", "cohort.count": 240, "cohort.side": 1024}
SETTINGS = CLOTS | {"data.tiling.patch_size": 32, "data.store": WORK / "store", "trainer.max_epochs": 10}
SETTINGS |= {"split.method": "kfold", "split.folds": 2, "seed_everything": [0, 1, 2]}
# With the platelets' hue taken for the red cells', both branches are led away from most telling patches.
WRONG_HUES = {"class_path": "clot_lightning.Composition", "init_args": {"hues": {"red_cells": [270, 325]}}}
MODELS = {"unguided": {"model.aggregator.guided": False}, "guided": {}, "misled": {"data.extras": [WRONG_HUES]}}


def main() -> None:
    print("| Model | Slide AUROC | Folds that kept the guidance |")
    for name, own in MODELS.items():
        with contextlib.redirect_stdout(io.StringIO()):
            seeds = [each.metrics for each in run("demo_clot", SETTINGS | own | {"output": WORK / "guidance" / name})]
        aurocs = [each["slide"]["auroc"] for each in seeds]
        kept = [fold["fitted"].get("guidance", 0) for each in seeds for fold in each["folds"].values()]
        spread = f"{np.mean(aurocs):.3f} ± {np.std(aurocs, ddof=1):.3f}"
        print(f"| {name} | {spread} | {sum(kept):.0f} of {len(kept)} |", flush=True)


if __name__ == "__main__":
    main()
