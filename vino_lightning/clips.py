"""Groups a bag's patches into clips."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Clips:
    """K clips of up to T patches. Those at the tissue's edge are partly empty."""

    clip: Tensor
    """Each patch's clip."""
    slot: Tensor
    """Each patch's place among all K × T."""
    filled: Tensor
    """K × T, true where a place holds a patch."""

    @classmethod
    def from_keys(cls, keys: Tensor) -> "Clips":
        """Patches with the same key share a clip."""
        _, clip, sizes = keys.unique(return_inverse=True, return_counts=True)
        filled = torch.arange(int(sizes.max()), device=keys.device) < sizes[:, None]
        slot = torch.empty_like(clip)
        slot[clip.argsort(stable=True)] = filled.flatten().nonzero()[:, 0]
        return cls(clip, slot, filled)

    @classmethod
    def spatial(cls, cells: Tensor, side: int, shift: Tensor) -> "Clips":
        """Squares of `side` × `side` grid cells, whose lattice is moved by `shift` cells."""
        squares = (cells + shift.to(cells.device)) // side
        return cls.from_keys(squares[:, 1] * 2**31 + squares[:, 0])

    def pack(self, patches: Tensor) -> Tensor:
        """N × D to K × T × D."""
        places = patches.new_zeros(self.filled.numel(), patches.shape[1])
        return places.index_copy_(0, self.slot, patches).unflatten(0, self.filled.shape)

    def unpack(self, packed: Tensor) -> Tensor:
        """K × T × D to N × D."""
        return packed.flatten(0, 1).index_select(0, self.slot)
