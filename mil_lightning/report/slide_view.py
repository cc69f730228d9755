"""What a page needs to draw one slide, as plain values. The report holds them, and the viewer serves them."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from datamodules import Task
from datamodules.slides.tiling import Grid
from mil_lightning.report.colours import COLOURS, TISSUE_PINK, ColourScale, Ranges
from mil_lightning.report.heatmaps import Heatmap, Raster
from mil_lightning.runs.prediction_table import as_cases, label_texts
from mil_lightning.runs.slide_index import SlideRecord

if TYPE_CHECKING:
    import pandas

_THRESHOLD_STEPS = 20
Spots = Callable[[Heatmap], list[int]]


def slide_view(
    record: SlideRecord, grid: Grid, heatmaps: Sequence[Heatmap], ranges: Ranges, spots: Spots
) -> dict[str, Any]:
    """`spots` picks the patches of a heatmap that the page offers."""
    raster = Raster.of(grid)
    return {
        "size": record.size or grid.slide_size,
        "mpp": record.mpp,
        "extent": grid.extent,
        "outlines": record.outlines,
        "raster": vars(raster) | {"cells": _packed(raster.cells @ (1, raster.width), "<u4")},
        "maps": [_map(heatmap, grid, ColourScale.fit(heatmap, ranges), spots(heatmap)) for heatmap in heatmaps],
    }


def _map(heatmap: Heatmap, grid: Grid, scale: ColourScale, spots: list[int]) -> dict[str, Any]:
    return {
        "title": heatmap.title,
        "kind": heatmap.kind,
        "values": _packed(heatmap.values, "<f4"),
        "levels": _packed(scale.levels(heatmap.values), "u1"),
        "ticks": scale.ticks(),
        "hidden": [scale.hidden(step / _THRESHOLD_STEPS) for step in range(_THRESHOLD_STEPS + 1)],
        "spots": [{"patch": patch, "at": grid.coords[patch].tolist()} for patch in spots],
    }


def _packed(values: np.ndarray, dtype: str) -> str:
    return b64encode(values.astype(dtype).tobytes()).decode()


def page_data(tables: Sequence[tuple[str, "pandas.DataFrame", Task]]) -> dict[str, Any]:
    """What a page knows before it loads any slide. It takes each run's title, predictions and task."""
    runs = [
        {"title": title, "predictionTitle": task.prediction_title, "rows": _rows(table, task)}
        for title, table, task in tables
    ]
    colours = {kind: _packed(table, "u1") for kind, table in COLOURS.items()}
    return {"runs": runs, "colours": colours, "tissuePink": TISSUE_PINK}


def _rows(table: "pandas.DataFrame", task: Task) -> list[dict[str, Any]]:
    """Makes the rows of the slide list: wrong calls first, and among them the most confident."""
    if table.empty:
        return []
    cases, labels = as_cases(table, task), label_texts(table)
    mistakes = task.mistakes(cases.predictions, cases.thresholds, cases.truth)
    errors, is_repeat = task.errors(cases.predictions, cases.truth), table.slide_id.duplicated().tolist()
    has_calls = "call" in task.text_columns and "call" in table
    rows: list[dict[str, Any]] = []
    for number, row in enumerate(table.to_dict("records")):
        is_scored, disagreement = labels[number] and not row.get("in_training"), row.get("disagreement", np.nan)
        rows.append(
            {
                "number": number,
                "key": f"{row['slide_id']} in fold {row['fold']}" if is_repeat[number] else row["slide_id"],
                "slide": row["slide_id"],
                "patient": row["patient_id"],
                "center": row["center"],
                "fold": row["fold"],
                "label": labels[number],
                "call": row["call"] if has_calls else "",
                "prediction": task.shown_prediction(cases.predictions[number]),
                "threshold": "; ".join(f"{row[name]:.3f}" for name in task.threshold_columns if name in row),
                "error": float(errors[number]) if is_scored and np.isfinite(errors[number]) else None,
                "mistake": mistakes[number] if is_scored and has_calls else "",
                "disagreement": disagreement if isinstance(disagreement, float) and disagreement >= 0 else None,
            }
        )
    return sorted(rows, key=lambda row: (not row["mistake"], -(row["error"] or 0), -row["prediction"]))
