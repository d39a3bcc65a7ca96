"""What the benchmarks share: interleaved timing, whole-process runs and tables."""

import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

_REPORT_PEAK = """
import atexit
def _peak():
    status = open("/proc/self/status").read()
    print("\\npeak", status.split("VmHWM:")[1].split()[0])
atexit.register(_peak)
"""


def interleaved(cases: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds of each case. They take turns, so that a busy moment slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds + 1):
        for name, case in cases.items():
            began = time.perf_counter()
            case()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def processes(scripts: Mapping[str, str], rounds: int = 3) -> dict[str, tuple[float, float]]:
    """Median seconds and peak MiB of each script, run in turns as a whole process. Linux only."""
    peaks: dict[str, list[float]] = {name: [] for name in scripts}

    def run(name: str) -> None:
        command = [sys.executable, "-c", _REPORT_PEAK + scripts[name]]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        peaks[name].append(int(output.split()[-1]) / 1024)

    seconds = interleaved({name: lambda name=name: run(name) for name in scripts}, rounds)
    return {name: (seconds[name], statistics.median(peaks[name])) for name in scripts}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table."""
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{x:.3g}" if isinstance(x, float) else str(x) for x in row) + " |")
    sys.stdout.flush()


def machine() -> None:
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
