import cv2
import numpy as np
import pytest

from datamodules.slides.tiling import Tiling, coverage
from datamodules.synthetic.painting import write_pyramid
from tests.helpers import DARK, GLASS, PINK, canvas, corners, found, grid_of

FAINT, BLOOD = (236, 218, 230), (200, 45, 65)


@pytest.fixture
def patches_on(tmp_path):
    def lay(image, **tiling):
        write_pyramid(tmp_path / "a.tif", image, 0.5)
        return found(grid_of(tmp_path / "a.tif", **{"patch_size": 128} | tiling))

    return lay


@pytest.mark.parametrize("glass", [GLASS, (255, 255, 255), (196, 209, 197), (233, 214, 252), (0, 0, 0)])
def test_empty_glass_has_no_tissue(patches_on, glass):
    assert patches_on(canvas(1024, glass=glass)) == set()


@pytest.mark.parametrize("glass", [GLASS, (196, 209, 197), (233, 214, 252)])
def test_tissue_is_found_on_tinted_glass(patches_on, glass):
    tissue = np.multiply(PINK, glass) / 255
    assert patches_on(canvas(1024, (tissue, 256, 128, 640, 512), glass=glass)) == corners(256, 128, 640, 512, 128)


def test_a_slide_without_glass_is_all_tissue(patches_on):
    assert patches_on(canvas(512, (PINK, 0, 0, 512, 512))) == corners(0, 0, 512, 512, 128)


def test_a_thin_biopsy_on_a_large_canvas_is_kept(patches_on):
    assert patches_on(canvas(4096, (PINK, 2090, 1024, 2140, 1408))) == corners(2048, 1024, 2176, 1408, 128)


@pytest.mark.parametrize("ink", [(20, 60, 190), (30, 150, 80), (25, 25, 28), (0, 0, 0), (150, 150, 150)])
def test_faint_tissue_is_kept_beside_ink_black_and_shadow(patches_on, ink):
    image = canvas(1024, (FAINT, 128, 128, 384, 384))
    image[:, 640:] = ink
    assert patches_on(image) == corners(128, 128, 384, 384, 128)


@pytest.mark.parametrize("ink", [(20, 60, 190), (30, 150, 80), (25, 25, 28), (215, 35, 45), (240, 120, 30)])
def test_a_pen_ring_around_pale_tissue_is_dropped(patches_on, ink):
    image = cv2.circle(canvas(2048, (FAINT, 768, 768, 1280, 1280)), (1024, 1024), 700, ink, 90)
    assert patches_on(image) == corners(768, 768, 1280, 1280, 128)


def test_blood_is_no_ink(patches_on):
    vessel, clot = (BLOOD, 64, 256, 960, 384), (BLOOD, 1280, 1280, 1664, 1664)
    image = canvas(2048, (PINK, 0, 0, 1024, 640), vessel, clot)
    assert patches_on(image) == corners(0, 0, 1024, 640, 128) | corners(1280, 1280, 1664, 1664, 128)


@pytest.mark.parametrize("seed", range(12))
def test_any_tiling_keeps_the_patches_in_a_section_and_none_far_from_it(tmp_path, seed):
    rng = np.random.default_rng(seed)
    start, slide_mpp = rng.integers(0, 500, 2), rng.uniform(0.24, 0.6)
    end, (width, height) = start + rng.integers(400, 700, 2), rng.integers(1250, 1500, 2)
    write_pyramid(tmp_path / "a.tif", canvas(1500, (PINK, *start, *end))[:height, :width], slide_mpp)
    tiling = {"patch_size": int(rng.integers(32, 90)), "mpp": rng.uniform(0.4, 0.8), "overlap": rng.uniform(0, 0.6)}
    grid = grid_of(tmp_path / "a.tif", **tiling)
    assert grid.extent * slide_mpp == pytest.approx(tiling["patch_size"] * tiling["mpp"], rel=0.025)
    cells = np.array(sorted(corners(0, 0, width, height, grid.stride)))
    shares = (np.minimum(cells + grid.extent, end) - np.maximum(cells, start)).clip(0).prod(1) / grid.extent**2
    surely, maybe = (set(map(tuple, cells[shares > least].tolist())) for least in (0.45, 0.05))
    assert surely and surely <= found(grid) <= maybe
    assert grid.coords.tolist() == sorted(grid.coords.tolist(), key=lambda corner: corner[::-1])


def test_a_faint_section_is_found_beside_a_dark_one(patches_on):
    image = canvas(1024, (FAINT, 0, 0, 256, 256), (DARK, 512, 512, 1024, 1024))
    assert patches_on(image) == corners(0, 0, 256, 256, 128) | corners(512, 512, 1024, 1024, 128)


def test_overlap_shortens_the_stride(patches_on):
    image = canvas(1024, (PINK, 256, 256, 512, 512))
    assert patches_on(image, overlap=0.5, min_tissue=0.9) == corners(256, 256, 448, 448, 64)


@pytest.mark.parametrize("mpp", [0.25, 0.265, 0.5, 0.499, 0.2527, 1.0])
def test_patches_have_one_size_in_microns(tmp_path, mpp):
    write_pyramid(tmp_path / "a.tif", canvas(1024, (PINK, 0, 0, 900, 900)), mpp)
    grid = grid_of(tmp_path / "a.tif", patch_size=256, mpp=0.5, overlap=0.25)
    assert (grid.extent * mpp, grid.stride * mpp) == pytest.approx((128, 96), rel=0.005)
    assert not (grid.coords % grid.stride).any()
    assert Tiling(256, mpp=None).extent(mpp) == 256


@pytest.mark.parametrize("seed", range(10))
def test_coverage_equals_counting_pixels(seed):
    rng = np.random.default_rng(seed)
    mask, side, step = (rng.random((40, 50)) < 0.5).astype(np.uint8), rng.integers(1, 12), rng.integers(1, 12)
    xs, ys = np.arange(0, 50, step), np.arange(0, 40, step)
    counted = [[mask[y : y + side, x : x + side].sum() / side**2 for x in xs] for y in ys]
    np.testing.assert_allclose(coverage(mask, 4, 4 * xs, 4 * ys, 4 * side), counted, rtol=1e-6)
