"""`lightning run`."""

import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from datamodules import FeatureBags
from datamodules.files import digest, read_json, write_json
from datamodules.splits import Fold
from mil_lightning.evaluation.held_out import HeldOut, held_out_cases
from mil_lightning.experiment import Experiment, Names, load_experiments
from mil_lightning.process import command
from mil_lightning.report.methods import methods_paragraph
from mil_lightning.report.qupath import write_qupath
from mil_lightning.results import Results
from mil_lightning.run_folder import FORMAT, RunFolder
from mil_lightning.study import Study
from mil_lightning.training.fold import train_fold
from mil_lightning.training.jobs import started
from mil_lightning.training.pretrain import pretrain
from mil_lightning.training.ranks import assists, on_devices


@command()
def run(
    experiment: Names, overrides: Mapping[str, Any] | None = None, arguments: Sequence[str] = ()
) -> Results | list[Results]:
    """Takes an experiment from slides to report. What is finished is not repeated.

    Args:
        experiment: A YAML file or a shipped experiment's name, or several.
        overrides: Settings by dotted key, such as `{"cohort.root": "data/mine"}`.
        arguments: The same as on the command line.

    Returns:
        The results, or a list of them for several experiments or seeds.
    """
    experiments = load_experiments(experiment, overrides, arguments)
    seeded = [one for each in experiments for one in each.per_seed()]
    with ExitStack() as stack:
        runs = [stack.enter_context(closing(_run(each))) for each in seeded]
        # A run pauses once its folds are with a cluster, so that all runs' folds queue together.
        for steps in (*runs, *runs):
            next(steps, None)
    if any(map(assists, seeded)):
        return []
    results = [Results(each.output) for each in seeded]
    tested = [each for each in experiments if not each.pretrains]
    if len(results) > 1 and tested:
        from mil_lightning.commands.compare import compare

        folders = [each.output.absolute() for each in tested]
        compare(folders, Path(os.path.commonpath(folders)) / "comparison")
    return results[0] if len(results) == 1 else results


def _run(experiment: Experiment) -> Generator[None, None, None]:
    yield from (pretrain if experiment.pretrains else _train_and_test)(experiment)
    if not assists(experiment):
        print(Results(experiment.output), flush=True)


def _train_and_test(experiment: Experiment) -> Iterator[None]:
    study, folder = Study(experiment), RunFolder(experiment.output)
    folds = study.folds()
    print(study.describe(folds), flush=True)
    if assists(experiment):
        folder.resumes(experiment, study.inputs())
        study.prepare()
        for piece in _unfinished(study, folder, study.folds()):
            on_devices(experiment, train_fold, *piece)
        return
    with folder.locked():
        folder.claim(experiment, inputs := study.inputs())
        shown = [
            value for key, value in experiment.plain().items() if key in ("cohort", "evaluation", "qupath", "wandb")
        ]
        scored = digest([inputs, study.outlines_digest, shown])
        complete = folder.report.exists() and all(folder.is_finished(fold.name) for fold in folds)
        if not (complete and folder.metrics.exists() and read_json(folder.metrics)["scored"] == scored):
            folder.metrics.unlink(missing_ok=True)
            folds = _prepare(study, folder)
            with started(experiment, train_fold, _unfinished(study, folder, folds)) as wait:
                if experiment.settings.cluster:
                    yield
                wait()
            _finish(study, folder, folds, scored)


def _unfinished(study: Study, folder: RunFolder, folds: list[Fold]) -> list[tuple]:
    return [(study.data, fold, study.task) for fold in folds if not folder.is_finished(fold.name)]


def _prepare(study: Study, folder: RunFolder) -> list[Fold]:
    study.check_outlines()
    study.prepare()
    folder.save_skipped(study.skipped)
    folds = study.folds()
    folder.save_splits(folds)
    folder.carry(study.data.encoder_files())
    remarks = study.data.tabulate(study.slides, folder.path)
    print(*(f"Note: {note}\n" for note in remarks), sep="", end="")
    study.notes += remarks
    return folds


def _finish(study: Study, folder: RunFolder, folds: list[Fold], scored: str) -> None:
    """metrics.json comes last, as the sign that the run is whole."""
    from mil_lightning.report.page import write_report

    evaluation, task = study.experiment.make("evaluation"), study.task
    results = {fold.name: folder.fold_result(fold.name) for fold in folds}
    slides = [slide for fold in folds for slide in fold.test]
    cases, patients, thresholds = held_out_cases(folds, results, task, evaluation)
    held_out = HeldOut(task, slides, cases, patients, folder, study.data)
    folder.save_predictions(list(zip(slides, cases.folds.tolist(), cases.probabilities.tolist(), strict=True)), task)
    metrics = {"format": FORMAT, **held_out.metrics(evaluation), "skipped": study.skipped, "scored": scored}
    metrics["native_mpp"] = study.data.native_mpp(study.slides) if isinstance(study.data, FeatureBags) else None
    for name, result in results.items():
        metrics["folds"][name] |= {"epoch": result.epoch, "thresholds": thresholds[name]}
    write_report(
        held_out,
        metrics,
        title=study.experiment.name,
        methods=methods_paragraph(study, folds),
        notes=study.notes,
        histories={name: result.history for name, result in results.items()},
    )
    if study.experiment.settings.qupath:
        write_qupath(held_out)
    write_json(folder.metrics, metrics)
    study.experiment.tracker(folder.path, "summary").finish_summary(Results(folder.path), cases, task)
