"""A methods paragraph, made from a run's own settings."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from datamodules import FeatureBags, PatchClips
from datamodules.cohorts.cohort import patients_named
from datamodules.splits import Fold
from mil_lightning.module import Mil
from mil_lightning.study import Study

_SELECTION = {
    "auroc": "The latest epoch whose AUROC on the n validation slides was within 1/n of the best was kept.",
    "loss": "The epoch with the lowest validation loss was kept.",
    "last": "The last epoch was kept.",
}


def methods_paragraph(study: Study, folds: Sequence[Fold], metrics: Mapping[str, Any]) -> str:
    settings, task, data, slides = study.experiment.plain(), study.task, study.data, study.slides
    model, evaluation = study.experiment.make("model"), settings["evaluation"]
    unit = "patient" if (named := patients_named(slides)) else "slide"
    split = {
        "given": f"Slides were split as {'the split files give' if study.split.files else 'the label sheet gives'}",
        "kfold": f"{unit.capitalize()}s were split into {len(folds)} stratified folds",
        "leave-one-center-out": f"Each of {len(folds)} centers was held out in turn",
    }[study.split.method_for(study.identified)]
    sentences = [
        f"We used {study.count()} and classified {task.describe()}.",
        metrics["task"]["negative_description"],
        "" if named else "No patient ids were given, so slides of one patient may lie on both sides of a split.",
        f"{len(study.skipped)} further slide(s) could not be used." if study.skipped else "",
        _features(data) if isinstance(data, FeatureBags) else "Patch features were imported from another tool.",
        "Features were standardised on each fold's training slides." if model.standardizes else "",
        _training(study, model, settings),
        _fitted([fold["fitted"] for fold in metrics["folds"].values()]),
        f"{split}, and no {unit} was in more than one of training, validation and test.",
        _SELECTION[model.select],
        "Thresholds maximise sensitivity plus specificity on validation, shrunk towards 0.5."
        if task.thresholded
        else "",
        f"A patient's probability is the {evaluation['patient_pooling']} over the slides." if named else "",
        "AUROC and PRAUC compare only test cases of the same fold." if len(folds) > 1 else "",
        "Intervals are 95% score intervals, with Hanley and McNeil's variance scaled by "
        f"{evaluation['resamples']:,} bootstrap resamples of {unit}s (mil-lightning {version('mil-lightning')}).",
    ]
    return " ".join(filter(None, sentences))


def _training(study: Study, model: Mil, settings: dict[str, Any]) -> str:
    given = settings["model"]["init_args"]
    if "aggregator" not in given:
        return f"The model was {_call(settings['model'])}."
    optimizer, epochs = _call(given["optimizer"], ("lr", "weight_decay")), settings["trainer"]["max_epochs"]
    text = (
        f"The aggregator was {_call(given['aggregator'])}, trained with {optimizer} on a {model.schedule} schedule for "
        f"{epochs} epochs, with one bag per {study.data.bag} and seed {study.experiment.seed}."
    )
    if isinstance(study.data, PatchClips):
        tuning = model.end_to_end
        text += (
            f" These followed {tuning.frozen_epochs} epochs on frozen features, and trained the encoder too, with the "
            f"{tuning.gradient} gradient"
            + (f" at a learning rate of {tuning.encoder_lr}." if tuning.encoder_lr else ".")
        )
    return text


def _fitted(folds: Sequence[Mapping[str, float]]) -> str:
    spans = {name: sorted({f"{pick(fold[name] for fold in folds):.2f}" for pick in (min, max)}) for name in folds[0]}
    listed = ", ".join(f"{name.replace('_', ' ')} {' to '.join(span)}" for name, span in spans.items())
    return listed and f"Each fold fitted these settings without its test slides: {listed}."


def _features(data: FeatureBags) -> str:
    tiling = data.tiling
    scale = f"{tiling.mpp} µm per pixel" if tiling.mpp else "native resolution"
    return (
        f"Tissue was cut into patches of {tiling.patch_size} px at {scale} ({tiling.overlap:.0%} overlap, at least "
        f"{tiling.min_tissue:.0%} tissue), which were encoded by {' and '.join(e.title for e in data.encoders)}."
    )


def _call(spec: Any, only: Sequence[str] | None = None) -> str:
    if not isinstance(spec, dict):
        return str(spec)
    shown = {key: value for key, value in spec.get("init_args", {}).items() if only is None or key in only}
    options = ", ".join(f"{key} {value}" for key, value in shown.items() if value is not None)
    return spec["class_path"].rpartition(".")[2] + (f" ({options})" if options else "")
