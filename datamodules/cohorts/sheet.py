"""Reads a CSV, TSV or xlsx sheet as text, so that `007` and `2e3749` stay what they are."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize
from zipfile import BadZipFile

from datamodules.errors import UserError, listing

MAX_SHEET_BYTES = 100_000_000
_ROWS_ABOVE_HEADER = 50
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\u00ad\u200b\u2060\ufeff]")


def column_key(name: str) -> str:
    """`Slide ID`, `slideId` and `slide_id` are one column."""
    return re.sub(r"[\s_-]+", "", name).casefold()


@dataclass
class Row:
    place: str
    """The file and row number, for messages."""
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column_key(column), "")


@dataclass
class Sheet:
    columns: list[str]
    rows: list[Row]

    def has(self, column: str) -> bool:
        return column_key(column) in map(column_key, self.columns)


def read_sheet(path: Path, required: Sequence[str]) -> Sheet:
    """The rows under the first line that names all required columns."""
    wanted = {column_key(name) for name in required}
    widest: list[str] = []
    for lines in _readings(path):
        for number, header in enumerate(lines[:_ROWS_ABOVE_HEADER]):
            if wanted <= {column_key(cell) for cell in header}:
                return _sheet_under(path, lines, number)
            widest = max(widest, [cell for cell in header if cell], key=len)
    raise UserError(
        f"{path} needs the columns {listing(required)}, and has: {listing(widest, 20) or 'none'}. "
        "Rename them, or map them with cohort.columns."
    )


def read_table_cells(path: Path) -> list[list[str]]:
    """All rows, for a file without a known header."""
    return max(_readings(path), key=lambda lines: sum(map(len, lines)))


def _sheet_under(path: Path, lines: list[list[str]], header_index: int) -> Sheet:
    header = lines[header_index]
    keys = [column_key(cell) for cell in header]
    if repeated := {cell for cell, key in zip(header, keys, strict=True) if key and keys.count(key) > 1}:
        raise UserError(f"{path} has more than one column named {listing(sorted(repeated))}.")
    rows = []
    for number, line in enumerate(lines[header_index + 1 :], header_index + 2):
        if any(line[len(header) :]):
            raise UserError(f"{path}, row {number} has more cells than the header. Quote cells that hold a separator.")
        if any(line) and line != header:
            rows.append(Row(f"{path}, row {number}", dict(zip(keys, line, strict=False))))
    return Sheet([cell for cell in header if cell], rows)


def _readings(path: Path) -> Iterator[list[list[str]]]:
    """The file as a table, once for each worksheet or each separator that it may use."""
    if not path.is_file():
        raise UserError(f"There is no label sheet at {path}. Set cohort.root or cohort.labels.")
    if path.stat().st_size > MAX_SHEET_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_SHEET_BYTES // 10**6} MB for a sheet.")
    try:
        if path.suffix.lower() == ".xlsx":
            import openpyxl

            for worksheet in openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True):
                yield [[_clean(cell) for cell in line] for line in worksheet.iter_rows(values_only=True)]
        else:
            text = path.read_text(encoding="utf-8-sig")
            for separator in ",;\t|":
                lines = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
                yield [[_clean(cell) for cell in line] for line in lines]
    except (UnicodeDecodeError, csv.Error, BadZipFile) as error:
        raise UserError(f"{path} cannot be read ({error}). Save it as xlsx, or as CSV in UTF-8.") from error


def _clean(cell: object) -> str:
    """Without what a reader cannot see: stray spaces, control characters and other encodings of one accent."""
    return "" if cell is None else " ".join(_INVISIBLE.sub("", normalize("NFC", str(cell))).split())
