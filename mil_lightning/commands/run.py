"""`lightning run`."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mil_lightning.commands.receipts import Receipt
from mil_lightning.commands.trust import trust_switch
from mil_lightning.config.experiment import Experiment, Names, load_experiments
from mil_lightning.config.experiment_files import SHIPPED
from mil_lightning.execution.process import command
from mil_lightning.execution.ranks import is_secondary_node
from mil_lightning.models.factory import PACKAGES
from mil_lightning.runs.results import Results
from mil_lightning.runs.run_folder import RunFolder
from mil_lightning.training.launch import Launch


@command()
def run(
    experiment: Names, overrides: Mapping[str, Any] | None = None, arguments: Sequence[str] = ()
) -> Results | list[Results]:
    """Takes an experiment from slides to report. What is finished is not repeated.

    Args:
        experiment: A YAML file or a shipped experiment's name, or several.
        overrides: Settings by dotted key, such as `{"cohort.root": "data/mine"}`.
        arguments: The same as on the command line.

    Returns:
        The results, or a list of them for several experiments or seeds.
    """
    with trust_switch(arguments, overrides) as given:
        results = _run(load_experiments(experiment, None, given))
    return results[0] if len(results) == 1 else results


@command()
def run_with_receipt(receipt: Receipt, experiment: Names, arguments: Sequence[str]) -> None:
    """What the shell calls. The inputs are noted before the work, so that an edit during it counts as a change."""
    with trust_switch(arguments, None) as given:
        with receipt.watching_reads():
            experiments = load_experiments(experiment, None, given)
        written = [place for each in experiments for place in (each.output, each.store) if place]
        if is_known := all(each.reads_only_its_paths for each in experiments):
            product = [SHIPPED, *(SHIPPED.parent / name for name in PACKAGES)]
            receipt.watch(
                [*product, *(path for each in experiments for path in each.possible_paths())], without=written
            )
        results = _run(experiments)
    if is_known and results:
        receipt.watch([*written, _comparison_folder(experiments)] if len(results) > 1 else written)
        receipt.write("\n".join(["Nothing has changed since this finished.", *map(str, results)]))


def _run(experiments: Sequence[Experiment]) -> list[Results]:
    seeded = [_in_its_folder(one) for each in experiments for one in each.per_seed()]
    _run_all(seeded)
    if any(map(is_secondary_node, seeded)):
        return []
    results = [Results(each.output) for each in seeded]
    tested = [each for each in experiments if each.has_test]
    if len(results) > 1 and tested:
        from mil_lightning.commands.compare import compare  # matplotlib is slow to load

        compare([each.output.absolute() for each in tested], _comparison_folder(tested))
    return results


def _comparison_folder(experiments: Sequence[Experiment]) -> Path:
    return Path(os.path.commonpath([each.output.absolute() for each in experiments])) / "comparison"


def _in_its_folder(experiment: Experiment) -> Experiment:
    if not experiment.settings.trainer.fast_dev_run:
        return RunFolder(experiment.output).continuing(experiment)
    trial = experiment.as_trial()
    if RunFolder(trial.output).record.exists():  # a trial always starts anew
        shutil.rmtree(trial.output)
    return trial


def _run_all(experiments: Sequence[Experiment]) -> None:
    """The fits of all runs queue together, here or on a cluster, unless one run needs another's encoder."""
    with ExitStack() as launches:
        queued: list[Launch] = []
        for experiment in experiments:
            Launch.finish_all(needed := [each for each in queued if experiment.takes_encoder_from(each.experiment)])
            queued = [each for each in queued if each not in needed]
            launch = launches.enter_context(Launch(experiment))
            launch.start()
            if launch.gains_by_waiting:
                queued.append(launch)
            else:
                Launch.finish_all([launch])
        Launch.finish_all(queued)
