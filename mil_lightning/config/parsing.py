"""Reads an experiment's settings. The classes named in it document and check their own options."""

import json
import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import (
    ArgumentError,
    ArgumentParser,
    Namespace,
    get_loader,
    set_dumper,
    set_loader,
    set_parsing_settings,
)
from jsonargparse.typing import path_type
from lightning import Trainer

from datamodules import Cohort, Split, UserError
from datamodules.declared import check_value
from datamodules.ranges import Count, CountOrZero, Few, NotNegative, Positive, Seed
from datamodules.slide_data import SlideData
from mil_lightning.config.cluster import Cluster
from mil_lightning.config.experiment_files import included, locate
from mil_lightning.config.search import Search
from mil_lightning.config.unknown_keys import describe_unknown_key
from mil_lightning.config.wandb import Wandb
from mil_lightning.evaluation.metrics import Evaluation
from mil_lightning.models.model import Model

_TRAINER_DEFAULTS = {
    "max_epochs": 20,
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "use_distributed_sampler": False,
}
_WHOLE_EVALUATION = {
    "limit_val_batches": "1.0",
    "limit_predict_batches": "1.0",
    "overfit_batches": "0.0",
}
_SECTIONS = {
    "seed_everything": Seed | list[Seed],
    "cohort": Cohort,
    "split": Split,
    "data": SlideData,
    "model": Model,
    "evaluation": Evaluation,
    "search": Search | None,
    "qupath": bool,
    "wandb": Wandb,
    "cluster": Cluster | None,
    "side_by_side": Count | None,
    "trainer": Trainer,
}
_LIBRARY_HINTS = {
    "optimizer.lr": Positive,
    "optimizer.weight_decay": NotNegative,
    "optimizer.eps": NotNegative,
    "trainer.max_epochs": Count,
    "trainer.num_nodes": Few,
    "trainer.accumulate_grad_batches": Few,
    "trainer.check_val_every_n_epoch": Count | None,
    "trainer.limit_train_batches": Positive | None,
    "trainer.gradient_clip_val": NotNegative | None,
    "trainer.log_every_n_steps": CountOrZero | None,
}
_LOADER = "yaml_with_shipped_parts"
_FROM_OTHER_SECTIONS = {"cohort", "split", "fold", "seed", "precision"}


@cache
def parser() -> ArgumentParser:
    set_parsing_settings(config_include_enabled=True)
    set_loader(_LOADER, _load, (yaml.YAMLError,))
    set_dumper(_LOADER, partial(yaml.safe_dump, sort_keys=False, allow_unicode=True))
    parser = ArgumentParser(prog="lightning run EXPERIMENT", exit_on_error=False, parser_mode=_LOADER)
    parser.add_argument("--config", action="config", help="A further file of settings.")
    parser.add_argument("--seed_everything", type=int | list[int], default=0, help="Several write OUTPUT/seed_<n>.")
    parser.add_argument(
        "--output", type=str | None, default=None, help="The run folder. Left out: runs/<experiment name>."
    )
    parser.add_subclass_arguments(Cohort, "cohort", required=True)
    parser.add_argument("--split", type=Split, default=Split())
    parser.add_subclass_arguments(SlideData, "data", required=True, skip=_FROM_OTHER_SECTIONS)
    parser.add_subclass_arguments(Model, "model", required=True)
    parser.add_argument("--evaluation", type=Evaluation, default=Evaluation())
    parser.add_argument("--search", type=Search | None, default=None)
    parser.add_argument("--grid", type=dict | None, default=None, help="Dotted keys, each with a list of values.")
    parser.add_argument("--qupath", type=bool, default=False, help="Also writes the heatmaps as GeoJSON.")
    parser.add_argument("--wandb", type=Wandb, default=Wandb())
    parser.add_argument("--cluster", type=Cluster | None, default=None)
    parser.add_argument(
        "--side_by_side", type=int | None, default=None, help="The most models that train at once on stored features."
    )
    parser.add_class_arguments(Trainer, "trainer", instantiate=False)
    parser.set_defaults({f"trainer.{name}": value for name, value in _TRAINER_DEFAULTS.items()})
    parser.add_argument(
        "--versions", type=dict[str, str | int] | None, default=None, help="Written into a run's config.yaml."
    )
    return parser


def _load(text: str) -> Any:
    """The parser's own reading of YAML, in which `__include__` may also name a shipped part."""
    return _with_parts_found(get_loader("yaml")(text))


def _with_parts_found(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_parts_found, value))
    if not isinstance(value, dict):
        return value
    found = {key: _with_parts_found(inner) for key, inner in value.items() if key != "grid"}
    if isinstance(names := found.get("__include__"), str | list):
        folder = Path(path_type("d")(".").absolute)  # the parser's paths start from the file that it is reading
        found["__include__"] = [str(included(str(n), folder)) for n in ([names] if isinstance(names, str) else names)]
    return found


def parse(name: str, config: str, arguments: Sequence[str], trained: bool = False) -> Namespace:
    """Parses and checks an experiment. `config` is a file's path, or its text.

    A model that is already `trained` may have settings out of range.
    """
    apart = ("--config=", "--data.encoders=")
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith(apart) else [word])]
    words = [_mended(word, before) for before, word in zip(["", *words], words, strict=False)]
    try:
        settings = parser().parse_args([f"--config={config}", *words])
    except ArgumentError as error:
        unknown = describe_unknown_key(error, words, list(parser().get_defaults().keys()))
        raise UserError(f"{name}: {unknown or error}") from error
    settings.pop("config")
    settings.grid = None  # `load_experiments` has spread it into experiments
    try:
        _check_ranges(settings, trained)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    if partial := [
        key for key, whole in _WHOLE_EVALUATION.items() if repr(settings.trainer[key]) not in ("None", whole)
    ]:
        raise UserError(
            f"{name}: trainer.{partial[0]} would leave slides without a prediction. For a quick try, use "
            "--trainer.fast_dev_run true."
        )
    return settings


def _check_ranges(settings: Namespace, trained: bool) -> None:
    sections = settings.as_dict()
    if sections["seed_everything"] == []:
        raise UserError("seed_everything lists no seed.")
    sections["trainer"] = {"class_path": "lightning.Trainer", "init_args": sections["trainer"]}
    for key, hint in _SECTIONS.items():
        if not (trained and key == "model"):
            check_value(key, sections[key], hint, _LIBRARY_HINTS)


def _mended(word: str, before: str) -> str:
    if before == "--config":
        return str(locate(word))
    if before == "--data.encoders" and not word.startswith("[") and word != "null":
        return json.dumps([word])
    # Naming another class would otherwise reset the file's tiling and encoders without a word.
    return re.sub(r"^--data(\.class_path)?(?==|$)", "--data:keep", word)
