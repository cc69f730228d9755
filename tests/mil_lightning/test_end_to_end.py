import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from datamodules import SyntheticLesions, TimmEncoder, UserError
from datamodules.synthetic.painting import write_pyramid
from mil_lightning import Results, run
from tests.helpers import canvas, command, experiment_file, read_rows, slow, spy, write_rows

QUICK = {"model.end_to_end.frozen_epochs": 1, "data.tiling.patch_size": 64, "trainer.max_epochs": 1}
MEAN = {"config": "_methods/mean", "model.optimizer.lr": 0.003}


def flags(overrides):
    return [f"--{key}={value}" for key, value in overrides.items()]


@pytest.mark.parametrize(
    ("side", "method"), [(64, {}), slow(128, {}), slow(128, MEAN)], ids=["lesion", "spread", "mean"]
)
def test_training_the_encoder_solves_what_a_frozen_one_cannot(tmp_path, side, method):
    """A corner or the whole slide differs in blue alone, and the starting encoder gives blue no weight."""
    rng = np.random.default_rng(0)
    for number in range(60):
        image = canvas(128, (rng.normal((220, 150, 195), 1), 0, 0, 128, 128))
        image[:side, :side, 2] -= np.uint8(90 * (number % 2))
        write_pyramid(tmp_path / "slides" / f"{number}.tif", image, 0.5, compression="zlib")
    rows = [{"slide_id": n, "label": n % 2, "split": "train" if n < 24 else "test"} for n in range(60)]
    write_rows(tmp_path / "labels.csv", rows)
    weights = TimmEncoder("test_resnet", "random").network().backbone.state_dict()
    weights["conv1.0.weight"][:, 2] = 0
    save_file({name: value.contiguous() for name, value in weights.items()}, blind := tmp_path / "blind.safetensors")
    encoder = {"class_path": "datamodules.TimmEncoder", "init_args": {"name": "test_resnet", "weights": str(blind)}}
    settings = method | {"data.encoders": [encoder], "trainer.max_epochs": 8, "trainer.precision": 32}
    frozen = run(experiment_file(tmp_path / "frozen", tmp_path), settings)
    settings |= {"model.end_to_end": {"frozen_epochs": 2, "encoder_lr": 3e-3, "samples": 8}, "model.select": "loss"}
    trained = run(experiment_file(tmp_path / "trained", tmp_path, "PatchClips"), settings)
    assert frozen.metrics["slide"]["auroc"] < 0.75 and trained.metrics["slide"]["auroc"] > 0.95


def test_ibmil_fits_its_confounders_without_frozen_epochs(painted, tmp_path):
    settings = {"config": "_methods/ibmil"} | QUICK | {"model.end_to_end.frozen_epochs": 0}
    home = run(experiment_file(tmp_path, painted, "PatchClips"), settings).folder / "folds" / "given"
    assert [row["stage"] for row in read_rows(home / "history.csv")] == ["base", "end-to-end"]
    assert len(load_file(home / "model.safetensors")["aggregator.confounders"].unique(dim=0)) == 8


def test_validation_keeps_the_frozen_model_if_training_hurts(painted, tmp_path):
    frozen = run(experiment_file(tmp_path / "frozen", painted), {"trainer.max_epochs": 10, "model.select": "loss"})
    harm = {"model.end_to_end.encoder_lr": 0.05, "model.end_to_end.momentum": 0, "model.select": "loss"}
    harmed = run(experiment_file(tmp_path / "harmed", painted, "PatchClips"), harm | {"trainer.max_epochs": 1})
    assert harmed.metrics["folds"]["given"]["epoch"] == frozen.metrics["folds"]["given"]["epoch"]
    np.testing.assert_allclose(harmed.predictions.p_tumor, frozen.predictions.p_tumor, atol=1e-2)


