"""A budget of patches from a cohort's slides, for self-supervised pretraining."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from datamodules.bag_data import Steps
from datamodules.cohorts.cohort import Slide
from datamodules.errors import UserError
from datamodules.feature_bags import FeatureBags
from datamodules.features.encoders import TimmEncoder
from datamodules.features.function import PatchFunction
from datamodules.ranges import Count, Width
from datamodules.streaming import PatchReader, Request, single_threaded

# Opening a slide costs more than reading a patch, so a batch takes this many from each slide that it opens.
_PATCHES_PER_OPENING = 4
Transform = Callable[[Image.Image], Any]
"""A patch in, a list of views out."""
Group = tuple[Request, int]


class _Views(Dataset):
    def __init__(self, transform: Transform) -> None:
        self.transform, self.reader = transform, PatchReader()

    def __getitem__(self, batch: list[Group]) -> list[Tensor] | Exception:
        views = []
        for request, seed in batch:
            if isinstance(patches := self.reader[request], Exception):
                return patches
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed)  # lightly's transforms draw from both
            views += [self.transform(Image.fromarray(patch)) for patch in patches.numpy()]
        self.reader.close()
        return [torch.stack(view).contiguous(memory_format=torch.channels_last) for view in zip(*views, strict=True)]


class PatchViews(FeatureBags):
    """Augmented views of patches, read straight from the slides. `encoders` names the one network to start from.

    Args:
        budget: The patches in an epoch. They are drawn once, evenly from the slides.
        batch_size: Patches per step and device.
    """

    def __init__(self, budget: Count = 100_000, batch_size: Width = 256, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        encoder, *others = self.encoders
        if others or not isinstance(encoder, TimmEncoder) or encoder.stain or encoder.pooling != "model":
            raise UserError("Pretraining starts from exactly one timm encoder, without stain or pooling options.")
        if batch_size < _PATCHES_PER_OPENING or batch_size % _PATCHES_PER_OPENING:
            raise UserError(f"data.batch_size must be a multiple of {_PATCHES_PER_OPENING}.")
        self.encoder, self.budget, self.step_size = encoder, budget, batch_size

    @property
    def functions(self) -> list[PatchFunction]:
        return []

    def feature_settings(self) -> list[dict[str, Any]]:
        return [self.encoder.settings("")]

    def draw(self, slides: Sequence[Slide], transform: Transform, seed: int) -> int:
        """Chooses the patches, and returns their number. Large slides make up for what small ones lack."""
        self.require_files(slides)
        self.transform, self.seed, self._chosen = transform, seed, []
        rng, left = np.random.default_rng(seed), self.budget
        for done, slide in enumerate(sorted(slides, key=self.size)):
            grid, share = self.grid(slide), -(-left // (len(slides) - done) // _PATCHES_PER_OPENING)
            count = min(len(grid.coords) // _PATCHES_PER_OPENING, share) * _PATCHES_PER_OPENING
            assert slide.path is not None
            coords = rng.choice(grid.coords, max(count, 0), replace=False)
            self._chosen.append(Request(slide.path, coords, grid.extent, self.tiling.patch_size, grid.glass))
            left -= len(coords)
        return self.budget - left

    def train_dataloader(self) -> Steps:
        trainer = self.trainer
        assert trainer is not None
        per_step = self.step_size // _PATCHES_PER_OPENING
        steps = sum(len(request.coords) for request in self._chosen) // self.step_size // trainer.world_size
        if not steps:
            raise UserError("There are too few patches for one step. Raise data.budget, or lower data.batch_size.")

        def plan() -> list[list[Group]]:
            rng = np.random.default_rng([self.seed, trainer.current_epoch])
            groups = [
                (Request(each.path, coords, each.extent, each.size, each.glass), int(rng.integers(2**31)))
                for each in self._chosen
                for coords in rng.permutation(each.coords).reshape(-1, _PATCHES_PER_OPENING, 2)
            ]
            order = rng.permutation(len(groups))[: trainer.world_size * steps * per_step]
            return [[groups[i] for i in step] for step in order.reshape(-1, steps, per_step)[trainer.global_rank]]

        def load(plan: list[list[Group]]) -> Iterator[list[Tensor]]:
            device = trainer.strategy.root_device
            for views in DataLoader(
                _Views(self.transform),
                batch_size=None,
                sampler=plan,
                num_workers=self.decoders(device, trainer.num_devices),
                pin_memory=device.type == "cuda",
                worker_init_fn=single_threaded,
            ):
                if isinstance(views, Exception):
                    raise views
                yield views

        return Steps(plan, load)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return [view.to(device, non_blocking=True) for view in batch]
