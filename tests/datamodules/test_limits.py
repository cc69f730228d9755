"""Input beyond a stated limit is refused, under a cap on memory and on processor time."""

import resource
import zipfile
from contextlib import contextmanager

import numpy as np
import openpyxl
import psutil
import pytest
import tifffile
import torch
from PIL import Image

from datamodules import UserError
from datamodules.cohorts.sheet import read_sheet
from datamodules.slides.outlines import Outlines
from tests.helpers import BINARY, grid_of, random_bag
from vino_lightning import VinoNetwork


@contextmanager
def capped():
    now = psutil.Process()
    caps = {resource.RLIMIT_AS: now.memory_info().vms + 10**9, resource.RLIMIT_CPU: int(sum(now.cpu_times()[:2])) + 30}
    before = {kind: resource.getrlimit(kind) for kind in caps}
    try:
        for kind, cap in caps.items():
            resource.setrlimit(kind, (cap, before[kind][1]))
        yield
    finally:
        for kind, limits in before.items():
            resource.setrlimit(kind, limits)


@pytest.mark.parametrize(
    ("shape", "tile", "message"),
    [
        ((8_192, 3_000_000), 8_192, "side of 3,000,000 px"),
        ((65_536, 65_536), 65_536, "pixels in one piece"),
        ((1_500_000, 1_500_000), 8_192, "limit of 2,000,000 patches"),
    ],
)
def test_slides(tmp_path, shape, tile, message):
    tiles = iter([b"\0"] * int(np.prod(-(-np.array(shape) // tile))))
    tifffile.imwrite(
        tmp_path / "huge.tif",
        tiles,
        shape=(*shape, 3),
        dtype="uint8",
        tile=(tile, tile),
        compression="zlib",
        bigtiff=True,
    )
    with capped(), pytest.raises(UserError, match=f"huge.tif.*{message}"):
        grid_of(tmp_path / "huge.tif", mpp=None)


def test_pictures(tmp_path):
    Image.new("1", (20_000, 20_000)).save(tmp_path / "huge.png")
    with capped(), pytest.raises(UserError, match=r"huge\.png.*exceeds limit"):
        grid_of(tmp_path / "huge.png", mpp=None)


def test_sheets(tmp_path):
    (tmp_path / "long.csv").write_text("slide_id,label\n" + "a,b\n" * 5_000_000)
    openpyxl.Workbook().save(tmp_path / "packed.xlsx")
    with zipfile.ZipFile(tmp_path / "packed.xlsx", "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", b" " * 101_000_000)
    for name in ("long.csv", "packed.xlsx"):
        with capped(), pytest.raises(UserError, match=f"{name} is over the limit"):
            read_sheet(tmp_path / name, ["slide_id"])


@pytest.mark.parametrize(("name", "vertex"), [("a.xml", '<Coordinate X="1" Y="1"/>'), ("a.geojson", "[1,1],")])
def test_outlines(tmp_path, name, vertex):
    (tmp_path / name).write_text(vertex * 2_100_000)
    with capped(), pytest.raises(UserError, match=f"{name} is over the limit.*vertices"):
        Outlines(tmp_path / name).shapes()


def test_a_bag_of_100_000_patches_is_within_the_limits():
    bag, model = random_bag(100_000, width=512), VinoNetwork(512, BINARY).eval()
    with capped(), torch.inference_mode():
        assert model(bag).scores.isfinite().sum() == 200_000