def test_an_exported_encoder_serves_other_runs_but_not_on_slides_it_saw(cohort, tmp_path):
    sampled = {"model.sampling.max_patches": 8, "model.sampling.bags_per_step": 2, "model.select": "last"}
    trained = run(experiment_file(tmp_path / "trained", cohort, "PatchClips"), QUICK | sampled | {"data.workers": 2})
    exported, name = trained.folder / "folds" / "given" / "encoder.safetensors", "conv1.0.weight"
    start = TimmEncoder("test_resnet", "random").network().backbone.state_dict()
    assert not torch.equal(load_file(exported)[name], start[name])
    file, reuse = experiment_file(tmp_path / "reuse", cohort), {"data.encoders": [str(exported)]}
    assert len(run(file, reuse).predictions) == 7
    with pytest.raises(UserError, match="was trained on these test slides"):
        run(file, reuse | {"split.method": "kfold"})
    SyntheticLesions(str(tmp_path / "other"), count=12, side=384, seed=7).read()
    unrelated = {"cohort.root": tmp_path / "other", "cohort.columns.patient_id": None, "split.folds": 2}
    assert len(run(file, reuse | unrelated | {"output": tmp_path / "unrelated"}).predictions) == 12
    rows = read_rows(cohort / "labels.csv")
    write_rows(cohort / "labels.csv", [*rows[1:-1], rows[-1] | {"patient_id": rows[0]["patient_id"]}])
    with pytest.raises(UserError, match="or their patients: slide_023"):
        run(file, reuse)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu(2))])
def test_two_ranks_equal_one_process_that_accumulates(painted, tmp_path, accelerator):
    sgd = {"model.optimizer": '{"class_path": "torch.optim.SGD", "init_args": {"lr": 0.02}}', "model.select": "last"}
    settings = QUICK | sgd | {"trainer.precision": 32, "trainer.accelerator": accelerator}
    settings |= {"model.end_to_end.encoder_lr": 1e-4, "model.aggregator.dropout": 0.2, "model.end_to_end.samples": 8}
    two, one = (experiment_file(tmp_path / name, painted, "PatchClips") for name in ("two", "one"))
    done = command("run", two, "--trainer.devices", 2, "--trainer.callbacks", spy(two.parent), *flags(settings))
    assert done.returncode == 0 and "FutureWarning" not in done.stderr, done.stderr
    alone = run(one, settings | {"trainer.accumulate_grad_batches": 2, "trainer.callbacks": spy(one.parent)})
    first, second = (torch.load(two.parent / f"rank_{rank}.pt", "cpu") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    tolerance = 1e-5 if accelerator == "cpu" else 1e-3
    torch.testing.assert_close(first, torch.load(one.parent / "rank_0.pt", "cpu"), rtol=0, atol=tolerance)
    together = Results(two.parent / "run").predictions
    assert sorted((two.parent / "predicted.txt").read_text().split()) == list(together.slide_id) and len(together) == 7
    np.testing.assert_allclose(together.p_tumor, alone.predictions.p_tumor, atol=100 * tolerance)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_result(painted, tmp_path):
    settings = QUICK | {"trainer.max_epochs": 2, "split.method": "kfold", "split.folds": 2, "model.select": "last"}
    file = experiment_file(tmp_path / "killed", painted, "PatchClips")
    arguments = [*flags(settings), "--trainer.callbacks", spy(file.parent, die_at_epoch="1 True 1")]
    assert command("run", file, *arguments).returncode == -9
    resumed = run(file, arguments=arguments)
    assert (file.parent / "epochs.txt").read_text().splitlines()[5:] == ["1 True 1"] * 2
    undisturbed = run(experiment_file(tmp_path / "undisturbed", painted, "PatchClips"), settings)
    assert resumed.predictions.equals(undisturbed.predictions)


@pytest.mark.parametrize(
    ("accelerator", "precision"),
    [
        ("cpu", "bf16-mixed"),
        *(pytest.param("gpu", precision, marks=pytest.mark.gpu) for precision in (None, "bf16-mixed", "16-mixed")),
    ],
)
def test_mixed_precision_learns(painted, tmp_path, accelerator, precision):
    settings = {"trainer.accelerator": accelerator, "trainer.precision": precision, "model.select": "last"}
    results = run(experiment_file(tmp_path, painted, "PatchClips"), settings | {"trainer.max_epochs": 1})
    assert results.metrics["patch"]["auroc"] > 0.85
