"""Weights & Biases: a group per experiment, a run per fold, and one for the summary."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import uuid4

from datamodules import Task
from datamodules.files import write_bytes
from mil_lightning.evaluation.cases import Cases
from mil_lightning.evaluation.curves import named_curves, precision_recall, roc

_LEVELS = ("slide", "patient", "patch")
_COLUMNS = ("n", "auroc", "prauc", "sensitivity", "specificity")


@dataclass
class Wandb:
    """Without a project, nothing leaves the machine. Without an account, runs are logged offline.

    Args:
        project: Switches logging on.
        entity: The team, if not your default one.
        slides: Also uploads the predictions with their slide ids, and the report with its pictures.
    """

    project: str | None = None
    entity: str | None = None
    slides: bool = False


@dataclass
class Tracker:
    """One W&B run, which starts with the first thing logged."""

    settings: Wandb
    output: Path
    home: Path
    """Where the run's id is kept, so that a resumed fold continues it."""
    group: str
    name: str
    config: dict[str, Any]

    @cached_property
    def run(self) -> Any:
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        import wandb

        if not (id_file := self.home / "wandb_id.txt").exists():
            write_bytes(id_file, uuid4().hex[:12].encode())
        mode: Any = os.environ.get("WANDB_MODE") or ("online" if wandb.login(prompt=False, verify=False) else "offline")
        # The console, the command line and the code may all hold slide ids.
        private = wandb.Settings(console="off", x_disable_meta=True, disable_git=True, save_code=False, silent=True)
        run = wandb.init(
            project=self.settings.project,
            entity=self.settings.entity,
            id=id_file.read_text(),
            resume="allow" if mode == "online" else None,
            group=self.group,
            name=self.name,
            job_type="summary" if self.home == self.output else "fold",
            config=self.config,
            dir=self.output,
            mode=mode,
            settings=private,
            reinit="create_new",
        )
        for prefix in ("train", "val"):
            run.define_metric(f"{prefix}/*", step_metric="epoch")
        return run

    def log_epoch(self, metrics: Mapping[str, Any]) -> None:
        if self.settings.project:
            self.run.log({name: value for name, value in metrics.items() if value is not None})

    def finish_fold(self, cases: Cases, task: Task) -> None:
        from mil_lightning.evaluation.metrics import score

        if self.settings.project:
            self.run.log({"test/slide_auroc": score(cases, task, 0)["auroc"], **_curves(cases, task)})
            self.run.finish()

    def finish_summary(self, results: Any, cases: Cases, task: Task) -> None:
        if not self.settings.project:
            return
        import wandb

        metrics = results.metrics
        logged = {f"test/{level}_auroc": metrics[level]["auroc"] for level in _LEVELS} | _curves(cases, task)
        logged["test/slide_pooled_auroc"] = metrics["slide"]["pooled_auroc"]
        for kind in ("folds", "centers"):
            rows = [
                [name, *(group["slide"].get(column) for column in _COLUMNS), group["patch"]["auroc"]]
                for name, group in metrics[kind].items()
            ]
            logged[kind] = wandb.Table([kind[:-1], *_COLUMNS, "patch_auroc"], rows)
            spread = metrics[f"across_{kind}"].get("auroc", {})
            logged |= {f"test/slide_auroc_{kind}_{name}": value for name, value in spread.items()}
        if self.settings.slides:
            logged["predictions"] = wandb.Table(dataframe=results.predictions)
            logged["report"] = wandb.Html(results.report.read_text(encoding="utf-8"), inject=False)
        self.run.log(logged)
        self.run.finish()


def _curves(cases: Cases, task: Task) -> dict[str, Any]:
    import wandb

    logged = {}
    for key, title, axis, curve in (
        ("test/roc", "ROC", "1 - specificity", roc),
        ("test/pr", "Precision", "recall", precision_recall),
    ):
        if lines := named_curves(curve, cases, task):
            across, up = ([line[part].tolist() for line in lines.values()] for part in (0, 1))
            logged[key] = wandb.plot.line_series(across, up, list(lines), title, axis)
    return logged
