"""An experiment file, parsed: the classes named in it document and check their own options."""

import difflib
import json
import pydoc
import re
import site
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace, set_parsing_settings
from lightning import Trainer

from datamodules import BagData, Cohort, Split, UserError
from datamodules.errors import listing
from mil_lightning.cluster import Cluster
from mil_lightning.evaluation.metrics import Evaluation
from mil_lightning.module import Mil
from mil_lightning.pretrainer import Pretrainer
from mil_lightning.tracking import Tracker, Wandb

Names = str | Path | Sequence[str | Path]
SHIPPED = Path(__file__).resolve().parent.parent / "experiments"
_PACKAGES = ("datamodules", "mil_lightning", "vino_lightning", "clot_lightning")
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
    "fast_dev_run": "False",
    "overfit_batches": "0.0",
}
# These change where and how fast a run works, not what it learns. The cohort is compared by content instead.
_INCIDENTAL = {"output", "cohort", "versions", "evaluation", "wandb", "qupath", "store", "workers", "cache_gb"}
_INCIDENTAL |= {"accelerator", "enable_progress_bar", "logger", "log_every_n_steps", "profiler", "pixel_cache_gb"}
_INCIDENTAL |= {"cluster"}


@cache
def parser() -> ArgumentParser:
    set_parsing_settings(config_include_enabled=True)
    parser = ArgumentParser(prog="lightning run EXPERIMENT", exit_on_error=False, parser_mode="yaml")
    parser.add_argument("--config", action="config", help="A further file of settings.")
    parser.add_argument("--seed_everything", type=int | list[int], default=0, help="Several write OUTPUT/seed_<n>.")
    parser.add_argument("--output", type=str | None, help="The run folder. Left out: runs/<experiment name>.")
    parser.add_subclass_arguments(Cohort, "cohort", required=True)
    parser.add_argument("--split", type=Split, default=Split())
    parser.add_subclass_arguments(BagData, "data", required=True)
    parser.add_subclass_arguments((Mil, Pretrainer), "model", required=True)
    parser.add_argument("--evaluation", type=Evaluation, default=Evaluation())
    parser.add_argument("--qupath", type=bool, default=False, help="Also writes the heatmaps as GeoJSON.")
    parser.add_argument("--wandb", type=Wandb, default=Wandb())
    parser.add_argument("--cluster", type=Cluster | None)
    parser.add_class_arguments(Trainer, "trainer", instantiate=False)
    parser.set_defaults({f"trainer.{name}": value for name, value in _TRAINER_DEFAULTS.items()})
    parser.add_argument("--versions", type=dict[str, str | int] | None, help="Written into a run's config.yaml.")
    return parser


def locate(name: str | Path) -> Path:
    """A file, or else the shipped experiment of that name."""
    for path in (
        Path(name).expanduser(),
        Path(f"{name}.yaml"),
        SHIPPED / f"{name}.yaml",
        SHIPPED / name,
        SHIPPED.parent / name,
    ):
        if path.is_file():
            return path
    close = difflib.get_close_matches(str(name), list(shipped()), 5, 0.3)
    raise UserError(f"{name} is neither a file nor a shipped experiment. Close names: {listing(close or ['demo'])}.")


def shipped() -> dict[str, Path]:
    """Files and folders whose name starts with an underscore are parts that others include."""
    paths = sorted(path for path in SHIPPED.rglob("[!_]*.yaml") if not path.parent.name.startswith("_"))
    return {path.relative_to(SHIPPED).with_suffix("").as_posix(): path for path in paths}


def as_arguments(overrides: Mapping[str, Any] | None) -> list[str]:
    return [
        f"--{key}={value if isinstance(value, str | Path) else json.dumps(value, default=str)}"
        for key, value in (overrides or {}).items()
    ]


def load_experiments(names: Names, overrides: Mapping[str, Any] | None, arguments: Sequence[str]) -> list["Experiment"]:
    """Several experiments that are given one output each get a folder in it."""
    arguments = [*arguments, *as_arguments(overrides)]
    names = [names] if isinstance(names, str | Path) else names
    paths = dict.fromkeys(path.resolve() for name in names for path in _members(locate(name)))
    experiments = [Experiment.load(path, arguments) for path in paths]
    outputs = Counter(experiment.output for experiment in experiments)
    for experiment in experiments:
        if outputs[experiment.output] > 1:
            experiment.settings.output = str(experiment.output / experiment.name)
    return experiments


def _members(path: Path) -> list[Path]:
    """A file that holds nothing but `experiments: [...]` stands for the files that it lists."""
    if not re.search(rb"^experiments:", content := path.read_bytes(), re.MULTILINE):
        return [path]
    try:
        listed = yaml.safe_load(content)
    except yaml.YAMLError as error:
        raise UserError(f"{path}: {error}") from error
    if len(listed) > 1 or not isinstance(listed["experiments"], list):
        raise UserError(f"{path} must hold a list under `experiments`, and nothing else.")
    return [member for name in listed["experiments"] for member in _members(locate(path.parent / f"{name}"))]


