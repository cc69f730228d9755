"""Runs a pretraining experiment: slides in, an encoder file out."""

from collections.abc import Iterator

from lightning import seed_everything

from datamodules import PatchViews, Slide, UserError
from datamodules.features.exported import export_encoder
from datamodules.files import write_csv, write_json
from datamodules.splits import Fold, apart_from_tests
from mil_lightning.experiment import Experiment
from mil_lightning.pretrainer import Pretrainer
from mil_lightning.run_folder import FORMAT, RunFolder
from mil_lightning.study import Study
from mil_lightning.training.callbacks import SaveEachEpoch
from mil_lightning.training.jobs import started
from mil_lightning.training.ranks import assists, on_devices
from mil_lightning.training.trainer import fastest_precision, make_trainer

_FOLD = "pretraining"


def pretrain(experiment: Experiment) -> Iterator[None]:
    """Uses every slide, labelled or not, that the sheet does not mark for testing. Pauses while a cluster works."""
    study, folder = Study(experiment, labelled_only=False), RunFolder(experiment.output)
    study.identified = apart_from_tests(study.identified)
    print(f"{experiment.name}: pretraining on {len(study.slides):,} slides", *study.findings(), sep="\n", flush=True)
    finished = folder.metrics.exists() and folder.frozen_encoder(0).exists()
    if assists(experiment):
        if not (folder.resumes(experiment, study.inputs()) and finished):
            study.prepare()
            on_devices(experiment, _fit, study.data, study.slides)
        return
    with folder.locked():
        folder.claim(experiment, study.inputs())
        if finished:
            return
        study.prepare()
        folder.save_skipped(study.skipped)
        study.check_skipped()
        folder.save_splits([Fold(_FOLD, study.slides, [], [])])
        with started(experiment, _fit, [(study.data, study.slides)]) as wait:
            if experiment.settings.cluster:
                yield
            (summary,) = wait()
        write_json(folder.metrics, {"format": FORMAT, "pretraining": summary, "skipped": study.skipped})
        (folder.fold(_FOLD) / "last.ckpt").unlink(missing_ok=True)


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
    trainer.fit(model.train(), datamodule=data, ckpt_path=last if last.exists() else None, weights_only=True)
    if trainer.is_global_zero:
        network.backbone = model.backbone
        export_encoder(folder.frozen_encoder(0), data.encoder, network, slides)
        write_csv(last.with_name("history.csv"), ("epoch", "train/loss"), enumerate(model.history, 1))
    return {"slides": len(slides), "patches": patches, "loss": model.history}
