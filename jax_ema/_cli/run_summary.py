"""What `inspect` says of a run's folder."""

import functools
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax_ema
from jax_ema import Checkpoint, CheckpointError
from jax_ema._base.errors import FlagsNeeded
from jax_ema._cli import display
from jax_ema._cli.sources import Reading, RunReading
from jax_ema._files.formats import file_names, run_folders
from jax_ema._files.reading.runs import series

if TYPE_CHECKING:
    from jax_ema.posthoc import Run


def make(folder: str, reading: Reading, whole: Checkpoint | None) -> dict[str, Any] | None:
    """As values that JSON can hold. None unless the folder is meant as a run.

    `whole` is the folder as one checkpoint, if it can be read so.
    """
    contents = whole._decision.index.whole.contents if whole else None
    if reading.step is not None or not run_folders.has_series(folder, contents):
        return None
    flags = reading.spell()
    try:
        found = _describe_run(RunReading().read(folder, reading))
    except CheckpointError as error:
        read_one = functools.partial(jax_ema.read, **reading.list_arguments())
        if not (found := _describe_series(folder, read_one, error)):
            return None
        if not isinstance(error, FlagsNeeded):
            last = min(len(found["checkpoints"]), 4)
            merge = ("merge", folder, "--last", last, "-o", "mean.safetensors")
            return found | {"next": [display.command(*merge, *flags)]}
        flags += error.flags
    sweep = ("sweep", folder, "--evaluate", "module:function", "-o", "best.safetensors")
    commands = [sweep, *_suggest_posthoc(folder, found)]
    return found | {"next": [display.command(*words, *flags) for words in commands]}


def _describe_run(run: "Run") -> dict[str, Any]:
    from jax_ema.posthoc import _reconstructing, _search
    from jax_ema.posthoc._runs import TRAINED

    last = run._stored[-1].count
    targets = {"decays": _search.list_decays(run, last), "widths": _search.WIDTHS}
    fits = iter(_reconstructing.fits(run, list(itertools.chain(*targets.values())), last))
    latest = [one for one in run._stored if one.count == last and one.name != TRAINED]
    return {
        "checkpoints": list(dict.fromkeys(one.path for one in run._stored)),
        "steps": sorted({count for count, _ in run.averages}),
        "stored_decays": {one.name: one.profile.find_decay() for one in latest},
        "max_error": _reconstructing.MAX_ERROR,
        "problem": None,
    } | {
        kind: [float(one) for one in own if next(fits).error <= _reconstructing.MAX_ERROR]
        for kind, own in targets.items()
    }


def _describe_series(folder: str, read_one: Any, error: CheckpointError) -> dict[str, Any]:
    """For a run from which no average can be made as it is. It is empty if there is no run."""
    steps = _list_steps(folder, read_one)
    if len(steps) < 2:
        return {}
    return {
        "checkpoints": list(map(str, steps)),
        "steps": [] if None in steps.values() else list(dict.fromkeys(steps.values())),
        "stored_decays": {},
        "max_error": None,
        "problem": str(error),
        "decays": [],
        "widths": [],
    }


def _list_steps(folder: str, read_one: Any) -> dict[Path, int | None]:
    names = {
        p: file_names.EMA_PYTORCH.fullmatch(p.name) for p in run_folders.list_checkpoints(folder)
    }
    if snapshots := sorted((int(name["step"]), path) for path, name in names.items() if name):
        return {path: step for step, path in snapshots}
    try:
        return {path: ckpt.step for path, ckpt in series.open_series(folder, read_one).items()}
    except CheckpointError:
        return {}


def _suggest_posthoc(folder: str, found: dict[str, Any]) -> list[tuple[object, ...]]:
    new = [decay for decay in found["decays"] if decay not in found["stored_decays"].values()]
    for flag, values in (("--decay", new), ("--sigma-rel", found["widths"])):
        if values:
            return [("posthoc", folder, "ema.safetensors", flag, values[len(values) // 2])]
    return []


def show(found: dict[str, Any]) -> None:
    """`found` is the report on one checkpoint, with the summary under "run"."""
    run, rows = found["run"], [("run", found["run"]["path"])]
    names = [Path(path).name for path in run["checkpoints"]]
    rows.append(("checkpoints", f"{len(names)}, from {names[0]} to {names[-1]}"))
    rows.append(("steps", _describe_steps(run["steps"])))
    rows += display.list_copies(run["last"])
    decays = (f"{name}: {decay or 'not constant'}" for name, decay in run["stored_decays"].items())
    rows += display.titled("decay", list(decays))
    if run["problem"]:
        rows += display.titled("problem", run["problem"].split("\n"))
    else:
        rows += display.titled("can make", _describe_makeable(run))
    for warning in run["last"]["warnings"]:
        rows += display.titled("warning", warning.split("\n"))
    display.columns([*rows, *display.titled("next", [*run["next"], found["next"]])])


def _describe_steps(steps: list[int]) -> str:
    gaps = sorted({b - a for a, b in itertools.pairwise(steps)})
    if not gaps:
        return str(steps[0]) if steps else "not stored"
    return f"{steps[0]} to {steps[-1]}, every {_describe_range(gaps)}"


def _describe_makeable(run: dict[str, Any]) -> list[str]:
    kinds = {"decays": run["decays"], "sigma_rel": run["widths"]}
    within = f"with a fit error within {run['max_error']:.0%}"
    lines = [f"{kind} {_describe_range(own)}, {within}" for kind, own in kinds.items() if own]
    return lines or [f"no other average {within}; sweep still measures what they are worth"]


def _describe_range(values: list[Any]) -> str:
    return " to ".join(map(str, dict.fromkeys((values[0], values[-1]))))
