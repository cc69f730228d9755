"""Fills the store for a study, on its devices or its cluster."""

from functools import partial

from datamodules import Slide
from datamodules.bags.sampling import share_out
from datamodules.features.source import FeatureSource, Skipped
from datamodules.study import Study
from mil_lightning.config.experiment import Experiment
from mil_lightning.execution.jobs import submitted
from mil_lightning.execution.memory import return_freed_memory
from mil_lightning.execution.trainer import make_trainer
from mil_lightning.models.scoreboard import gather


def fill_store(experiment: Experiment, study: Study) -> Study:
    """Returns the study without the slides that turned out to be unusable."""
    if missing := study.source.unprepared(study.slides):
        shards = 1
        if cluster := experiment.make("cluster"):
            shards = min(cluster.shards, len(missing))
            study.source.encoder_files()  # downloads the weights, which compute nodes often cannot
        # Nodes that the user started share the slides through the store's locks.
        experiment = experiment.on_one_node()
        shares = share_out([slide.pixels for slide in missing], shards)
        calls = [partial(_prepare, experiment, study.source, [missing[index] for index in share]) for share in shares]
        with submitted(experiment, calls, in_run_folder=False) as wait:
            for skipped in wait():
                study = study.skipping(skipped)
        return_freed_memory()
    return study.without_empty_slides()


def _prepare(experiment: Experiment, source: FeatureSource, slides: list[Slide]) -> Skipped:
    trainer = make_trainer(experiment)
    strategy = trainer.strategy

    def on_each_rank() -> Skipped:
        strategy.setup_environment()
        return gather(source.prepare(slides, strategy.root_device, trainer.num_devices, trainer.is_global_zero))

    return strategy.launcher.launch(on_each_rank, trainer=trainer) if strategy.launcher else on_each_rank()
