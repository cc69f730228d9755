"""The DataModule of one fold: its slides in, steps of bags out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import torch

from datamodules.bags.fold_bags import BagCache, FoldBags, group_slides, useful_threads
from datamodules.bags.sampling import Sampling, share_out
from datamodules.cohorts.cohort import Cohort, Slide
from datamodules.cohorts.splits import Split
from datamodules.encoders.encoder import Encoder
from datamodules.errors import UserError
from datamodules.features.bag import Bag, join
from datamodules.features.source import FeatureSource
from datamodules.ranges import NotNegative
from datamodules.slide_data import SlideData, Steps
from datamodules.study import Study
from datamodules.threads import prefetch, torch_threads


@dataclass(frozen=True)
class Needs:
    """What a model needs in its steps. The DataModule reads it from the model's attribute `needs`, if there is one."""

    sampling: Sampling = field(default_factory=Sampling)
    patch_labels: bool = False
    """Training bags carry the labels that follow from the outlines."""
    pixels: bool = False
    """The model encodes the patches itself."""


@dataclass
class Draw:
    """One bag that a step asks for."""

    slides: list[Slide]
    seed: int | None = None
    """Only a training bag has one."""
    with_patch_labels: bool = False


class BagData(SlideData):
    """Serves lists of bags for training, validation and test. Subclasses say where the features come from.

    Args:
        split: How the patients are divided.
        fold: The fold to serve: its place, counted from 0, or its name.
        bag: `patient` joins each patient's slides into one bag.
        cache_gb: Memory for keeping features between epochs. Those that do not fit are read from disk each time.
    """

    trainable_encoders: Sequence[Encoder] = ()
    """The encoders whose pixels it can serve."""

    def __init__(
        self,
        split: Split | None = None,
        fold: int | str = 0,
        bag: Literal["slide", "patient"] = "slide",
        cache_gb: NotNegative = 4.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.split, self._fold, self.bag, self.cache_gb = split or Split(), fold, bag, cache_gb
        self._cache = BagCache(cache_gb * 2**30)
        self._trains_on_validation = False
        self._thread_limit: ExitStack | None = None

    def open_study(self, cohort: Cohort, source: FeatureSource) -> Study:
        study = Study.open(cohort, source, self.split)
        self.check(study)
        study.check_outlines()
        return study.with_warnings(study.fold_warnings)

    def check(self, study: Study) -> None:
        """Refuses a study that it cannot serve."""
        study.fold(self._fold)
        group_slides(study.slides, self.bag)

    def for_fold(self, fold: int | str) -> Self:
        """A copy that serves another fold, and shares the features in memory."""
        other = copy(self)
        other._fold = fold
        return other

    def with_cache(self, cache: BagCache) -> Self:
        """A copy that shares the features in memory with other studies of the same features."""
        other = copy(self)
        other._cache = cache
        return other

    def for_final_model(self) -> Self:
        """A copy that trains on the validation slides too. They can then choose nothing."""
        other = copy(self)
        other._trains_on_validation = True
        return other

    @property
    def bags(self) -> FoldBags:
        fold = self.study.fold(self._fold)
        fold = fold.with_validation_trained() if self._trains_on_validation else fold
        return FoldBags(self.study, fold, self.bag, self.seed, self._cache)

    @property
    def needs(self) -> Needs:
        return getattr(self.trainer and self.trainer.lightning_module, "needs", Needs())

    def train_dataloader(self) -> Steps:
        data, needs, trainer = self.bags, self.needs, self.trainer
        if needs.patch_labels and not any(s.outlines and data.patch_labels(s) is not None for s in data.fold.train):
            raise UserError("Training on patch labels needs outlines, and coordinates for the patches.")
        members = data.members(data.fold.train)
        strata = data.task.strata([slides[0].labels for slides in members])
        sizes = [sum(map(data.size, slides)) for slides in members]
        rank, ranks = self._rank_and_ranks

        def plan() -> list[list[Draw]]:
            epoch, accumulated = (trainer.current_epoch, trainer.accumulate_grad_batches) if trainer else (0, 1)
            rng = np.random.default_rng([data.seed, epoch])
            steps = needs.sampling.steps(strata, sizes, ranks * accumulated, rng)
            seeded = np.stack([steps, rng.integers(2**31, size=steps.shape)], -1)[rank::ranks].tolist()
            return [[Draw(members[index], seed, needs.patch_labels) for index, seed in step] for step in seeded]

        return Steps(plan, self.load_steps)

    def val_dataloader(self) -> Steps:
        return self._evaluation_steps(self.bags.fold.val, scored=True)

    def test_dataloader(self) -> Steps:
        return self._evaluation_steps(self.bags.fold.test, scored=True)

    def predict_dataloader(self) -> Steps:
        return self._evaluation_steps(self.bags.fold.test, scored=False)

    def _evaluation_steps(self, slides: Sequence[Slide], scored: bool) -> Steps:
        data, (rank, ranks) = self.bags, self._rank_and_ranks
        members, with_patch_labels = data.members(slides), scored and any(slide.outlines for slide in slides)
        share = share_out([sum(map(data.size, each)) for each in members], ranks)[rank]
        plan = [[Draw(members[index], with_patch_labels=with_patch_labels)] for index in share]
        return Steps(lambda: plan, self.load_steps)

    @property
    def _rank_and_ranks(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def load_steps(self, plan: list[list[Draw]]) -> Iterator[list[Bag]]:
        data, sampling = self.bags, self.needs.sampling
        device = self.device if self.trainer else torch.device("cpu")
        steps = (
            [draw_bag(data, draw, [data.bag_for(slide, device) for slide in draw.slides], sampling) for draw in step]
            for step in plan
        )
        kept = data.cache.on_gpu if device.type == "cuda" else data.cache.bags
        in_memory = all(slide.slide_id in kept for step in plan for draw in step for slide in draw.slides)
        return steps if in_memory else prefetch(steps, 2)

    def setup(self, stage: str) -> None:
        """On stored features a Trainer gets only the useful threads, so that it rounds as `lightning run` does."""
        super().setup(stage)
        is_at_work = self.trainer is not None and self.trainer.state.status == "running"
        if is_at_work and not self.trainable_encoders and self._thread_limit is None:
            self._thread_limit = ExitStack()
            self._thread_limit.enter_context(torch_threads(useful_threads(self.study)))

    def teardown(self, stage: str) -> None:
        self._cache.on_gpu.clear()  # the next stage may need the room for an encoder
        if self._thread_limit is not None:
            self._thread_limit.close()
            self._thread_limit = None

    def on_exception(self, exception: BaseException) -> None:
        BagData.teardown(self, "")

    def transfer_batch_to_device(self, batch: list[Bag], device: torch.device, dataloader_idx: int) -> list[Bag]:
        return batch if device.type == "cpu" else [bag.to(device) for bag in batch]


def draw_bag(data: FoldBags, draw: Draw, parts: list[Bag], sampling: Sampling) -> Bag:
    """Joins the bags of the draw's slides, and adds its labels."""
    target, covariates = torch.from_numpy(data.task.target(draw.slides[0].labels)), dict(draw.slides[0].covariates)
    bag = replace(join(parts), seed=draw.seed, target=target.float(), covariates=covariates)
    if draw.with_patch_labels:
        truths = [truth for slide in draw.slides if (truth := data.patch_labels(slide)) is not None]
        bag.patch_labels = torch.cat(truths) if len(truths) == len(parts) else None
    rows = sampling.rows(len(bag.features), draw.seed)
    return bag if rows is None else bag.take(torch.from_numpy(rows))
