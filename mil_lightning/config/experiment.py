"""An experiment's settings, and the objects that they describe."""

import json
import os
import pydoc
import re
import site
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace

from datamodules import BagData, UserError
from datamodules.cohorts.cohort import Roster
from datamodules.slide_data import SlideData
from datamodules.study import Study
from mil_lightning.config.experiment_files import SHIPPED, is_slide_folder, locate, members
from mil_lightning.config.grid import split_off_grid
from mil_lightning.config.parsing import parse, parser
from mil_lightning.config.upgrades import is_outdated, upgraded_config
from mil_lightning.models.factory import PACKAGES
from mil_lightning.models.mil import Mil

TRIAL_FOLDER = "fast_dev_run"
Names = str | Path | Sequence[str | Path]
# These change where and how fast a run works, not what it learns. The cohort is compared by content instead.
_INCIDENTAL = {"output", "cohort", "versions", "evaluation", "wandb", "qupath", "cluster", "side_by_side"}
_INCIDENTAL |= {f"data.{key}" for key in ("store", "workers", "cache_gb", "pixel_cache_gb")}
_INCIDENTAL |= {
    f"trainer.{key}" for key in ("accelerator", "enable_progress_bar", "logger", "log_every_n_steps", "profiler")
}


def as_arguments(overrides: Mapping[str, Any] | None) -> list[str]:
    return [
        f"--{key}={value if isinstance(value, str | Path) else json.dumps(value, default=str)}"
        for key, value in (overrides or {}).items()
    ]


def load_experiments(
    names: Names, overrides: Mapping[str, Any] | None, arguments: Sequence[str], accept_folders: bool = False
) -> list["Experiment"]:
    """Parses the named experiments. If several have the same output, each gets a folder in it."""
    arguments = [*arguments, *as_arguments(overrides)]
    names = [names] if isinstance(names, str | Path) else names
    folders = [name for name in names if accept_folders and is_slide_folder(name)]
    paths = dict.fromkeys(path.resolve() for name in names if name not in folders for path in members(locate(name)))
    experiments = [each for path in paths for each in _spread(path, arguments)]
    experiments += [Experiment.of_folder(Path(name).expanduser(), arguments) for name in folders]
    outputs = Counter(experiment.output for experiment in experiments)
    for experiment in experiments:
        if outputs[experiment.output] > 1:
            experiment.settings.output = str(experiment.output / experiment.name)
    return experiments


def _spread(path: Path, arguments: Sequence[str]) -> list["Experiment"]:
    """The experiment of a file, or one for each combination of its grid."""
    combinations, arguments = split_off_grid(path, arguments)
    experiments: list[Experiment] = []
    for each in combinations:
        loaded = Experiment.load(path, [*as_arguments(each.sections()), *arguments, *as_arguments(each.keys())])
        if twin := next((other for other in experiments if other.has_settings_of(loaded)), None):
            raise UserError(f"{path}: the grid's {twin.output.name} and {each.title} are the same experiment.")
        loaded.settings.output = str(loaded.output / each.title)
        experiments.append(Experiment(f"{loaded.name}/{each.title}", loaded.settings))
    return experiments or [Experiment.load(path, arguments)]


