"""Features that another tool made."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from datamodules.cohorts.cohort import Slide
from datamodules.cohorts.folders import FileIndex
from datamodules.errors import UnusableSlide, UserError, listing
from datamodules.features.bag import Bag
from datamodules.features.fingerprints import features_fingerprint, whole_and_sampled
from datamodules.features.foreign import feature_shape, read_features, some_rows
from datamodules.features.foreign_places import read_places, spacing
from datamodules.features.source import FeatureSource, Identified, Precision, Skipped
from datamodules.slides.files import FEATURE_SUFFIXES, NO_BAGS, require_file
from datamodules.slides.formats import open_slide
from datamodules.slides.patches import read_thumbnail
from datamodules.slides.pictures import jpeg
from datamodules.slides.tiling import Grid

_THUMBNAIL_SIDE = 1024
_KEPT_PATCHES = 5_000_000
"""Their places stay in memory, since a run asks for a slide's grid about ten times."""


class ImportedFeatures(FeatureSource):
    """A file per slide, at any depth under the folders."""

    def __init__(self, folders: Sequence[Path], precision: Precision = None) -> None:
        super().__init__(precision)
        self.folders = folders
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._slide_sizes: dict[str, tuple[int, int]] = {}
        self._grids: dict[tuple[str, float | None], Grid] = {}
        self._room = _KEPT_PATCHES

    def describe(self) -> str:
        return f"Imported features from {listing(self.folders)}"

    def describe_method(self) -> str:
        return "Patch features were imported from another tool."

    def identify(self, slides: Sequence[Slide]) -> Identified:
        self._grids, self._room = {}, _KEPT_PATCHES
        typed = [slide.listed_as or slide.slide_id for slide in slides]
        indices = [FileIndex(self.folders, [suffix], NO_BAGS, FEATURE_SUFFIXES, typed) for suffix in FEATURE_SUFFIXES]
        known, skipped = [], {}
        for slide, name in zip(slides, typed, strict=True):
            try:
                if (file := next(filter(None, (index.find(name) for index in indices)), None)) is None:
                    raise UnusableSlide(f"no feature file of this name under {listing(self.folders)}")
                require_file(file)
                self._files[slide.slide_id], self._shapes[slide.slide_id] = file, feature_shape(file)
                known.append(self._with_header(_with_fingerprints(slide, file) if self.size(slide) else slide))
                if self.size(slide):
                    self.grid(known[-1])
            except UnusableSlide as fault:
                skipped[slide.slide_id] = str(fault)
        widths = {name: shape[1] for name, shape in self._shapes.items() if shape[0]}
        if len(counts := Counter(widths.values())) > 1:
            usual = counts.most_common(1)[0][0]
            odd = listing(f"{self._files[name]} ({width})" for name, width in widths.items() if width != usual)
            raise UserError(f"Most feature files are {usual} wide, but not: {odd}. They are from another encoder.")
        return Identified([slide for slide in known if slide.slide_id not in skipped], skipped)

    def _with_header(self, slide: Slide) -> Slide:
        if slide.path is None:
            return slide.with_header(None)
        with open_slide(slide.path) as reader:
            self._slide_sizes[slide.slide_id] = reader.size
            return slide.with_header(reader.stated_mpp, reader.origin, scanner=reader.scanner)

    def unprepared(self, slides: Sequence[Slide]) -> list[Slide]:
        return []

    def prepare(self, slides: Sequence[Slide], device: torch.device, ranks: int = 1, progress: bool = True) -> Skipped:
        return self.find_patches(slides)

    def find_patches(self, slides: Sequence[Slide]) -> Skipped:
        """The files hold their patches already. What remains is to refuse features that are not finite."""
        files = (self._files[slide.slide_id] for slide in slides)
        if faulty := [file for file in files if not read_features(file).isfinite().all()]:
            raise UserError(f"These files hold a feature that is not finite: {listing(faulty)}.")
        return {}

    def native_mpp(self, slides: Sequence[Slide]) -> None:
        return None

    def encoder_files(self) -> dict[int, Path]:
        return {}

    def count_patches(self, slide: Slide) -> int:
        return self._shapes[slide.slide_id][0]

    def files(self, slide: Slide) -> list[Path]:
        return [self._files[slide.slide_id]] * 2

    def grid(self, slide: Slide) -> Grid | None:
        if (grid := self._grids.get(key := (slide.slide_id, slide.mpp))) is None:
            grid = self._read_grid(slide)
            if grid is not None and len(grid.coords) <= self._room:
                self._grids[key], self._room = grid, self._room - len(grid.coords)
        return grid

    def _read_grid(self, slide: Slide) -> Grid | None:
        if (places := read_places(self._files[slide.slide_id])) is None:
            return None
        mpp = slide.mpp
        if places.in_microns and mpp is None:
            if slide.outlines or slide.path:
                raise UserError(
                    f"{self._files[slide.slide_id]} is in microns, so placing it on {slide.slide_id} needs that "
                    "slide's mpp. Give it in an `mpp` column of the label sheet, or with --cohort.mpp."
                )
            mpp = 1.0  # with nothing to line up with, a pixel may as well be a micron
        scale = 1 / mpp if places.in_microns and mpp else 1
        coords, extent = np.rint(places.coords * scale).astype(np.int64), round(places.extent * scale)
        stride = max(1, round(min(spacing(places.coords) or places.extent, places.extent) * scale))
        size = self._slide_sizes.get(slide.slide_id) or places.slide_size or tuple((coords.max(0) + extent).tolist())
        return Grid(coords, extent, stride, size, mpp)

    def read(self, slide: Slide) -> Bag:
        features, grid = read_features(self._files[slide.slide_id]), self.grid(slide)
        if not features.isfinite().all():
            raise UserError(f"{self._files[slide.slide_id]} holds a feature that is not finite.")
        bag = Bag(features, slides={slide.slide_id: len(features)})
        return replace(bag, coords=torch.from_numpy(grid.coords), stride=grid.stride) if grid else bag

    def thumbnail(self, slide: Slide) -> bytes | None:
        if slide.path is None:
            return None
        with open_slide(slide.path) as reader:
            return jpeg(read_thumbnail(reader, max(1, max(reader.size) / _THUMBNAIL_SIDE))[0])


def _with_fingerprints(slide: Slide, file: Path) -> Slide:
    """Adds the hashes of a feature file. The file must not be empty, since empty ones are all alike."""
    whole, sampled = whole_and_sampled(file)
    tissue = features_fingerprint(some_rows(file))
    return replace(slide, fingerprint=whole, sampled_fingerprint=sampled, tissue_fingerprint=tissue)
