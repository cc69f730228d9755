import argparse

import pytest
import timm
import torch
import torchvision
from torch import nn

from datamodules import PublishedEncoder, TimmEncoder, UserError
from datamodules.features.exported import export_encoder, load_exported
from datamodules.features.function import Context
from datamodules.slides.stain import Stain
from datamodules.synthetic.painting import write_pyramid
from tests.helpers import GLASS, PINK, canvas, corners, found, grid_of

PATCHES = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
UNIT = PATCHES.permute(0, 3, 1, 2) / 255
IMAGENET = torchvision.transforms.functional.normalize(UNIT, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def prefixed(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def test_dsmils_simclr_checkpoint_loads(tmp_path):
    features = nn.Sequential(*list(torchvision.models.resnet18(norm_layer=nn.InstanceNorm2d).children())[:-1])
    torch.save(prefixed("module.features.", features) | prefixed("module.l1.", nn.Linear(2, 2)), tmp_path / "model.pth")
    network = PublishedEncoder(str(tmp_path / "model.pth"), "simclr").network()
    torch.testing.assert_close(network(PATCHES), features(UNIT).flatten(1), atol=1e-3, rtol=1e-3)


def test_a_moco_checkpoint_loads_strictly(tmp_path):
    query, key = (torchvision.models.resnet18().eval() for _ in range(2))
    query.fc = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 128))
    state = prefixed("module.encoder_q.", query) | prefixed("module.encoder_k.", key) | {"module.queue": torch.ones(1)}
    torch.save({"epoch": 200, "state_dict": state}, path := tmp_path / "checkpoint.pth.tar")
    query.fc = nn.Identity()
    network = PublishedEncoder(str(path), "moco", "resnet18").network()
    torch.testing.assert_close(network(PATCHES), query(IMAGENET), atol=1e-4, rtol=1e-4)
    del state["module.encoder_q.layer3.0.conv1.weight"]
    torch.save({"state_dict": state}, path)
    with pytest.raises(UserError, match=r"layer3\.0\.conv1"):
        PublishedEncoder(str(path), "moco", "resnet18").network()


def test_a_dino_checkpoint_gives_its_teacher(tmp_path):
    student, teacher = (timm.create_model("test_vit", num_classes=0, img_size=64).eval() for _ in range(2))
    saved = {"student": prefixed("module.backbone.", student), "args": argparse.Namespace(arch="vit_small")}
    torch.save(
        saved | {"teacher": prefixed("backbone.", teacher) | prefixed("head.", nn.Linear(2, 2))}, tmp_path / "c.pth"
    )
    network = PublishedEncoder(str(tmp_path / "c.pth"), "dino", "test_vit", model_args={"img_size": 64}).network()
    torch.testing.assert_close(network(PATCHES), teacher(IMAGENET), atol=1e-4, rtol=1e-4)


def test_weights_cannot_run_pickled_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"state_dict": Touch()}, tmp_path / "w.pt")
    with pytest.raises(UserError, match=r"w\.pt"):
        TimmEncoder("test_resnet", str(tmp_path / "w.pt")).network()
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("name", "millions", "width"),
    [
        ("uni", 303, 1024),
        ("uni2", 681, 1536),
        ("Virchow2", 631, 2560),
        ("h-optimus-0", 1135, 1536),
        ("gigapath", 1135, 1536),
    ],
)
def test_foundation_models_have_their_published_shape(name, millions, width):
    with torch.device("meta"):
        network = TimmEncoder(name, "random").network()
        assert network(torch.zeros(1, 256, 256, 3)).shape == (1, width)
    assert sum(parameter.numel() for parameter in network.parameters()) / 1e6 == pytest.approx(millions, abs=1)


def test_gated_weights_are_explained():
    with torch.device("meta"), pytest.raises(UserError, match=r"gated: ask for access at .*MahmoodLab/UNI"):
        TimmEncoder("uni").network()


def test_an_exported_copy_computes_and_is_stored_alike(tmp_path):
    options = {"model_args": {"reg_tokens": 2, "act_layer": "torch.nn.SiLU"}, "pooling": "token_and_mean"}
    encoder = TimmEncoder("test_vit", "random", stain=Stain("reinhard"), **options)
    export_encoder(tmp_path / "e.safetensors", encoder, encoder.network(), seen=[])
    copy = load_exported(tmp_path / "e.safetensors")
    assert copy.settings("") == encoder.settings("")
    torch.testing.assert_close(
        *(each.load(torch.device("cpu"))(PATCHES, Context(glass=GLASS)) for each in (copy, encoder))
    )


def test_the_darkest_patches_are_kept(tmp_path):
    write_pyramid(tmp_path / "a.tif", canvas(1024, (PINK, 0, 0, 768, 768), ((120, 50, 130), 256, 384, 512, 512)), 0.5)
    assert found(grid_of(tmp_path / "a.tif", patch_size=128, darkest=2)) == corners(256, 384, 512, 512, 128)
