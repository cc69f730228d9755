"""What the benchmarks share: slides to time, a clock and a memory gauge."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from datamodules import SyntheticLesions

WORK = Path("data/benchmarks")


def tissue_image(source: Path | None) -> np.ndarray:
    """A square of tissue from the middle of a real slide, or else a painted one."""
    if source is None:
        source = SyntheticLesions(str(WORK / "painted"), count=2, side=2048).read().slides[1].path
    image = tifffile.imread(source)
    top, left = (length // 2 - 500 for length in image.shape[:2])
    return image[top : top + 1000, left : left + 1000]


def tiled_slide(source: Path | None, width: int, height: int, tile: int = 256) -> Path:
    """A JPEG pyramid at 0.5 mpp that is tissue throughout. It is written once."""
    path = WORK / f"{source.stem if source else 'painted'}_{width}x{height}_{tile}.tif"
    if not path.exists():
        image = tissue_image(source)
        WORK.mkdir(parents=True, exist_ok=True)
        with tifffile.TiffWriter(partial := path.with_suffix(".partial"), bigtiff=True) as tiff:
            for factor in (1, 4, 16):
                rows, columns = height // factor, width // factor
                steps = np.arange(tile) * factor
                tiles = (
                    image.take(y * factor + steps, 0, mode="wrap").take(x * factor + steps, 1, mode="wrap")
                    for y in range(0, rows, tile)
                    for x in range(0, columns, tile)
                )
                layout: Any = {"shape": (rows, columns, 3), "dtype": np.uint8, "tile": (tile, tile), "metadata": None}
                scale: Any = {"resolution": (2e4 / factor,) * 2, "resolutionunit": "CENTIMETER"}
                jpeg: Any = {"compression": "jpeg", "compressionargs": {"level": 80}}
                tiff.write(tiles, subfiletype=int(factor > 1), **layout, **scale, **jpeg)
        partial.rename(path)
    return path


def alternate(contenders: dict[str, Callable[[], Any]], rounds: int = 3) -> dict[str, float]:
    """Each contender's median seconds, taking turns."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)
    return {name: float(np.median(values)) for name, values in seconds.items()}


def peak_gb() -> float:
    """This process's highest resident memory so far, libraries included (Linux)."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
