"""What every method must do, whatever its equations."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch

from mil_lightning import baselines, run
from mil_lightning.baselines.ibmil import Deconfounded
from mil_lightning.config.experiment_files import SHIPPED
from mil_lightning.models.standardize import Standardize
from tests.helpers import BINARY, TASKS, experiment_file, random_bag, slow, spy
from vino_lightning import VinoNetwork

METHODS = {
    "mean": baselines.Pooling,
    "max": partial(baselines.Pooling, statistic="max"),
    "abmil": partial(baselines.Abmil, widths=[16], gated=False),
    "gated": partial(baselines.Abmil, widths=[16]),
    "loss_attention": partial(baselines.LossAttention, widths=[16]),
    "chikontwe": partial(baselines.Chikontwe, width=16),
    "dsmil": baselines.Dsmil,
    "transmil": partial(baselines.TransMil, width=16, landmarks=16),
    "dtfd": partial(baselines.Dtfd, width=16, distil="max_min"),
    "ibmil": partial(Deconfounded, base=partial(baselines.Abmil, widths=[])),
    "rtfm": baselines.Rtfm,
    "clam_sb": partial(baselines.Clam, width=16),
    "clam_mb": partial(baselines.Clam, width=16, multi_branch=True),
    "acmil": baselines.Acmil,
    "supervised": baselines.PatchClassifier,
    "vino": partial(VinoNetwork, width=16, views=2),
}


@pytest.mark.parametrize("task", TASKS, ids=lambda task: "-".join(task.classes))
@pytest.mark.parametrize("name", METHODS)
def test_every_task_every_size_and_a_round_trip(name, task):
    torch.manual_seed(0)
    model, classes = METHODS[name](12, task), len(task.classes)
    optimizer = torch.optim.Adam(model.parameters())
    targets = [torch.eye(classes)[0], torch.eye(classes)[-1] * (task.kind != "multilabel")]
    for count in (1, 2, 3, 70, 50_000):
        bag = replace(random_bag(count), patch_labels=torch.randint(-1, 2, (count, classes)))
        bags = [bag, bag.take(torch.arange(min(count, 9)))]
        sum(model.train().step_losses(model.forward_step(bags), targets).values()).backward()
        assert all(weight.grad is None or weight.grad.isfinite().all() for weight in model.parameters())
        optimizer.step()
        loaded = METHODS[name](12, task).eval()
        loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
        with torch.inference_mode():
            output, again = model.eval()(bag), loaded(bag)
        torch.testing.assert_close((again.logits, again.scores), (output.logits, output.scores))
        assert output.logits.shape == (classes,) and output.scores.expand(-1, classes).shape == (count, classes)
        assert output.scores.min() >= 0 and output.scores.max() <= 1
        if model.score_kind == "attention":
            assert output.scores.sum(0).tolist() == pytest.approx([1] * output.scores.shape[1], abs=1e-3)


@pytest.mark.parametrize("name", METHODS)
def test_the_gradient_in_bfloat16_follows_that_in_float32(name):
    torch.manual_seed(0)
    model, gradients = METHODS[name](12, BINARY), []
    bags = [replace(random_bag(500, seed=n), patch_labels=torch.randint(2, (500, 2))) for n in range(2)]
    for half in (False, True):
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=half):
            scaled = [replace(bag, features=Standardize(12)(bag.features)) for bag in bags]
            loss = sum(model.step_losses(model.forward_step(scaled), list(torch.eye(2))).values())
        parts = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        gradients.append(torch.cat([part.flatten() for part in parts]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.95


@pytest.mark.parametrize(
    "name",
    [
        "mean",
        "dtfd",
        "ibmil",
        *map(slow, ["max", "loss_attention", "chikontwe", "dsmil", "transmil", "clam_mb", "acmil", "rtfm"]),
    ],
)
def test_every_method_trains_end_to_end_unchanged(painted, tmp_path, name):
    file = experiment_file(tmp_path, painted, "PatchClips")
    settings = {"config": SHIPPED / "_methods" / f"{name}.yaml", "model.select": "last", "trainer.max_epochs": 1}
    settings |= {"model.end_to_end.frozen_epochs": 1, "data.tiling.patch_size": 96}
    # Weight decay would move the weights without any gradient.
    settings |= {"model.optimizer.weight_decay": 0.0, "trainer.callbacks": spy(tmp_path / "spy")}
    if name == "transmil":
        settings |= {"model.aggregator.landmarks": 4, "model.aggregator.width": 16}
    results = run(file, settings)
    trained, start = (
        safetensors.torch.load_file(results.folder / place / "encoder.safetensors") for place in ("folds/given", ".")
    )
    assert not torch.equal(trained["conv1.0.weight"], start["conv1.0.weight"]) and len(results.predictions) == 7
    assert np.loadtxt(tmp_path / "spy" / "encoder_gradients.txt").max() > 1e-4
