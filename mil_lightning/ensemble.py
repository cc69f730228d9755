"""A finished run's fold models, ready for new slides."""

from collections.abc import Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import safetensors.torch
import torch

from datamodules import BagData, FeatureBags, Slide, Task, UserError
from datamodules.bag import join
from datamodules.errors import listing
from datamodules.features.exported import load_exported
from datamodules.features.named import DEFAULT_ENCODER, WEIGHT_SUFFIXES
from datamodules.seen import Seen
from mil_lightning.module import Mil, Prediction
from mil_lightning.results import Results
from mil_lightning.run_folder import RunFolder
from mil_lightning.study import Study
from mil_lightning.training.trainer import make_trainer


@dataclass
class Member:
    """One fold's model."""

    name: str
    model: Mil
    data: BagData
    seen: set[str]
    """The ids of the new slides that it has seen, or whose patients it has."""
    thresholds: dict[str, np.ndarray]
    """By level: for slides and for patients."""


@dataclass
class Verdict:
    prediction: Prediction
    members: list[Member]
    in_training: bool
    disagreement: float | None
    """The largest standard deviation of a class's probability between the members."""


class Ensemble:
    def __init__(self, run: RunFolder, study: Study) -> None:
        experiment, data = study.experiment, study.data
        metrics = Results(run.path).metrics
        self.task = task = Task.from_dict(metrics["task"])
        trainer = make_trainer(experiment)
        self.device, self._context = trainer.strategy.root_device, trainer.precision_plugin.forward_context
        self.members = []
        trained: list[Any] = []
        if damaged := [name for name in metrics["folds"] if not run.has_model(name)]:
            raise UserError(
                f"The model or the encoder in {listing(map(run.fold, damaged))} is missing or damaged. Copy the run "
                "folder again, or repeat the `lightning run` command that made it, which trains that fold anew."
            )
        results = {name: run.fold_result(name) for name in metrics["folds"]}
        records = {name: Seen.from_dict(result.seen) for name, result in results.items()}
        # Decided once, since a slide that one fold knows vouches for the ids of the whole run.
        patient_ids = reduce(or_, records.values()).settle(
            study.slides, study.cohort.patient_ids, f"The run {run.path}"
        )
        for name, fold in metrics["folds"].items():
            weights = safetensors.torch.load_file(run.fold(name) / "model.safetensors")
            model: Mil = experiment.make("model")
            model.build(len(weights["standardize.mean"]), results[name].task(task))
            model.load_state_dict(weights)
            own = data
            if files := run.trained_encoders(name):
                assert isinstance(data, FeatureBags)
                own, self._context = copy(data), nullcontext
                own.encoders = list(map(load_exported, files))
                trained += own.encoders
            seen = records[name].among(study.slides, patient_ids)
            thresholds = {
                level: np.array([fold["thresholds"][level].get(each, 0.5) for each in task.classes])
                for level in ("slide", "patient")
            }
            model = model.eval().to(self.device)
            self.members.append(Member(name, model, own, seen, thresholds))
        if trained:
            assert isinstance(data, FeatureBags)
            data.encoders = trained  # so that one decoding pass serves all folds

    @property
    def score_kind(self) -> str:
        return self.members[0].model.aggregator.score_kind

    @torch.inference_mode()
    def predict(self, slides: Sequence[Slide]) -> dict[str, Verdict]:
        """One bag's slides, by the members that never saw them, or by all if there is none."""
        unbiased = [member for member in self.members if member.seen.isdisjoint(slide.slide_id for slide in slides)]
        members, bags, votes = unbiased or self.members, {}, []
        for member in members:
            if member.data not in bags:
                bags = {member.data: join([member.data.read(slide) for slide in slides]).to(self.device)}
            width, wanted = bags[member.data].features.shape[1], len(member.model.standardize.mean)
            if width != wanted:
                raise UserError(
                    f"The features of {slides[0].slide_id} are {width} wide, and the model's {wanted}. "
                    "They are from another encoder."
                )
            with self._context():
                votes.append(member.model.predict_step([bags[member.data]]))
        return {s.slide_id: _pool([vote[s.slide_id] for vote in votes], members, not unbiased) for s in slides}


def _pool(votes: list[Prediction], members: list[Member], in_training: bool) -> Verdict:
    probabilities = np.array([vote.probabilities for vote in votes])
    shared_maps = [name for name in votes[0].maps if all(name in vote.maps for vote in votes)]
    mean = replace(
        votes[0],
        probabilities=probabilities.mean(0),
        scores=np.mean([vote.scores for vote in votes], 0),
        maps={name: np.mean([vote.maps[name] for vote in votes], 0) for name in shared_maps},
    )
    return Verdict(mean, members, in_training, float(probabilities.std(0, ddof=1).max()) if votes[1:] else None)


def carried_encoders(run: RunFolder, listed: Sequence[Any]) -> list[Any]:
    """The experiment's encoders, with the run's own copy in place of each timm encoder.

    Without that copy, weights in a file may have changed since. Those of a timm name can be downloaded again.
    """
    carried = []
    for number, given in enumerate(listed):
        named = given.get("init_args", {}).get("weights") if isinstance(given, dict) else given
        if not (file := run.frozen_encoder(number)).exists() and str(named).endswith(WEIGHT_SUFFIXES):
            raise UserError(f"{file} is missing. Copy it again, or repeat the `lightning run` command that made it.")
        carried.append(str(file) if file.exists() else given or DEFAULT_ENCODER)
    return carried
