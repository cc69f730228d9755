"""The share of a run that goes to the gallery and the tissue patterns. It takes the arguments of `lightning run`."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from mil_lightning import run
from mil_lightning.report.drivers import Drivers
from mil_lightning.report.figures import write_figures


def seconds_of_run_and_drivers(
    experiment: str, overrides: dict[str, Any], arguments: Sequence[str] = ()
) -> tuple[float, float]:
    with TemporaryDirectory() as folder, patch.object(Drivers, "find", wraps=Drivers.find) as find:
        start = time.perf_counter()
        run(experiment, overrides | {"output": Path(folder, "run")}, arguments=arguments)
        finished = time.perf_counter()
        write_figures(find(*find.call_args.args).charts(), Path(folder, "figures"))
        return finished - start, time.perf_counter() - finished


def main() -> None:
    whole, own = seconds_of_run_and_drivers(sys.argv[1], {}, sys.argv[2:])
    print(f"The run took {whole:.1f} s. The gallery and the patterns take {own:.1f} s, or {own / whole:.1%}.")


if __name__ == "__main__":
    main()