@dataclass
class Experiment:
    name: str
    settings: Namespace

    @classmethod
    def load(cls, name: str | Path, arguments: Sequence[str] = ()) -> "Experiment":
        path = locate(name).absolute()
        settings = cls.parse(str(name), str(path), arguments).settings
        title = path.relative_to(SHIPPED).with_suffix("").as_posix() if path.is_relative_to(SHIPPED) else path.stem
        settings.output = settings.output or f"runs/{title}"
        return cls(title, settings)

    @classmethod
    def parse(cls, name: str, config: str, arguments: Sequence[str]) -> "Experiment":
        """`config` is a file's path, or its text."""
        # Naming another class would otherwise reset the file's tiling and encoders without a word.
        arguments = [re.sub(r"^--data(\.class_path)?(?==|$)", "--data:keep", argument) for argument in arguments]
        try:
            settings = parser().parse_args([f"--config={config}", *arguments])
        except ArgumentError as error:
            raise UserError(f"{name}: {error}") from error
        settings.pop("config")
        if partial := [
            key for key, whole in _WHOLE_EVALUATION.items() if repr(settings.trainer[key]) not in ("None", whole)
        ]:
            raise UserError(
                f"{name}: trainer.{partial[0]} would leave slides without a prediction. For a quick try, use "
                "--trainer.max_epochs 1 --trainer.limit_train_batches 5."
            )
        return cls(name, settings)

    def tracker(self, home: Path, part: str) -> Tracker:
        """The cohort's section stays local, since its paths may name patients."""
        wandb = self.make("wandb")
        shared = ("seed_everything", "split", "data", "model", "trainer")
        config = {key: value for key, value in self.plain().items() if key in shared} if wandb.project else {}
        return Tracker(wandb, self.output, home, self.name, f"{self.name}, seed {self.seed}, {part}", config)

    @property
    def output(self) -> Path:
        return Path(self.settings.output).expanduser()

    @property
    def seed(self) -> int:
        return self.settings.seed_everything

    @property
    def pretrains(self) -> bool:
        return issubclass(pydoc.locate(self.settings.model.class_path), Pretrainer)  # type: ignore[arg-type]

    def per_seed(self) -> Iterator["Experiment"]:
        if not isinstance(seeds := self.settings.seed_everything, list):
            yield self
            return
        for seed in dict.fromkeys(seeds):
            settings = self.settings.clone()
            settings.seed_everything, settings.output = seed, str(self.output / f"seed_{seed}")
            yield Experiment(self.name, settings)

    def on_one_node(self) -> "Experiment":
        settings = self.settings.clone()
        settings.trainer.num_nodes = 1
        return Experiment(self.name, settings)

    def make(self, section: str) -> Any:
        """A fresh object for one section of the file."""
        try:
            made = parser().instantiate(Namespace(**{section: self.settings.clone()[section]}))[section]
        except (TypeError, ValueError) as error:
            raise UserError(f"{self.name}, {section}: {error}") from error
        if isinstance(made, BagData):
            made.precision = self.settings.trainer.precision
        return made

    def plain(self) -> dict[str, Any]:
        """All settings as plain values, less the Trainer's that nobody set."""
        return dict(self._dumped)

    @cached_property
    def _dumped(self) -> dict[str, Any]:
        plain = yaml.safe_load(parser().dump(self.settings, skip_validation=True))
        defaults = parser().get_defaults().trainer
        chosen = {key: value for key, value in plain["trainer"].items() if value != defaults.get(key)}
        return plain | {"trainer": {"max_epochs": plain["trainer"].get("max_epochs")} | chosen}

    def takes_encoder_from(self, other: "Experiment") -> bool:
        listed = self.plain()["data"]["init_args"].get("encoders") or []
        names = (each if isinstance(each, str) else each.get("init_args", {}).get("weights", "") for each in listed)
        return any(Path(name).expanduser().resolve().is_relative_to(other.output.resolve()) for name in names)

    def own_code(self) -> set[Path]:
        """The files of the user's own classes, which may be edited between two runs."""
        modules = (pydoc.locate(name.rpartition(".")[0]) for name in _class_paths(self.plain()))
        files = {Path(file) for module in modules if (file := getattr(module, "__file__", None))}
        libraries = [*site.getsitepackages(), site.getusersitepackages(), *(str(SHIPPED.parent / n) for n in _PACKAGES)]
        return {file for file in files if not any(map(file.is_relative_to, libraries))}

    def differences(self, there: dict[str, Any]) -> list[str]:
        """The settings by which this would learn something else than the experiment with those plain values."""
        return differences(self.plain(), there, set() if self.pretrains else {"batch_size"})


def differences(here: dict[str, Any], there: dict[str, Any], also_ignored: set[str]) -> list[str]:
    mine, theirs = (dict(_leaves(settings, _INCIDENTAL | also_ignored)) for settings in (here, there))
    return [
        f"{key}: {theirs.get(key)} there, {mine.get(key)} here"
        for key in sorted(mine | theirs)
        if mine.get(key) != theirs.get(key)
    ]


def _class_paths(settings: dict[str, Any]) -> list[str]:
    return re.findall(r'"class_path": "([\w.]+)"', json.dumps([settings["data"], settings["model"]]))


def _leaves(settings: dict[str, Any], ignored: set[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if key in ignored:
            continue
        if isinstance(value, dict):
            yield from _leaves(value, ignored, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
