"""`lightning prepare`."""

from collections.abc import Mapping, Sequence
from typing import Any

from datamodules import UserError
from datamodules.errors import describe_skipped
from datamodules.files import write_csv
from mil_lightning.experiment import Names, load_experiments
from mil_lightning.process import command
from mil_lightning.report.previews import write_previews
from mil_lightning.run_folder import RunFolder
from mil_lightning.study import NO_TISSUE, Study
from mil_lightning.training.extract import fill_store


@command()
def prepare(experiment: Names, overrides: Mapping[str, Any] | None = None, arguments: Sequence[str] = ()) -> None:
    """Stores the features of every listed slide, labelled or not, and draws where its patches lie."""
    for each in load_experiments(experiment, overrides, arguments):
        study = Study(each, labelled_only=False)
        print(
            f"{each.name}: {len(study.slides):,} slides", study.data.describe(), *study.findings(), sep="\n", flush=True
        )
        fill_store(study)
        if not each.pretrains:
            study.data.encoder_files()  # training may happen where the weights cannot be downloaded
        slides, output = study.slides, each.output / "prepared"
        RunFolder(output).save_skipped(study.skipped)
        if not slides:
            raise UserError(f"No slide can be used.\n{describe_skipped(study.skipped)}")
        rows = [(s.slide_id, s.mpp, study.data.size(s), *study.data.files(s)) for s in slides]
        header = ("slide_id", "mpp", "patches", "coords", *(f"features_{n}" for n in range(1, len(rows[0]) - 3)))
        write_csv(output / "slides.csv", header, rows)
        write_previews(
            study.data, slides + [s for s in study.identified if study.skipped.get(s.slide_id) == NO_TISSUE], output
        )
        print(f"{len(slides):,} slides with {sum(map(study.data.size, slides)):,} patches are ready.")
        if study.skipped:
            print(f"Skipped {len(study.skipped)}:\n{describe_skipped(study.skipped)}")
        print(f"Tissue previews and the list of feature files: {output}")
