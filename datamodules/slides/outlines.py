"""Turns drawn outlines into patch labels."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import shapely

from datamodules.errors import UserError
from datamodules.slides.tiling import Grid
from datamodules.task import Task, means_negative

OUTLINE_SUFFIXES = (".xml",)
MAX_OUTLINE_BYTES = 200_000_000
MIN_COVERAGE = 0.25
"""A patch has a class when this share of it lies inside the class's outlines."""
_HOLE_GROUPS = ("_2", "exclusion", "ignore*")


@dataclass(frozen=True)
class Outlines:
    """An ASAP file. Its coordinates are level-0 pixels."""

    path: Path
    complete: bool = True
    """False if lesions were left unmarked, so that patches outside the outlines are not known to be negative."""
    member: str | None = None
    """The file's name, if `path` is a zip archive."""

    def shapes(self) -> list[tuple[str, shapely.Geometry]]:
        """Each outline with the name of its group."""
        if self.path.stat().st_size > MAX_OUTLINE_BYTES:
            raise UserError(f"{self.path} is over the limit of {MAX_OUTLINE_BYTES // 10**6} MB for outlines.")
        try:
            return _asap_shapes((zipfile.Path(self.path, self.member) if self.member else self.path).read_bytes())
        except (ElementTree.ParseError, ValueError, KeyError) as error:
            raise UserError(f"{self.path / (self.member or '')} cannot be read as outlines: {error}") from error

    def check(self, task: Task, labels: Sequence[str]) -> None:
        self.regions(task, labels)

    def regions(self, task: Task, labels: Sequence[str]) -> dict[int, shapely.Geometry]:
        """The area of each class that a patch can show. A group not named after a class shows the slide's label."""
        shapes = sorted(self.shapes(), key=lambda shape: -shape[1].area)
        named = {name.casefold(): name for name in task.classes}
        own = [task.classes[index] for index in task.findings if task.kind == "binary" or task.classes[index] in labels]

        def class_of(group: str) -> str | None:
            if group.casefold() in named:
                return named[group.casefold()]
            # ASAP calls the absence of a group "None".
            if group.casefold() in _HOLE_GROUPS or (means_negative(group) and group not in ("None", "0")):
                return None
            if len(own) != 1:
                raise UserError(f"{self.path}: name the group {group!r} after one of the classes {task.classes}.")
            return own[0]

        classed = [(class_of(group), shape) for group, shape in shapes]
        holes = (None, task.negative)
        return {
            index: _paint([(name not in holes, s) for name, s in classed if name in (task.classes[index], *holes)])
            for index in task.findings
        }

    def patch_labels(self, grid: Grid, task: Task, labels: Sequence[str]) -> np.ndarray:
        """N × classes: 1 where a patch shows the class, 0 where not, -1 where that is unknown."""
        truth = np.full((len(grid.coords), len(task.classes)), -1, np.int8)
        for index, region in self.regions(task, labels).items():
            if self.complete and not (region.is_empty and task.classes[index] in labels):
                truth[:, index] = share_inside(region, grid) >= MIN_COVERAGE
        return truth


def share_inside(region: shapely.Geometry, grid: Grid) -> np.ndarray:
    """The share of each patch's area that lies in the region."""
    shares = np.zeros(len(grid.coords))

    # Halving the patches and clipping the region with them keeps long outlines cheap.
    def visit(part: shapely.Geometry, rows: np.ndarray) -> None:
        coords = grid.coords[rows]
        box = shapely.box(*coords.min(0), *(coords.max(0) + grid.extent))
        part = shapely.intersection(part, box).buffer(0)
        if len(rows) == 1 or part.area in (0, box.area):
            shares[rows] = part.area / box.area
            return
        for half in np.array_split(rows[np.argsort(coords[:, np.ptp(coords, axis=0).argmax()])], 2):
            visit(part, half)

    if len(shares):
        visit(region, np.arange(len(shares)))
    return shares


def _paint(shapes: list[tuple[bool, shapely.Geometry]]) -> shapely.Geometry:
    """Adds and erases from large to small, so that an island inside a hole stays."""
    region = shapely.Polygon()
    for adds, run in groupby(shapes, key=lambda shape: shape[0]):
        area = shapely.union_all([shape for _, shape in run])
        region = region.union(area) if adds else region.difference(area)
    return region


def _asap_shapes(content: bytes) -> list[tuple[str, shapely.Geometry]]:
    root = ElementTree.fromstring(content)
    if root.tag != "ASAP_Annotations":
        raise ValueError(f"it holds <{root.tag}>, not <ASAP_Annotations>")
    shapes = []
    for annotation in root.iterfind("Annotations/Annotation"):
        points = sorted(annotation.iterfind("Coordinates/Coordinate"), key=lambda point: int(point.get("Order", 0)))
        if len(points) >= 3 and annotation.get("Type") != "PointSet":
            # ASAP writes the decimal comma of its computer's locale.
            ring = [[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in points]
            shape = shapely.make_valid(shapely.Polygon(ring), method="structure", keep_collapsed=False)
            shapes.append((annotation.get("PartOfGroup", "None").strip(), shape))
    return shapes
