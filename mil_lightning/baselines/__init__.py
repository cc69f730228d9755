"""The methods that the two papers compare with."""

from mil_lightning.baselines.abmil import Abmil
from mil_lightning.baselines.supervised import PatchClassifier

__all__ = ["Abmil", "PatchClassifier"]
