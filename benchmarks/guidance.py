"""Guided against unguided attention on painted clots, and the same on clots that show only their center."""

import contextlib
import io

import numpy as np
from common import WORK

from mil_lightning import Results, run
from mil_lightning.experiment import Experiment
from mil_lightning.run_folder import RunFolder
from mil_lightning.study import Study

SEEDS = list(range(5))


def runs(name: str, signal: str, guided: bool) -> list[Results]:
    settings = {"cohort.root": WORK / f"clots_{signal}", "cohort.signal": signal, "model.aggregator.guided": guided}
    settings |= {"seed_everything": SEEDS, "output": WORK / "guidance" / name, "data.store": WORK / "store"}
    with contextlib.redirect_stdout(io.StringIO()):
        return run("demo_clot", settings)


def attention_on_red_cells(results: Results) -> tuple[float, float]:
    """In LAA slides: the share of patches that are a quarter red cells or more, and their share of the attention."""
    folder = RunFolder(results.folder)
    study, shares = Study(Experiment.load(folder.config)), []
    for slide in study.slides:
        if slide.outlines:
            red, patches = study.data.patch_labels(slide, study.task)[:, 1] == 1, folder.patches(slide.slide_id)
            shares.append((red.mean(), patches.maps.get("red_cells", patches.scores[:, 0])[red].sum()))
    return tuple(np.mean(shares, 0))


def spread(values: list[float]) -> str:
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}"


def main() -> None:
    print("| Run | Mean per-center AUROC | Pooled AUROC | Center alone | Red-cell patches | Attention on them |")
    for name, *case in (("guided", "red_cells", True), ("unguided", "red_cells", False), ("no signal", "none", True)):
        seeds = runs(name, *case)
        cells = [
            spread([each.metrics["across_centers"]["auroc"]["mean"] for each in seeds]),
            spread([each.metrics["slide"]["auroc"] for each in seeds]),
            f"{seeds[0].metrics['confounding']['center']:.3f}",
        ]
        if case[0] != "none":
            cells += [f"{share:.1%}" for share in np.mean([attention_on_red_cells(each) for each in seeds], 0)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
