"""The `lightning` command. It imports the libraries only once it knows that there is work to do."""

import argparse
import gc
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from mil_lightning.commands.receipts import Receipt

_EXPERIMENT_COMMANDS = {
    "run": "slides to models, AUCs and heatmaps, for every fold; run again, it resumes",
    "check": "validate the sheet, slides and splits; draw each slide's tissue; estimate time and disk",
    "prepare": "only find tissue, cut patches and store features",
}
_OVERRIDES = (
    "Any key of the file can follow as --KEY VALUE: --cohort.root DIR, --output DIR, --trainer.devices 2. "
    "--print_config lists all keys with their values. "
    "--trust_code true lets an encoder run the code that comes with it."
)
_PREDICT_OVERRIDES = "Settings can follow: --cohort.mpp 0.25, --qupath true, --trainer.devices 2. "
_PREDICT_OVERRIDES += "A run with classes of its author's own needs --trust_code true, since they run as code."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lightning", description="Learn from whole-slide images with slide-level labels.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in _EXPERIMENT_COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, epilog=_OVERRIDES, allow_abbrev=False)
        what = "a YAML file, or a shipped experiment such as demo" + (
            "" if name == "run" else ", or a folder of slides"
        )
        command.add_argument("experiment", nargs="+", help=what)
    purpose = "apply a finished run to new slides"
    predict = commands.add_parser(
        "predict", help=purpose, description=purpose, epilog=_PREDICT_OVERRIDES, allow_abbrev=False
    )
    predict.add_argument("run", help="the run folder, or an export")
    predict.add_argument("slides", nargs="+", help="slide files, folders of them, or sheets")
    predict.add_argument("--output", required=True, help="the folder for predictions, heatmaps and the report")
    purpose = "one table and page over several runs"
    compare = commands.add_parser("compare", help=purpose, description=purpose, allow_abbrev=False)
    compare.add_argument("runs", nargs="+", help="run folders, or folders that hold them")
    compare.add_argument("--output", required=True, help="the folder for the table")
    compare.add_argument("--against", help="the run that the others are tested against")
    purpose = "write a run's model alone, with a model card and nothing of any patient"
    export = commands.add_parser("export", help=purpose, description=purpose, allow_abbrev=False)
    export.add_argument("run", help="the run folder")
    export.add_argument("--output", required=True, help="a new folder, which predict takes as it takes a run")
    purpose = "see a run's heatmaps on its slides in the browser, down to the cells"
    view = commands.add_parser("view", help=purpose, description=purpose, allow_abbrev=False)
    view.add_argument("runs", nargs="+", help="the folder of a run or a prediction; two are shown side by side")
    view.add_argument("--port", type=int, default=0, help="left out, a free one is taken")
    purpose = "draw a run's heatmaps on its slides as pictures"
    heatmaps = commands.add_parser("heatmaps", help=purpose, description=purpose, allow_abbrev=False)
    heatmaps.add_argument("run", help="the folder of a run or a prediction")
    heatmaps.add_argument("--output", required=True, help="the folder for the pictures")
    heatmaps.add_argument("--only", nargs="+", default=(), metavar="SLIDE_ID", help="left out, all slides are drawn")
    heatmaps.add_argument("--mpp", type=float, help="the pictures' microns per pixel")
    heatmaps.add_argument("--side", type=int, help="or else their longer side in pixels; left out, 3000")
    heatmaps.add_argument("--opacity", type=float, default=0.7)
    heatmaps.add_argument("--format", choices=("png", "jpg", "tif"), default="png")
    for command in (view, heatmaps):
        command.add_argument("--slides", nargs="+", default=(), metavar="FOLDER", help="if the slides have moved")
    return parser


def _command(name: str, function: str) -> Callable[..., object]:
    """Imports a command. Collecting garbage among the libraries' lasting objects would slow that by a quarter."""
    gc.disable()
    try:
        return getattr(import_module(f"mil_lightning.commands.{name}"), function)
    finally:
        gc.freeze()
        gc.enable()


def _with_values_apart(words: Sequence[str]) -> list[str]:
    """argparse would take `--key=a b` for the name of an experiment or a slide, because of its space."""
    return [part for word in words for part in (word.split("=", 1) if word[:2] == "--" and " " in word else [word])]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    given, overrides = parser.parse_known_args(_with_values_apart(sys.argv[1:] if arguments is None else arguments))
    options = vars(given)
    name = options.pop("command")
    if name in (*_EXPERIMENT_COMMANDS, "predict"):
        options["arguments"] = overrides
    elif overrides:
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    try:
        if name == "run":
            options["receipt"] = receipt = Receipt([*options["experiment"], *overrides])
            if results := receipt.results():
                print(results)
                return
        command = _command(name, "run_with_receipt" if name == "run" else name)
        from datamodules import UserError

        try:
            command(**options)
        except UserError as error:
            sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("\nInterrupted. Run again to resume.", file=sys.stderr)
        sys.exit(130)
