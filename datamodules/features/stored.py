"""Features that frozen encoders make from the slides, kept in a store."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from datamodules.cohorts.cohort import Slide
from datamodules.encoders.encoder import Encoder
from datamodules.encoders.frozen import Job
from datamodules.encoders.function import Compute, PatchFunction
from datamodules.encoders.named import DEFAULT_ENCODER
from datamodules.encoders.precision import asks_full_precision, encoder_dtype
from datamodules.errors import UserError, listing
from datamodules.features.bag import Bag
from datamodules.features.catalog import Catalog
from datamodules.features.extraction import Extraction, default_batch_size
from datamodules.features.source import FeatureSource, Identified, Precision, Skipped
from datamodules.features.store import Entry, Store
from datamodules.slides.fields import Field
from datamodules.slides.reader import plausible_mpp
from datamodules.slides.tiling import Grid, Tiling
from datamodules.threads import granted_cores

NOTABLE_SCALE = 1.25
_USUAL_TISSUE_SHARE = 0.25
_ON_THE_DEFAULT = (
    "This default encoder has seen only everyday photographs. One for pathology usually does better: "
    "--data.encoders midnight is ungated and MIT-licensed, and needs a GPU."
)


def count_decoders(asked: int | None, device: torch.device, ranks: int) -> int:
    """Decoders for each device. On a CPU the encoder needs nearly all cores, and beside a GPU decoding does."""
    if asked is not None:
        return asked
    cores = granted_cores() // ranks
    return cores // 8 if device.type == "cpu" else min(16, max(1, cores - 1))


class StoredFeatures(FeatureSource):
    """Encodes each slide once. Without encoders and extras, it stores only where the patches lie."""

    def __init__(
        self,
        store: Store,
        tiling: Tiling,
        encoders: Sequence[PatchFunction] = (),
        extras: Sequence[PatchFunction] = (),
        precision: Precision = None,
        batch_size: int | None = None,
        workers: int | None = None,
    ) -> None:
        super().__init__(precision)
        self.store, self.tiling, self.encoders, self.extras = store, tiling, encoders, extras
        self.batch_size, self.workers = batch_size, workers
        self.store_folder, self.patch_size = store.root, tiling.patch_size
        self._expected_patches = 0.0

    @property
    def functions(self) -> list[PatchFunction]:
        return [*self.encoders, *self.extras]

    def with_encoders(self, encoders: Sequence[PatchFunction]) -> "StoredFeatures":
        return StoredFeatures(
            self.store, self.tiling, encoders, self.extras, self.precision, self.batch_size, self.workers
        )

    def entry(self, slide: Slide) -> Entry:
        return self.store.entry(slide, self.tiling, asks_full_precision(self.precision), self.functions)

    def _other_grids(self, slide: Slide) -> list[Entry]:
        return self.store.other_grids(slide, self.tiling, self.entry(slide))

    def identify(self, slides: Sequence[Slide]) -> Identified:
        if any(slide.downsample != 1 and self.tiling.mpp for slide in slides):
            raise UserError("A cohort's downsample needs data.tiling.mpp: null.")
        headers, skipped = Catalog(self.store).headers(slides)
        known = [header.describe(slide) for slide in slides if (header := headers.get(slide.slide_id))]
        if self.tiling.mpp is not None and (unscaled := [slide.slide_id for slide in known if slide.mpp is None]):
            stated = {name: headers[name].stated_mpp for name in unscaled}
            causes = (f"{name} ({f'states {mpp:.4g}' if mpp else 'states none'})" for name, mpp in stated.items())
            raise UserError(
                f"Tiling at {self.tiling.mpp} microns per pixel needs each slide's own mpp, and these have no "
                f"plausible one: {listing(causes)}. Give it for all of them with --cohort.mpp, or for each in an "
                "`mpp` column of a label sheet. Or read native pixels with --data.tiling.mpp null."
            )
        unstated = (s for s in slides if s.slide_id in headers and not plausible_mpp(headers[s.slide_id].stated_mpp))
        assumed = [slide.slide_id for slide in unstated if slide.fallback_mpp and not slide.mpp]
        warnings = self._warnings(known, assumed)
        if unplaced := [name for name, header in headers.items() if header.lacks_origin]:
            warnings.append(
                f"These slides must be at hand once more to learn where QuPath counts from: {listing(unplaced)}. Until "
                "then their QuPath outlines are not used, and exports to QuPath may be displaced."
            )
        self._expected_patches = _USUAL_TISSUE_SHARE * sum(slide.pixels / self._extent(slide) ** 2 for slide in known)
        return Identified(known, skipped, warnings)

    def _extent(self, slide: Slide) -> float:
        return self.patch_size * (self.tiling.mpp / slide.mpp if self.tiling.mpp and slide.mpp else slide.downsample)

    def describe(self) -> str:
        scale = f"{self.tiling.mpp} mpp" if self.tiling.mpp else "native size"
        patches = f"Patches of {self.tiling.patch_size} px at {scale}"
        encoders = [each.title + self._describe_field(each) for each in self.encoders]
        return f"{patches}; {' + '.join(encoders)}" if encoders else patches

    def advice(self) -> list[str]:
        return [_ON_THE_DEFAULT] if {each.title for each in self.encoders} == {DEFAULT_ENCODER} else []

    def _describe_field(self, function: PatchFunction) -> str:
        if (field := function.field(self.tiling)) == Field(self.tiling.patch_size):
            return ""
        scale = f" at {field.scale * self.tiling.mpp:.3g} mpp" if self.tiling.mpp else ""
        return f" on {field.size} px{scale} around each patch's centre"

    def settings(self) -> list[dict]:
        return [function.identity("", self.tiling) for function in self.functions]

    def describe_method(self) -> str:
        tiling = self.tiling
        scale = f"{tiling.mpp} µm per pixel" if tiling.mpp else "native resolution"
        rule = "a segmentation network" if tiling.min_stain is None else "a threshold on colour"
        encoders = (e.title + (e.citation and f" ({e.citation})") + self._describe_field(e) for e in self.encoders)
        return (
            f"Tissue was found by {rule} and cut into patches of {tiling.patch_size} px at {scale} "
            f"({tiling.overlap:.0%} overlap, at least {tiling.min_tissue:.0%} tissue), which were encoded by "
            f"{' and '.join(encoders)}."
        )

    def native_mpp(self, slides: Sequence[Slide]) -> float | None:
        scales = [(slide.mpp or 0) * slide.downsample for slide in slides]
        is_one = self.tiling.mpp is None and max(scales) < NOTABLE_SCALE * min(scales)
        return float(np.median(scales)) if is_one else None

    def _warnings(self, slides: Sequence[Slide], with_assumed_mpp: Sequence[str]) -> list[str]:
        warnings = []
        if with_assumed_mpp:
            warnings.append(f"These slides state no plausible mpp, and take cohort.mpp: {listing(with_assumed_mpp)}.")
        if self.tiling.min_stain is None and (by_colour := [s.slide_id for s in slides if self._found_by_colour(s)]):
            warnings.append(
                f"These slides are not at hand, and keep the patches that release 0.1 found: {listing(by_colour)}."
            )
        sides = [field.size * field.scale for field in (each.field(self.tiling) for each in self.encoders)]
        if sides and NOTABLE_SCALE * max(sides) < self.tiling.patch_size:
            warnings.append(
                f"The encoders see only {(max(sides) / self.tiling.patch_size) ** 2:.0%} of each patch. Set "
                f"data.tiling.patch_size to {max(sides):.0f}, or give an encoder `field_size: patch`."
            )
        if self.tiling.mpp is None:
            read_at = [slide.mpp * slide.downsample for slide in slides if slide.mpp]
            low, high = min(read_at, default=1), max(read_at, default=1)
            if high > NOTABLE_SCALE * low:
                warnings.append(
                    f"Slides range from {low:.3g} to {high:.3g} mpp and are read as they are. Set data.tiling.mpp."
                )
        elif coarse := [slide.slide_id for slide in slides if (slide.mpp or 0) > NOTABLE_SCALE * self.tiling.mpp]:
            warnings.append(
                f"These slides are coarser than {self.tiling.mpp} mpp, and are enlarged: {listing(coarse)}."
            )
        return warnings

    def _found_by_colour(self, slide: Slide) -> bool:
        return slide.path is None and (entry := self.entry(slide)).has_grid and entry.patch_size is None

    def at_hand(self, encoder: Encoder) -> Encoder:
        return self.store.at_hand(encoder)

    def encoder_files(self) -> dict[int, Path]:
        listed = enumerate(self.encoders)
        return {number: self.store.encoder_copy(each) for number, each in listed if isinstance(each, Encoder)}

    def unprepared(self, slides: Sequence[Slide]) -> list[Slide]:
        return [slide for slide in slides if not self.entry(slide).serves(self.functions, slide.path is not None)]

    def extraction(self, device: torch.device, ranks: int = 1) -> Extraction:
        dtype = encoder_dtype(device, self.precision)
        side = max((each.field(self.tiling).size for each in self.functions), default=self.tiling.patch_size)
        batch_size = self.batch_size or default_batch_size(device, side)
        threads = max(1, count_decoders(self.workers, device, ranks))
        load = partial(self._load, Job(self._expected_patches, batch_size))
        return Extraction(
            self.tiling, self.functions, load, self.entry, self._other_grids, device, dtype, batch_size, threads
        )

    def _load(self, job: Job, function: PatchFunction, device: torch.device) -> Compute:
        return self.at_hand(function).load(device, job) if isinstance(function, Encoder) else function.load(device)

    def prepare(self, slides: Sequence[Slide], device: torch.device, ranks: int = 1, progress: bool = True) -> Skipped:
        return self.extraction(device, ranks).run(slides, progress)

    def find_patches(self, slides: Sequence[Slide]) -> Skipped:
        only_grids = replace(self.extraction(torch.device("cpu")), functions=[], threads=granted_cores())
        return only_grids.run(slides)

    def grid(self, slide: Slide) -> Grid:
        return self.entry(slide).grid()

    def count_patches(self, slide: Slide) -> int:
        return self.entry(slide).patch_count

    def thumbnail(self, slide: Slide) -> bytes | None:
        entry = self.entry(slide)
        return entry.thumbnail.read_bytes() if entry.has_thumbnail else None

    def thumbnail_folder(self, slide: Slide) -> Path:
        return self.entry(slide).folder

    def files(self, slide: Slide) -> list[Path]:
        entry = self.entry(slide)
        return [entry.coords, *map(entry.file, self.functions)]

    def read(self, slide: Slide) -> Bag:
        entry = self.entry(slide)
        parts = [torch.from_numpy(entry.rows(encoder)) for encoder in self.encoders]
        return self.bag_of(slide, parts[0] if len(parts) == 1 else torch.cat(parts, 1))

    def feature_rows(self, slide: Slide, rows: np.ndarray) -> np.ndarray:
        entry = self.entry(slide)
        return np.hstack([np.load(entry.file(encoder), mmap_mode="r")[rows] for encoder in self.encoders])

    def bag_of(self, slide: Slide, features: torch.Tensor) -> Bag:
        entry = self.entry(slide)
        grid = entry.grid()
        extras = {
            name: torch.from_numpy(column).float()
            for function in self.extras
            for name, column in zip(function.columns, entry.rows(function).T, strict=True)
        }
        return Bag(features, torch.from_numpy(grid.coords), grid.stride, extras, slides={slide.slide_id: len(features)})
