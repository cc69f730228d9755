"""The faster ways to run a frozen encoder give its features."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from datamodules import FeatureBags, Table, Tiling, TimmEncoder
from datamodules.encoders.frozen import FrozenNetwork, Job
from datamodules.encoders.winograd import use_winograd
from tests.helpers import slow

pytestmark = pytest.mark.usefixtures("without_gradients")
PATCHES = torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
LONG = Job(1e12, 4)


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def tiny():
    return TimmEncoder("test_resnet", "random").network()


@pytest.mark.parametrize("shape", [(1, 3, 3), (2, 6, 6), (19, 7, 7), (3, 13, 10), (5, 56, 56)])
@pytest.mark.parametrize("bias", [False, True])
def test_winograd_equals_the_plain_convolution(shape, bias):
    torch.manual_seed(0)
    layer, maps = nn.Conv2d(64, 80, 3, padding=1, bias=bias), torch.randn(shape[0], 64, *shape[1:])
    expected = deepcopy(layer).double()(maps.double()).float()
    use_winograd(layer)
    assert "forward" in vars(layer)
    torch.testing.assert_close(layer(maps), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("options", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}])
def test_winograd_leaves_other_convolutions(options):
    use_winograd(layer := nn.Conv2d(64, 64, 3, padding=1, **options))
    assert "forward" not in vars(layer)


def with_trained_norms(network):
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                values.uniform_(0.5, 1.5)
    return network


VIT = {"img_size": 32, "patch_size": 8, "depth": 2}


@pytest.mark.parametrize(
    ("name", "options", "saves"),
    [
        ("test_resnet", {}, True),
        ("resnet18", {}, True),
        ("test_efficientnet", {}, False),
        ("test_vit", {"model_args": VIT}, True),
        ("test_vit", {"model_args": VIT | {"reg_tokens": 2, "init_values": 0.5}}, True),
        ("test_vit", {"model_args": VIT | {"global_pool": "avg"}}, False),
        ("test_vit", {"model_args": VIT, "pooling": "token_and_mean"}, False),
    ],
)
def test_shortcuts_keep_the_features(name, options, saves):
    def features_and_values_made(network):
        sizes = []
        with nn.modules.module.register_module_forward_hook(
            lambda layer, _, made: sizes.append(made.numel() * isinstance(layer, nn.Linear | nn.BatchNorm2d))
        ):
            return network(PATCHES), sum(sizes)

    torch.manual_seed(0)
    network = with_trained_norms(TimmEncoder(name, "random", **options).network())
    expected, before = features_and_values_made(network)
    found, after = features_and_values_made(FrozenNetwork(network, Job()))
    torch.testing.assert_close(found, expected, atol=1e-5 * expected.abs().max().item(), rtol=0)
    assert (after < before) == saves


@pytest.mark.parametrize("device", [slow("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_long_job_is_compiled_and_keeps_its_features(device):
    """The second network is built like the first, and must not get its weights."""
    first, second = tiny(), tiny()
    second.backbone.conv1[0].weight.neg_()
    for network in (first, second):
        expected, frozen = network(PATCHES[[0, 1, 2, 3, 0]]), FrozenNetwork(network.to(device), LONG)
        with torch.autocast(device, torch.bfloat16):
            found = torch.cat([frozen(PATCHES.to(device)), frozen(PATCHES[:1].to(device))]).cpu()
        assert frozen._compiled is not None and torch.cosine_similarity(found, expected).min() > 0.999
    assert torch.cosine_similarity(tiny()(PATCHES), expected[:4]).max() < 0.99


def test_only_a_long_job_is_compiled_and_a_missing_compiler_loses_nothing(monkeypatch, capsys):
    def no_compiler(*_):
        raise FileNotFoundError("no g++")

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend=no_compiler))
    with torch.autocast("cpu", torch.bfloat16):
        short = FrozenNetwork(tiny(), Job(1000, 4))(PATCHES)
        assert capsys.readouterr().out == ""
        assert torch.equal(FrozenNetwork(tiny(), LONG)(PATCHES), short)
    assert "cannot compile" in capsys.readouterr().out


def test_a_resumed_job_is_as_long_as_it_first_was(painted, tmp_path, monkeypatch):
    jobs, load = [], TimmEncoder.load
    monkeypatch.setattr(TimmEncoder, "load", lambda self, device, job: jobs.append(job) or load(self, device, job))
    for part in (slice(2), slice(2, 3)):
        data = FeatureBags(Tiling(32), [TimmEncoder("test_resnet", "random")], store=str(tmp_path))
        source = data.feature_source()
        source.prepare(source.identify(Table(str(painted)).read().slides).slides[part], torch.device("cpu"))
    assert [job.patches for job in jobs] == [24 * (384 / 32) ** 2 / 4] * 2
