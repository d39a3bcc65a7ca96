"""Time of opening checkpoints, beside an earlier revision of this package.

Usage: python benchmarks/revisions.py REVISION
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import files
from measure import machine, processes, table

ROOT = Path(__file__).parents[1]
FROM = "import sys; sys.path.insert(0, '{source}')\n"
OPEN = """
import time
from jax_ema import read
began = time.perf_counter()
list(read("{path}").ema())
print(time.perf_counter() - began)
"""


def copy_sources(revision: str, folder: Path) -> list[Path]:
    """The revision and the working tree, each compiled to bytecode as an installed package is."""
    earlier, now, archive = folder / "earlier", folder / "now", folder / "earlier.zip"
    subprocess.run(["git", "archive", "-o", archive, revision, "jax_ema"], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, earlier)
    shutil.copytree(ROOT / "jax_ema", now / "jax_ema")
    subprocess.run([sys.executable, "-m", "compileall", "-q", earlier, now], check=True)
    return [earlier, now]


def time_inspect(sources: list[Path], folder: Path) -> list[float]:
    files.python(files.MAKE_PT.format(folder=folder, count=24))
    command = files.CLI.format(line=f"inspect {folder}/in.pt")
    scripts = {str(source): FROM.format(source=source) + command for source in sources}
    return [seconds for seconds, _ in processes(scripts, 31).values()]


def time_opening(sources: list[Path], path: Path, rounds: int) -> list[float]:
    """Median seconds in the call, which runs in a new process each time."""
    times: dict[Path, list[float]] = {source: [] for source in sources}
    for _ in range(rounds):
        for source in sources:
            script = FROM.format(source=source) + OPEN.format(path=path)
            times[source].append(float(subprocess.check_output([sys.executable, "-c", script])))
    return [statistics.median(times[source]) for source in sources]


def main(revision: str, folder: Path) -> None:
    sources = copy_sources(revision, folder)
    found = {"`jax-ema inspect`, as a process": time_inspect(sources, folder)}
    for path, rounds in zip(files.make_experts(folder), (21, 9), strict=True):
        found[f"Opening 90,000 keys, {path.suffix}"] = time_opening(sources, path, rounds)
    rows = [(work, earlier, now, now / earlier) for work, (earlier, now) in found.items()]
    table(["Seconds", revision, "Now", "Ratio"], rows)


if __name__ == "__main__":
    machine()
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
