import json
import shutil

import numpy as np
import pytest
import shapely
from safetensors.torch import save_file

from datamodules import SyntheticLesions, TimmEncoder, UserError
from datamodules.slides.drawings import qupath_shapes
from datamodules.synthetic.painting import write_pyramid
from mil_lightning import predict, run
from mil_lightning.runs.run_folder import RunFolder
from tests.helpers import PINK, canvas, command, experiment_file, read_rows, write_rows

TILING = {"patch_size": 40, "mpp": 0.7, "overlap": 0.25, "min_tissue": 0.6}


@pytest.mark.parametrize("data", ["FeatureBags", "PatchClips"])
def test_a_copied_run_repeats_its_held_out_predictions_from_raw_files(painted, tmp_path, data):
    weights = {
        key: 1.1 * value.contiguous()
        for key, value in TimmEncoder("test_resnet", "random").network().backbone.state_dict().items()
    }
    file = experiment_file(tmp_path / "home", painted, data)
    save_file(weights, local := file.with_name("weights.safetensors"))
    encoder = {"class_path": "datamodules.TimmEncoder", "init_args": {"name": "test_resnet", "weights": str(local)}}
    settings = {"data.tiling": TILING, "data.encoders": [encoder], "split.method": "kfold", "split.folds": 2}
    if data == "PatchClips":  # else only predict's features would be rounded to float16, in the store
        settings["trainer.precision"] = 32
    trained = run(
        file, settings | {"model.select": "last", "model.end_to_end.frozen_epochs": 2, "trainer.max_epochs": 1}
    )
    expected = trained.predictions.sort_values("slide_id")
    shutil.copytree(trained.folder, tmp_path / "copy")
    shutil.rmtree(tmp_path / "home")
    table = predict(tmp_path / "copy", painted / "slides", tmp_path / "new").predictions
    np.testing.assert_allclose(table.p_tumor, expected.p_tumor, atol=1e-3)
    assert list(table.fold) == list(expected.fold) and not (tmp_path / "home").exists()


def test_an_external_cohort_is_ensembled_and_scored(finished, tmp_path):
    SyntheticLesions(str(tmp_path / "other"), count=8, side=384, seed=5).read()
    rows = [
        {"slide_id": row["slide_id"], "label": row["label"].upper()}
        for row in read_rows(tmp_path / "other" / "labels.csv")
    ]
    write_rows(tmp_path / "other" / "labels.csv", [*rows[:-1], rows[-1] | {"label": ""}])
    results = predict(finished.folder, tmp_path / "other" / "labels.csv", tmp_path / "new", {"qupath": True})
    table = results.predictions
    assert set(table.fold) == {"0|1|2"} and (table.disagreement > 0).all() and not table.in_training.any()
    assert results.metrics["slide"]["n"] == 7 and results.metrics["patch"]["auroc"] > 0.9
    scores = RunFolder(results.folder).patches("slide_001").scores[:, 1]
    tiles = json.loads((results.folder / "qupath" / "slide_001.patches.geojson").read_text())["features"]
    np.testing.assert_allclose([tile["properties"]["measurements"]["p(tumor)"] for tile in tiles], scores, atol=1e-4)
    hot = shapely.union_all(
        [shapely.geometry.shape(tile["geometry"]) for tile, p in zip(tiles, scores, strict=True) if p >= 0.5]
    )
    names, regions = zip(
        *qupath_shapes((results.folder / "qupath" / "slide_001.regions.geojson").read_bytes()), strict=True
    )
    assert set(names) == {"tumor"} and shapely.union_all(regions).equals(hot)
    write_rows(tmp_path / "other" / "labels.csv", [rows[0] | {"label": "stroma"}])
    with pytest.raises(UserError, match="slide_000 is labelled stroma"):
        predict(finished.folder, tmp_path / "other" / "labels.csv", tmp_path / "new")


def test_training_slides_are_named_and_not_scored(cohort, tmp_path):
    trained = run(experiment_file(tmp_path, cohort))
    done = command("predict", trained.folder, cohort / "labels.csv", cohort / "slides", "--output", tmp_path / "new")
    assert done.returncode == 0 and "17 slide(s) or their patients were in training" in done.stdout
    assert [row["in_training"] for row in read_rows(tmp_path / "new" / "predictions.csv")] == ["True"] * 17 + [
        "False"
    ] * 7
    assert (
        json.loads((tmp_path / "new" / "metrics.json").read_text())["slide"]["auroc"]
        == trained.metrics["slide"]["auroc"]
    )
    with pytest.raises(UserError, match="holds a training run"):
        predict(trained.folder, cohort / "slides", trained.folder)


def test_a_model_of_native_pixels_gets_its_scale_from_another_scanner(painted, tmp_path):
    trained = run(experiment_file(tmp_path, painted), {"data.tiling.mpp": None})
    write_pyramid(tmp_path / "fine.tif", canvas(512, (PINK, 0, 0, 256, 256)), 0.25)
    assert (
        len(RunFolder(predict(trained.folder, tmp_path / "fine.tif", tmp_path / "new").folder).patches("fine").scores)
        == 16
    )
