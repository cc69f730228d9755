"""`lightning check`."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any

from datamodules import FeatureBags, Slide
from datamodules.errors import describe_skipped
from mil_lightning.experiment import Names, load_experiments
from mil_lightning.process import command
from mil_lightning.report.previews import write_previews
from mil_lightning.study import Study
from mil_lightning.training.trainer import make_trainer

_FEWEST_PREVIEWS, _MOST_PREVIEWS = 6, 36


@command()
def check(experiment: Names, overrides: Mapping[str, Any] | None = None, arguments: Sequence[str] = ()) -> None:
    """Validates everything that `run` does, and looks closely at a few slides."""
    for each in load_experiments(experiment, overrides, arguments):
        study = Study(each, labelled_only=not each.pretrains)
        study.check_settings()
        if not each.pretrains:
            print(study.describe(study.folds()), flush=True)
            study.check_outlines()
        for column in ("center", "scanner"):
            print(f"\n{_label_table(study.slides, column)}")
        sample = _sample(study.slides)
        study.skipped |= study.data.lay_grids(sample)
        sample = [slide for slide in sample if slide.slide_id not in study.skipped]
        study.skip_empty(sample)
        if study.skipped:
            print(f"\nSkipped {len(study.skipped)}:\n{describe_skipped(study.skipped)}")
        with_tissue = [slide for slide in sample if study.data.size(slide)]
        print(f"\n{_estimate(study, with_tissue)}")
        output = each.output / "check"
        write_previews(study.data, sample, output)
        for note in study.data.inspect(with_tissue, output):
            print(f"Note: {note}")
        print(f"Previews: {output}")


def _estimate(study: Study, sample: list[Slide]) -> str:
    if study.experiment.pretrains:
        return "Pretraining stores no features."
    if not (missing := study.data.unprepared(study.slides)):
        return "All features are stored."
    if not (sample := [slide for slide in sample if slide.path]):
        return f"Still to encode: {len(missing):,} slides."
    assert isinstance(study.data, FeatureBags)
    trainer = make_trainer(study.experiment)
    device, ranks = trainer.strategy.root_device, trainer.num_devices
    seconds, size = study.data.extraction(device).trial(max(sample, key=study.data.size))
    patches = sum(map(study.data.size, sample)) / sum(map(_area, sample)) * sum(map(_area, missing))
    minutes = patches * seconds / ranks / 60
    return (
        f"Still to encode: {len(missing):,} slides, about {patches:,.0f} patches, {patches * size / 1e9:.2g} GB and "
        f"{f'{minutes / 60:.1f} hours' if minutes >= 60 else f'{minutes:.1f} minutes'} on {ranks} × "
        f"{device.type}. Estimated from {len(sample)} slides; training comes on top."
    )


def _area(slide: Slide) -> float:
    return slide.pixels * (slide.mpp or 1) ** 2


def _sample(slides: list[Slide]) -> list[Slide]:
    """Slides from each center and scanner in turn."""
    sources = defaultdict(list)
    for slide in sorted(slides, key=lambda slide: slide.fingerprint):
        sources[slide.center, slide.scanner].append(slide)
    in_turn = filter(None, chain.from_iterable(zip_longest(*sources.values())))
    return list(in_turn)[: max(_FEWEST_PREVIEWS, len(sources), min(_MOST_PREVIEWS, 3 * len(sources)))]


def _label_table(slides: list[Slide], column: str) -> str:
    import pandas

    counts = Counter((getattr(slide, column) or "(not stated)", slide.label) for slide in slides)
    return pandas.Series(counts).unstack(fill_value=0).rename_axis(columns=column).to_string()
