"""`lightning compare`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from datamodules import UserError
from datamodules.files import write_bytes, write_csv
from mil_lightning.evaluation.auroc import interval
from mil_lightning.evaluation.comparison import Method, find_methods, p_value
from mil_lightning.process import command
from mil_lightning.report.charts import Charts
from mil_lightning.report.page import render

Row = dict[str, str | int | float | None]
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


@command()
def compare(runs: Sequence[str | Path], output: str | Path, against: str | Path | None = None) -> list[Row]:
    """Writes one table over finished runs as Markdown, CSV, LaTeX and a page, and returns its rows.

    Args:
        runs: Run folders, or folders that hold them. The seeds of an experiment are one row.
        output: The folder for the files.
        against: The run that each other one is tested against, on the same resamples of patients.
    """
    methods, reference = find_methods(runs), None
    if against is not None:
        if len(found := find_methods([against])) != 1:
            raise UserError(f"--against must name one experiment, and {against} holds {len(found)}.")
        reference = next((method for method in methods if method.folder == found[0].folder), found[0])
        methods = [reference, *(method for method in methods if method is not reference)]
    if not methods:
        raise UserError("None of these runs has an AUROC.")
    common = os.path.commonpath([method.folder.parent for method in methods])
    rows = [_row(method.folder.relative_to(common).as_posix(), method, reference) for method in methods]
    table = [list(_as_text(rows[0])), *(list(_as_text(row).values()) for row in rows)]
    folder = Path(output).expanduser()
    write_csv(folder / "comparison.csv", list(rows[0]), [list(row.values()) for row in rows])
    write_bytes(folder / "comparison.md", _markdown(table).encode())
    write_bytes(folder / "comparison.tex", _latex(table).encode())
    charts = Charts()
    charts.intervals([(row["run"], row["slide_auroc"], row["slide_low"], row["slide_high"]) for row in rows])
    shared = all(method.test_set == methods[0].test_set for method in methods)
    render("comparison.html", folder / "comparison.html", charts, title="Comparison", table=table, shared=shared)
    print(f"{_markdown(table)}\nComparison: {(folder / 'comparison.html').absolute()}")
    return rows


def _row(name: str, method: Method, reference: Method | None) -> Row:
    row: Row = {"run": name, "seeds": len(method.runs), "slides": len(method.test_set)}
    for level in ("slide", "patient", "patch"):
        values = method.values(level)
        row[f"{level}_auroc"] = float(np.mean(values)) if values else None
        row[f"{level}_sd"] = float(np.std(values, ddof=1)) if len(values) > 1 else None
    row["slide_low"], row["slide_high"] = interval(method.resampled) or (None, None)
    if reference is not None:
        row |= dict.fromkeys(("difference", "difference_low", "difference_high", "p"))
        if method is not reference and (bounds := interval(differences := method.minus(reference))):
            row["difference"] = float(np.mean(method.values("slide")) - np.mean(reference.values("slide")))
            row["difference_low"], row["difference_high"], row["p"] = *bounds, p_value(differences)
    return row


def _as_text(row: Row) -> dict[str, str]:
    def mean(level: str) -> str:
        value, deviation = row[f"{level}_auroc"], row[f"{level}_sd"]
        return "n/a" if value is None else f"{value:.3f}" + ("" if deviation is None else f" ± {deviation:.3f}")

    def bounds(name: str, sign: str = "") -> str:
        low, high = row[f"{name}_low"], row[f"{name}_high"]
        return "n/a" if low is None else f"{low:{sign}.3f} to {high:{sign}.3f}"

    text = {"Run": str(row["run"]), "Seeds": str(row["seeds"]), "Slides": str(row["slides"])}
    text |= {"Slide AUROC": mean("slide"), "95% interval": bounds("slide"), "Patch AUROC": mean("patch")}
    if "p" in row:
        tested = row["p"] is not None
        text["Difference"] = f"{row['difference']:+.3f} ({bounds('difference', '+')})" if tested else ""
        text["p"] = f"{row['p']:.3f}" if tested else ""
    return text


def _markdown(table: list[list[str]]) -> str:
    # An underscore inside a word is no markup.
    markup = re.compile(r"[\\|*`<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])")
    lines = [f"| {' | '.join(markup.sub(lambda found: chr(92) + found[0], cell) for cell in row)} |" for row in table]
    return "\n".join([lines[0], "|" + "---|" * len(table[0]), *lines[1:], ""])


def _latex(table: list[list[str]]) -> str:
    head, *body = (" & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in table)
    opening = r"\begin{tabular}{l" + "r" * (len(table[0]) - 1) + "}"
    return "\n".join([opening, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""])
