"""Runs side by side: means over seeds, and paired differences."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from datamodules import Task, UserError
from datamodules.errors import listing
from mil_lightning.evaluation.auroc import auroc, resamples
from mil_lightning.experiment import differences
from mil_lightning.results import Results
from mil_lightning.run_folder import RunFolder

_RESAMPLES = 2000


@dataclass
class Method:
    """The runs of one experiment, a run for each seed."""

    folder: Path
    runs: list[Results]

    def __post_init__(self) -> None:
        configs = [files.read_config() for run in self.runs if (files := RunFolder(run.folder)).config.exists()]
        for other in configs[1:]:
            if changes := differences(configs[0], other, {"seed_everything", "batch_size"}):
                raise UserError(f"The seeds in {self.folder} are not one experiment. What differs: {listing(changes)}.")

    def values(self, level: str) -> list[float]:
        return [value for run in self.runs if (value := run.metrics[level]["auroc"]) is not None]

    @cached_property
    def test_set(self) -> list[tuple[str, ...]]:
        """What two runs must share to be paired."""
        sets = [
            sorted(map(tuple, run.scored_predictions[["slide_id", "patient_id", "label"]].values)) for run in self.runs
        ]
        if any(other != sets[0] for other in sets):
            raise UserError(f"The seeds in {self.folder} have different test slides.")
        return sets[0]

    @cached_property
    def resampled(self) -> np.ndarray:
        """The slide AUROC, averaged over seeds, in each resample. Equal test sets get equal resamples."""
        patients = np.array([patient for _, patient, _ in self.test_set])
        columns = []
        for run in self.runs:
            task = Task.from_dict(run.metrics["task"])
            table = run.scored_predictions.sort_values(["slide_id", "fold"])
            truth = np.array([task.target(label.split("|")) for label in table.label])
            columns += [(table[f"p_{task.classes[c]}"].to_numpy(), truth[:, c]) for c in task.scored]
        return np.concatenate(
            [np.mean([auroc(*column, weights) for column in columns], 0) for weights in resamples(patients, _RESAMPLES)]
        )

    def minus(self, other: "Method") -> np.ndarray:
        if self.test_set != other.test_set:
            apart = sorted({row[0] for row in set(self.test_set) ^ set(other.test_set)})
            raise UserError(
                f"{self.folder} and {other.folder} cannot be paired: their test slides, patients or labels differ "
                f"({listing(apart) or 'in how often they are tested'})."
            )
        return self.resampled - other.resampled


def find_methods(folders: Sequence[str | Path]) -> list[Method]:
    """The finished runs at any depth under the folders. Pretraining runs have no AUROC, and are passed over."""
    runs: dict[Path, dict[Path, Results]] = defaultdict(dict)
    for folder in (Path(name).expanduser().resolve() for name in folders):
        if not (files := sorted(folder.rglob("metrics.json"))):
            raise UserError(f"{folder} holds no finished run.")
        for run in (Results(file.parent) for file in files):
            if "slide" in run.metrics:
                is_seed = run.folder != folder and run.folder.name.startswith("seed_")
                runs[run.folder.parent if is_seed else run.folder][run.folder] = run
    return [Method(folder, list(seeds.values())) for folder, seeds in runs.items()]


def p_value(resampled: np.ndarray) -> float:
    """Two-sided: how often resampling puts the difference on the other side of zero."""
    defined = resampled[~np.isnan(resampled)]
    return min(1.0, 2 * (1 + min((defined <= 0).sum(), (defined >= 0).sum())) / (1 + len(defined)))
