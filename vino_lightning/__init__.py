"""VINO (Ma, Luo, Fu and Wang, AAAI 2024): a slide as clips of neighbouring patches."""

from vino_lightning.module import Vino
from vino_lightning.network import VinoNetwork

__all__ = ["Vino", "VinoNetwork"]
