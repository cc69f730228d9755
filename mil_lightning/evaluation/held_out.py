"""All metrics of a run, computed once from its gathered predictions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamodules import BagData, Slide, Task
from datamodules.cohorts.cohort import patients_named
from datamodules.errors import listing
from datamodules.splits import Fold
from datamodules.task import natural_order
from mil_lightning.evaluation.auroc import auroc, number
from mil_lightning.evaluation.cases import Cases
from mil_lightning.evaluation.froc import froc, match, peaks
from mil_lightning.evaluation.metrics import Evaluation, score
from mil_lightning.evaluation.patches import LabelledPatches, comparable, score_patches, scored_classes
from mil_lightning.run_folder import FoldResult, PatchScores, RunFolder

_AVERAGED = ("auroc", "prauc", "sensitivity", "specificity", "balanced_accuracy")


def held_out_cases(
    folds: Sequence[Fold], results: Mapping[str, FoldResult], task: Task, evaluation: Evaluation, reach: float
) -> tuple[Cases, Cases, dict[str, Any]]:
    """The test slides, the test patients, and by fold and level the thresholds that validation chose for them."""
    parts: dict[str, list[Cases]] = {"slide": [], "patient": []}
    thresholds: dict[str, Any] = {fold.name: {} for fold in folds}
    for fold in folds:
        slides = Cases.of(fold.val, results[fold.name].val, task, fold.name)
        # The run's negative class is agreed between the folds, and so rests on this one's test slides too.
        own = task.with_negative(results[fold.name].task(task).negative)
        for level, validation in (("slide", slides), ("patient", slides.by_patient(own, evaluation.patient_pooling))):
            parts[level].append(test := Cases.of(fold.test, results[fold.name].test, task, fold.name))
            test.thresholds[:] = best = validation.best_thresholds(reach)
            thresholds[fold.name][level] = {task.classes[index]: float(best[index]) for index in task.thresholded}
    patients = Cases.concatenate(parts["patient"]).by_patient(task, evaluation.patient_pooling)
    return Cases.concatenate(parts["slide"]), patients, thresholds


@dataclass
class HeldOut:
    """Slides that a model has predicted. `cases` has a row for each."""

    task: Task
    slides: list[Slide]
    cases: Cases
    patients: Cases
    folder: RunFolder
    data: BagData

    @property
    def labelled(self) -> np.ndarray:
        return np.array([bool(slide.labels) for slide in self.slides])

    def patches(self, row: int) -> PatchScores:
        return self.folder.patches(self.slides[row].slide_id, str(self.cases.folds[row]) or None)

    def metrics(self, evaluation: Evaluation) -> dict[str, Any]:
        task, count, cases, patients = self.task, evaluation.resamples, self.cases[self.labelled], self.patients
        metrics: dict[str, Any] = {"task": task.to_dict()}
        if not len(cases):
            return metrics
        slides = [slide for slide in self.slides if slide.labels]
        outlined = scored_classes(task, self.data.outlined_classes(slides, task))
        patches = [self._labelled_patches(row, outlined) for row in np.flatnonzero(self.labelled).tolist()]

        def levels(slide_rows: np.ndarray, patient_rows: np.ndarray) -> dict[str, Any]:
            chosen = [part for part, wanted in zip(patches, slide_rows, strict=True) if wanted and part]
            return {
                "slide": score(cases[slide_rows], task, count),
                "patient": score(patients[patient_rows], task, count),
                "patch": score_patches(chosen, task, count),
            }

        def by(column: str) -> dict[str, Any]:
            values, of_patients = getattr(cases, column), getattr(patients, column)
            if len(names := sorted(set(values.tolist()), key=natural_order)) == 1:
                return {names[0]: dict(overall)}
            return {name: levels(values == name, of_patients == name) for name in names}

        overall = levels(np.full(len(cases), True), np.full(len(patients), True))
        folds = by("folds")
        centers = deepcopy(folds) if (cases.centers == cases.folds).all() else by("centers")
        sources = {"center": cases.centers, "scanner": np.array([slide.scanner for slide in slides])}
        return (
            metrics
            | {"notes": _left_out(overall["slide"]["one_class_folds"], cases) if len(folds) > 1 else []}
            | overall
            | {
                "froc": self._froc(outlined[0], evaluation) if len(outlined) == 1 and task.kind == "binary" else None,
                "patients_named": patients_named(slides),
                "folds": folds,
                "across_folds": _spread(folds),
                "centers": centers if len(centers) > 1 else {},
                "across_centers": _spread(centers) if len(centers) > 1 else {},
                "confounding": {name: _alone(values, cases, task) for name, values in sources.items()},
            }
        )

    def _froc(self, lesion: int, evaluation: Evaluation) -> dict[str, Any] | None:
        """Over the slides without the outlined class, and those whose outlines are complete."""
        detections = defaultdict(list)
        for row, slide in enumerate(self.slides):
            known = slide.outlines.complete if slide.outlines else self.task.classes[lesion] not in slide.labels
            if slide.labels and known and (grid := self.data.grid(slide)) and (mpp := evaluation.froc_mpp or grid.mpp):
                tumour = slide.outlines.regions(self.task, slide.labels)[lesion] if slide.outlines else None
                patches = self.patches(row)
                detections[self.cases.folds[row]].append(
                    match(*peaks(comparable(patches.scores, patches.kind)[:, lesion], grid), tumour, mpp)
                )
        return froc(*detections.values())

    def _labelled_patches(self, row: int, scored: list[int]) -> LabelledPatches | None:
        slide = self.slides[row]
        if not scored or (truth := self.data.patch_labels(slide, self.task)) is None:
            return None
        patches = self.patches(row)
        return LabelledPatches.of(slide.patient_id, patches.scores, patches.kind, truth, scored, self.cases.folds[row])


def _left_out(one_class_folds: Mapping[str, list[str]], cases: Cases) -> list[str]:
    return [
        f"The AUROC and PRAUC of {name} leave out the {np.isin(cases.folds, folds).sum()} slide(s) of fold "
        f"{listing(folds)}, where all have that class or none has. Only slides that one model scored can be ranked."
        for name, folds in one_class_folds.items()
    ]


def _spread(groups: dict[str, Any]) -> dict[str, Any]:
    """Mean and sample deviation of slide metrics, over the groups in which they are defined."""
    spread = {}
    for name in _AVERAGED:
        if values := [value for group in groups.values() if (value := group["slide"].get(name)) is not None]:
            deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
            spread[name] = {"mean": float(np.mean(values)), "sd": deviation, "n": len(values)}
    return spread


def _alone(sources: np.ndarray, cases: Cases, task: Task) -> float | None:
    """The AUROC of giving each slide its source's class share: the most that knowing the source alone can reach."""
    names, source = np.unique(sources, return_inverse=True)
    if len(names) < 2:
        return None
    truths = cases.truth.T[task.scored]
    return number(
        np.mean([auroc((np.bincount(source, truth) / np.bincount(source))[source], truth) for truth in truths])
    )
