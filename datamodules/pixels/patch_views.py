"""A budget of patches from a cohort's slides, for self-supervised pretraining."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from datamodules.cohorts.cohort import Cohort
from datamodules.cohorts.splits import Split, apart_from_tests
from datamodules.encoders.encoder import Encoder
from datamodules.encoders.function import PatchFunction
from datamodules.encoders.named import as_encoders
from datamodules.errors import UserError
from datamodules.features.source import FeatureSource, Precision
from datamodules.features.store import Store
from datamodules.features.stored import StoredFeatures, count_decoders
from datamodules.pixels.streaming import PatchReader, Request, require_files, single_threaded
from datamodules.pixels.views import View
from datamodules.ranges import Count, FewOrZero, Width
from datamodules.slide_data import SlideData, Steps
from datamodules.slides.tiling import Tiling
from datamodules.study import Study

# Opening a slide costs more than reading a patch, so a batch takes this many from each slide that it opens.
_PATCHES_PER_OPENING = 4
Group = tuple[Request, int]


class _Views(Dataset):
    """Reads a step's patches in a loader's worker, and makes their views."""

    def __init__(self, views: Sequence[View]) -> None:
        self.views, self.reader = views, PatchReader()

    def __getitem__(self, batch: list[Group]) -> list[Tensor] | Exception:
        made = []
        for request, seed in batch:
            if isinstance(patches := self.reader[request], Exception):
                return patches
            rng = np.random.default_rng(seed)
            made += [[view(patch, rng) for view in self.views] for patch in patches.numpy()]
        self.reader.close()
        return [torch.from_numpy(np.stack(pictures)) for pictures in zip(*made, strict=True)]


class PatchViews(SlideData):
    """Augmented views of patches, read straight from the slides. It uses every slide that is not marked for testing.

    The model lists them in its attribute `views`. A batch has one tensor for each, of N × H × W × 3 bytes.

    Args:
        tiling: How a slide is cut into patches.
        encoders: The one network to start from. Left out: `resnet18.tv_in1k`.
        store: The folder in which the patches' places are kept, which experiments share.
        workers: Decoders per device. Left out, it follows the cores granted.
        budget: The patches in an epoch. They are drawn once, evenly from the slides.
        batch_size: Patches per step and device.
    """

    def __init__(
        self,
        tiling: Tiling | None = None,
        encoders: list[str | PatchFunction] | None = None,
        store: str = "store",
        workers: FewOrZero | None = None,
        budget: Count = 100_000,
        batch_size: Width = 256,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        encoder, *others = as_encoders(encoders)
        if others or not isinstance(encoder, Encoder) or encoder.stain or encoder.pooling != "model":
            raise UserError("Pretraining starts from exactly one encoder, without stain or pooling options.")
        if batch_size < _PATCHES_PER_OPENING or batch_size % _PATCHES_PER_OPENING:
            raise UserError(f"data.batch_size must be a multiple of {_PATCHES_PER_OPENING}.")
        self.tiling, self.encoder, self.store, self.workers = tiling or Tiling(), encoder, store, workers
        self.budget, self.batch_size = budget, batch_size

    def feature_source(self, precision: Precision = None, spare_store: Path | None = None) -> StoredFeatures:
        return StoredFeatures(Store(self.store, spare_store), self.tiling, precision=precision, workers=self.workers)

    def open_study(self, cohort: Cohort, source: FeatureSource) -> Study:
        study = Study.open(cohort, source, Split(), labelled_only=False)
        study = replace(study, identified=apart_from_tests(study.identified))
        require_files(study.slides)
        return study

    def chosen_patches(self) -> list[Request]:
        """The patches of every epoch, slide by slide. Large slides make up for what small ones lack."""
        source, slides = self.study.source, self.study.slides
        rng, left, chosen = np.random.default_rng(self.seed), self.budget, []
        for done, slide in enumerate(sorted(slides, key=source.size)):
            grid, share = source.grid(slide), -(-left // (len(slides) - done) // _PATCHES_PER_OPENING)
            assert grid is not None
            count = min(len(grid.coords) // _PATCHES_PER_OPENING, share) * _PATCHES_PER_OPENING
            coords = rng.choice(grid.coords, max(count, 0), replace=False)
            request = Request.of(slide, grid, [self.encoder.field(self.tiling)], self.tiling.patch_size)
            chosen.append(replace(request, coords=coords))
            left -= len(coords)
        return chosen

    def train_dataloader(self) -> Steps:
        trainer, chosen = self.trainer, self.chosen_patches()
        assert trainer is not None
        kinds: Any = trainer.lightning_module.views
        per_step = self.batch_size // _PATCHES_PER_OPENING
        steps = sum(len(request.coords) for request in chosen) // self.batch_size // trainer.world_size
        if not steps:
            raise UserError("There are too few patches for one step. Raise data.budget, or lower data.batch_size.")

        def plan() -> list[list[Group]]:
            rng = np.random.default_rng([self.seed, trainer.current_epoch])
            groups = [
                (replace(each, coords=coords), int(rng.integers(2**31)))
                for each in chosen
                for coords in rng.permutation(each.coords).reshape(-1, _PATCHES_PER_OPENING, 2)
            ]
            order = rng.permutation(len(groups))[: trainer.world_size * steps * per_step]
            return [[groups[i] for i in step] for step in order.reshape(-1, steps, per_step)[trainer.global_rank]]

        def load(plan: list[list[Group]]) -> Iterator[list[Tensor]]:
            device = trainer.strategy.root_device
            for views in DataLoader(
                _Views(kinds),
                batch_size=None,
                sampler=plan,
                num_workers=count_decoders(self.workers, device, trainer.num_devices),
                pin_memory=device.type == "cuda",
                worker_init_fn=single_threaded,
            ):
                if isinstance(views, Exception):
                    raise views
                yield views

        return Steps(plan, load)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return [view.to(device, non_blocking=True) for view in batch]