@dataclass
class Experiment:
    """The parsed settings of one experiment file."""

    name: str
    settings: Namespace

    @classmethod
    def load(cls, name: str | Path, arguments: Sequence[str] = ()) -> "Experiment":
        path = locate(name).absolute()
        settings = parse(str(name), _readable(path), arguments)
        title = path.relative_to(SHIPPED).with_suffix("").as_posix() if path.is_relative_to(SHIPPED) else path.stem
        settings.output = settings.output or f"runs/{title}"
        return cls(title, settings)

    @classmethod
    def of_folder(cls, folder: Path, arguments: Sequence[str] = ()) -> "Experiment":
        """Makes the experiment `my_slides` for a folder that holds slides, or `slides/`. A sheet in it is used."""
        name = folder.resolve().name
        places = {"cohort.root": folder, "output": f"runs/{name}"}
        if not (folder / "slides").is_dir():
            places["cohort.slides"] = [str(folder)]
        return cls(name, cls.load(SHIPPED / "my_slides.yaml", [*as_arguments(places), *arguments]).settings)

    @property
    def output(self) -> Path:
        return Path(self.settings.output).expanduser()

    @property
    def seed(self) -> int:
        return self.settings.seed_everything

    @property
    def pretrains(self) -> bool:
        return not issubclass(pydoc.locate(self.settings.model.class_path), Mil)  # type: ignore[arg-type]

    @property
    def has_test(self) -> bool:
        return not (self.pretrains or self.settings.trainer.fast_dev_run or self.settings.split.method == "all")

    @property
    def store(self) -> Path | None:
        named = self.settings.data.init_args.get("store")
        return None if named is None else Path(named).expanduser()

    @property
    def reads_only_its_paths(self) -> bool:
        """Whether its results rest only on files below `possible_paths`. A class of the user's may read any."""
        classes = _class_paths(self.plain(), ("cohort", "data", "model", "search"))
        is_ours = all(name.partition(".")[0] in (*PACKAGES, "torch") for name in classes)
        return is_ours and not (self.pretrains or self.settings.trainer.fast_dev_run)

    def per_seed(self) -> Iterator["Experiment"]:
        if not isinstance(seeds := self.settings.seed_everything, list):
            yield self
            return
        for seed in dict.fromkeys(seeds):
            settings = self.settings.clone()
            settings.seed_everything, settings.output = seed, str(self.output / f"seed_{seed}")
            yield Experiment(self.name, settings)

    def as_trial(self) -> "Experiment":
        """Moves the output into a folder of its own, so that a `fast_dev_run` never counts as the run."""
        settings = self.settings.clone()
        settings.output = str(self.output / TRIAL_FOLDER)
        return Experiment(self.name, settings)

    def with_values(self, values: Mapping[str, Any]) -> "Experiment":
        """The experiment of one trial: it has these settings, by dotted key, and no search."""
        plain = json.dumps(self.plain() | {"search": None})
        return Experiment(self.name, parse(self.name, plain, as_arguments(values)))

    def has_settings_of(self, other: "Experiment") -> bool:
        return self.plain() | {"output": None} == other.plain() | {"output": None}

    def on_one_node(self) -> "Experiment":
        return self._with_trainer(num_nodes=1)

    def on_one_device(self, gpu: int | None) -> "Experiment":
        return self._with_trainer(devices=1 if gpu is None else [gpu])

    def _with_trainer(self, **values: Any) -> "Experiment":
        settings = self.settings.clone()
        settings.trainer.update(Namespace(**values))
        return Experiment(self.name, settings)

    def make(self, section: str) -> Any:
        """A fresh object for one section of the file."""
        try:
            return parser().instantiate(Namespace(**{section: self.settings.clone()[section]}))[section]
        except (TypeError, ValueError) as error:
            raise UserError(f"{self.name}, {section}: {error}") from error

    def open_study(self, data: SlideData, labelled_only: bool = True, roster: Roster | None = None) -> Study:
        """Reads the cohort's sheet and its slides' headers. `data` is what this experiment made."""
        if isinstance(data, BagData) == self.pretrains:
            raise UserError(f"{self.name}: datamodules.PatchViews and a pretraining model need each other.")
        source = data.feature_source(self.settings.trainer.precision, spare_store=self.output / "store")
        return Study.open(self.make("cohort"), source, self.make("split"), labelled_only, roster, self.output)

    def plain(self) -> dict[str, Any]:
        """All settings as plain values, less the Trainer's that nobody set."""
        return dict(self._dumped)

    @cached_property
    def _dumped(self) -> dict[str, Any]:
        # Nulls stay: `mpp: null` is not the default.
        plain = yaml.safe_load(parser().dump(self.settings, skip_unset=False, skip_validation=True))
        defaults = parser().get_defaults().trainer
        chosen = {key: value for key, value in plain["trainer"].items() if value != defaults.get(key)}
        return plain | {"trainer": {"max_epochs": plain["trainer"].get("max_epochs")} | chosen}

    def takes_encoder_from(self, other: "Experiment") -> bool:
        listed = self.plain()["data"]["init_args"].get("encoders") or []
        names = (each if isinstance(each, str) else each.get("init_args", {}).get("weights", "") for each in listed)
        return any(Path(name).expanduser().resolve().is_relative_to(other.output.resolve()) for name in names)

    def paths(self) -> list[Path]:
        """The files and folders that the settings name."""
        return list(filter(os.path.exists, self.possible_paths()))

    def possible_paths(self) -> list[Path]:
        """Every text that could name a file, now or later."""
        return [Path(os.path.expanduser(text)) for text in texts_in(self.plain()) if text and "\0" not in text]

    def own_code(self) -> set[Path]:
        """The files of the user's own classes, which may be edited between two runs."""
        classes = _class_paths(self.plain(), ("data", "model", "search"))
        modules = (pydoc.locate(name.rpartition(".")[0]) for name in classes)
        files = {Path(file) for module in modules if (file := getattr(module, "__file__", None))}
        libraries = [*site.getsitepackages(), site.getusersitepackages(), *(str(SHIPPED.parent / n) for n in PACKAGES)]
        return {file for file in files if not any(map(file.is_relative_to, libraries))}

    def differences(self, there: dict[str, Any]) -> list[str]:
        """The settings by which this would learn something else than the experiment with those plain values."""
        return differences(self.plain(), there, set() if self.pretrains else {"data.batch_size"})


def _readable(path: Path) -> str:
    """What the parser should read: the file's path, or the upgraded text of an earlier release's config.yaml."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.scanner.ScannerError as error:
        hint = "Indent with spaces, not tabs, and quote a value that starts with @, % or a backtick."
        raise UserError(f"{path}: {error}\n{hint}") from error
    except yaml.YAMLError:  # the parser words it better
        return str(path)
    return yaml.safe_dump(upgraded_config(config), sort_keys=False) if is_outdated(config) else str(path)


def differences(here: dict[str, Any], there: dict[str, Any], also_ignored: set[str]) -> list[str]:
    mine, theirs = (dict(_leaves(settings, _INCIDENTAL | also_ignored)) for settings in (here, there))
    return [
        f"{key}: {theirs.get(key)} there, {mine.get(key)} here"
        for key in sorted(mine | theirs)
        if mine.get(key) != theirs.get(key)
    ]


def texts_in(settings: Any) -> Iterator[str]:
    """The values that are texts, at any depth."""
    if isinstance(settings, str):
        yield settings
    elif isinstance(settings, dict | list):
        for value in settings.values() if isinstance(settings, dict) else settings:
            yield from texts_in(value)


def _class_paths(settings: dict[str, Any], sections: Sequence[str]) -> list[str]:
    return re.findall(r'"class_path": "([\w.]+)"', json.dumps([settings[key] for key in sections]))


def _leaves(settings: dict[str, Any], ignored: set[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if f"{prefix}{key}" in ignored:
            continue
        if isinstance(value, dict):
            yield from _leaves(value, ignored, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
