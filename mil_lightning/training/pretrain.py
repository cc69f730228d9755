"""Runs a pretraining experiment: slides in, an encoder file out."""

from contextlib import suppress
from typing import Any

from lightning import seed_everything

from datamodules import PatchViews, Slide, UserError
from datamodules.errors import DamagedFile
from datamodules.features.exported import export_encoder
from datamodules.files import holds_tensors, read_json, write_csv, write_json
from datamodules.splits import Fold, apart_from_tests
from mil_lightning.experiment import Experiment
from mil_lightning.pretrainer import Pretrainer
from mil_lightning.run_folder import FORMAT, RunFolder
from mil_lightning.study import Study
from mil_lightning.training.callbacks import SaveEachEpoch, is_checkpoint
from mil_lightning.training.trainer import fastest_precision, make_trainer
from mil_lightning.training.work import Work

_FOLD = "pretraining"


def _fit(experiment: Experiment, data: PatchViews, slides: list[Slide]) -> dict:
    folder = RunFolder(experiment.output)
    seed_everything(experiment.seed, verbose=False)
    model: Pretrainer = experiment.make("model")
    network = data.encoder.network()
    if network.input_size not in (None, model.view_size):
        raise UserError(f"{data.encoder.name} takes {network.input_size} px, so model.view_size must be that too.")
    patches = data.draw(slides, model.build(network), experiment.seed)
    last = folder.fold(_FOLD) / "last.ckpt"
    options = {"precision": fastest_precision(experiment), "default_root_dir": last.parent}
    trainer = make_trainer(experiment, [SaveEachEpoch(last)], "Pretraining", **options)
    trainer.fit(model.train(), datamodule=data, ckpt_path=last if is_checkpoint(last) else None, weights_only=True)
    if trainer.is_global_zero:
        network.backbone = model.backbone
        export_encoder(folder.frozen_encoder(0), data.encoder, network, slides)
        write_csv(last.with_name("history.csv"), ("epoch", "train/loss"), enumerate(model.history, 1))
    return {"slides": len(slides), "patches": patches, "loss": model.history}


class Pretraining(Work):
    """Uses every slide, labelled or not, that the sheet does not mark for testing."""

    fit = staticmethod(_fit)

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        study.identified = apart_from_tests(study.identified)

    def describe(self) -> str:
        study = self.study
        return "\n".join([f"{study.experiment.name}: pretraining on {len(study.slides):,} slides", *study.findings()])

    def is_complete(self) -> bool:
        with suppress(DamagedFile):
            return bool(read_json(self.folder.metrics)) and holds_tensors(self.folder.frozen_encoder(0))
        return False

    def record(self) -> None:
        self.study.check_skipped()
        self.folder.save_splits([Fold(_FOLD, self.study.slides, [], [])])

    def pieces(self) -> list[tuple]:
        return [(self.study.data, self.study.slides)]

    def finish(self, results: list[Any]) -> None:
        write_json(self.folder.metrics, {"format": FORMAT, "pretraining": results[0], "skipped": self.study.skipped})
        (self.folder.fold(_FOLD) / "last.ckpt").unlink(missing_ok=True)
