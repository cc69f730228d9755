"""Slides in, batches out."""

from datamodules.bag import Bag
from datamodules.bag_data import BagData
from datamodules.cohorts.cohort import Cohort, Slide, Union
from datamodules.cohorts.table import Table
from datamodules.errors import UserError
from datamodules.feature_bags import FeatureBags
from datamodules.features.encoders import TimmEncoder
from datamodules.features.function import PatchFunction
from datamodules.patch_clips import PatchClips
from datamodules.slides.tiling import Tiling
from datamodules.splits import Split
from datamodules.synthetic.lesions import SyntheticLesions
from datamodules.task import Task

__all__ = [
    "Bag",
    "BagData",
    "Cohort",
    "FeatureBags",
    "PatchClips",
    "PatchFunction",
    "Slide",
    "Split",
    "SyntheticLesions",
    "Table",
    "Task",
    "Tiling",
    "TimmEncoder",
    "Union",
    "UserError",
]
