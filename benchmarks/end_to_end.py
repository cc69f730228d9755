"""Time and peak memory of one end-to-end VINO step with ResNet18, from a slide file, each in a fresh process."""

import argparse
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from common import WORK, alternate, in_fresh_process, peak_gb, row, tiled_slide
from folds import on_fold
from torch.utils.checkpoint import checkpoint

from datamodules import Binary, PatchClips, Slide, Tiling, TimmEncoder
from datamodules.bags.bag_data import Draw
from datamodules.cohorts.splits import Fold
from datamodules.encoders.precision import autocast, encoder_dtype
from mil_lightning.execution.process import tuned_process
from mil_lightning.models.end_to_end import EndToEnd
from mil_lightning.models.two_pass import encode
from vino_lightning import VinoNetwork

TASK = Binary(("normal", "tumor"), "normal")
WHOLE = Tiling(224, None, min_tissue=0)


class Bench:
    def __init__(self, path: Path, tiling: Tiling, mode: str, precision: str | None, device: str) -> None:
        self.mode, self.device, self.waiting = mode, torch.device(device), 0.0
        self.dtype = encoder_dtype(self.device, precision)
        encoder = TimmEncoder("resnet18", "random")
        data = PatchClips(tiling=tiling, encoders=[encoder], store=str(WORK / "store"))
        self.source = data.feature_source()
        self.slides = self.source.identify([Slide("slide", "patient", ("tumor",), path=path)]).slides
        with redirect_stdout(None):  # its progress would break the table
            self.source.find_patches(self.slides)
        self.data = on_fold(data, self.source, Fold("", self.slides, [], []), TASK)
        self.encoder, self.aggregator = encoder.network().to(device), VinoNetwork(512, TASK).to(device)
        self.optimizer = torch.optim.Adam([*self.encoder.parameters(), *self.aggregator.parameters()], 1e-5, fused=True)

    def features(self, pixels: Any) -> torch.Tensor:
        read = pixels.read
        pixels.read = lambda requests: self.timed(read(requests))
        if self.mode in ("exact", "sampled"):
            return encode(self.encoder, pixels, self.dtype, EndToEnd().samples if self.mode == "sampled" else None)
        rows, chunks = zip(*pixels.first_pass(self.device, keep=False), strict=True)
        with autocast(self.device, self.dtype):
            if self.mode == "checkpointing":
                features = torch.cat([checkpoint(self.encoder, chunk, use_reentrant=False) for chunk in chunks])
            else:
                features = self.encoder(torch.cat(chunks))
        return features[torch.cat([torch.from_numpy(part) for part in rows]).argsort()]

    def timed(self, answers: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
        start = time.perf_counter()
        for answer in answers:
            self.waiting += time.perf_counter() - start
            yield answer
            start = time.perf_counter()

    def step(self) -> float:
        start, self.waiting = time.perf_counter(), 0.0
        bag = self.data.pixel_bag(Draw(self.slides, seed=0)).to(self.device)
        output = self.aggregator(replace(bag, features=self.features(bag.pixels)))
        sum(self.aggregator.losses(output, bag.target).values()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter() - start


@tuned_process()
def measure(steps: int, *arguments: Any) -> str:
    bench = Bench(*arguments)
    idle = 0 if bench.device.type == "cuda" else peak_gb()
    seconds, waiting = min((bench.step(), bench.waiting) for _ in range(steps))
    memory = torch.cuda.max_memory_allocated() / 1e9 if bench.device.type == "cuda" else peak_gb()
    patches = f"{bench.source.size(bench.slides[0]):,} × {bench.data.tiling.patch_size} px"
    what = f"{patches} | {bench.mode} | {str(bench.dtype).removeprefix('torch.')}"
    return f"| {what} | {seconds:.2f} | {memory:.2f} | {memory - idle:.2f} | {waiting / seconds:.0%} |"


def steps(source: Path | None) -> None:
    path, modes = tiled_slide(source, 224 * 32, 224 * 16), ("sampled", "exact", "naive", "checkpointing")
    seconds = alternate({mode: Bench(path, WHOLE, mode, None, "cpu").step for mode in modes}, rounds=1)
    for mode, beside in (("sampled", "naive"), ("sampled", "checkpointing"), ("exact", "naive")):
        title = "naive autograd" if beside == "naive" else "activation checkpointing"
        row(f"End-to-end step, {mode}, 512 patches", title, seconds[mode], seconds[beside], "s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tissue", type=Path, help="a small real slide whose pixels fill the test slides")
    parser.add_argument("--big", type=Path, help="a slide to step through at 96 px as well")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        return print("Skipped: there is no GPU.")
    small, middle, large = (tiled_slide(args.tissue, 224 * w, 224 * h) for w, h in ((25, 20), (32, 16), (100, 100)))
    cases = [(2, middle, WHOLE, mode, None) for mode in ("naive", "exact", "sampled")]
    cases += [(2, small, WHOLE, "sampled", None), (1, large, WHOLE, "sampled", None)]
    cases += [(1, args.big, Tiling(96, None), "sampled", None)] if args.big else []
    print("| Patches | Step | Precision | Seconds | Peak GB | Of it, the step | Waiting for data |")
    print("|---" * 7 + "|")
    for case in cases:
        print(in_fresh_process(measure, *case, args.device), flush=True)


if __name__ == "__main__":
    main()
