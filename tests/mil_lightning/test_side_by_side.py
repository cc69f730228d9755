"""Models that train at once."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback

from datamodules import FeatureBags, Table, Tiling, TimmEncoder, UserError
from datamodules.features.stored import StoredFeatures
from mil_lightning import Mil, run
from mil_lightning.baselines import Abmil
from mil_lightning.execution import process, workers
from mil_lightning.training import side_by_side
from tests.helpers import COMMAND, experiment_file, slow

FOLDS = {"split.method": "kfold", "split.folds": 2, "model.aggregator.dropout": 0.2}

FORKS = pytest.mark.skipif(not workers.can_fork([None]), reason="needs workers that are forks")


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr(process, "granted_cores", lambda: 3)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


def note(folder, name, seat):
    product = torch.ones(512, 512).exp() @ torch.ones(512, 512)  # with several threads, if it has them
    (folder / name).write_text(f"{os.getpid()} {seat} {torch.get_num_threads()} {product[0, 0]:.0f}")
    time.sleep(0.3)


@pytest.mark.parametrize("seats", [[None, None], slow([3, 5])], ids=["forked", "started anew"])
def test_each_worker_has_its_seat_and_threads(tmp_path, three_cores, seats):
    note(tmp_path, "parent", None)
    workers.run_on_seats([partial(note, tmp_path, str(number)) for number in range(4)], seats, 2)
    notes = {tuple((tmp_path / str(number)).read_text().split()) for number in range(4)}
    assert {each[1:] for each in notes} <= {(str(seat), "2", "1392") for seat in seats}
    assert len({pid for pid, *_ in notes} - {str(os.getpid())}) == len(notes)


@FORKS
def test_a_killed_worker_costs_no_call_and_a_failure_ends_all(tmp_path, capsys):
    def dies_once(seat):
        with suppress(FileExistsError):
            (tmp_path / "died").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        note(tmp_path, "again", seat)

    def fails(seat):
        raise UserError("no good")

    workers.run_on_seats([dies_once, partial(note, tmp_path, "other")], [None] * 2, 1)
    assert {file.name for file in tmp_path.iterdir()} == {"died", "again", "other"}
    assert "Going on with 1 at a time" in capsys.readouterr().out
    with pytest.raises(UserError, match="no good"):
        workers.run_on_seats([lambda _: signal.pause(), fails], [None] * 2, 1)


@FORKS
def test_results_depend_on_nothing_beside_them_and_features_are_read_once(painted, tmp_path, monkeypatch, three_cores):
    def read(self, slide, read=StoredFeatures.read):
        with (tmp_path / "reads").open("a") as file:
            print(slide.slide_id, file=file)
        return read(self, slide)

    file, search = experiment_file(tmp_path, painted), {"trials": 2, "space": {"model.optimizer.lr": [0.001, 0.003]}}
    alone = run(file, FOLDS | {"seed_everything": 1, "side_by_side": 1, "output": tmp_path / "alone"})
    monkeypatch.setattr(StoredFeatures, "read", read)
    together = run(file, FOLDS | {"seed_everything": [0, 1], "trainer.devices": 2})
    assert together[1].predictions.equals(alone.predictions) and not together[0].predictions.equals(alone.predictions)
    assert len((tmp_path / "reads").read_text().split()) == 24
    first, second = (
        run(file, FOLDS | {"search": search, "side_by_side": n, "output": tmp_path / f"{n}"}) for n in (1, 3)
    )
    assert first.predictions.equals(second.predictions)


def test_a_plain_trainer_has_the_same_threads_and_gives_them_back(painted, tmp_path, three_cores):
    def look(*_):
        raise UserError(f"{torch.get_num_threads()} thread")

    data = FeatureBags(
        Tiling(32), [TimmEncoder("test_resnet", "random")], store=str(tmp_path), cohort=Table(str(painted))
    )
    options = {"max_steps": 1, "accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    with pytest.raises(UserError, match="1 thread"):
        Trainer(callbacks=LambdaCallback(on_train_start=look), **options).fit(Mil(Abmil), datamodule=data)
    assert torch.get_num_threads() == 3
    Trainer(**options).fit(Mil(Abmil), datamodule=data)
    assert torch.get_num_threads() == 3


@pytest.mark.gpu
def test_models_share_a_gpu_and_keep_their_results(painted, tmp_path, monkeypatch):
    monkeypatch.setattr(side_by_side, "_STEPS_TO_REPAY_A_START", 1)
    file, settings = experiment_file(tmp_path, painted), FOLDS | {"trainer.accelerator": "gpu"}
    alone, together = (run(file, settings | {"side_by_side": n, "output": tmp_path / f"{n}"}) for n in (1, 2))
    assert together.predictions.equals(alone.predictions)


@FORKS
@pytest.mark.parametrize("sent", [signal.SIGKILL, slow(signal.SIGINT)])
def test_workers_end_with_the_command(painted, tmp_path, sent):
    if process.granted_cores() < 2:
        pytest.skip("needs two cores")
    arguments = ["run", experiment_file(tmp_path, painted), "--split.method=kfold", "--trainer.max_epochs=100000"]
    options = {"env": os.environ | {"OMP_NUM_THREADS": "2"}, "stderr": subprocess.PIPE, "text": True}
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*COMMAND, *arguments], preexec_fn=restore, **options) as command:
        while len(list(tmp_path.glob("run/folds/*/history.csv"))) < 2:
            assert command.poll() is None
            time.sleep(0.1)
        assert len(psutil.Process(command.pid).children()) == 2
        command.send_signal(sent)
        _, errors = command.communicate(timeout=60)  # the workers hold the pipe too
    assert command.returncode == (130 if sent == signal.SIGINT else -9) and "Traceback" not in errors


def test_workers_still_train_after_this_process_has_compiled_and_trained():
    script = """
import torch
from mil_lightning.execution.workers import can_fork, run_on_seats

def train(seat):
    torch.ones((), requires_grad=True).backward()

assert can_fork([None]) != torch.cuda.is_available()
torch.compile(lambda values: values + 1, backend="eager")(torch.ones(2))
train(None)
run_on_seats([train, train], [None, None], 1)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
