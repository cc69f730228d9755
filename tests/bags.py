"""Small cohorts of random feature bags with a planted signal, in CLAM's layout."""

import h5py
import numpy as np

from datamodules.synthetic.painting import write_outlines
from mil_lightning import run
from tests.helpers import write_rows

WIDTH, CELL = 24, 100


def write_bags(root, kinds, count=120, side=8, strength=2.0, strewn=False, seed=0):
    """Slides take the `kinds` in turn. Kind 0 is plain, and kind k has nine patches that are shifted in feature k.

    The second half are test slides.
    """
    rng = np.random.default_rng(seed)
    cells = np.stack(np.divmod(np.arange(side**2), side), 1)
    (root / "features").mkdir(parents=True)
    for number in range(count):
        features, kind = rng.normal(size=(side**2, WIDTH)), kinds[number % len(kinds)]
        lesion = (abs(cells - rng.integers(1, side - 1, 2)) <= 1).all(1)
        lesion = rng.permutation(lesion) if strewn else lesion
        if kind:
            features[lesion, kind] += strength
            squares = cells[lesion, None] * CELL + CELL * np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
            write_outlines(root / "annotations" / f"s{number:03}.xml", [("Tumor", square) for square in squares])
        with h5py.File(root / "features" / f"s{number:03}.h5", "w") as file:
            file["features"], file["coords"] = features.astype(np.float32), cells * CELL
            file["coords"].attrs.update(patch_size=CELL, downsample=(1.0, 1.0))
    return root


def run_bags(root, labels, output, **settings):
    """`labels` are dealt out to the slides in turn."""
    count = len(list((root / "features").iterdir()))
    rows = [
        {"slide_id": f"s{n:03}", "label": labels[n % len(labels)], "split": "train" if 2 * n < count else "test"}
        for n in range(count)
    ]
    write_rows(root / "labels.csv", rows)
    given = {"cohort.root": root, "data": "datamodules.ImportedBags", "data.features": root / "features"}
    given |= {"output": output, "trainer.max_epochs": 3, "trainer.accelerator": "cpu", "evaluation.resamples": 20}
    config = {"config": settings.pop("config")} if "config" in settings else {}
    return run("my_slides", config | given | settings)
