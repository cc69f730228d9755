"""The interface of everything that is computed per patch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from datamodules.slides.patches import Colour


@dataclass(frozen=True)
class Context:
    """What a patch function may know about the slide."""

    mpp: float | None = None
    """Microns per pixel of the patches."""
    glass: Colour = (255, 255, 255)
    center: str = ""


Compute = Callable[[Tensor, Context], Tensor]


class PatchFunction(ABC):
    """Turns a batch of patches into one row per patch. It fits nothing, so all folds share its results."""

    name: str
    columns: tuple[str, ...] = ()
    """The name of each value in a row, for a function that is listed under `extras`."""

    @abstractmethod
    def settings(self, center: str) -> dict[str, Any]:
        """Everything that decides the rows of a slide from this center. The store is keyed by it."""

    @abstractmethod
    def load(self, device: torch.device) -> Compute:
        """The function itself. It gets N × H × W × 3 uint8 patches on the device."""
