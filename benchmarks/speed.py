"""The table of `make bench`. Run it on an idle machine."""

import argparse
import sys
from functools import partial
from pathlib import Path

from common import LIGHTNING, WORK, alternate, row, timed_command
from end_to_end import steps
from epochs import large_bags, small_bags
from extraction import commands, encoders, tissue
from feeding import feeding
from reading import reading
from side_by_side import side_by_side
from views import views

from mil_lightning.execution.process import tuned_process


def start_up(source: Path | None) -> None:
    places = ("--cohort.root", WORK / "demo", "--data.store", WORK / "store", "--output", WORK / "finished")
    places += ("--data.encoders", "[resnet18.tv_in1k]")
    contenders = {
        "help": partial(timed_command, *LIGHTNING, "--help"),
        "finished": partial(timed_command, *LIGHTNING, "run", "demo", *places),
        "import": partial(timed_command, sys.executable, "-c", "import lightning"),
    }
    contenders["finished"]()
    seconds = alternate(contenders, rounds=5)
    row("`lightning --help`", "`import lightning`", seconds["help"], seconds["import"], "s")
    row("`lightning run`, finished", "`import lightning`", seconds["finished"], seconds["import"], "s")


ALL = (start_up, views, steps, small_bags, large_bags, side_by_side, feeding, reading, tissue, encoders, commands)
PARTS = {part.__name__: part for part in ALL}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tissue", type=Path, help="a small real slide whose pixels fill the test slides")
    parser.add_argument("--bags", type=Path, help="what make_bags.py wrote; without it, no folds are timed")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    print("| Work | Beside | Ours : theirs | Our speed |\n|---|---|---|---|")
    with tuned_process():
        for name in args.only:
            if PARTS[name] is not side_by_side:
                PARTS[name](args.tissue)
            elif args.bags:
                side_by_side(args.bags)
