"""Views for pretraining, against torchvision's steps and lightly's whole transforms."""

import numpy as np
import pytest
import torch
from lightly.transforms import DINOTransform, MoCoV2Transform, SimCLRTransform
from PIL import Image
from torchvision.transforms.v2 import functional as reference

from datamodules import UserError
from datamodules.pixels import views
from mil_lightning.pretraining import Dino, Moco, Simclr
from tests.helpers import DARK, PINK, canvas

PATCH = canvas(48, (PINK, 0, 0, 40, 30), (DARK, 10, 20, 30, 48))


@pytest.mark.parametrize("factor", [0.3, 0.9, 1.7])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (views._brightened, reference.adjust_brightness),
        (views._contrasted, reference.adjust_contrast),
        (views._saturated, reference.adjust_saturation),
        (views._with_hue_turned, lambda image, circles: reference.adjust_hue(image, circles - round(circles))),
    ],
)
def test_each_change_of_colour_is_torchvisions(ours, theirs, factor):
    expected = 255 * theirs(torch.from_numpy(PATCH).permute(2, 0, 1) / 255, factor).permute(1, 2, 0).numpy()
    assert abs(ours(PATCH, factor) - expected).max() < 4


@pytest.mark.parametrize(
    ("model", "transform"),
    [
        (Simclr(view_size=24), lambda **options: SimCLRTransform(24, **options)),
        (Moco(view_size=24, queue=1), lambda **options: MoCoV2Transform(24, **options)),
        (
            Dino(view_size=24, local_size=12, local_views=1, prototypes=1),
            lambda **options: DINOTransform(24, local_crop_size=12, n_local_views=1, **options),
        ),
    ],
    ids=["simclr", "moco", "dino"],
)
def test_each_methods_views_vary_as_lightlys_do(model, transform):
    def summary(picture):
        picture = np.asarray(picture, float)
        return *picture.mean((0, 1)), picture.std((0, 1)).mean(), np.ptp(picture, axis=2).mean()

    rng, theirs = np.random.default_rng(0), transform(vf_prob=0.5, rr_prob=0.5, normalize=None)
    torch.manual_seed(0)
    np.random.seed(0)
    expected = [[summary(255 * each.permute(1, 2, 0)) for each in theirs(Image.fromarray(PATCH))] for _ in range(600)]
    found = [[summary(view(PATCH, rng)) for view in model.views] for _ in range(600)]
    for statistic in (np.mean, np.std):
        assert (abs(statistic(found, 0) - statistic(expected, 0)) < 0.25 * np.std(expected, 0)).all()


def test_a_turn_by_any_angle_and_the_flips_move_the_pixels():
    still = {"scale": (1, 1), "hf_prob": 0, "vf_prob": 0, "rr_prob": 0, "cj_prob": 0, "random_gray_scale": 0}

    def made(**options):
        return views.View(48, gaussian_blur=0, **still | options)(PATCH, np.random.default_rng(0))

    assert (made(hf_prob=1) == PATCH[:, ::-1]).all() and (made(vf_prob=1) == PATCH[::-1]).all()
    assert (made(rr_prob=1) == np.rot90(PATCH)).all() and (
        made(rr_prob=1, rr_degrees=(90, 90)) == np.rot90(PATCH)
    ).all()


@pytest.mark.parametrize(
    "options", [{"cj_strenght": 1}, {"hf_prob": 2}, {"gaussian_blur": 0.5}, {"gaussian_blur": [1]}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(UserError, match=r"model\.views"):
        _ = Dino(views=options, prototypes=1).views


@pytest.mark.parametrize("method", [Simclr, Moco])
def test_max_scale_bounds_what_a_view_shows(method):
    ramp = np.arange(100, dtype=np.uint8)
    patch = np.dstack(np.broadcast_arrays(ramp[:, None], ramp, ramp))
    options = {"min_scale": 0.1, "max_scale": 0.2, "cj_prob": 0, "random_gray_scale": 0, "gaussian_blur": 0}
    view, rng = method(view_size=64, views=options).views[0], np.random.default_rng(0)
    shares = [(np.ptp(view(patch, rng)[..., :2], (0, 1)) + 1.0).prod() / 100**2 for _ in range(200)]
    assert (min(shares), max(shares)) == pytest.approx((0.1, 0.2), abs=0.01)
