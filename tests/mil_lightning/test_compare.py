import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from datamodules import UserError
from mil_lightning import compare, run
from tests.helpers import experiment_file, read_rows

MEAN = {"class_path": "mil_lightning.Mil", "init_args": {"aggregator": "mil_lightning.baselines.Pooling"}}


def test_several_experiments_and_seeds_share_features_and_are_compared(painted, tmp_path, finished):
    experiment_file(tmp_path, painted).rename(tmp_path / "vino.yaml")
    experiment_file(tmp_path, painted, model=MEAN).rename(tmp_path / "=mean_&|.yaml")
    (tmp_path / "both.yaml").write_text("experiments: [vino, '=mean_&|']")
    runs = run(tmp_path / "both.yaml", {"seed_everything": [0, 1]})
    assert len(list(tmp_path.glob("store/slides/*/*/test_resnet*.npy"))) == 24
    assert [row["run"] for row in read_rows(tmp_path / "run" / "comparison" / "comparison.csv")] == [
        "vino",
        "'=mean_&|",
    ]
    vino, mean = compare([tmp_path / "run"], tmp_path / "table", against=tmp_path / "run" / "vino")
    truth = runs[0].predictions.label == "tumor"
    aurocs = np.array([roc_auc_score(truth, each.predictions.p_tumor) for each in runs])
    assert (vino["seeds"], vino["slide_auroc"]) == (2, pytest.approx(aurocs[:2].mean()))
    assert mean["difference"] == pytest.approx(aurocs[2:].mean() - aurocs[:2].mean())
    assert mean["difference_low"] < mean["difference"] < mean["difference_high"]
    assert r"=mean\_\&\textbar{}" in (tmp_path / "table" / "comparison.tex").read_text()
    assert r"=mean\_\&\|" in (tmp_path / "table" / "comparison.md").read_text()
    with pytest.raises(UserError, match=r"not one experiment.*max_epochs"):
        other = run(tmp_path / "vino.yaml", {"trainer.max_epochs": 1, "output": tmp_path / "run" / "vino" / "seed_9"})
        compare([other.folder.parent], tmp_path / "table")
    with pytest.raises(UserError, match="cannot be paired"):
        compare([finished.folder], tmp_path / "table", against=runs[0].folder)
