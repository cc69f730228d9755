"""An experiment that trains a model for each fold, and scores them on their test slides."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from datamodules import BagData, UserError
from datamodules.cohorts.cohort import Roster
from datamodules.cohorts.splits import Fold
from datamodules.cohorts.subgroups import Subgroups
from datamodules.errors import DamagedFile, listing
from datamodules.files import digest, read_json, write_json
from mil_lightning.config.experiment import Experiment
from mil_lightning.evaluation.cases import THRESHOLD_REACH
from mil_lightning.execution.fit import Fit
from mil_lightning.report.extras import tabulate_extras
from mil_lightning.report.methods import methods_paragraph
from mil_lightning.report.qupath import write_qupath
from mil_lightning.report.tracking import Tracker
from mil_lightning.runs.inputs import outlines_digest
from mil_lightning.runs.prediction_table import write_predictions
from mil_lightning.runs.results import Results
from mil_lightning.runs.run_folder import FORMAT, FoldResult, RunFolder
from mil_lightning.runs.trained_folds import TrainedFolds
from mil_lightning.runs.trials import write_trials
from mil_lightning.runs.upgrades import REACH_OF_FORMAT_1, task_of_format_1
from mil_lightning.training.fold import train_fold, train_trial
from mil_lightning.training.run import Run
from mil_lightning.training.search import Tuner
from mil_lightning.training.side_by_side import Seating


@dataclass(frozen=True)
class CrossValidation(Run):
    """Trains a model for each fold of the study, and reports their test predictions together."""

    data: BagData

    @classmethod
    def open(cls, experiment: Experiment, roster: Roster | None = None) -> Self:
        data = experiment.make("data")
        study = experiment.open_study(data, roster=roster)
        if RunFolder(experiment.output).format == 1:
            study = replace(study, given_task=task_of_format_1(study.task), folds_of_format_1=True)
        return cls(experiment, data, study)

    @cached_property
    def _outlines(self) -> str:
        return outlines_digest(self.study, self.folder_format)

    @cached_property
    def inputs(self) -> dict[str, str]:
        learns_from_outlines = self.experiment.make("model").learns_from_outlines
        return super().inputs | ({"outlines": self._outlines} if learns_from_outlines else {})

    @cached_property
    def _scored(self) -> str:
        """A digest of all that the metrics and the report rest on."""
        settings = self.experiment.plain()
        shown = [settings[key] for key in ("cohort", "evaluation", "qupath", "wandb")]
        return digest([self.inputs, self._outlines, shown, [each.values for each in self._subgroups.values()]])

    @cached_property
    def _subgroups(self) -> dict[str, Subgroups]:
        return self.study.subgroups(self.experiment.make("evaluation").subgroups)

    def describe(self) -> str:
        study = self.study.with_warnings(self.study.fold_warnings)
        split = f"{study.split.method_for(study.identified)} split, {len(self.study.folds)} fold(s)"
        heading = f"{self.experiment.name}: {study.describe_size()}; {split}; {self.study.task.describe()}"
        lines = [heading, *study.describe_outcome(), study.source.describe(), *study.source.advice()]
        if self._tuner is not None:
            lines.append(f"Search: {self._tuner.count} trials in each fold, of {listing(self._tuner.dimensions)}")
        return "\n".join([*lines, *study.describe_warnings()])

    def check(self) -> None:
        self.experiment.make("model").check_settings(self.study.task)
        if self._tuner is not None:
            self._tuner.check(self.study.task)
        _ = self._subgroups
        super().check()
        self.data.check(self.study)
        self.study.check_outlines()

    def is_complete(self) -> bool:
        """A file that has been cut or deleted since makes it incomplete, and is written again."""
        folder, source = self.folder, self.study.source
        try:
            metrics = Results(folder.path).metrics
            read_json(folder.slide_index)
        except DamagedFile:
            return False
        if not (metrics.get("sizes", {}).items() <= folder.sizes().items() and folder.report.exists()):
            return False
        at_hand = [slide for slide in self.study.slides if slide.path and slide.slide_id not in metrics["skipped"]]
        # A store that was deleted whole is not filled again, but one that is damaged is mended.
        if any(source.files(slide)[0].parent.exists() for slide in source.unprepared(at_hand)):
            return False
        return all(map(folder.is_finished, self.study.folds)) and metrics["scored"] == self._scored

    def recorded(self) -> Self:
        study, folder = self.study, self.folder
        folder.save_splits(study.folds)
        folder.save_encoders(study.source.encoder_files())
        warnings = tabulate_extras(study.source, study.slides, folder.path)
        for warning in warnings:
            print(f"Note: {warning}")
        return replace(self, study=study.with_warnings(warnings))

    @cached_property
    def _tuner(self) -> Tuner | None:
        return Tuner(self.experiment) if self.experiment.settings.search else None

    @cached_property
    def _unfinished(self) -> dict[Path, BagData]:
        """The data of each fold that is still to be trained, by its folder."""
        data = self.data.for_study(self.study, self.experiment.seed)
        folds = [fold.name for fold in self.study.folds if not self.folder.is_finished(fold)]
        return {self.folder.fold(name): data.for_fold(name) for name in folds}

    @cached_property
    def seating(self) -> Seating | None:
        # In format 1, several devices shared each model, and a run that has begun goes on so.
        shares_devices = self.folder_format == 1 and self.experiment.settings.trainer.devices != 1
        return None if self.data.trainable_encoders or shares_devices else Seating.of(self.experiment, self.study)

    def trials(self) -> list[Fit]:
        if (tuner := self._tuner) is None:
            return []
        rounds = ((data, tuner.next_round(home)) for home, data in self._unfinished.items())
        return [
            Fit(partial(train_trial, trial=trial), self.experiment, data) for data, trials in rounds for trial in trials
        ]

    def fits(self) -> list[Fit]:
        tuner = self._tuner
        return [
            Fit(partial(train_fold, winner=tuner.winner(home) if tuner else None), self.experiment, data)
            for home, data in self._unfinished.items()
        ]

    def finish(self, results: list[Any]) -> None:
        from mil_lightning.report.page import write_report  # matplotlib is slow to load

        experiment, study, folder = self.experiment, self.study, self.folder
        fitted = {fold.name: folder.fold_result(fold.name) for fold in study.folds}
        _require_same_slides(folder, study.folds, fitted)
        reach = REACH_OF_FORMAT_1 if self.folder_format == 1 else THRESHOLD_REACH
        folds = TrainedFolds(study, fitted, experiment.make("evaluation"), reach)
        held_out = folds.held_out(self._subgroups, folder)
        write_predictions(held_out)
        metrics = {"format": FORMAT, **folds.metrics(held_out), "skipped": study.skipped, "scored": self._scored}
        for name, result in fitted.items():
            folder.save_history(name, result.history)
        if self._tuner is not None:
            write_trials(folder, fitted, study.task.headline.key)
        write_report(
            held_out,
            metrics,
            title=experiment.name,
            methods=methods_paragraph(experiment, self.data, study, metrics),
            warnings=[*study.warnings, *study.fold_warnings],
            histories={name: result.history for name, result in fitted.items()},
            paths=experiment.paths(),
        )
        if experiment.settings.qupath:
            write_qupath(held_out)
        write_json(folder.metrics, metrics | {"sizes": folder.sizes()})
        Tracker(experiment, folder.path, "summary").finish_summary(Results(folder.path), held_out)


def _require_same_slides(folder: RunFolder, folds: list[Fold], fitted: dict[str, FoldResult]) -> None:
    for fold in folds:
        predicted = fitted[fold.name].val | fitted[fold.name].test
        if new := [slide.slide_id for slide in fold.val + fold.test if slide.slide_id not in predicted]:
            raise UserError(
                f"{folder.fold(fold.name)} was trained when these slides could not be read: {listing(new)}. "
                "Delete that folder, and run again."
            )
