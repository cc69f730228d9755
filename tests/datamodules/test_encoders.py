import argparse
import json
import sys
from functools import reduce
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from datamodules import ConchEncoder, PublishedEncoder, TimmEncoder, TransformersEncoder, UserError
from datamodules.encoders.exported import export_encoder, load_exported
from datamodules.encoders.function import Context
from datamodules.encoders.named import as_encoders
from datamodules.encoders.presets import PRESETS
from datamodules.slides.stain import Stain
from datamodules.synthetic.painting import write_pyramid
from tests.helpers import DARK, GLASS, PINK, canvas, corners, found, grid_of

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


PUBLISHED = {  # millions of weights, and the width
    "uni": (303, 1024),
    "uni2": (681, 1536),
    "Virchow": (631, 2560),
    "paige-ai/Virchow2": (631, 2560),
    "h-optimus-0": (1135, 1536),
    "h-optimus-1": (1135, 1536),
    "h0-mini": (86, 768),
    "gigapath": (1135, 1536),
    "phikon": (86, 768),
    "phikon-v2": (303, 1024),
    "midnight": (1136, 3072),
    "hibou-b": (86, 768),
    "hibou-l": (304, 1024),
    "kaiko-s16": (22, 384),
    "kaiko-s8": (22, 384),
    "kaiko-b16": (86, 768),
    "kaiko-b8": (86, 768),
    "kaiko-l14": (304, 1024),
    "lunit-s16": (22, 384),
    "lunit-s8": (22, 384),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_presets_have_their_published_shape(name):
    (named,), (millions, width) = as_encoders([name]), PUBLISHED[name]
    with torch.device("meta"):
        network = type(named)(name, "random").network()
        assert network(torch.zeros(1, 256, 256, 3)).shape == (1, width)
    assert sum(parameter.numel() for parameter in network.parameters()) / 1e6 == pytest.approx(millions, abs=1)
    assert f"| `{named.name}`" in (Path(__file__).parents[2] / "docs" / "encoders.md").read_text().replace(", `", "| `")


def test_hibou_computes_its_makers_network_without_their_code(tmp_path):
    """Their code is DINOv2 with four registers and a packed SwiGLU, which timm has too. Here it is small."""
    shape = {"img_size": 224, "embed_dim": 24, "depth": 1, "num_heads": 2, "mlp_ratio": 16 / 3, "init_values": 0.5}
    layers = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
    reference = timm.create_model("vit_base_patch14_reg4_dinov2", **shape, **layers).eval()
    for weight in reference.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(weight.numel()))
    own, names = reference.state_dict(), {"blocks": "encoder.layer", "attn.proj": "attention.output.dense"}
    names |= {"ls1.gamma": "layer_scale1.lambda1", "ls2.gamma": "layer_scale2.lambda1", "fc1": "weights_in"}
    names |= {"fc2": "weights_out", "patch_embed.proj": "embeddings.patch_embeddings.projection", "norm.": "layernorm."}
    names |= {"cls_token": "embeddings.cls_token", "reg_token": "embeddings.register_tokens"}
    saved = {"embeddings.position_embeddings": nn.functional.pad(own.pop("pos_embed"), (0, 0, 1, 0))}
    saved["embeddings.mask_token"] = torch.zeros(1, 24)
    for kind in ("weight", "bias"):
        parts = zip(("query", "key", "value"), own.pop(f"blocks.0.attn.qkv.{kind}").chunk(3), strict=True)
        saved |= {f"encoder.layer.0.attention.attention.{name}.{kind}": part.clone() for name, part in parts}
    saved |= {reduce(lambda key, pair: key.replace(*pair), names.items(), key): value for key, value in own.items()}
    save_file(saved, tmp_path / "model.safetensors")
    config = PRESETS["hibou-b"].arguments | {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config |= {"model_type": "dinov2", "auto_map": {"AutoModel": "modeling_dinov2.Dinov2ModelWithRegisters"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    patches = torch.randint(256, (2, 224, 224, 3), dtype=torch.uint8)
    images = (patches / 255 - torch.tensor([0.7068, 0.5755, 0.7220])) / torch.tensor([0.1950, 0.2316, 0.1816])
    found = TransformersEncoder("hibou-b", str(tmp_path)).network()(patches)
    torch.testing.assert_close(found, reference(images.permute(0, 3, 1, 2)), atol=1e-4, rtol=0)


def test_conch_takes_its_image_tower_strictly(tmp_path, monkeypatch):
    """With a stand-in for its makers' package, which is on no package index."""

    class Tower(nn.Conv2d):
        def forward_no_head(self, images, normalize):
            assert images.shape[-1] == 448 and not normalize
            return self(images).mean((2, 3))

    monkeypatch.setitem(sys.modules, "conch.open_clip_custom", None)
    with pytest.raises(UserError, match="pip install --no-deps git"):
        ConchEncoder().network()
    (tmp_path / "conch_ViT-B-16.json").write_text('{"width": 5, "custom_text": true}')
    factory = argparse.Namespace(CFG_DIR=tmp_path, CoCa=lambda width: argparse.Namespace(visual=Tower(3, width, 1)))
    factory.resize_pos_embed = lambda state, model: state.pop("visual.of_another_size", model.visual)
    monkeypatch.setitem(sys.modules, "conch", argparse.Namespace())
    monkeypatch.setitem(sys.modules, "conch.open_clip_custom", argparse.Namespace(factory=factory))
    saved = {"visual.weight": torch.zeros(5, 3, 1, 1), "visual.bias": torch.arange(5.0), "text.weight": torch.ones(1)}
    torch.save(saved | {"visual.of_another_size": torch.ones(1)}, file := tmp_path / "pytorch_model.bin")
    assert ConchEncoder(weights=str(file)).network()(PATCHES).tolist() == [[0, 1, 2, 3, 4]] * 2
    torch.save({"visual.weight": saved["visual.weight"]}, file)
    with pytest.raises(UserError, match=r"visual\.bias"):
        ConchEncoder(weights=str(file)).network()


@pytest.mark.slow
@torch.no_grad()
def test_conch_gives_the_features_of_its_makers_package(tmp_path):
    makers = pytest.importorskip("conch.open_clip_custom")
    settings = json.loads((makers.factory.CFG_DIR / "conch_ViT-B-16.json").read_text())
    del settings["custom_text"]
    torch.manual_seed(1)
    torch.save(makers.CoCa(**settings).state_dict(), file := tmp_path / "pytorch_model.bin")
    model, preprocess = makers.create_model_from_pretrained("conch_ViT-B-16", str(file))
    picture = canvas(512, (PINK, 0, 0, 400, 300), (DARK, 100, 200, 500, 500))
    images = preprocess(Image.fromarray(picture))[None]
    expected = model.eval().encode_image(images, proj_contrast=False, normalize=False)
    features = ConchEncoder(weights=str(file)).network()(torch.from_numpy(picture)[None])
    assert features.shape == (1, 512)
    torch.testing.assert_close(features, expected, atol=0.02, rtol=0)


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
