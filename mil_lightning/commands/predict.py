"""`lightning predict`."""

import argparse
import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from datamodules import BagData, Slide, Table, Task, UserError
from datamodules.cohorts.sheet import read_sheet
from datamodules.errors import describe_skipped, listing
from datamodules.feature_bags import NOTABLE_SCALE
from datamodules.files import write_json
from datamodules.task import means_negative
from mil_lightning.ensemble import Ensemble, Verdict, carried_encoders
from mil_lightning.evaluation.cases import Cases
from mil_lightning.evaluation.held_out import HeldOut
from mil_lightning.evaluation.metrics import Evaluation
from mil_lightning.experiment import Experiment, Names, as_arguments
from mil_lightning.locks import locked
from mil_lightning.module import Mil
from mil_lightning.parsing import parse
from mil_lightning.prediction_table import write_predictions
from mil_lightning.process import command
from mil_lightning.report.page import write_report
from mil_lightning.report.qupath import write_qupath
from mil_lightning.results import Results
from mil_lightning.run_folder import FORMAT, RunFolder
from mil_lightning.study import Study
from mil_lightning.training.extract import fill_store
from mil_lightning.trust import require_trusted

_SHEETS = (".csv", ".tsv", ".xlsx")


@command()
def predict(
    run: str | Path,
    slides: Names,
    output: str | Path,
    overrides: Mapping[str, Any] | None = None,
    arguments: Sequence[str] = (),
    trust_code: bool = False,
) -> Results:
    """Applies a finished run to slides, and scores it on those that have labels and that it has not seen.

    Args:
        run: The run folder.
        slides: Slide files, folders of them, or a label sheet (with the folders, if the slides are not below it).
        output: The folder for predictions, heatmaps and the report.
        overrides: Settings by dotted key, such as `{"cohort.mpp": 0.25}`.
        arguments: The same as on the command line.
        trust_code: Lets the run import classes from outside this product, torch and timm, and so run their code.
    """
    source, folder = RunFolder(Path(run).expanduser()), RunFolder(Path(output).expanduser())
    title = source.read_record()["name"]
    if "folds" not in (trained := Results(source.path).metrics):
        raise UserError(
            f"{source.path} is a pretraining run, which predicts nothing. List its encoder in an experiment."
        )
    given = [Path(path).expanduser() for path in ([slides] if isinstance(slides, str | Path) else slides)]
    switches = argparse.ArgumentParser("lightning predict", add_help=False, allow_abbrev=False)
    switches.add_argument("--trust_code", type=str.lower, choices=["true", "false"], default=str(trust_code))
    switched, arguments = switches.parse_known_args([*arguments, *as_arguments(overrides)])
    if switched.trust_code != "true":
        stored = source.read_config()
        for key, hint in (("data", BagData), ("model", Mil), ("evaluation", Evaluation)):
            require_trusted(source.config, key, stored[key], hint)
    experiment = _experiment(source, given, folder.path, arguments)
    study = Study(experiment, labelled_only=False)
    ensemble = Ensemble(source, study)
    study.task = task = ensemble.task
    study.identified = [replace(slide, labels=_known_labels(slide, task)) for slide in study.identified]
    _match_scale(study, trained.get("native_mpp"))
    study.check_outlines()
    print(f"{title}: predicting {len(study.slides):,} slide(s)", *study.findings(), sep="\n", flush=True)
    told = len(study.notes)
    with locked(folder):
        folder.claim_for_predictions([source.path, *given])
        fill_store(study)
        if not study.slides:
            raise UserError(f"No slide can be used.\n{describe_skipped(study.skipped)}")
        folder.metrics.unlink(missing_ok=True)
        for stale in ("patches", "qupath"):
            shutil.rmtree(folder.path / stale, ignore_errors=True)
        verdicts: dict[str, Verdict] = {}
        for bag in tqdm(study.data.members(study.slides), "Predicting", unit="bag", delay=2, leave=False, disable=None):
            verdicts |= ensemble.predict(bag)
            for slide in bag:
                prediction = verdicts[slide.slide_id].prediction
                folder.save_patches(
                    folder.patch_file(slide.slide_id), prediction, study.data.grid(slide), ensemble.score_kind, task
                )
                prediction.scores, prediction.maps = np.empty(0), {}  # on disk now
        _write_results(study, folder, [verdicts[slide.slide_id] for slide in study.slides], title)
    results = Results(folder.path)
    print(
        *(f"Note: {note}" for note in study.notes[told:]),
        f"Predictions: {folder.path / 'predictions.csv'}",
        results,
        sep="\n",
    )
    return results


