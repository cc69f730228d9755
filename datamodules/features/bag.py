"""What an aggregator sees of a slide or a patient."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from datamodules.devices import send

# Wider than any clip, so that joined slides never share one.
_CELLS_BETWEEN_SLIDES = 1024


@dataclass
class Bag:
    """N patches of one slide, or of all slides of a patient."""

    features: Tensor
    """N × D."""
    coords: Tensor | None = None
    """N × 2, level-0 (x, y) of each patch's top-left corner."""
    stride: int = 1
    """Level-0 pixels between neighbouring patches."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """Named values, N each."""
    target: Tensor | None = None
    """From `Task.target`: for classes, a 0 or 1 each. The module takes it off before an aggregator sees the bag."""
    slides: dict[str, int] = field(default_factory=dict)
    """Each slide's id and number of patches, in row order."""
    seed: int | None = None
    """If given, it seeds the training step, so that its draws depend neither on the rank nor on a restart."""
    patch_labels: Tensor | None = None
    """N × classes: 1, 0, or -1 for unknown. An aggregator sees them only in training, and only if it asks for them."""
    covariates: dict[str, float | str | None] = field(default_factory=dict)
    """By name, as the sheet has them. They join the aggregator's output, and it never sees them."""
    cpu_coords: Tensor | None = None
    """The coordinates that `to` left behind."""

    @property
    def name(self) -> str:
        return " + ".join(self.slides)

    @property
    def cells(self) -> Tensor | None:
        """N × 2 positions on the patch grid."""
        return self._cells_of(self.coords)

    @property
    def cpu_cells(self) -> Tensor | None:
        """The same on the CPU. Work whose shape depends on them would make a GPU's step wait."""
        cells = self._cells_of(self.coords if self.cpu_coords is None else self.cpu_coords)
        return None if cells is None else cells.cpu()

    def _cells_of(self, coords: Tensor | None) -> Tensor | None:
        return None if coords is None else (coords + self.stride // 2) // self.stride

    def to(self, device: torch.device) -> Self:
        def move(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else send(tensor, device)

        return replace(
            self,
            features=send(self.features, device),
            coords=move(self.coords),
            cpu_coords=self.coords if self.coords is not None and self.coords.is_cpu else self.cpu_coords,
            extras={name: send(values, device) for name, values in self.extras.items()},
            target=move(self.target),
            patch_labels=move(self.patch_labels),
        )

    def take(self, rows: Tensor) -> Self:
        """Returns a bag of some of the patches, for training."""
        return replace(
            self,
            features=self.features[send(rows, self.features.device)],
            cpu_coords=None if self.cpu_coords is None else self.cpu_coords[rows.cpu()],
            coords=None if self.coords is None else self.coords[rows],
            extras={name: values[rows] for name, values in self.extras.items()},
            patch_labels=None if self.patch_labels is None else self.patch_labels[rows],
        )


def join(bags: Sequence[Bag]) -> Bag:
    """One bag of several slides, laid side by side on one grid."""
    if len(bags) == 1:
        return bags[0]
    placed, left = [], 0
    for bag in bags:
        if (cells := bag.cells) is not None:
            placed.append(cells + torch.tensor([left, 0]))
            left += int(cells[:, 0].max()) + _CELLS_BETWEEN_SLIDES
    return Bag(
        features=torch.cat([bag.features for bag in bags]),
        coords=torch.cat(placed) if len(placed) == len(bags) else None,
        extras={name: torch.cat([bag.extras[name] for bag in bags]) for name in bags[0].extras},
        slides={name: count for bag in bags for name, count in bag.slides.items()},
    )
