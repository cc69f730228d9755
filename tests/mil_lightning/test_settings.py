"""Bad settings are refused before any work, and a stored run runs no code of its own choice."""

import random
import shutil
import sys
from contextlib import suppress

import pytest
import yaml

from datamodules import UserError
from datamodules.features.stored import StoredFeatures
from mil_lightning import predict, run
from mil_lightning.cli import main
from mil_lightning.config.experiment import Experiment
from tests.helpers import experiment_file

BAD = [-1, 0, -0.5, 4.5, 2**40, float("nan"), None, "x", []]


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(StoredFeatures, "prepare", lambda *_: 1 / 0)


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("seed_everything", [-1, 2**40, [], [0, -1], None]),
        ("trainer.devices", [None, 4.5, 0]),
        ("trainer.accumulate_grad_batches", [0]),
        ("trainer.max_epochs", [-1, 0, None]),
        ("model.optimizer.lr", [-0.1, None, "inf"]),
        ("model.optimizer.betas", [[2, 0.9]]),
        ("model.aggregator", [None]),
        ("model.aggregator.width", [0]),
        ("model.aggregator.dropout", [-0.5, 1]),
        ("model.aggregator.blend", [7]),
        ("model.aggregator.heads", [3]),
        ("data.batch_size", [-1, 0]),
        ("data.store", [None]),
    ],
)
def test_a_bad_value_is_named_before_any_work(painted, tmp_path, no_work, key, values):
    for value in values:
        with pytest.raises(UserError, match=key.rpartition(".")[2].replace("betas", "beta")):
            run(experiment_file(tmp_path, painted), {key: value})


def leaves(settings, prefix=""):
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from leaves(value, prefix if key == "init_args" else f"{prefix}{key}.")
        elif key != "class_path":
            yield prefix + key


@pytest.mark.slow
def test_no_value_of_any_key_ends_in_a_traceback(painted, tmp_path, monkeypatch):
    """A value that is not refused must train."""
    monkeypatch.chdir(tmp_path)
    rng, file = random.Random(0), experiment_file(tmp_path, painted, trainer={"max_epochs": 1, "accelerator": "cpu"})
    base = {"data.tiling.patch_size": 96, "model.sampling.bags_per_step": 4, "model.end_to_end.samples": 8}
    for number, key in enumerate(leaves(Experiment.load(file, [f"--{k}={v}" for k, v in base.items()]).plain())):
        with suppress(UserError):
            results = run(file, base | {"output": tmp_path / str(number), key: rng.choice(BAD)})
            assert results.predictions.p_tumor.between(0, 1).all(), key


def evil_runs(config):
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    for name in ("evil.Net", "torch.os.system", "mil_lightning.__main__.main"):
        yield config | {"model": {"class_path": name}}
    for value in ("evil.Net", '{"class_path": "evil.Net"}', {"class_path": "evil.Net"}, {"__include__": "evil.yaml"}):
        for key in ("aggregator", "optimizer", "sampling"):
            yield config | {"model": config["model"] | {"init_args": model | {key: value}}}
        yield config | {"data": config["data"] | {"init_args": data | {"extras": [value]}}}
    yield config | {"model": config["model"] | {"init_args": model | {"aggregator.class_path": "evil.Net"}}}


def test_a_stored_run_imports_nothing_without_trust(finished, painted, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "evil.py").write_text("from vino_lightning import VinoNetwork\nclass Net(VinoNetwork): pass")
    folder, new = shutil.copytree(finished.folder, tmp_path / "run"), painted / "slides" / "slide_023.tif"
    config = yaml.safe_load((folder / "config.yaml").read_text())
    for each in evil_runs(config):
        (folder / "config.yaml").write_text(yaml.safe_dump(each))
        with pytest.raises(UserError, match="--trust_code true"):
            predict(folder, new, tmp_path / "new")
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (encoder := folder / "encoder.safetensors").rename(tmp_path / "encoder")
    encoder.write_text("class_path: evil.Net")
    with pytest.raises(UserError, match="cannot be read"):
        predict(folder, new, tmp_path / "new")
    assert "evil" not in sys.modules
    (tmp_path / "encoder").rename(encoder)
    config["model"]["init_args"]["aggregator"]["class_path"] = "evil.Net"
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    assert len(predict(folder, new, tmp_path / "new", arguments=["--trust_code", "true"]).predictions) == 1


def test_a_value_with_a_space_may_follow_the_experiment(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["run", "my_slides", "--cohort.root=my slides", "--print_config"])
    assert "root: my slides" in capsys.readouterr().out
