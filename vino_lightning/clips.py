"""Groups a bag's patches into clips."""

from dataclasses import dataclass

import torch
from torch import Tensor

from datamodules.devices import send


@dataclass
class Clips:
    """K clips of up to T patches. Those at the tissue's edge are partly empty."""

    clip: Tensor
    """Each patch's clip."""
    slot: Tensor
    """Each patch's place among all K × T."""
    members: Tensor
    """K × T, the patch in each place. An empty place repeats patch 0."""
    filled: Tensor
    """K × T, true where a place holds a patch."""

    @classmethod
    def from_keys(cls, keys: Tensor) -> "Clips":
        """Patches with the same key share a clip."""
        _, clip, sizes = keys.unique(return_inverse=True, return_counts=True)
        filled = torch.arange(int(sizes.max()), device=keys.device) < sizes[:, None]
        order, slot = clip.argsort(stable=True), torch.empty_like(clip)
        slot[order] = filled.flatten().nonzero()[:, 0]
        return cls(clip, slot, clip.new_zeros(filled.shape).masked_scatter_(filled, order), filled)

    @classmethod
    def spatial(cls, cells: Tensor, side: int, shift: Tensor) -> "Clips":
        """Squares of `side` × `side` grid cells, whose lattice is moved by `shift` cells."""
        squares = (cells + shift) // side
        return cls.from_keys(squares[:, 1] * 2**31 + squares[:, 0])

    def to(self, device: torch.device) -> "Clips":
        return Clips(*(send(each, device) for each in vars(self).values()))

    def pack(self, patches: Tensor, part: slice = slice(None)) -> Tensor:
        """N × D to K × T × D, for some of the clips."""
        members = self.members[part]
        return patches.index_select(0, members.flatten()).unflatten(0, members.shape)

    def unpack(self, packed: Tensor) -> Tensor:
        """K × T × D to N × D."""
        return packed.flatten(0, 1).index_select(0, self.slot)