def _experiment(run: RunFolder, given: list[Path], output: Path, arguments: list[str]) -> Experiment:
    """The run's experiment, with the new slides as its cohort, and nothing that belongs to the training machine."""
    if absent := [path for path in given if not path.exists()]:
        raise UserError(f"There is nothing at {listing(absent)}.")
    sheets = [path for path in given if path.suffix.lower() in _SHEETS]
    places = [str(path) for path in given if path not in sheets]
    if not places:
        beside = sheets[0].parent
        places = [str(beside / "slides" if (beside / "slides").is_dir() else beside)]
    if len(sheets) > 1:
        raise UserError(f"Give one sheet at a time, not {listing(sheets)}.")
    settings = run.read_config()
    data = settings["data"]["init_args"]
    if imported := "features" in data:
        data["features"] = places
    else:
        data["encoders"] = carried_encoders(run, data["encoders"] or [None])
        if not (Path(data["store"]).expanduser() / "store.json").exists():
            data["store"] = str(output / "store")
    cohort: dict[str, Any] = {"class_path": "datamodules.SlideFiles"}
    cohort["init_args"] = {"paths": places, "are_features": imported}
    if sheets:
        cohort = {"class_path": f"{__name__}.NewSlides"}
        cohort["init_args"] = {"root": str(sheets[0].parent), "labels": str(sheets[0]), "slides": places}
        own = settings["cohort"].get("init_args", {})
        cohort["init_args"] |= {key: own.get(key) for key in ("missing", "classes")}
        cohort["init_args"]["columns"] = _columns_in(sheets[0], own.get("columns"))
    kept = {key: settings[key] for key in ("data", "model", "evaluation")}
    trainer = {"precision": settings["trainer"].get("precision")}
    kept |= {"cohort": cohort, "trainer": trainer, "output": str(output)}
    return Experiment(str(run.config), parse(str(run.config), json.dumps(kept), arguments, trained=True))


def _columns_in(sheet: Path, mapped: dict[str, str] | None) -> dict[str, str]:
    """The run's own column names, as far as this sheet has them."""
    found = {}
    for key, name in (mapped or {}).items():
        with suppress(UserError):
            if name not in (key, None):
                read_sheet(sheet, [name])
                found[key] = name
    return found


class NewSlides(Table):
    """A sheet whose label column is optional."""

    needs_labels = False


def _match_scale(study: Study, trained_at: float | None) -> None:
    """A model that read native pixels of one known size gets that size from other scanners too."""
    rescaled = []
    for index, slide in enumerate(study.identified):
        factor = trained_at / slide.mpp if trained_at and slide.mpp and slide.downsample == 1 else 1
        if max(factor, 1 / factor) > NOTABLE_SCALE:
            study.identified[index] = replace(slide, downsample=factor)
            rescaled.append(slide.slide_id)
    if rescaled:
        study.notes.append(f"These slides are resampled to the model's {trained_at:.3g} mpp: {listing(rescaled)}.")


def _known_labels(slide: Slide, task: Task) -> tuple[str, ...]:
    known = {name.casefold(): name for name in task.classes}
    for name in slide.labels:
        fits = name.casefold() in known or (task.kind == "multilabel" and means_negative(name))
        if not fits or (task.kind != "multilabel" and len(slide.labels) > 1):
            raise UserError(
                f"{slide.slide_id} is labelled {slide.label}, and the model knows: {listing(task.classes)}."
            )
    return tuple(known.get(name.casefold(), name) for name in slide.labels)


def _write_results(study: Study, folder: RunFolder, verdicts: list[Verdict], title: str) -> None:
    task, slides, evaluation = study.task, study.slides, study.experiment.make("evaluation")
    pairs = list(zip(slides, verdicts, strict=True))
    if seen := [slide.slide_id for slide, verdict in pairs if verdict.in_training]:
        study.notes.append(
            f"{len(seen)} slide(s) or their patients were in training, and are not scored: {listing(seen)}."
        )
    everyone = max(len(verdict.members) for verdict in verdicts)
    cases = Cases.of(
        slides, {slide.slide_id: verdict.prediction.probabilities.tolist() for slide, verdict in pairs}, task, ""
    )
    thresholds = {
        level: np.array([np.mean([member.thresholds[level] for member in v.members], 0) for v in verdicts])
        for level in ("slide", "patient")
    }
    cases.thresholds = thresholds["slide"]
    cases.folds = np.array(["|".join(member.name for member in verdict.members) for verdict in verdicts])
    scored = [replace(slide, labels=()) if verdict.in_training else slide for slide, verdict in pairs]
    labelled = np.array([bool(slide.labels) for slide in scored])
    patients = replace(cases, thresholds=thresholds["patient"])[labelled].by_patient(task, evaluation.patient_pooling)
    held_out = HeldOut(task, scored, cases, patients, folder, study.data)
    disagreement = [verdict.disagreement for verdict in verdicts]
    more: dict[str, list] = {"disagreement": disagreement, "in_training": [verdict.in_training for verdict in verdicts]}
    write_predictions(folder.path, slides, cases, task, more)
    folder.save_skipped(study.skipped)
    metrics = {"format": FORMAT, **held_out.metrics(evaluation), "skipped": study.skipped}
    methods = (
        f"Up to {everyone} fold model(s) of the run {title} predicted each slide: those that had seen neither it nor "
        "its patient. Their probabilities, patch scores and validation thresholds were averaged. "
        f"{study.data.describe()}."
    )
    write_report(held_out, metrics, f"Predictions of {title}", methods, study.notes, {}, disagreement)
    if study.experiment.settings.qupath:
        write_qupath(held_out)
    write_json(folder.metrics, metrics)
