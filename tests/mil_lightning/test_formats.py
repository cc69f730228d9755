"""What a release has stored must open in every later one. Never regenerate these fixtures: add new ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from datamodules import UserError
from mil_lightning import Results, predict, run
from mil_lightning.run_folder import RunFolder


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
