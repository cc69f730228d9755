"""Time and peak memory of one end-to-end VINO step with ResNet18, from a slide file, each in a fresh process."""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from common import WORK, in_fresh_process, peak_gb, tiled_slide

from datamodules import PatchClips, Slide, Task, Tiling, TimmEncoder
from datamodules.bag_data import Draw
from datamodules.features.precision import autocast, encoder_dtype
from datamodules.sampling import Sampling
from mil_lightning.end_to_end import EndToEnd
from mil_lightning.process import set_up_process
from mil_lightning.two_pass import encode
from vino_lightning import VinoNetwork

TASK = Task("binary", ("normal", "tumor"), "normal")


class Bench:
    def __init__(self, path: Path, tiling: Tiling, mode: str, precision: str | None, device: str) -> None:
        set_up_process()
        self.mode, self.device, self.waiting = mode, torch.device(device), 0.0
        self.dtype = encoder_dtype(self.device, precision)
        encoder = TimmEncoder("resnet18", "random")
        self.data = PatchClips(tiling=tiling, encoders=[encoder], store=str(WORK / "store"))
        self.data.task, self.data.sampling, self.data.device = TASK, Sampling(), self.device
        self.slides, _ = self.data.identify([Slide("slide", "patient", ("tumor",), path=path)])
        self.data.lay_grids(self.slides)
        self.encoder, self.aggregator = encoder.network().to(device), VinoNetwork(512, TASK).to(device)
        self.optimizer = torch.optim.Adam([*self.encoder.parameters(), *self.aggregator.parameters()], 1e-5, fused=True)

    def features(self, pixels: Any) -> torch.Tensor:
        read = pixels.read
        pixels.read = lambda requests: self.timed(read(requests))
        if self.mode in ("exact", "sampled"):
            return encode(self.encoder, pixels, self.dtype, EndToEnd().samples if self.mode == "sampled" else None)
        rows, chunks = zip(*pixels.first_pass(self.device, keep=False), strict=True)
        with autocast(self.device, self.dtype):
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
        bag = self.data.pixel_bag(Draw(self.slides, training=True)).to(self.device)
        output = self.aggregator(replace(bag, features=self.features(bag.pixels)))
        sum(self.aggregator.losses(output, bag.target).values()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter() - start


def measure(steps: int, *arguments: Any) -> str:
    bench = Bench(*arguments)
    idle = 0 if bench.device.type == "cuda" else peak_gb()
    seconds, waiting = min((bench.step(), bench.waiting) for _ in range(steps))
    memory = torch.cuda.max_memory_allocated() / 1e9 if bench.device.type == "cuda" else peak_gb()
    what = f"{bench.data.size(bench.slides[0]):,} × {bench.data.tiling.patch_size} px | {bench.mode} | {str(bench.dtype)[6:]}"
    return f"| {what} | {seconds:.2f} | {memory:.2f} | {memory - idle:.2f} | {waiting / seconds:.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tissue", type=Path, help="a small real slide whose pixels fill the test slides")
    parser.add_argument("--big", type=Path, help="a slide to step through at 96 px as well")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        return print("Skipped: there is no GPU.")
    small, middle, large = (tiled_slide(args.tissue, 224 * w, 224 * h) for w, h in ((25, 20), (32, 16), (100, 100)))
    whole = Tiling(224, None, min_tissue=0)
    modes = ("naive", "exact", "sampled")
    cases = [(2, middle, whole, mode, precision) for precision in ("32", None) for mode in modes]
    cases += [(2, small, whole, "sampled", None), (1, large, whole, "sampled", None)]
    cases += [(1, args.big, Tiling(96, None), "sampled", None)] if args.big else []
    print(
        "| Patches | Step | Precision | Seconds | Peak GB | Of it, the step | Waiting for data |\n|---|---|---|---|---|---|---|"
    )
    for case in cases:
        print(in_fresh_process(measure, *case, args.device), flush=True)


if __name__ == "__main__":
    main()
