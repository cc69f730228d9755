import warnings

import pytest
import torch
from lightning import Callback

from mil_lightning import run
from tests.helpers import experiment_file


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
