"""An experiment that trains a model for each fold, and scores them on their test slides."""

from functools import cached_property
from typing import Any

from datamodules import FeatureBags, UserError
from datamodules.errors import DamagedFile, listing
from datamodules.files import digest, write_json
from datamodules.splits import Fold
from mil_lightning.evaluation.cases import THRESHOLD_REACH
from mil_lightning.evaluation.held_out import HeldOut, held_out_cases
from mil_lightning.evaluation.negative import agreed_task, describe_negative
from mil_lightning.prediction_table import write_predictions
from mil_lightning.report.methods import methods_paragraph
from mil_lightning.report.qupath import write_qupath
from mil_lightning.results import Results
from mil_lightning.run_folder import FORMAT, FoldResult, RunFolder
from mil_lightning.training.fold import train_fold
from mil_lightning.training.work import Work
from mil_lightning.upgrades import REACH_OF_FORMAT_1


class CrossValidation(Work):
    fit = staticmethod(train_fold)

    def describe(self) -> str:
        return self.study.describe(self.study.folds())

    @cached_property
    def _scored(self) -> str:
        """A digest of all that the metrics and the report rest on."""
        settings = self.study.experiment.plain()
        shown = [settings[key] for key in ("cohort", "evaluation", "qupath", "wandb")]
        return digest([self.study.inputs, self.study.outlines_digest, shown])

    def is_complete(self) -> bool:
        """A file that has been cut or deleted since makes it incomplete, and is written again."""
        folder = self.folder
        try:
            results = Results(folder.path)
        except DamagedFile:
            return False
        whole = results.metrics.get("sizes", {}).items() <= folder.sizes().items() and folder.report.exists()
        used = [slide for slide in self.study.slides if slide.slide_id not in results.metrics["skipped"]]
        whole = whole and not self.study.data.damaged(used)
        return whole and not self.pieces() and results.metrics["scored"] == self._scored

    def record(self) -> None:
        study, folder = self.study, self.folder
        folder.save_splits(study.folds())
        folder.carry(study.data.encoder_files())
        remarks = study.data.tabulate(study.slides, folder.path)
        print(*(f"Note: {note}\n" for note in remarks), sep="", end="")
        study.notes += remarks

    def pieces(self) -> list[tuple]:
        study = self.study
        return [(study.data, fold, study.task) for fold in study.folds() if not self.folder.is_finished(fold)]

    def finish(self, results: list[Any]) -> None:
        from mil_lightning.report.page import write_report

        study, folder, folds = self.study, self.folder, self.study.folds()
        evaluation = study.experiment.make("evaluation")
        fitted = {fold.name: folder.fold_result(fold.name) for fold in folds}
        _require_same_slides(folder, folds, fitted)
        negatives = {name: result.task(study.task).negative for name, result in fitted.items()}
        task = agreed_task(study.task, list(negatives.values()))
        slides = [slide for fold in folds for slide in fold.test]
        reach = REACH_OF_FORMAT_1 if folder.format == 1 else THRESHOLD_REACH
        cases, patients, thresholds = held_out_cases(folds, fitted, task, evaluation, reach)
        held_out = HeldOut(task, slides, cases, patients, folder, study.data)
        write_predictions(folder.path, slides, cases, task, with_calls=folder.format > 1)
        metrics = {"format": FORMAT, **held_out.metrics(evaluation), "skipped": study.skipped, "scored": self._scored}
        metrics["native_mpp"] = study.data.native_mpp(study.slides) if isinstance(study.data, FeatureBags) else None
        metrics["task"]["negative_description"] = describe_negative(study.task, list(negatives.values()))
        for name, result in fitted.items():
            folder.save_history(name, result.history)
            metrics["folds"][name] |= {"epoch": result.epoch, "thresholds": thresholds[name]}
            metrics["folds"][name] |= {"negative": negatives[name], "fitted": result.fitted}
        write_report(
            held_out,
            metrics,
            title=study.experiment.name,
            methods=methods_paragraph(study, folds, metrics),
            notes=study.notes,
            histories={name: result.history for name, result in fitted.items()},
        )
        if study.experiment.settings.qupath:
            write_qupath(held_out)
        write_json(folder.metrics, metrics | {"sizes": folder.sizes()})
        study.experiment.tracker(folder.path, "summary").finish_summary(Results(folder.path), cases, task)


def _require_same_slides(folder: RunFolder, folds: list[Fold], fitted: dict[str, FoldResult]) -> None:
    for fold in folds:
        predicted = fitted[fold.name].val | fitted[fold.name].test
        if new := [slide.slide_id for slide in fold.val + fold.test if slide.slide_id not in predicted]:
            raise UserError(
                f"{folder.fold(fold.name)} was trained when these slides could not be read: {listing(new)}. "
                "Delete that folder, and run again."
            )
