"""Averages over each patch's 3 × 3 neighbourhood on the grid."""

import torch
from torch import Tensor
from torch.nn import functional as F

from datamodules.devices import send

_ROW = 2**31
_OFFSETS = [down * _ROW + across for down in (-1, 0, 1) for across in (-1, 0, 1) if down or across]


def find_neighbours(cells: Tensor) -> Tensor:
    """N × 9 rows of the bag: each patch itself, then its neighbours. N stands for a cell without a patch."""
    keys = cells[:, 1].long() * _ROW + cells[:, 0]
    ordered, order = keys.sort(stable=True)
    wanted = keys[:, None] + send(torch.tensor(_OFFSETS), keys.device)
    places = torch.searchsorted(ordered, wanted).clamp(max=len(keys) - 1)
    around = torch.where(ordered[places] == wanted, order[places], len(keys))
    return torch.cat([torch.arange(len(keys), device=keys.device)[:, None], around], 1)


def smooth(values: Tensor, neighbours: Tensor) -> Tensor:
    """The mean of N × D centred values over a full neighbourhood.

    At the tissue's edge the sum is divided by more than the count, so that noise there is no larger than inside.
    """
    sums = F.embedding_bag(neighbours, F.pad(values, (0, 0, 0, 1)), mode="sum")
    return sums / (3 * (neighbours < len(values)).sum(1, keepdim=True).sqrt())
