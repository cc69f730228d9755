"""Fills the store for a study, on its devices or its cluster."""

from datamodules import BagData, Slide
from datamodules.bag_data import Skipped
from datamodules.sampling import share_out
from mil_lightning.experiment import Experiment
from mil_lightning.study import Study
from mil_lightning.training.jobs import started
from mil_lightning.training.ranks import gather
from mil_lightning.training.trainer import make_trainer


def fill_store(study: Study) -> None:
    """Slides that turn out to be unusable are skipped."""
    if missing := study.data.unprepared(study.slides):
        shards = 1
        if cluster := study.experiment.make("cluster"):
            shards = min(cluster.shards, len(missing))
            study.data.encoder_files()  # downloads the weights, which compute nodes often cannot
        shares = share_out([slide.pixels for slide in missing], shards)
        pieces = [(study.data, [missing[index] for index in share]) for share in shares]
        # Nodes that the user started share the slides through the store's locks.
        with started(study.experiment.on_one_node(), _extract, pieces, in_run_folder=False) as wait:
            for skipped in wait():
                study.skipped |= skipped
    study.skip_empty(study.slides)


def _extract(experiment: Experiment, data: BagData, slides: list[Slide]) -> Skipped:
    trainer = make_trainer(experiment)
    strategy = trainer.strategy

    def work() -> Skipped:
        strategy.setup_environment()
        return gather(data.extract(slides, strategy.root_device, trainer.num_devices, trainer.is_global_zero))

    return strategy.launcher.launch(work, trainer=trainer) if strategy.launcher else work()
