"""VINO and the main baselines on the five bag cohorts and on the UCSB fields, as one table.

Each cell is the slide / patch AUROC, as the mean over the seeds. Finished runs are not repeated, so several processes
can each take some methods, and a last call prints the whole table.
"""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

import numpy as np

from mil_lightning import run

BAG_COHORTS = ("large", "regions", "scattered", "compact", "subtypes")
# The baselines' settings are those that validation chose on the mosaic cohort.
METHODS: dict[str, dict[str, float]] = {
    "vino": {},
    "abmil": {"model.optimizer.lr": 2e-4, "model.feature_dropout": 0.25},
    "clam_sb": {"model.optimizer.lr": 1e-3, "model.feature_dropout": 0.25},
    "dtfd": {"model.optimizer.lr": 2e-4, "model.feature_dropout": 0.25},
    "mean": {"model.optimizer.lr": 1e-3},
    "max": {"model.optimizer.lr": 1e-3},
}


def cohort_settings(cohort: str, args: argparse.Namespace) -> dict[str, Any]:
    if cohort == "ucsb":
        native = {"data.tiling.patch_size": 96, "data.tiling.mpp": None}
        return {"cohort.root": args.ucsb, "data.store": args.output / "store"} | native
    root = args.bags / cohort
    return {"cohort.root": root, "data": "datamodules.ImportedBags", "data.features": root / "features"}


def cell(method: str, cohort: str, args: argparse.Namespace) -> str:
    seeds = []
    for seed in args.seeds:
        settings = {"config": f"_methods/{method}"} | METHODS[method] | cohort_settings(cohort, args)
        settings |= {"seed_everything": seed, "output": args.output / cohort / method / f"seed_{seed}"}
        with contextlib.redirect_stdout(sys.stderr):
            seeds.append(run("my_slides", settings).metrics)
    levels = [level for level in ("slide", "patch") if seeds[0][level]["auroc"] is not None]
    return " / ".join(f"{np.mean([each[level]['auroc'] for each in seeds]):.3f}" for level in levels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bags", type=Path, help="what make_bags.py wrote")
    parser.add_argument("--ucsb", type=Path, help="the UCSB fields: labels.csv and slides/")
    parser.add_argument("--cohorts", nargs="*", choices=BAG_COHORTS, default=BAG_COHORTS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=Path("runs/cohorts"))
    args = parser.parse_args()
    cohorts = [*args.cohorts, "ucsb"] if args.ucsb else args.cohorts
    print(f"| | {' | '.join(cohorts)} |\n|---|{'---|' * len(cohorts)}")
    for method in args.methods:
        print(f"| {method} | {' | '.join(cell(method, cohort, args) for cohort in cohorts)} |", flush=True)


if __name__ == "__main__":
    main()
