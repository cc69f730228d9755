"""Time and peak memory of each command as a cohort, or a slide, grows tenfold. Imports are left out of the time."""

import argparse
import io
import os
import shutil
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from common import WORK, in_fresh_process, peak_gb, timed

import mil_lightning
from datamodules.synthetic.painting import mottling, write_pyramid

# A tiny encoder on tiny patches, so that everything around the encoder shows.
ENCODER = {"class_path": "datamodules.TimmEncoder", "init_args": {"name": "test_resnet", "weights": "random"}}
SETTINGS = {"data.encoders": [ENCODER], "data.tiling.patch_size": 32, "trainer.max_epochs": 1}
SETTINGS |= {"model.aggregator.width": 32, "split.method": "given", "data.tiling.min_tissue": 0}


def cohort(folder: Path, count: int, patches: int) -> None:
    """Slides of mottled pink, each with a pattern of its own. A quarter are for testing."""
    side = 32 * round(patches**0.5)
    for number in range(count):
        block = np.array((220, 150, 195)) + 8 * mottling(128, 8, np.random.default_rng(number))[..., None]
        image = np.tile(block.astype(np.uint8), (-(-side // 128),) * 2 + (1,))[:side, :side]
        write_pyramid(folder / "slides" / f"{number}.tif", image, 0.5)
    rows = (f"{n},{('normal', 'tumor')[n % 2]},{'train' if n // 2 % 4 else 'test'}\n" for n in range(count))
    (folder / "labels.csv").write_text("slide_id,label,split\n" + "".join(rows))


def measure(command: str, *arguments: Any) -> str:
    import timm  # noqa: F401 (so that its import is not timed)

    function = getattr(mil_lightning, command)
    with redirect_stdout(io.StringIO()):
        return f"{timed(function, *arguments):.1f} s, {peak_gb():.2f} GB"


def commands(count: int, patches: int) -> None:
    shutil.rmtree(folder := WORK / "scale", ignore_errors=True)
    cohort(folder, count, patches)
    os.sync()
    places = {"cohort.root": folder, "data.store": folder / "store", "output": (run := folder / "run")}
    cells = [in_fresh_process(measure, name, "my_slides", SETTINGS | places) for name in ("check", "prepare", "run")]
    (run / "report.html").unlink()
    cells.append(in_fresh_process(measure, "run", "my_slides", SETTINGS | places))
    cells.append(in_fresh_process(measure, "predict", run, folder / "slides", folder / "predicted"))
    print(f"| {count:,} × {patches:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sizes", nargs="*", default=["1000x16", "10000x16", "8x10000", "8x100000"], help="SLIDESxPATCHES"
    )
    print("| Slides × patches | `check` | `prepare` | `run` | Metrics and report | `predict` |\n" + "|---" * 6 + "|")
    for size in parser.parse_args().sizes:
        commands(*map(int, size.split("x")))
