import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import torch
from submitit.slurm.slurm import _make_sbatch_string

from datamodules import UserError
from mil_lightning import Results, run
from mil_lightning.config.experiment import Experiment
from mil_lightning.runs.locks import grant_lease, holding_lease, locked
from mil_lightning.runs.run_folder import RunFolder
from mil_lightning.training.launch import Launch
from tests.helpers import COMMAND, experiment_file, spy

TWO_FOLDS = {"split.method": "kfold", "split.folds": 2, "trainer.max_epochs": 3}


@pytest.fixture(autouse=True)
def importable_spy(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


@pytest.mark.slow
def test_jobs_resume_after_pre_emption_and_equal_a_run_here(painted, tmp_path):
    here = run(experiment_file(tmp_path / "here", painted), TWO_FOLDS)
    file = experiment_file(tmp_path, painted, cluster={"scheduler": "local", "shards": 2})
    pre_empted = spy(tmp_path / "spy", die_at_epoch="1 False 1", die_of=signal.SIGUSR2.value)
    there = run(file, TWO_FOLDS | {"trainer.callbacks": pre_empted})
    assert there.predictions.equals(here.predictions)
    logs = [log.read_text() for log in there.folder.glob("cluster/*.out")]
    assert len(logs) == 4 and sum("Requeued job" in log for log in logs) == 1
    epochs = sorted((tmp_path / "spy" / "epochs.txt").read_text().splitlines())
    assert epochs == [f"{fold} False {epoch}" for fold, epoch in ("00", "01", "02", "10", "11", "11", "12")]


@pytest.mark.slow
def test_a_jobs_failure_is_its_message(painted, tmp_path):
    run(file := experiment_file(tmp_path, painted))
    with pytest.raises(UserError, match=r"Job \d+: The loss is not finite on slide_\d+"):
        run(file, {"cluster.scheduler": "local", "model.optimizer.lr": 1e30, "output": tmp_path / "other"})


def test_a_run_waits_for_the_one_whose_encoder_it_takes(monkeypatch):
    order, names = [], ["mosaic/pretraining/dino", "mosaic/pretraining/moco", "mosaic/linear_probe"]
    monkeypatch.setattr(Launch, "start", lambda self: order.append(f"submit {self.experiment.name}"))
    monkeypatch.setattr(Launch, "_finish", lambda self: order.append(f"finish {self.experiment.name}"))
    with pytest.raises(UserError, match="no finished run"):
        run(names, {"data.encoders": ["runs/mosaic/pretraining/moco/encoder.safetensors"], "cluster.shards": 2})
    assert [step[:6] + step[-5:] for step in order[:4]] == ["submit/dino", "submit/moco", "finish/moco", "submitprobe"]


def test_jobs_of_a_killed_command_never_mix_with_a_later_one(tmp_path):
    folder = RunFolder(tmp_path)
    lease = grant_lease(folder)
    with holding_lease(lease), pytest.raises(UserError, match="A job of an earlier command"), locked(folder):
        pass
    with locked(folder), pytest.raises(UserError, match="taken over"), holding_lease(lease):
        pass


def test_slurm_is_asked_for_the_trainers_devices(tmp_path, monkeypatch):
    monkeypatch.setattr("submitit.SlurmExecutor.affinity", lambda *_: 2)
    arguments = ["--trainer.devices=2", "--trainer.num_nodes=3", "--cluster.slurm={partition: a100}"]
    experiment = Experiment.load("demo", arguments)
    executor = experiment.make("cluster").executor(tmp_path, experiment.settings.trainer)
    lines = set(_make_sbatch_string("true", tmp_path, **executor.parameters).replace("#SBATCH --", "").splitlines())
    assert {"gpus-per-node=2", "nodes=3", "ntasks-per-node=1", "partition=a100", "requeue", "mem=32G"} <= lines
    assert any(line.startswith("srun") and "--cpus-per-task=8" in line for line in lines)


@pytest.mark.slow
def test_two_nodes_on_loopback_equal_one_process_that_accumulates(painted, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    file, watched = experiment_file(tmp_path, painted), spy(tmp_path / "spy")
    command = [*COMMAND, "run", file, "--trainer.num_nodes", "2", "--trainer.callbacks", watched]
    nodes = [subprocess.Popen(command, env=os.environ | meeting | {"NODE_RANK": rank}) for rank in "01"]
    assert [node.wait(300) for node in nodes] == [0, 0]
    torch.testing.assert_close(*(torch.load(tmp_path / "spy" / f"rank_{rank}.pt") for rank in "01"), rtol=0, atol=0)
    alone = run(file, {"trainer.accumulate_grad_batches": 2, "output": tmp_path / "alone"}).predictions
    assert list(Results(tmp_path / "run").predictions.p_tumor) == pytest.approx(list(alone.p_tumor), abs=1e-3)
    with pytest.raises(UserError, match="MASTER_ADDR"):
        run(file, {"trainer.num_nodes": 2})
