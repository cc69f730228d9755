"""The methods that the two papers compare with, and some that users ask for."""

from mil_lightning.baselines.abmil import Abmil
from mil_lightning.baselines.acmil import Acmil
from mil_lightning.baselines.chikontwe import Chikontwe
from mil_lightning.baselines.clam import Clam
from mil_lightning.baselines.dsmil import Dsmil
from mil_lightning.baselines.dtfd import Dtfd
from mil_lightning.baselines.ibmil import Ibmil
from mil_lightning.baselines.loss_attention import LossAttention
from mil_lightning.baselines.pooling import Pooling
from mil_lightning.baselines.rtfm import Rtfm
from mil_lightning.baselines.supervised import PatchClassifier
from mil_lightning.baselines.transmil import TransMil

__all__ = [
    "Abmil",
    "Acmil",
    "Chikontwe",
    "Clam",
    "Dsmil",
    "Dtfd",
    "Ibmil",
    "LossAttention",
    "PatchClassifier",
    "Pooling",
    "Rtfm",
    "TransMil",
]
