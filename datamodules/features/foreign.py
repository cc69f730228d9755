"""The feature files of CLAM, TRIDENT, STAMP and DSMIL."""

from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import torch

from datamodules.errors import UnusableSlide
from datamodules.slides.reader import blaming

FEATURE_SUFFIXES = (".h5", ".pt", ".csv")
NO_BAGS = ("patches", "slide_features_*")
"""Folders that CLAM and TRIDENT write beside their bags."""
_SOME_ROWS = 256
# Before it stated its unit, STAMP stepped by 224 for each tile of 256 µm.
_OLD_STAMP_STEP, _OLD_STAMP_MICRONS = 224, 256.0


@dataclass
class Places:
    """Where a file's patches lie, in level-0 pixels or in microns."""

    coords: np.ndarray
    extent: float
    in_microns: bool = False
    slide_size: tuple[int, int] | None = None


def _features_in(file: h5py.File, path: Path) -> h5py.Dataset:
    if (features := file.get("features", file.get("feats"))) is None:
        raise UnusableSlide(f"{path.name} holds neither `features` nor `feats`")
    return features


def read_features(path: Path) -> torch.Tensor:
    with blaming(path):
        if path.suffix.lower() == ".h5":
            with h5py.File(path) as file:
                return torch.from_numpy(_features_in(file, path)[:])
        if path.suffix.lower() == ".pt":
            return torch.load(path, "cpu", weights_only=True, mmap=True).detach()
        import pandas

        return torch.tensor(pandas.read_csv(path, dtype=np.float32).to_numpy())


def some_rows(path: Path) -> np.ndarray:
    """Spread evenly over a file that has any. Of a CSV file none, since it has nothing else that could be edited."""
    with blaming(path):
        if path.suffix.lower() == ".h5":
            with h5py.File(path) as file:
                features = _features_in(file, path)
                return features[:: -(-len(features) // _SOME_ROWS)]
        if path.suffix.lower() == ".pt":
            features = read_features(path)
            return features[:: -(-len(features) // _SOME_ROWS)].float().numpy()
    return np.empty(0)


def feature_shape(path: Path) -> tuple[int, ...]:
    with blaming(path):
        if path.suffix.lower() == ".h5":
            with h5py.File(path) as file:
                shape = _features_in(file, path).shape
        elif path.suffix.lower() == ".csv":
            with path.open("rb") as lines:
                columns = next(lines).strip().split(b",")
                if columns != [b"%d" % number for number in range(len(columns))]:
                    raise UnusableSlide(f"{path.name} lacks DSMIL's header 0,1,2,...")
                shape = sum(not line.isspace() for line in lines), len(columns)
        else:
            shape = tuple(read_features(path).shape)
    if len(shape) != 2 and shape != (0,):
        raise UnusableSlide(f"{path.name} has the shape {shape}, not patches × features")
    return shape


def read_places(path: Path) -> Places | None:
    if path.suffix.lower() != ".h5":
        return None
    with blaming(path), h5py.File(path) as file:
        if "coords" not in file:
            return None
        coords, facts = file["coords"][:], {**file.attrs, **file["coords"].attrs}
        if len(coords) != len(_features_in(file, path)):
            raise UnusableSlide(f"{path.name} has different numbers of coordinates and features")
        from_stamp = "feats" in file
    if from_stamp and "unit" in facts:
        return Places(coords, float(facts.get("tile_size_um") or facts["tile_size"]), in_microns=True)
    if from_stamp:
        step = spacing(coords)
        if step not in (None, _OLD_STAMP_STEP):
            raise UnusableSlide(f"{path.name} states no unit, and its coordinates do not step by {_OLD_STAMP_STEP}")
        return Places(coords * (_OLD_STAMP_MICRONS / _OLD_STAMP_STEP), _OLD_STAMP_MICRONS, in_microns=True)
    if "patch_size_level0" in facts:
        size = (int(facts["level0_width"]), int(facts["level0_height"])) if "level0_width" in facts else None
        return Places(coords, float(facts["patch_size_level0"]), slide_size=size)
    if (beside := path.parent.parent / "patches" / path.name).exists():
        with blaming(beside), h5py.File(beside) as file:
            facts = dict(file["coords"].attrs)
        return Places(coords, float(facts["patch_size"] * facts["downsample"][0]))
    return Places(coords, spacing(coords) or 256)


def spacing(coords: np.ndarray) -> float | None:
    """The most common step between neighbours in a row or a column."""
    steps = []
    for along in (0, 1):
        moves = np.diff(coords[np.lexsort((coords[:, along], coords[:, 1 - along]))].astype(float), axis=0)
        steps.append(moves[(moves[:, 1 - along] == 0) & (moves[:, along] > 0), along].round(2))
    values, counts = np.unique(np.concatenate(steps), return_counts=True)
    return float(values[counts.argmax()]) if len(values) else None
