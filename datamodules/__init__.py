"""Slides in, batches out."""

from datamodules.bag import Bag
from datamodules.bag_data import BagData
from datamodules.cohorts.camelyon16 import Camelyon16
from datamodules.cohorts.cohort import Cohort, Slide, Union
from datamodules.cohorts.panda import Panda
from datamodules.cohorts.slide_files import SlideFiles
from datamodules.cohorts.strip_ai import StripAi
from datamodules.cohorts.table import Table
from datamodules.cohorts.tcga import TcgaNsclc
from datamodules.errors import UserError
from datamodules.feature_bags import FeatureBags
from datamodules.features.encoders import TimmEncoder
from datamodules.features.function import PatchFunction
from datamodules.features.published import PublishedEncoder
from datamodules.imported_bags import ImportedBags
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
    "Camelyon16",
    "Cohort",
    "FeatureBags",
    "ImportedBags",
    "Panda",
    "PatchClips",
    "PatchFunction",
    "PatchViews",
    "PublishedEncoder",
    "Slide",
    "SlideFiles",
    "Split",
    "StripAi",
    "SyntheticClots",
    "SyntheticLesions",
    "Table",
    "Task",
    "TcgaNsclc",
    "Tiling",
    "TimmEncoder",
    "Union",
    "UserError",
]
