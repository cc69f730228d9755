"""Slide file to stored features, and tissue and grid alone, beside LazySlide."""

import json
import math
import shutil
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from common import LIGHTNING, PEERS, WORK, alternate, peer, row, tiled_slide, timed, timed_command

from datamodules import FeatureBags, Slide, Tiling, TimmEncoder
from datamodules.encoders.frozen import Job, compiled_with_weights
from datamodules.encoders.function import Context
from datamodules.encoders.precision import autocast, encoder_dtype
from datamodules.features.extraction import default_batch_size
from datamodules.slides.formats import open_slide
from datamodules.slides.patches import read_patches

CPU = torch.device("cpu")
ENCODERS = {"ResNet18": "resnet18.tv_in1k", "ResNet50": "resnet50.tv_in1k", "ViT-S": "vit_small_patch16_224.dino"}
TILING = Tiling(224, None, min_tissue=0.7)  # as LazySlide's default
BATCH = default_batch_size(CPU, 224)
TUNED = {"amp": True, "num_workers": 1, "batch_size": 16}


class Ours:
    """Like the peer, it loads its encoder once, as it would for a cohort. That is long enough to be compiled."""

    def __init__(self, name: str) -> None:
        self.encoder = TimmEncoder(name)
        compute = self.encoder.load(CPU, Job(math.inf, BATCH))
        self.encoder.load = lambda *_: compute

    def rate(self, path: Path) -> float:
        with TemporaryDirectory() as store:
            data, slides = FeatureBags(TILING, [self.encoder], store=store).feature_source(), []
            seconds = timed(lambda: slides.extend(data.identify([Slide("slide", "slide", path=path)])[0]))
            seconds += timed(data.prepare, slides, CPU, progress=False)
            self.features = data.read(slides[0]).features.float()
        return len(self.features) / seconds


@torch.no_grad()
def bare_rate(network: Callable[[torch.Tensor], torch.Tensor], batches: int) -> float:
    """Of the network alone, on one batch in memory."""
    patches = torch.randint(256, (BATCH, 224, 224, 3), dtype=torch.uint8)
    with autocast(CPU, encoder_dtype(CPU)):
        network(patches)
        return batches * BATCH / timed(lambda: [network(patches) for _ in range(batches)])


@torch.no_grad()
def lowest_cosine(ours: Ours, path: Path) -> float:
    """Against the plain network in float32."""
    ours.rate(path)
    with open_slide(path) as reader:
        batches = read_patches(reader, (grid := TILING.lay(reader, None)[0]).coords, 224, 224, grid.glass, BATCH)
        exact = torch.cat(list(map(ours.encoder.network(), map(torch.from_numpy, batches))))
    return torch.cosine_similarity(ours.features, exact).min().item()


def encoders(source: Path | None) -> None:
    """From the file to the stored features, with the encoder loaded."""
    small, path = tiled_slide(source, 2_240, 2_240, zoom=1), tiled_slide(source, 8_880, 8_900, 240, zoom=2)
    for title, name in ENCODERS.items():
        cosine = lowest_cosine(ours := Ours(name), small)
        peer("features", small, name, {})
        rate, theirs = ours.rate(path), peer("features", path, name, {})[0]
        work = f"{title}, {len(ours.features)} patches"
        row(f"{work}; lowest cosine {cosine:.4f}", "LazySlide", rate, theirs, "patches/s")
        compiled = compiled_with_weights(ours.encoder.network().encode)
        row(work, "the bare encoder, compiled", rate, bare_rate(compiled, 8), "patches/s")
    encoder = TimmEncoder("vit_large_patch16_224", "random")
    compute = partial(encoder.load(CPU, Job(math.inf, BATCH)), context=Context())
    row(
        "ViT-L, the encoder alone",
        "the plain network",
        bare_rate(compute, 1),
        bare_rate(encoder.network(), 1),
        "patches/s",
    )


def commands(source: Path | None) -> None:
    """Whole processes, with their imports, the loading of the encoder and any compiling."""
    small, name = tiled_slide(source, 2_240, 2_240, zoom=1), ENCODERS["ResNet18"]
    rates = alternate({"ours": partial(_prepare, small, name), "theirs": partial(_script, small, name, {})})
    ours, theirs = _grid(small), peer("grid", small, False)[1]
    work = f"`lightning prepare`, ResNet18, {ours} patches (theirs: {theirs})"
    row(work, "a LazySlide script", ours / rates["ours"], theirs / rates["theirs"], "s")
    large = tiled_slide(source, 28_800, 25_600, 512, zoom=4)
    for title, name in ENCODERS.items():
        ours, work = _prepare(large, name), f"`lightning prepare`, {title}, {_grid(large):,} patches"
        row(work, "LazySlide tuned", ours, _script(large, name, TUNED), "patches/s")
        row(work, "LazySlide compiled", ours, _script(large, name, TUNED | {"compile": True}), "patches/s")


def _prepare(path: Path, encoder: str) -> float:
    experiment = {
        "cohort": {"class_path": "datamodules.SlideFiles", "init_args": {"paths": [str(path)]}},
        "data.tiling": vars(TILING),
        "data.encoders": [encoder],
        "data.store": str(WORK / "prepare" / "store"),
        "output": str(WORK / "prepare"),
    }
    (file := WORK / "prepare.yaml").write_text(json.dumps(experiment))
    shutil.rmtree(WORK / "prepare", ignore_errors=True)
    return _grid(path) / timed_command(*LIGHTNING, "prepare", "my_slides", "--config", file)


def _script(path: Path, encoder: str, options: dict[str, Any]) -> float:
    start, call = time.perf_counter(), json.dumps(["features", str(path), encoder, options])
    _, count = json.loads(subprocess.run([*PEERS, call], check=True, capture_output=True).stdout)
    return count / (time.perf_counter() - start)


def _grid(path: Path) -> int:
    with open_slide(path) as reader:
        return len(TILING.lay(reader, None)[0].coords)


def tissue(source: Path | None) -> None:
    for width, height, zoom, rounds in ((8_880, 8_900, 2, 3), (71_040, 47_470, 16, 1)):
        path = tiled_slide(source, width, height, 240, zoom)
        seconds = alternate(
            {
                "ours": partial(timed, _grid, path),
                "default": lambda path=path: peer("grid", path, False)[0],
                "fastest": lambda path=path: peer("grid", path, True)[0],
            },
            rounds,
        )
        work = f"Tissue and grid, {width:,} × {height:,} px"
        row(work, "LazySlide", seconds["ours"], seconds["default"], "s")
        row(work, "LazySlide, `level=-1`", seconds["ours"], seconds["fastest"], "s")
