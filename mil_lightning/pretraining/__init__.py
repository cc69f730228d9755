"""Self-supervised pretraining of an encoder, on lightly."""

from mil_lightning.pretraining.dino import Dino
from mil_lightning.pretraining.moco import Moco
from mil_lightning.pretraining.simclr import Simclr

__all__ = ["Dino", "Moco", "Simclr"]
