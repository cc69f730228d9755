import os

# Before torch loads: the tests run in parallel, and download nothing.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", WANDB_MODE="disabled")

import shutil
from pathlib import Path

import pytest
import torch

from datamodules import SyntheticLesions
from mil_lightning import run
from tests.helpers import experiment_file


@pytest.fixture(scope="session")
def shared():
    """Real slides, outlines and tables, which are not part of the project."""
    folder = Path(os.environ.get("MIL_LIGHTNING_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no real test data")
    return folder


@pytest.fixture(scope="session")
def painted(tmp_path_factory):
    """24 small slides, every second with a lesion. The last 7 are the given test split."""
    root = tmp_path_factory.mktemp("painted")
    SyntheticLesions(str(root), count=24, side=384).read()
    header, *rows = (root / "labels.csv").read_text().splitlines()
    rows = [f"{row},{'test' if number >= 17 else 'train'}" for number, row in enumerate(rows)]
    (root / "labels.csv").write_text("\n".join([f"{header},split", *rows]) + "\n")
    return root


@pytest.fixture
def cohort(painted, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(painted, tmp_path / "cohort")


@pytest.fixture(scope="session")
def finished(painted, tmp_path_factory):
    """The results of VINO on three folds."""
    folder = tmp_path_factory.mktemp("finished")
    return run(experiment_file(folder, painted), {"split.method": "kfold", "split.folds": 3, "trainer.max_epochs": 24})


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        if torch.cuda.device_count() < (needed := marker.args[0] if marker.args else 1):
            pytest.skip(f"needs {needed} GPU(s)")
