"""Survival, a search, an export, the viewer, the gallery and a transformers model, as the cohort grows tenfold.

Each cell has the seconds from Python, whose libraries are loaded, and from the command line.
"""

import argparse
import io
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np
import pandas
from common import LIGHTNING, WORK, tiled_slide, timed, timed_command
from drivers import seconds_of_run_and_drivers
from scale import SETTINGS, cohort

import mil_lightning
from mil_lightning.config.experiment import as_arguments

SEARCH = {"search": {"trials": 4, "space": {"model.optimizer.lr": {"low": 1e-4, "high": 1e-2, "log": True}}}}


def both_ways(command: str, folder: Path, settings: dict[str, Any], fresh: tuple[str, ...] = ("output",)) -> str:
    first, second = (settings | {key: folder / way / key for key in fresh} for way in ("python", "shell"))
    here = timed(getattr(mil_lightning, command), "my_slides", first)
    return f"{here:.1f} / {timed_command(*LIGHTNING, command, 'my_slides', *as_arguments(second)):.1f}"


def first_view(url: str) -> None:
    for address in (url, url.replace("?", "0/0/view.json?")):
        urlopen(address).read()


def view_from_python(run: Path) -> None:
    with mil_lightning.view(run, wait=False) as served:
        first_view(served.url)


def view_from_shell(run: Path) -> None:
    with subprocess.Popen([*LIGHTNING, "view", run], stdout=subprocess.PIPE, text=True) as server:
        try:
            first_view(next(filter(None, (re.search(r"http\S+", line) for line in server.stdout)))[0])
        finally:
            server.kill()


def cells(count: int) -> Iterator[str]:
    shutil.rmtree(folder := WORK / "features", ignore_errors=True)
    cohort(folder / "cohort", count, 16)
    sheet, rng = pandas.read_csv(folder / "cohort" / "labels.csv"), np.random.default_rng(0)
    sheet.assign(time=rng.exponential(20, count), event=rng.integers(2, size=count), age=rng.normal(60, 9, count)).drop(
        columns="label"
    ).to_csv(folder / "survival.csv", index=False)
    settings = SETTINGS | {"cohort.root": folder / "cohort", "data.store": folder / "store"}
    mil_lightning.run("my_slides", settings | {"output": (run := folder / "run")})
    survival = {"cohort.labels": folder / "survival.csv", "cohort.covariates": ["age"], "cohort.outcome": "survival"}
    yield both_ways("run", folder / "survival", settings | survival)
    yield both_ways("run", folder / "search", settings | SEARCH)
    here = timed(mil_lightning.export, run, folder / "export")
    yield f"{here:.1f} / {timed_command(*LIGHTNING, 'export', run, '--output', folder / 'export_2'):.1f}"
    yield f"{timed(view_from_python, run):.1f} / {timed(view_from_shell, run):.1f}"
    yield f"{seconds_of_run_and_drivers('my_slides', settings)[1]:.1f}"
    slides = {"class_path": "datamodules.SlideFiles", "init_args": {"paths": [str(tiled_slide(None, 512, count * 12))]}}
    encoding = {"cohort": slides, "data.encoders": ["facebook/dinov2-small"], "data.tiling.min_tissue": 0}
    yield both_ways("prepare", folder / "transformers", encoding, ("output", "data.store"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[200, 2000], help="slides in the cohort")
    print("| Slides | Survival with age | A search of 4 trials | `export` | `view` | Gallery and patterns | DINOv2-S |")
    print("|---" * 7 + "|")
    for count in parser.parse_args().counts:
        with redirect_stdout(io.StringIO()):
            found = list(cells(count))
        print(f"| {count:,} | {' | '.join(found)} |", flush=True)
