"""The record of a slide, and what every cohort offers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from datamodules.cohorts.spelling import one_spelling
from datamodules.errors import UserError, listing
from datamodules.files import file_digest
from datamodules.slides.label_mask import LabelMask
from datamodules.slides.outlines import Outlines
from datamodules.slides.reader import plausible_mpp
from datamodules.task import Task


@dataclass(frozen=True)
class Slide:
    slide_id: str
    patient_id: str
    labels: tuple[str, ...] = ()
    center: str = ""
    split: str | None = None
    group: str = ""
    """Slides of one group stay on one side of a split, as those of one patient do."""
    path: Path | None = None
    """None if the file is not at hand."""
    folders: tuple[Path, ...] = ()
    """Where the file was looked for."""
    mpp: float | None = None
    """From the sheet, where it overrides the file's; once the header is read, the value in force."""
    fallback_mpp: float | None = None
    downsample: float = 1.0
    """Level-0 pixels per patch pixel, where the tiling reads native pixels."""
    outlines: Outlines | LabelMask | None = None
    tissue: Path | None = None
    """Outlines that replace tissue detection."""
    fingerprint: str = ""
    scanner: str = ""
    pixels: int = 0

    @cached_property
    def geometry(self) -> list[Any]:
        """What decides where patches lie, beside the file and the tiling."""
        return [self.mpp, self.downsample, self.tissue and file_digest(self.tissue)]

    def with_header(self, stated_mpp: float | None, **facts: Any) -> "Slide":
        return replace(self, mpp=self.mpp or plausible_mpp(stated_mpp) or self.fallback_mpp, **facts)

    @property
    def label(self) -> str:
        return "|".join(self.labels)


@dataclass
class Roster:
    """A cohort's slides, and what its user should hear before any work starts."""

    slides: list[Slide]
    notes: list[str] = field(default_factory=list)


class Cohort(ABC):
    """A source of labelled slides. Subclasses read one layout each."""

    positive: str | None = None
    negative: str | None = None
    multilabel: bool = False

    @abstractmethod
    def read(self) -> Roster:
        """Lists the slides without opening them."""

    def task(self, slides: list[Slide]) -> Task:
        return Task.from_labels((slide.labels for slide in slides), self.positive, self.multilabel, self.negative)


def first_named(*names: str | int | None) -> str | None:
    """As text, since YAML reads a class called 1 as a number."""
    return next((str(name) for name in names if name is not None), None)


def patients_named(slides: Iterable[Slide]) -> bool:
    """Where no patient is named, each slide's id stands in."""
    return any(slide.patient_id != slide.slide_id for slide in slides)


def count_note(dataset: str, found: int, published: int) -> list[str]:
    return [f"{dataset} has {published:,} labelled slides, and this copy lists {found:,}."] * (found != published)


def unify(slides: list[Slide]) -> list[Slide]:
    """Gives each class, patient and center one spelling, whatever letter case its rows use."""
    label = one_spelling(name for slide in slides for name in slide.labels)
    patient = one_spelling(slide.patient_id for slide in slides)
    center = one_spelling(slide.center for slide in slides)
    return [
        replace(
            slide,
            labels=tuple(sorted({label[name] for name in slide.labels})),
            patient_id=patient[slide.patient_id],
            center=center[slide.center],
        )
        for slide in slides
    ]


class Union(Cohort):
    """Several cohorts as one. The same patient id in two of them counts as one patient.

    Args:
        cohorts: The parts.
        positive: The class of two that is reported as positive. Left out, it is the first that a part names.
        negative: The class whose slides hold nothing of the others, or `none`. Left out, it is the first that a part
            names, or else the training slides decide.
    """

    def __init__(
        self, cohorts: list[Cohort], positive: str | int | None = None, negative: str | int | None = None
    ) -> None:
        self.cohorts = cohorts
        self.positive = first_named(positive, *(cohort.positive for cohort in cohorts))
        self.negative = first_named(negative, *(cohort.negative for cohort in cohorts))
        self.multilabel = any(cohort.multilabel for cohort in cohorts)

    def read(self) -> Roster:
        rosters = [cohort.read() for cohort in self.cohorts]
        slides = [slide for roster in rosters for slide in roster.slides]
        if repeated := [name for name, count in Counter(s.slide_id.casefold() for s in slides).items() if count > 1]:
            raise UserError(f"These slide ids are in more than one cohort of the union: {listing(repeated)}.")
        return Roster(unify(slides), [note for roster in rosters for note in roster.notes])
