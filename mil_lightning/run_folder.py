"""The files of a run."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

import h5py
import numpy as np
import safetensors.torch
import yaml
from filelock import FileLock, Timeout

from datamodules import Slide, Task, UserError
from datamodules.errors import listing
from datamodules.files import read_json, remove_partials, require_format, write_bytes, write_csv, write_json
from datamodules.slides.tiling import Grid
from datamodules.splits import Fold
from mil_lightning.experiment import Experiment
from mil_lightning.module import Mil, Prediction

FORMAT = 1
_PACKAGES = ("mil-lightning", "torch", "lightning", "timm", "tiffslide", "tifffile", "numpy")


@dataclass
class FoldResult:
    epoch: int
    """The one that validation chose, counted from 1 through all stages."""
    history: list[dict[str, Any]]
    val: dict[str, list[float]]
    test: dict[str, list[float]]


@dataclass
class PatchScores:
    scores: np.ndarray
    kind: str
    maps: dict[str, np.ndarray]


def encoder_file(folder: Path, number: int) -> Path:
    return folder / f"encoder{f'_{number + 1}' if number else ''}.safetensors"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.record = path / "config.yaml", path / "run.json"
        self.metrics, self.report = path / "metrics.json", path / "report.html"

    def fold(self, name: str) -> Path:
        # A fold may be named after a center, which is the user's text.
        return self.path / "folds" / quote(name, safe=" ").replace(".", "%2E")

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is working in {self.path}. Wait for it, or name another --output.") from None
        with held:
            remove_partials(self.path)
            yield

    def read_record(self) -> dict[str, Any]:
        if not self.record.exists():
            raise UserError(f"{self.path} is not a run folder: it has no run.json.")
        record = read_json(self.record)
        require_format(self.record, record["format"], FORMAT)
        return record

    def claim(self, experiment: Experiment, task: Task | None, inputs: dict[str, str]) -> None:
        """Records the experiment, unless the folder holds work of another. `inputs` are digests of what it reads."""
        if any(self.path.glob("folds/*/*")):
            known = self.read_record()["inputs"]
            changes = experiment.differences(Experiment.load(self.config))
            changes += [f"the {name}" for name in inputs if inputs[name] != known.get(name)]
            if changes:
                raise UserError(
                    f"{self.path} holds a different experiment. What differs: {listing(changes, 5)}. "
                    "Name another --output, or delete that folder."
                )
        elif not self.record.exists() and (
            foreign := [
                p for p in (self.config, self.metrics, self.report, self.path / "predictions.csv") if p.exists()
            ]
        ):
            raise UserError(f"A run would overwrite {listing(foreign)}. Name another --output.")
        write_json(
            self.record, {"format": FORMAT, "name": experiment.name, "task": task and asdict(task), "inputs": inputs}
        )
        if not any(self.path.glob("folds/*/*")):
            settings = experiment.plain() | {"versions": {name: version(name) for name in _PACKAGES}}
            write_bytes(self.config, yaml.safe_dump(settings, sort_keys=False).encode())

    def save_splits(self, folds: Sequence[Fold]) -> None:
        rows = [
            (slide.slide_id, slide.patient_id, slide.center, fold.name, role)
            for fold in folds
            for role, slides in fold.roles.items()
            for slide in slides
        ]
        write_csv(self.path / "splits.csv", ("slide_id", "patient_id", "center", "fold", "role"), rows)

    def save_skipped(self, skipped: dict[str, str]) -> None:
        write_csv(self.path / "skipped.csv", ("slide_id", "reason"), sorted(skipped.items()))

    def is_finished(self, fold: str) -> bool:
        return (self.fold(fold) / "result.json").exists()

    def save_fold(self, fold: str, model: Mil, result: FoldResult) -> None:
        home = self.fold(fold)
        # A trained encoder has a file of its own.
        weights = {k: value.contiguous() for k, value in model.state_dict().items() if not k.startswith("encoder.")}
        write_bytes(home / "model.safetensors", safetensors.torch.save(weights, {"format": str(FORMAT)}))
        columns = list(dict.fromkeys(name for epoch in result.history for name in epoch))
        write_csv(home / "history.csv", columns, ([epoch.get(name) for name in columns] for epoch in result.history))
        write_json(home / "result.json", asdict(result), indent=None)
        for checkpoint in [*home.glob("*-last.ckpt"), *home.glob("*-finished.ckpt")]:
            checkpoint.unlink()

    def fold_result(self, fold: str) -> FoldResult:
        return FoldResult(**read_json(self.fold(fold) / "result.json"))

    def save_predictions(self, rows: Sequence[tuple[Slide, str, Sequence[float]]], task: Task) -> None:
        header = ("slide_id", "patient_id", "center", "fold", "label", *(f"p_{name}" for name in task.classes))
        cells = [(s.slide_id, s.patient_id, s.center, fold, s.label, *values) for s, fold, values in rows]
        write_csv(self.path / "predictions.csv", header, cells)

    def save_patches(self, slide_id: str, prediction: Prediction, grid: Grid | None, kind: str, task: Task) -> None:
        # Built in memory, because HDF5 does not recover from a full disk.
        with h5py.File(buffer := io.BytesIO(), "w") as file:
            file.attrs.update(format=FORMAT, kind=kind, classes=list(task.classes))
            file["scores"] = prediction.scores
            for name, values in prediction.maps.items():
                file[f"maps/{name}"] = values
            if grid is not None:
                file["coords"] = grid.coords
                file.attrs.update(patch_size=grid.extent, stride=grid.stride)
        write_bytes(self.path / "patches" / f"{slide_id}.h5", buffer.getvalue())

    def patches(self, slide_id: str) -> PatchScores:
        with h5py.File(self.path / "patches" / f"{slide_id}.h5") as file:
            maps = {name: values[:] for name, values in file.get("maps", {}).items()}
            return PatchScores(file["scores"][:], file.attrs["kind"], maps)
