"""A cohort described by a label sheet."""

import re
from dataclasses import dataclass, fields
from pathlib import Path

from datamodules.cohorts.cohort import Cohort, Roster, Slide, first_named, unify
from datamodules.cohorts.folders import FileIndex, as_folders, strip_suffix
from datamodules.cohorts.sheet import Row, Sheet, column_key, read_sheet
from datamodules.cohorts.spelling import likely_typos
from datamodules.errors import UserError, listing
from datamodules.slides.outlines import OUTLINE_SUFFIXES, Outlines
from datamodules.slides.reader import SLIDE_SUFFIXES, given_mpp

MAX_CLASSES = 100
_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
_SPLITS = {"": None, "train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")
_PATIENT_COLUMNS = re.compile(r"(patient|case|subject)(id|no|nr|number|code|name)?[.#]?|mrn")


@dataclass
class Columns:
    """The sheet's name for each column."""

    slide_id: str = "slide_id"
    label: str = "label"
    patient_id: str = "patient_id"
    center: str = "center"
    split: str = "split"
    mpp: str = "mpp"


class Table(Cohort):
    """Slides in a folder, with a sheet that has a row for each.

    Args:
        root: Holds `labels.csv` (or `.tsv`, `.xlsx`), `slides/` and optionally `annotations/`.
        labels: The sheet, if it is elsewhere.
        slides: The folder or folders of slides, if they are elsewhere.
        annotations: The folder or folders of outlines, if they are elsewhere.
        outline_groups: The class of each outline group whose name does not say it, or `null` to pass it over.
        tissue: A folder of outlines that replace tissue detection for their slides. Left out: `tissue/` in `root`.
        columns: The sheet's own column names.
        positive: The class of two that is reported as positive. It does not change the model.
        negative: The class whose slides hold nothing of the others, or `none`. Left out, the training slides decide.
        classes: Every class there is. Needed only to confirm names that look like each other's typos.
        mpp: Microns per pixel of the slides for which neither the sheet nor the file has a plausible value.
        center: The center of the slides for which the sheet names none.
        downsample: Shrinks these slides by this factor when the tiling reads native pixels (`mpp: null`), to match the
            other cohorts of a union.
    """

    needs_labels = True

    def __init__(
        self,
        root: str = ".",
        labels: str | None = None,
        slides: str | list[str] | None = None,
        annotations: str | list[str] | None = None,
        outline_groups: dict[str, str | None] | None = None,
        tissue: str | None = None,
        columns: Columns | None = None,
        positive: str | int | None = None,
        classes: list[str | int] | None = None,
        mpp: float | None = None,
        center: str | int = "",
        downsample: float = 1.0,
        negative: str | int | None = None,
    ) -> None:
        self.root = Path(root).expanduser()
        self.labels = labels
        self.slide_folders = as_folders(slides, self.root / "slides")
        self.outline_folders = as_folders(annotations, self.root / "annotations")
        self.tissue_folders = as_folders(tissue, self.root / "tissue")
        self._named_folders = (*(self.outline_folders if annotations else ()), *(self.tissue_folders if tissue else ()))
        self.outline_groups = tuple((group.casefold(), name) for group, name in (outline_groups or {}).items())
        self.columns = columns or Columns()
        self.positive, self.negative = first_named(positive), first_named(negative)
        self.classes = None if classes is None else {str(name).casefold() for name in classes}
        self.mpp = given_mpp(mpp)
        self.center, self.downsample = str(center), float(downsample)

    def read(self) -> Roster:
        path = self._sheet_path()
        renamed = [name for column in fields(Columns) if (name := getattr(self.columns, column.name)) != column.name]
        required = [self.columns.slide_id, *[self.columns.label] * self.needs_labels, *renamed]
        sheet = read_sheet(path, list(dict.fromkeys(required)))
        if absent := [folder for folder in self._named_folders if not folder.is_dir()]:
            raise UserError(f"There is no folder of outlines at {listing(absent)}.")
        files = FileIndex(self.slide_folders, SLIDE_SUFFIXES)
        outlines = [FileIndex(folders, OUTLINE_SUFFIXES) for folders in (self.outline_folders, self.tissue_folders)]
        patient_column = self._patient_column(sheet)
        slides: dict[str, Slide] = {}
        listed = unify([self._slide(row, patient_column, files, outlines) for row in sheet.rows])
        for row, slide in zip(sheet.rows, listed, strict=True):
            if slides.setdefault(slide.slide_id, slide) != slide:
                raise UserError(f"{row.place}: {slide.slide_id} is listed before, with other values. Keep one row.")
        if not slides:
            raise UserError(f"{path} lists no slides.")
        self._check_classes(path, {name for slide in listed for name in slide.labels})
        notes = (
            []
            if sheet.has(self.columns.label)
            else [f"{path} has no label column, so nothing is scored. --cohort.columns.label names one."]
        )
        if patient_column is None:
            used = {column_key(name) for name in vars(self.columns).values()}
            unused = listing(name for name in sheet.columns if column_key(name) not in used)
            notes.append(
                f"{path} has no patient_id column, so each slide counts as its own patient."
                + (f" Unused columns: {unused}. Name one with cohort.columns.patient_id." if unused else "")
            )
        if unlisted := sorted({files.id_of(file) for file in files.all()} - set(slides)):
            notes.append(f"Slides without a row in {path} are left out: {listing(unlisted)}.")
        return Roster(list(slides.values()), notes)

    def _sheet_path(self) -> Path:
        if self.labels is not None:
            return Path(self.labels).expanduser()
        found = sorted(path for path in self.root.glob("*") if re.fullmatch(r"labels\.(csv|tsv|xlsx)", path.name, re.I))
        if len(found) > 1:
            raise UserError(f"There are several label sheets: {listing(found)}. Name one with cohort.labels.")
        return found[0] if found else self.root / "labels.csv"

    def _patient_column(self, sheet: Sheet) -> str | None:
        """Ignoring a column called `patient` or `case_id` would put patients on both sides of a split."""
        if sheet.has(self.columns.patient_id):
            return self.columns.patient_id
        likely = [name for name in sheet.columns if _PATIENT_COLUMNS.fullmatch(column_key(name))]
        return min(likely, key=lambda name: column_key(name).startswith("case"), default=None)

    def _slide(self, row: Row, patient_column: str | None, files: FileIndex, outlines: list[FileIndex]) -> Slide:
        name = re.split(r"[/\\]", row[self.columns.slide_id])[-1]
        if not name:
            raise UserError(f"{row.place} has no {self.columns.slide_id}.")
        path = files.find(name)
        slide_id = files.id_of(path) if path else strip_suffix(name, SLIDE_SUFFIXES)
        labels = _parse_labels(row[self.columns.label], row.place)
        if labels and patient_column and row[patient_column].casefold() in _BLANKS:
            raise UserError(f"{row.place} has no {patient_column}. Without it, a patient could be trained and tested.")
        if (split := row[self.columns.split].casefold()) not in _SPLITS:
            raise UserError(f"{row.place}: the split is {row[self.columns.split]!r}, not train, val or test.")
        (outline, tissue), mpp = (index.find(slide_id) for index in outlines), row[self.columns.mpp]
        return Slide(
            slide_id,
            patient_id=(patient_column and row[patient_column]) or slide_id,
            labels=labels,
            center=row[self.columns.center] or self.center,
            split=_SPLITS[split],
            path=path,
            folders=self.slide_folders,
            mpp=None if mpp.casefold() in _BLANKS else given_mpp(mpp, row.place),
            fallback_mpp=self.mpp,
            downsample=self.downsample,
            outlines=Outlines(outline, groups=self.outline_groups) if outline else None,
            tissue=tissue,
        )

    def _check_classes(self, path: Path, names: set[str]) -> None:
        if self.classes is not None:
            if strangers := sorted(name for name in names if name.casefold() not in self.classes):
                raise UserError(f"{path} has labels that cohort.classes does not list: {listing(strangers)}.")
        elif len(names) > MAX_CLASSES or (len(names) > 20 and all(name.isdigit() for name in names)):
            raise UserError(
                f"{path}: the column {self.columns.label} has {len(names)} different values, so it looks continuous. "
                "Bin it into classes, or confirm them with cohort.classes."
            )
        elif typos := likely_typos(names):
            raise UserError(
                f"{path} has class names that look like one class: {listing(f'{a} / {b}' for a, b in typos)}. "
                "Correct them, or confirm them with cohort.classes."
            )


def _parse_labels(text: str, place: str) -> tuple[str, ...]:
    if text.casefold() in _BLANKS:
        return ()
    if whole := re.fullmatch(r"([+-]?\d+)[.,]0+", text):
        return (whole[1],)
    if re.fullmatch(r"[+-]?\d*[.,]\d+([eE][+-]?\d+)?", text):
        raise UserError(f"{place}: the label {text} is continuous, and only classes can be learned. Bin the values.")
    return tuple(name.strip() for name in text.split("|") if name.strip())
