"""The bags of one fold, read through a cache."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor

from datamodules.cohorts.cohort import Slide
from datamodules.cohorts.splits import Fold
from datamodules.devices import send
from datamodules.errors import UserError, listing
from datamodules.features.bag import Bag
from datamodules.features.source import FeatureSource
from datamodules.study import Study
from datamodules.tasks.task import Task

BagUnit = Literal["slide", "patient"]
_PATCHES_PER_THREAD = 1024


def useful_threads(study: Study) -> int:
    """Of torch's threads, as many as one model can keep busy on the study's bags."""
    patches = fmean(map(study.source.size, study.slides))
    return max(1, min(math.ceil(patches / _PATCHES_PER_THREAD), torch.get_num_threads()))


def group_slides(slides: Sequence[Slide], unit: BagUnit) -> list[list[Slide]]:
    """The slides of each bag."""
    if unit == "slide":
        return [[slide] for slide in slides]
    patients = defaultdict(list)
    for slide in slides:
        patients[slide.patient_id].append(slide)
    if mixed := [name for name, group in patients.items() if len({slide.labels for slide in group}) > 1]:
        raise UserError(f"data.bag: patient needs one label per patient, and these have several: {listing(mixed)}.")
    if mixed := [name for name, group in patients.items() if len({slide.covariates for slide in group}) > 1]:
        raise UserError(f"data.bag: patient needs the same covariates on all slides of the patients {listing(mixed)}.")
    return list(patients.values())


@dataclass
class BagCache:
    """What is kept in memory of each slide, by its id. All folds on the same features can share it."""

    free_bytes: float
    bags: dict[str, Bag] = field(default_factory=dict)
    moments: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    patch_labels: dict[tuple[Slide, Task], Tensor | None] = field(default_factory=dict)
    on_gpu: dict[str, Bag] = field(default_factory=dict)


@dataclass(frozen=True)
class FoldBags:
    """All that a model may ask about its fold before it trains."""

    study: Study
    fold: Fold
    unit: BagUnit
    seed: int
    cache: BagCache

    @property
    def task(self) -> Task:
        return self.study.task

    @property
    def source(self) -> FeatureSource:
        return self.study.source

    def members(self, slides: Sequence[Slide]) -> list[list[Slide]]:
        """The slides of each bag."""
        return group_slides(slides, self.unit)

    def size(self, slide: Slide) -> int:
        return self.source.size(slide)

    def stored_bag(self, slide: Slide) -> Bag:
        if (bag := self.cache.bags.get(slide.slide_id)) is None:
            bag = self.source.read(slide)
            if bag.features.nbytes <= self.cache.free_bytes:
                self.cache.free_bytes -= bag.features.nbytes
                self.cache.bags[slide.slide_id] = bag
        return bag

    def fill_cache(self) -> None:
        """Reads the study's bags for as long as there is room."""
        for slide in self.study.slides:
            self.stored_bag(slide)
            if slide.slide_id not in self.cache.bags:
                break

    def bag_for(self, slide: Slide, device: torch.device) -> Bag:
        """A stored bag. Its features go to a GPU, and stay there for as long as half of its memory is free."""
        if device.type != "cuda":
            return self.stored_bag(slide)
        if (bag := self.cache.on_gpu.get(slide.slide_id)) is None:
            bag = replace(stored := self.stored_bag(slide), features=send(stored.features, device))
            free, total = torch.cuda.mem_get_info(device)
            if free > total / 2:
                self.cache.on_gpu[slide.slide_id] = bag
        return bag

    def patch_labels(self, slide: Slide) -> Tensor | None:
        """N × classes, in the order of `task`: 1, 0, or -1 for unknown. None without the patches' places."""
        if (key := (slide, self.task)) not in self.cache.patch_labels:
            truth = self.source.patch_labels(*key)
            self.cache.patch_labels[key] = None if truth is None else torch.from_numpy(truth)
        return self.cache.patch_labels[key]

    def outlined_classes(self) -> set[str]:
        """The classes that have an outlined patch on a training slide of their own."""
        outlined = set()
        for slide in self.fold.train:
            if slide.outlines and (truth := self.patch_labels(slide)) is not None:
                shown = (truth == 1).any(0).tolist()
                outlined |= {name for name, there in zip(self.task.classes, shown, strict=True) if there} & {
                    *slide.labels
                }
        return outlined

    def feature_statistics(self) -> tuple[Tensor, Tensor]:
        """Mean and deviation of each feature over the patches of the training slides."""
        moments = [self._moments(slide) for slide in self.fold.train]
        means, variances = (torch.stack(part).double() for part in zip(*moments, strict=True))
        weights = torch.tensor([self.size(slide) for slide in self.fold.train], dtype=torch.float64)
        weights /= weights.sum()
        mean = weights @ means
        return mean.float(), (weights @ (variances + (means - mean) ** 2)).sqrt().float()

    def _moments(self, slide: Slide) -> tuple[Tensor, Tensor]:
        if slide.slide_id not in self.cache.moments:
            features = self.stored_bag(slide).features.float()
            mean = features.mean(0)
            self.cache.moments[slide.slide_id] = mean, (features - mean).square_().mean(0)
        return self.cache.moments[slide.slide_id]
