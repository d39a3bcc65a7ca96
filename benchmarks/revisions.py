"""Time of opening and restoring checkpoints, beside an earlier revision of this package.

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
TIMED = """
import time
{setup}
began = time.perf_counter()
{call}
print(time.perf_counter() - began)
"""
NEW_RUN = """
import jax, jax_ema, optax
from flax import nnx
from jax_ema import checkpoint
def new_run():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(nnx.Linear(256, 256, rngs=rngs) for _ in range(200)))
    tx = optax.chain(optax.adam(1e-3), jax_ema.ema(0.999))
    return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}
"""
SAVE = """
run = new_run()
run["optimizer"].update(run["model"], nnx.state(run["model"]))
checkpoint.save("{path}", run)
"""


def copy_sources(revision: str, folder: Path) -> list[Path]:
    """The revision and the working tree, each compiled to bytecode as an installed package is."""
    earlier, now, archive = folder / "earlier", folder / "now", folder / "earlier.zip"
    subprocess.run(["git", "archive", "-o", archive, revision, "jax_ema"], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, earlier)
    shutil.copytree(ROOT / "jax_ema", now / "jax_ema")
    subprocess.run([sys.executable, "-m", "compileall", "-q", earlier, now], check=True)
    return [earlier, now]


def time_inspect(sources: list[Path], path: Path, rounds: int) -> list[float]:
    """Median seconds of the whole process."""
    command = files.CLI.format(line=f"inspect {path}")
    scripts = {str(source): FROM.format(source=source) + command for source in sources}
    return [seconds for seconds, _ in processes(scripts, rounds).values()]


def time_call(sources: list[Path], setup: str, call: str, rounds: int) -> list[float]:
    """Median seconds in the call, which runs in a new process each time."""
    times: dict[Path, list[float]] = {source: [] for source in sources}
    for _ in range(rounds):
        for source in sources:
            script = FROM.format(source=source) + TIMED.format(setup=setup, call=call)
            times[source].append(float(subprocess.check_output([sys.executable, "-c", script])))
    return [statistics.median(times[source]) for source in sources]


def time_saved_run(sources: list[Path], path: Path) -> dict[str, list[float]]:
    """An NNX model of 400 leaves and 50 MiB, with Adam's moments and its average."""
    files.python(NEW_RUN + SAVE.format(path=path))
    setup = NEW_RUN + "like = nnx.eval_shape(new_run)"
    calls = {
        "`load_ema`": f"checkpoint.load_ema('{path}', like['model'])",
        "`restore`": f"checkpoint.restore('{path}', like)",
    }
    found = {name: time_call(sources, setup, call, 9) for name, call in calls.items()}
    return found | {"`jax-ema inspect` of that run": time_inspect(sources, path, 15)}


def main(revision: str, folder: Path) -> None:
    sources = copy_sources(revision, folder)
    found = time_saved_run(sources, folder / "run")
    files.python(files.MAKE_PT.format(folder=folder, count=24))
    found["`jax-ema inspect` of a `.pt`"] = time_inspect(sources, folder / "in.pt", 31)
    for path, rounds in zip(files.make_experts(folder), (21, 9), strict=True):
        call = f"list(read('{path}').ema())"
        work = f"Opening 90,000 keys, {path.suffix}"
        found[work] = time_call(sources, "from jax_ema import read", call, rounds)
    rows = [(work, earlier, now, now / earlier) for work, (earlier, now) in found.items()]
    table(["Seconds", revision, "Now", "Ratio"], rows)


if __name__ == "__main__":
    machine()
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
