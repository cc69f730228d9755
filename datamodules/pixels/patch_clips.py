"""Bags of pixels, for training the encoder too."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, tee
from typing import Any

import numpy as np
import torch

from datamodules.bags.bag_data import Draw, draw_bag
from datamodules.bags.feature_bags import FeatureBags
from datamodules.encoders.encoder import Encoder
from datamodules.errors import UserError
from datamodules.features.bag import Bag
from datamodules.features.extraction import default_batch_size
from datamodules.features.stored import StoredFeatures, count_decoders
from datamodules.pixels.augmentation import Augmentation
from datamodules.pixels.patch_handle import PatchHandle, PixelBag
from datamodules.pixels.streaming import Request, Stream, require_files
from datamodules.ranges import NotNegative
from datamodules.study import Study

_REFERENCE_SLIDES, _REFERENCE_PATCHES = 4, 4
_CPU_CACHE_GB, _GPU_CACHE_SHARE = 0.1, 0.1


class PatchClips(FeatureBags):
    """Streams patches from the slides, so that the encoder trains with the aggregator. No patch is written to disk.

    Until the model asks for pixels, it serves stored features as `FeatureBags` does.

    Args:
        augmentation: How training patches are changed.
        pixel_cache_gb: Patches kept on the device between a step's two passes; the others are read again. Left out: a
            tenth of a GPU's memory, or 0.1 GB on a CPU.
    """

    def __init__(
        self, augmentation: Augmentation | None = None, pixel_cache_gb: NotNegative | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.trainable_encoders = [each for each in self.encoders if isinstance(each, Encoder) and not each.stain]
        if len(self.trainable_encoders) < len(self.encoders):
            raise UserError("PatchClips trains no patch function of your own, and no encoder with a stain correction.")
        self.augmentation, self.pixel_cache_gb = augmentation or Augmentation(), pixel_cache_gb
        self._streams: dict[str, Stream] = {}

    def check(self, study: Study) -> None:
        super().check(study)
        require_files(study.slides)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._streams.clear()  # ends the workers

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_streams": {}}

    @property
    def _source(self) -> StoredFeatures:
        source = self.study.source
        assert isinstance(source, StoredFeatures)
        return source

    def _stream(self, purpose: str) -> Stream:
        if purpose not in self._streams:
            workers = count_decoders(self.workers, self.device, self.trainer.num_devices if self.trainer else 1)
            self._streams[purpose] = Stream(workers, pin_memory=self.device.type == "cuda")
        return self._streams[purpose]

    def load_steps(self, plan: list[list[Draw]]) -> Iterator[list[Bag]]:
        return self._pixel_steps(plan) if self.needs.pixels else super().load_steps(plan)

    def _pixel_steps(self, plan: list[list[Draw]]) -> Iterator[list[Bag]]:
        """One stream serves the first passes of the whole plan, so workers read on across the ends of slides."""
        steps, ahead = tee([self.pixel_bag(draw) for draw in step] for step in plan)
        requests = (request for step in ahead for bag in step if bag.pixels for request in bag.pixels.requests()[1])
        answers = self._stream("evaluation" if plan[0][0].seed is None else "training").read(requests)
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
        source, sampling = self._source, self.needs.sampling
        parts = [source.bag_of(slide, torch.empty(source.size(slide), 0)) for slide in draw.slides]
        bag, count = draw_bag(self.bags, draw, parts, sampling), sum(map(source.size, draw.slides))
        rows = sampling.rows(count, draw.seed)
        pixels = self._handle(draw, np.arange(count) if rows is None else rows)
        return PixelBag(**vars(bag), pixels=pixels, reference=self._reference(draw))

    def _reference(self, draw: Draw) -> PatchHandle | None:
        own = {slide.slide_id for slide in draw.slides}
        if draw.seed is None or not (others := [s for s in self.bags.fold.train if s.slide_id not in own]):
            return None
        rng = np.random.default_rng([draw.seed, 2])
        slides = [others[number] for number in rng.permutation(len(others))[:_REFERENCE_SLIDES]]
        ends = np.cumsum([0, *map(self._source.size, slides)])
        rows = rng.integers(ends[:-1], ends[1:], (_REFERENCE_PATCHES, len(slides)))
        return self._handle(replace(draw, slides=slides), np.unique(rows))

    def _handle(self, draw: Draw, rows: np.ndarray) -> PatchHandle:
        """Makes the handle for some patches of the draw's slides. `rows` count through all of those slides."""
        grids = [self._source.grid(slide) for slide in draw.slides]
        source = np.repeat(np.arange(len(grids)), [len(grid.coords) for grid in grids])
        augmentation = None if draw.seed is None else self.augmentation
        fields = [encoder.field(self.tiling) for encoder in self.encoders]
        fields, size = fields if len(set(fields)) > 1 else fields[:1], max(field.size for field in fields)
        return PatchHandle(
            sources=[
                replace(Request.of(slide, grid, fields, self.tiling.patch_size), augmentation=augmentation)
                for slide, grid in zip(draw.slides, grids, strict=True)
            ],
            source=source[rows],
            coords=np.concatenate([grid.coords for grid in grids])[rows],
            seeds=np.random.default_rng([draw.seed or 0, 1]).integers(2**31, size=len(rows)),
            chunk_size=self.batch_size or default_batch_size(self.device, size),
            room=self._pixel_cache_bytes() / self.needs.sampling.bags_per_step,
            read=lambda requests: self._stream("second pass").read(requests),
        )

    def _pixel_cache_bytes(self) -> float:
        if self.pixel_cache_gb is not None:
            return self.pixel_cache_gb * 2**30
        if self.device.type == "cuda":
            return _GPU_CACHE_SHARE * torch.cuda.get_device_properties(self.device).total_memory
        return _CPU_CACHE_GB * 2**30
