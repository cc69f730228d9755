"""Five folds by two seeds of ABMIL as whole processes: side by side, in turn, and in a loop of torchmil."""

import json
import shutil
from pathlib import Path

from common import LIGHTNING, PEERS, WORK, row, timed_command

EPOCHS = 2


def _ours(cohort: Path, *arguments: str) -> float:
    shutil.rmtree(WORK / "folds", ignore_errors=True)
    data = "--cohort.root", cohort, "--data", "datamodules.ImportedBags", "--data.features", cohort / "features"
    study = "--split.method=kfold", "--seed_everything=[0,1]", f"--trainer.max_epochs={EPOCHS}"
    method = "my_slides", "--config=_methods/abmil", "--output", WORK / "folds"
    return timed_command(*LIGHTNING, "run", *method, *data, *study, *arguments)


def side_by_side(bags: Path) -> None:
    for name in ("compact", "large"):
        ours, work = _ours(bags / name), f"ABMIL, 5 folds × 2 seeds × {EPOCHS} epochs on `{name}`"
        # With a strategy named, each model has all the threads that its bags can use.
        row(work, "the same in turn", ours, _ours(bags / name, "--trainer.strategy=single_device"), "s")
        call = ["folds", str(WORK / "folds" / "seed_0" / "splits.csv"), str(bags / name), 2, EPOCHS]
        row(work, "a tuned torchmil loop", ours, timed_command(*PEERS, json.dumps(call)), "s")
