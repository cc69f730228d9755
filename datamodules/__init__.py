"""Slides in, batches out."""

from datamodules.bag import Bag
from datamodules.bag_data import BagData
from datamodules.cohorts.cohort import Cohort, Slide, Union
from datamodules.cohorts.strip_ai import StripAi
from datamodules.cohorts.table import Table
from datamodules.errors import UserError
from datamodules.feature_bags import FeatureBags
from datamodules.features.encoders import TimmEncoder
from datamodules.features.function import PatchFunction
from datamodules.features.published import PublishedEncoder
from datamodules.patch_clips import PatchClips
from datamodules.patch_views import PatchViews
from datamodules.slides.tiling import Tiling
from datamodules.splits import Split
from datamodules.synthetic.clots import SyntheticClots
from datamodules.synthetic.lesions import SyntheticLesions
from datamodules.task import Task

__all__ = [
    "Bag",
    "BagData",
    "Cohort",
    "FeatureBags",
    "PatchClips",
    "PatchFunction",
    "PatchViews",
    "PublishedEncoder",
    "Slide",
    "Split",
    "StripAi",
    "SyntheticClots",
    "SyntheticLesions",
    "Table",
    "Task",
    "Tiling",
    "TimmEncoder",
    "Union",
    "UserError",
]
