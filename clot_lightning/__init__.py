"""Guided Attention-MIL for stroke clots (Pleasure et al., ICCV Workshops 2023)."""

from clot_lightning.composition import Composition
from clot_lightning.guided import GuidedAttention
from clot_lightning.module import GuidedMil
from clot_lightning.winner import PatchEnsemble

__all__ = ["Composition", "GuidedAttention", "GuidedMil", "PatchEnsemble"]
