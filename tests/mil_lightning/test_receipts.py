"""A finished run answers from its receipt, unless anything has changed."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mil_lightning.cli import main
from mil_lightning.training.launch import Launch
from tests.helpers import experiment_file

UNCHANGED = "Nothing has changed since this finished."
WORDS = ["run", "my.pyramids.yaml", "--trainer.max_epochs", "1", "--cohort.labels", "../../sheet.csv"]


class Looked(Exception):
    """The command went the slow way."""


@pytest.fixture
def done(cohort, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (work := tmp_path / "work" / "here").mkdir(parents=True)
    monkeypatch.chdir(work)
    shutil.move(cohort / "labels.csv", tmp_path / "sheet.csv")
    experiment_file(work, cohort)
    Path("my.pyramids.yaml").write_text("__include__: experiment.yaml\n")
    main(WORDS)
    return capsys.readouterr().out


def test_every_change_is_noticed(done, cohort, capsys, monkeypatch):
    def look(self):
        raise Looked

    slide, features = cohort / "slides" / "slide_003.tif", next(Path("store").rglob("test_resnet*.npy"))
    edited = [cohort.parent / "sheet.csv", slide, Path("experiment.yaml"), features, Path("run/report.html")]
    edited.append(Path("my.pyramids.yaml"))
    changes = [path.touch for path in edited] + [(cohort / "slides" / "new.tif").touch, Path("run/splits.csv").unlink]
    for change in changes:
        main(WORDS)
        heading, results = capsys.readouterr().out.split("\n", 1)
        assert heading == UNCHANGED and done.endswith(results)
        change()
        with monkeypatch.context() as patch, pytest.raises(Looked):
            patch.setattr(Launch, "start", look)
            main(WORDS)
        main(WORDS)
        capsys.readouterr()
    script = f"import sys; from mil_lightning.cli import main; main({WORDS}); assert 'torch' not in sys.modules"
    assert UNCHANGED in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_an_edit_during_the_run_leaves_no_valid_receipt(done, cohort, capsys, monkeypatch):
    def start(self, start=Launch.start):
        start(self)
        (cohort.parent / "sheet.csv").touch()

    monkeypatch.setattr(Launch, "start", start)
    for _ in range(2):
        main([*WORDS, "--side_by_side", "1"])
    assert UNCHANGED not in capsys.readouterr().out
