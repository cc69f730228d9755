"""The peak memory of a command with all its processes, as the sum of their shares of resident memory (Linux)."""

import sys
import time
from contextlib import suppress

import psutil

if __name__ == "__main__":
    command, peak, start = psutil.Popen(sys.argv[1:]), 0, time.perf_counter()
    while command.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in (command, *command.children(recursive=True))))
        time.sleep(0.1)
    print(f"{time.perf_counter() - start:.0f} s, and {peak / 1e9:.2f} GB at the peak")
    sys.exit(command.returncode)
