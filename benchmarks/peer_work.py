"""The peers' side of the benchmarks. It runs in their environment, on a call in JSON per line or as its argument."""

import csv
import json
import sys
import time
from contextlib import redirect_stdout
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

BF16 = torch.cpu.get_capabilities().get("avx512_bf16", False)


def tiled(path: str, store: str | None, fastest: bool) -> Any:
    import lazyslide

    slide = lazyslide.open_wsi(path, store=store)
    lazyslide.pp.find_tissues(slide, **{"level": -1} if fastest else {})
    lazyslide.pp.tile_tissues(slide, 224)
    return slide


def grid(path: str, fastest: bool) -> tuple[float, int]:
    start, slide = time.perf_counter(), tiled(path, None, fastest)
    return time.perf_counter() - start, len(slide["tiles"])


@cache
def encoder(name: str, tuned: bool, compiled: bool) -> Any:
    from lazyslide.tools._features import load_models

    model = load_models(dense=False, model_name=name)[0]
    model.model.register_forward_hook(lambda _, __, features: features.float())  # it cannot store bfloat16
    if tuned:
        model.model.to(memory_format=torch.channels_last)
    if compiled:
        model.try_compile()
    return model


def features(path: str, name: str, options: dict[str, Any]) -> tuple[float, int]:
    """Patches per second from the file to the stored features, and their number."""
    import lazyslide
    from torchvision.transforms import v2

    model = encoder(name, "amp" in options, options.pop("compile", False))
    if options.get("amp"):
        # Its default transform enlarges each patch and crops it again.
        config = model.model.pretrained_cfg
        steps = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(config["mean"], config["std"])]
        options |= {"amp": BF16, "autocast_dtype": torch.bfloat16, "transform": v2.Compose(steps)}
    with TemporaryDirectory() as store:
        start, slide = time.perf_counter(), tiled(path, store, fastest="amp" in options)
        lazyslide.tl.feature_extraction(slide, model, model_name="features", device="cpu", **options)
        slide.write()
        return len(slide["tiles"]) / (time.perf_counter() - start), len(slide["tiles"])


@cache
def learner(name: str, width: int, tuned: bool) -> tuple[nn.Module, torch.optim.Optimizer]:
    from torchmil import models

    if name == "ABMIL":
        model = models.ABMIL((width,), 128, gated=True, feat_ext=nn.Sequential(nn.Linear(width, 500), nn.ReLU()))
    elif name == "DSMIL":
        model = models.DSMIL((width,), 128, nonlinear_q=True)
    else:
        model = models.TransMIL((width,), 512, n_heads=8, n_landmarks=256, dropout=0.1)
    return model, torch.optim.Adam(model.parameters(), 2e-4, weight_decay=1e-4, fused=tuned or None)


def epoch(folder: str, name: str, width: int, tuned: bool) -> float:
    """Seconds per bag. The dataset is new, so that it reads from disk."""
    from torchmil.data import collate_fn
    from torchmil.datasets import ProcessedMILDataset

    model, optimizer = learner(name, width, tuned)
    bags = ProcessedMILDataset(*(str(Path(folder, part)) for part in ("features", "labels")), bag_keys=["X", "Y"])
    start = time.perf_counter()
    for batch in torch.utils.data.DataLoader(bags, shuffle=True, collate_fn=collate_fn):
        mask = () if name == "TransMIL" else (batch["mask"],)
        with torch.autocast("cpu", enabled=tuned and BF16):
            _, losses = model.compute_loss(batch["Y"].view(-1), batch["X"], *mask)
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
    return (time.perf_counter() - start) / len(bags)


def folds(splits: str, cohort: str, seeds: int, epochs: int) -> None:
    """Trains, validates and tests ABMIL on our run's folds. It holds all bags in memory, and writes nothing."""
    import h5py

    rows, sheet = (
        list(csv.DictReader(Path(name).read_text().splitlines())) for name in (splits, f"{cohort}/labels.csv")
    )
    bags = {}
    for row in sheet:
        with h5py.File(Path(cohort, "features", f"{row['slide_id']}.h5")) as file:
            features = torch.from_numpy(file["features"][:]).float()[None]
        bags[row["slide_id"]] = torch.tensor([float(row["label"] == "tumor")]), features
    for _, fold in product(range(seeds), {row["fold"] for row in rows}):
        train, val, test = (
            [bags[row["slide_id"]] for row in rows if (row["fold"], row["role"]) == (fold, role)]
            for role in ("train", "val", "test")
        )
        model, optimizer = learner.__wrapped__("ABMIL", features.shape[-1], tuned=True)
        for done in range(1, epochs + 1):
            for number in torch.randperm(len(train)).tolist():
                with torch.autocast("cpu", enabled=BF16):
                    _, losses = model.compute_loss(*train[number])
                optimizer.zero_grad()
                sum(losses.values()).backward()
                optimizer.step()
            with torch.no_grad(), torch.autocast("cpu", enabled=BF16):
                for _, bag in val + test if done == epochs else val:
                    model(bag)


if __name__ == "__main__":
    for line in sys.argv[1:] or sys.stdin:
        function, *arguments = json.loads(line)
        with redirect_stdout(sys.stderr):
            answer = {"grid": grid, "features": features, "epoch": epoch, "folds": folds}[function](*arguments)
        print(json.dumps(answer), flush=True)
