"""The methods that the two papers compare with."""

from mil_lightning.baselines.abmil import Abmil

__all__ = ["Abmil"]
