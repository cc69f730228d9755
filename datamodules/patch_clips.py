"""Bags of pixels, for training the encoder too."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, tee
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.augmentation import Augmentation
from datamodules.bag import Bag
from datamodules.bag_data import Draw
from datamodules.cohorts.cohort import Slide
from datamodules.errors import UserError
from datamodules.feature_bags import FeatureBags
from datamodules.features.encoders import TimmEncoder
from datamodules.features.extraction import default_batch_size
from datamodules.ranges import NotNegative
from datamodules.streaming import Request, Stream, chunks

# Reading in bands of this many rows makes a chunk compact, so that few stored tiles are decoded for two chunks.
_BAND_ROWS = 8
_REFERENCE_SLIDES, _REFERENCE_PATCHES = 4, 4
_CPU_CACHE_GB, _GPU_CACHE_SHARE = 0.1, 0.1
Chunks = Iterator[tuple[np.ndarray, Tensor]]
"""Rows of the bag, and their patches on the device."""


@dataclass
class PatchHandle:
    """A bag's patches, which can be read again with the same augmentation."""

    sources: list[Request]
    """For each slide, a request without coordinates."""
    source: np.ndarray
    coords: np.ndarray
    seeds: np.ndarray
    chunk_size: int
    room: float
    """Bytes of patches to keep on the device between the passes."""
    read: Callable[[list[Request]], Iterator[Tensor]]
    prefetched: Iterator[Tensor] | None = None
    """The answers to the first pass's requests, if workers are already on them."""

    def __post_init__(self) -> None:
        self._kept: Tensor | None = None
        self._slot = np.full(len(self), -1)
        extents = np.array([source.extent for source in self.sources])[self.source]
        self._order = np.lexsort((*self.coords.T[::-1], self.coords[:, 1] // (_BAND_ROWS * extents), self.source))

    def __len__(self) -> int:
        return len(self.coords)

    def requests(self, wanted: np.ndarray | None = None) -> tuple[list[np.ndarray], list[Request]]:
        """The wanted rows (a mask; else all) in chunks of neighbours, and the request for each chunk."""
        order = self._order if wanted is None else self._order[wanted[self._order]]
        by_slide = (order[self.source[order] == number] for number in range(len(self.sources)))
        parts = [part for rows in by_slide for part in chunks(rows, self.chunk_size)]
        return parts, [
            replace(self.sources[self.source[rows[0]]], coords=self.coords[rows], seeds=self.seeds[rows])
            for rows in parts
        ]

    def first_pass(self, device: torch.device, keep: bool) -> Chunks:
        parts, requests = self.requests()
        size, used = self.sources[0].size, 0
        capacity = min(len(self), int(self.room // (3 * size**2))) if keep else 0
        self._kept = kept = torch.empty((capacity, size, size, 3), dtype=torch.uint8, device=device)
        answers, self.prefetched = self.prefetched or self.read(requests), None
        for rows, answer in zip(parts, answers, strict=True):
            patches = answer.to(device, non_blocking=True)
            if used + len(rows) <= capacity:
                kept[used : used + len(rows)] = patches
                self._slot[rows] = np.arange(used, used := used + len(rows))
            yield rows, patches

    def second_pass(self, wanted: np.ndarray) -> Chunks:
        assert self._kept is not None
        for rows in chunks(np.flatnonzero(wanted & (self._slot >= 0)), self.chunk_size):
            yield rows, self._kept[self._slot[rows]]
        parts, requests = self.requests(wanted & (self._slot < 0))
        if parts:
            for rows, answer in zip(parts, self.read(requests), strict=True):
                yield rows, answer.to(self._kept.device, non_blocking=True)


@dataclass
class PixelBag(Bag):
    """A bag whose features are yet to be computed."""

    pixels: PatchHandle | None = None
    reference: PatchHandle | None = None
    """In training, a few random patches of other training slides. They are read only if asked for."""


class PatchClips(FeatureBags):
    """Streams patches from the slides, so that the encoder trains with the aggregator. No patch is written to disk.

    Until the encoder is unfrozen, it serves stored features as `FeatureBags` does.

    Args:
        augmentation: How training patches are changed.
        pixel_cache_gb: Patches kept on the device between a step's two passes; the others are read again. Left out: a
            tenth of a GPU's memory, or 0.1 GB on a CPU.
    """

    def __init__(
        self, augmentation: Augmentation | None = None, pixel_cache_gb: NotNegative | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.trainable = [each for each in self.encoders if isinstance(each, TimmEncoder) and not each.stain]
        if len(self.trainable) < len(self.encoders):
            raise UserError("PatchClips trains timm encoders only, and without a stain correction.")
        self.augmentation, self.pixel_cache_gb = augmentation or Augmentation(), pixel_cache_gb
        self.streaming, self.device, self.ranks = False, torch.device("cpu"), 1
        self._streams: dict[str, Stream] = {}

    def use(self, *args: Any, **kwargs: Any) -> None:
        super().use(*args, **kwargs)
        self.streaming = False
        self.require_files([slide for role in self.fold.roles.values() for slide in role])

    def teardown(self, stage: str) -> None:
        self._streams.clear()  # ends the workers

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        self.device, self.ranks = self.trainer.strategy.root_device, self.trainer.num_devices

    def _stream(self, purpose: str) -> Stream:
        if purpose not in self._streams:
            workers = self.decoders(self.device, self.ranks)
            self._streams[purpose] = Stream(workers, pin_memory=self.device.type == "cuda")
        return self._streams[purpose]

    def load_steps(self, plan: list[list[Draw]]) -> Iterator[list[Bag]]:
        return self._pixel_steps(plan) if self.streaming else super().load_steps(plan)

    def _pixel_steps(self, plan: list[list[Draw]]) -> Iterator[list[Bag]]:
        """One stream serves the first passes of the whole plan, so workers read on across the ends of slides."""
        steps, ahead = tee([self.pixel_bag(draw) for draw in step] for step in plan)
        requests = (request for step in ahead for bag in step if bag.pixels for request in bag.pixels.requests()[1])
        answers = self._stream("training" if plan[0][0].training else "evaluation").read(requests)
        for step in steps:
            # Copies, since `tee` holds on to past steps, and their kept patches must not stay with them.
            handles = [replace(bag.pixels) for bag in step if bag.pixels]
            shares = [islice(answers, len(handle.requests()[0])) for handle in handles]
            for handle, share in zip(handles, shares, strict=True):
                handle.prefetched = share
            yield [replace(bag, pixels=handle) for bag, handle in zip(step, handles, strict=True)]
            for share in shares:
                deque(share, maxlen=0)  # what a step left unread must not reach the next bag

    def pixel_bag(self, draw: Draw) -> PixelBag:
        bag = self.draw_bag(draw, [self._without_features(slide) for slide in draw.slides])
        count = sum(map(self.size, draw.slides))
        rows = self.drawn_rows(draw, count)
        pixels = self._handle(draw, np.arange(count) if rows is None else rows)
        return PixelBag(**vars(bag), pixels=pixels, reference=self._reference(draw) if draw.training else None)

    def _reference(self, draw: Draw) -> PatchHandle | None:
        rng, own = np.random.default_rng([draw.seed, 2]), {slide.slide_id for slide in draw.slides}
        if not (others := [slide for slide in self.fold.train if slide.slide_id not in own]):
            return None
        slides = [others[number] for number in rng.permutation(len(others))[:_REFERENCE_SLIDES]]
        ends = np.cumsum([0, *map(self.size, slides)])
        rows = rng.integers(ends[:-1], ends[1:], (_REFERENCE_PATCHES, len(slides)))
        return self._handle(replace(draw, slides=slides), np.unique(rows))

    def _handle(self, draw: Draw, rows: np.ndarray) -> PatchHandle:
        """For some of the slides' patches, which are numbered through."""
        grids = [self.grid(slide) for slide in draw.slides]
        source = np.repeat(np.arange(len(grids)), [len(grid.coords) for grid in grids])
        augmentation = self.augmentation if draw.training else None
        size, device = self.tiling.patch_size, self.device
        room = _CPU_CACHE_GB * 2**30
        if device.type == "cuda":
            room = _GPU_CACHE_SHARE * torch.cuda.get_device_properties(device).total_memory
        return PatchHandle(
            sources=[
                Request(slide.path, grid.coords[:0], grid.extent, size, grid.glass, augmentation)
                for slide, grid in zip(draw.slides, grids, strict=True)
                if slide.path
            ],
            source=source[rows],
            coords=np.concatenate([grid.coords for grid in grids])[rows],
            seeds=np.random.default_rng([draw.seed, 1]).integers(2**31, size=len(rows)),
            chunk_size=self.batch_size or default_batch_size(device, size),
            room=(room if self.pixel_cache_gb is None else self.pixel_cache_gb * 2**30) / self.sampling.bags_per_step,
            read=lambda requests: self._stream("second pass").read(requests),
        )

    def _without_features(self, slide: Slide) -> Bag:
        return self.bag_of(slide, torch.empty(self.size(slide), 0))
