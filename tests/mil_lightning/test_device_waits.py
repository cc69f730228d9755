import warnings
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from lightning import Callback

from datamodules.devices import send
from mil_lightning import run
from mil_lightning.config.experiment import Experiment
from mil_lightning.execution.extract import fill_store
from mil_lightning.execution.trainer import make_trainer
from tests.helpers import experiment_file
from tests.mil_lightning.stand_in_device import META, Waits


class Strict(Callback):
    """Has torch warn of each wait in the steps of the second epoch."""

    def on_train_epoch_start(self, trainer, module):
        torch.cuda.set_sync_debug_mode(trainer.current_epoch)

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_last_batch:
            torch.cuda.set_sync_debug_mode(0)
            Strict.steps = trainer.num_training_batches


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["vino", "abmil", "dtfd", "rtfm"])
def test_a_step_waits_only_for_its_loss(painted, tmp_path, monkeypatch, method):
    waits = []
    monkeypatch.setattr(
        warnings, "showwarning", lambda message, *_: waits.append("called a synchronizing" in str(message))
    )
    warnings.simplefilter("always")
    settings = {"config": f"_methods/{method}", "trainer.accelerator": "gpu", "model.sampling.max_patches": 20}
    run(experiment_file(tmp_path, painted), settings | {"trainer.callbacks": [{"class_path": f"{__name__}.Strict"}]})
    assert sum(waits) == Strict.steps


def test_the_stand_in_device_shows_each_kind_of_wait():
    values = torch.ones(3, device=META)
    with Waits(values) as waits:
        values = (values * torch.tensor(2.0))[send(torch.tensor([0, 2]), META)]
        assert waits.places == []
        values.sum().item(), values.cpu(), torch.ones(2).to(META), values[[0, 1]], values + values.new_tensor([1, 2])
        with pytest.raises((NotImplementedError, RuntimeError)):
            values[values > 0]
    assert len(waits.places) == 5


@pytest.fixture(scope="module")
def stored(painted, tmp_path_factory):
    return experiment_file(tmp_path_factory.mktemp("waits"), painted)


METHODS = "vino vino_paper abmil acmil chikontwe clam_sb clam_mb dsmil dtfd loss_attention max mean rtfm transmil"


@pytest.mark.parametrize("method", METHODS.split())
def test_a_step_on_a_stand_in_device_waits_only_for_its_loss(stored, method, monkeypatch):
    experiment = Experiment.load(stored, [f"--config=_methods/{method}", "--model.sampling.max_patches=20"])
    data, model = experiment.make("data"), experiment.make("model")
    data = data.for_study(fill_store(experiment, experiment.open_study(data)), 0)
    next(model.stages(data))
    data.trainer = model.trainer = trainer = make_trainer(experiment)
    trainer.strategy.connect(model)
    trainer.datamodule = data
    model.on_fit_start()
    step = next(iter(data.train_dataloader()))
    model.to(META).train()
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which the stand-in lacks
    with Waits(*model.parameters(), *model.buffers()) as waits:
        model.training_step([replace(bag, seed=None).to(META) for bag in step], 0).backward()
        model.on_before_optimizer_step(None)
    # CLAM also reads the slide's label, to choose the heads that it trains.
    assert len(waits.places) == 1 + method.startswith("clam") and "loss.item()" in waits.places[-1], waits.places
