"""What a release has stored must open in every later one. Never regenerate these fixtures: add new ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from datamodules import Task, UserError
from mil_lightning import Results, predict, run
from mil_lightning.run_folder import RunFolder
from mil_lightning.upgrades import task_of_format_1, upgraded_config


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A store, a run, its sheet and one of its slides."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format_1", tmp_path / "old"))
    return Results("run").predictions


def test_the_model_predicts_as_it_did(stored):
    table = predict("run", "slide_007.tif", "new", {"data.store": "empty"}).predictions
    assert table.p_tumor[0] == pytest.approx(stored.set_index("slide_id").p_tumor["slide_007"], abs=1e-3)
    np.testing.assert_allclose(
        *(RunFolder(Path(name)).patches("slide_007").scores for name in ("new", "run")), atol=1e-3
    )


def test_the_run_resumes_and_the_store_trains_without_slides(stored):
    thresholds = Results("run").metrics["folds"]["given"]["thresholds"]
    again = run("run/config.yaml")
    assert again.predictions.equals(stored) and again.metrics["folds"]["given"]["thresholds"] == thresholds
    assert list(run("run/config.yaml", {"output": "again"}).predictions.slide_id) == list(stored.slide_id)


@pytest.mark.parametrize("file", ["store/store.json", "run/run.json"])
def test_a_newer_format_is_refused(stored, file):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="has format 99"):
        run("run/config.yaml")


def test_settings_of_format_1_keep_their_meaning():
    def upgraded(model, **versions):
        return upgraded_config({"model": model, "versions": versions})["model"]["init_args"]

    pooling = {"class_path": "mil_lightning.baselines.Pooling", "init_args": {"statistic": "max"}}
    ibmil = {"class_path": "mil_lightning.baselines.Ibmil", "init_args": {"aggregator": pooling}}
    assert upgraded(ibmil)["aggregator"]["init_args"] == {"statistic": "feature_max"}
    assert upgraded(ibmil, format=2)["aggregator"]["init_args"] == {"statistic": "max"}
    assert upgraded({"class_path": "clot_lightning.GuidedMil", "init_args": {}}) == {"check_guidance": False}


@pytest.mark.parametrize(
    ("names", "classes", "negative"), [("MSS MSI", ("MSI", "MSS"), "MSI"), ("-1 0 1", ("0", "1", "-1"), "0")]
)
def test_networks_of_format_1_keep_their_classes(names, classes, negative):
    task = task_of_format_1(Task.from_labels([[name] for name in names.split()], None))
    assert (task.for_training([["1"], ["MSS"]]).classes, task.reported, task.negative) == (classes, classes, negative)
