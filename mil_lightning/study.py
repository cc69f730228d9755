"""An experiment's slides, task and folds, validated before any long work."""

from collections.abc import Callable, Sequence
from functools import cached_property

from datamodules import BagData, Cohort, PatchViews, Slide, Split, Task, UserError
from datamodules.bag_data import Skipped
from datamodules.errors import listing
from datamodules.files import digest
from datamodules.splits import Fold
from mil_lightning.experiment import Experiment
from mil_lightning.training.ranks import gather, on_ranks
from mil_lightning.training.trainer import make_trainer

NO_TISSUE = "no tissue"
_MOST_SKIPPED, _FROM_COHORT_SIZE = 0.1, 20


class Study:
    def __init__(self, experiment: Experiment, labelled_only: bool = True) -> None:
        self.experiment = experiment
        self.cohort: Cohort = experiment.make("cohort")
        self.data: BagData = experiment.make("data")
        if isinstance(self.data, PatchViews) != experiment.pretrains:
            raise UserError(f"{experiment.name}: datamodules.PatchViews and a pretraining model need each other.")
        self.split: Split = experiment.make("split")
        self.features = self.data.feature_settings()
        roster = self.cohort.read()
        self.notes = roster.notes
        self.listed = [slide for slide in roster.slides if slide.labels or not labelled_only]
        if blank := [slide.slide_id for slide in roster.slides if labelled_only and not slide.labels]:
            self.notes.append(f"{len(blank)} slide(s) with a blank label are left out: {listing(blank)}.")
        self.identified, self.skipped = self.data.identify(self.listed)
        self.notes += self.data.remarks(self.identified)

    @property
    def slides(self) -> list[Slide]:
        return [slide for slide in self.identified if slide.slide_id not in self.skipped]

    @cached_property
    def task(self) -> Task:
        return self.cohort.task(self.listed)

    @cached_property
    def ranks(self) -> int:
        return make_trainer(self.experiment).num_devices

    def folds(self) -> list[Fold]:
        """The folds without the skipped slides. They are drawn from headers alone, so all encoders share them."""
        self.check_skipped()
        folds = [fold.without(self.skipped) for fold in self.split.make(self.identified)]
        for fold in folds:
            self.notes += [note for note in fold.check(self.task) if note not in self.notes]
            self.data.check_untouched(fold.test)
        self.data.members(self.slides)
        return folds

    def check_outlines(self) -> None:
        for slide in self.slides:
            if slide.outlines and slide.labels:
                slide.outlines.check(self.task, slide.labels)

    def inputs(self) -> dict[str, str]:
        """Digests of what the run learns from."""
        slides = sorted(self.identified, key=lambda slide: slide.slide_id)
        return {
            "slide files": digest([(s.slide_id, s.fingerprint, s.geometry) for s in slides]),
            "label sheet": digest([(s.slide_id, s.labels, s.patient_id, s.center, s.split, s.group) for s in slides]),
            "classes": digest(self.cohort.positive and self.cohort.positive.casefold()),
            "encoders": digest(self.features),
        }

    def describe(self, folds: Sequence[Fold]) -> str:
        patients = len({slide.patient_id for slide in self.slides})
        split = f"{self.split.method_for(self.identified)} split, {len(folds)} fold(s)"
        heading = f"{self.experiment.name}: {len(self.slides):,} slides of {patients:,} patients; {split}"
        return "\n".join(
            [f"{heading}; {self.task.describe()}", self.data.describe(), *(f"Note: {note}" for note in self.notes)]
        )

    def prepare(self) -> None:
        """Fills the store, and skips the slides that turn out to be unusable."""
        if missing := self.data.unprepared(self.slides):
            self.skipped |= on_ranks(self.ranks, _extract, self.experiment, self.data, missing)
        self.skip_empty(self.slides)

    def skip_empty(self, slides: Sequence[Slide]) -> None:
        self.skipped |= {slide.slide_id: NO_TISSUE for slide in slides if not self.data.size(slide)}

    def check_skipped(self) -> None:
        def emptied(names_of: Callable[[Slide], Sequence[str]]) -> list[str]:
            left = {name for slide in self.slides for name in names_of(slide)}
            lost = [slide for slide in self.listed if slide.slide_id in self.skipped]
            return sorted({name for slide in lost for name in names_of(slide) if name} - left)

        if len(self.listed) >= _FROM_COHORT_SIZE and len(self.skipped) > _MOST_SKIPPED * len(self.listed):
            effect = "that is over a tenth of the cohort"
        elif classes := emptied(lambda slide: slide.labels):
            effect = f"no slide of class {listing(classes)} is left"
        elif centers := emptied(lambda slide: [slide.center]):
            effect = f"no slide of center {listing(centers)} is left"
        else:
            return
        raise UserError(
            f"{len(self.skipped)} of {len(self.listed)} slides cannot be used, and {effect}. "
            f"Mend them, or take them out of the sheet.\n{describe_skipped(self.skipped)}"
        )


def describe_skipped(skipped: Skipped, most: int = 10) -> str:
    lines = [f"  {name}: {reason}" for name, reason in sorted(skipped.items())[:most]]
    return "\n".join(lines + ([f"  and {len(skipped) - most} more"] if len(skipped) > most else []))


def _extract(experiment: Experiment, data: BagData, slides: list[Slide]) -> Skipped:
    trainer = make_trainer(experiment)
    strategy = trainer.strategy

    def work() -> Skipped:
        strategy.setup_environment()
        return gather(data.extract(slides, strategy.root_device, trainer.num_devices, trainer.is_global_zero))

    return strategy.launcher.launch(work, trainer=trainer) if strategy.launcher else work()
