"""Reads run folders of format 1 as they were meant."""

import pydoc
from typing import Any

from datamodules import Task
from datamodules.task import means_negative

FORMAT = 2
"""Of a run folder."""


def is_outdated(config: Any) -> bool:
    """Only a run's own config.yaml has versions. Format 1 did not list itself among them."""
    versions = config.get("versions") if isinstance(config, dict) else None
    return isinstance(versions, dict) and "format" not in versions


def upgraded_config(config: dict[str, Any]) -> dict[str, Any]:
    if not is_outdated(config):
        return config
    return config | {"model": _upgraded_model(config["model"]), "versions": config["versions"] | {"format": FORMAT}}


def _upgraded_model(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    section = {key: _upgraded_model(value) for key, value in section.items()}
    arguments = section.get("init_args", {})
    if _derives_from(section, "mil_lightning.baselines.Pooling") and arguments.get("statistic") == "max":
        arguments["statistic"] = "feature_max"
    if _derives_from(section, "clot_lightning.GuidedMil"):
        arguments["check_guidance"] = False
    return section


def _derives_from(section: dict[str, Any], class_path: str) -> bool:
    found: Any = pydoc.locate(section["class_path"]) if "class_path" in section else None
    return isinstance(found, type) and issubclass(found, pydoc.locate(class_path))  # type: ignore[arg-type]


def task_of_format_1(task: Task) -> Task:
    """Its networks have their classes in the order of the outputs, and took the negative class from the names."""
    negatives = list(filter(means_negative, task.classes))
    negative = {"binary": task.classes[0], "multiclass": negatives[0] if len(negatives) == 1 else None}.get(task.kind)
    return task.with_negative(negative).reordered(task.classes)
