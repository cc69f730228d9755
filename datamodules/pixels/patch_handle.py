"""A bag whose patches are read only when the model asks for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from datamodules.features.bag import Bag
from datamodules.pixels.streaming import Request, chunks

# Reading in bands of this many rows makes a chunk compact, so that few stored tiles are decoded for two chunks.
_BAND_ROWS = 8
Chunks = Iterator[tuple[np.ndarray, Tensor | list[Tensor]]]
"""Rows of the bag, and their patches on the device. If the encoders see different fields, each has its own."""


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
        extents = np.array([source.squares[0].extent for source in self.sources])[self.source]
        self._order = np.lexsort((*self.coords.T[::-1], self.coords[:, 1] // (_BAND_ROWS * extents), self.source))

    def __len__(self) -> int:
        return len(self.coords)

    @property
    def capacity(self) -> int:
        """The patches that there is room to keep."""
        return min(len(self), int(self.room // np.prod(self.sources[0].shape)))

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
        shape, used = self.sources[0].shape, 0
        capacity = self.capacity if keep else 0
        self._kept = kept = torch.empty((capacity, *shape), dtype=torch.uint8, device=device)
        answers, self.prefetched = self.prefetched or self.read(requests), None
        for rows, answer in zip(parts, answers, strict=True):
            patches = answer.to(device, non_blocking=True)
            if used + len(rows) <= capacity:
                kept[used : used + len(rows)] = patches
                self._slot[rows] = np.arange(used, used := used + len(rows))
            yield rows, self._by_encoder(patches)

    def second_pass(self, wanted: np.ndarray) -> Chunks:
        assert self._kept is not None
        for rows in chunks(np.flatnonzero(wanted & (self._slot >= 0)), self.chunk_size):
            yield rows, self._by_encoder(self._kept[self._slot[rows]])
        parts, requests = self.requests(wanted & (self._slot < 0))
        if parts:
            for rows, answer in zip(parts, self.read(requests), strict=True):
                yield rows, self._by_encoder(answer.to(self._kept.device, non_blocking=True))

    def _by_encoder(self, answer: Tensor) -> Tensor | list[Tensor]:
        return self.sources[0].split(answer) if self.sources[0].squares[1:] else answer


@dataclass
class PixelBag(Bag):
    """A bag whose features are yet to be computed."""

    pixels: PatchHandle | None = None
    reference: PatchHandle | None = None
    """In training, a few random patches of other training slides. They are read only if asked for."""
