"""Counts the healthy inputs that are read rightly with no argument, and the faults caught.

Usage: python benchmarks/healthy.py [architectures] [names] [trained] [optax] [faulty]

It fails if a healthy input comes back wrong, or is refused.
"""

import collections
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from healthy_inputs import architectures, faulty, jax_runs, names, torch_runs, trials
from healthy_inputs.trials import Trial
from measure import machine, table

Titled = Iterator[tuple[str, Trial]]
_TRAINED_TITLES = {"file": "Trained in PyTorch, as files", "run": "The same, as post-hoc runs"}


def _list_trained() -> Titled:
    for setup in torch_runs.SETUPS:
        yield from ((_TRAINED_TITLES[kind], trial) for kind, trial in torch_runs.list_trials(setup))


def _list_optax() -> Titled:
    for name, tx in jax_runs.list_optimizers().items():
        yield from (("Trained by each Optax optimizer", t) for t in jax_runs.list_trials(name, tx))
    yield from (("Tuples of states", trial) for trial in jax_runs.list_tuples())


def _list_faulty() -> Titled:
    for setup in torch_runs.SETUPS:
        if setup[1] != "RMSprop" and setup[2] != "warm restarts":
            yield from faulty.list_trials(setup)


HEALTHY: dict[str, Callable[[], Titled]] = {
    "architectures": lambda: (("Architectures", trial) for trial in architectures.list_trials()),
    "names": lambda: (("Provoking names", trial) for trial in names.list_trials()),
    "trained": _list_trained,
    "optax": _list_optax,
}


def count(titled: Titled, shows_failures: bool) -> dict[str, collections.Counter[str]]:
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for title, trial in titled:
        with tempfile.TemporaryDirectory() as folder:
            verdict = trials.judge(trial, Path(folder))
        counts[title][verdict.outcome] += 1
        if shows_failures and verdict.outcome != "right":
            print(f"{verdict.outcome}: {trial.name}: {verdict.message}", file=sys.stderr)
    return counts


def main(parts: list[str]) -> bool:
    """Whether every healthy input was read rightly."""
    counts = {}
    for part in filter(HEALTHY.__contains__, parts):
        counts |= count(HEALTHY[part](), shows_failures=True)
    rows = [(k, c.total(), c["wrong"], c["refused"], c["warned"]) for k, c in counts.items()]
    table(["Healthy inputs", "Tried", "Wrong", "Refused", "Right, with a warning"], rows)
    if "architectures" in parts:
        print(
            f"\n{len(architectures.UNBUILT)} architectures could not be built from their defaults."
        )
    if "faulty" in parts:
        caught = count(_list_faulty(), shows_failures=False)
        table(
            ["Fault", "Tried", "Caught"],
            [(k, c.total(), c.total() - c["wrong"]) for k, c in caught.items()],
        )
    return not any(c["wrong"] or c["refused"] for c in counts.values())


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - {*HEALTHY, "faulty"}:
        sys.exit(f"There is no part called {', '.join(sorted(unknown))}.")
    torch.set_num_threads(1)
    machine()
    sys.exit(0 if main(sys.argv[1:] or [*HEALTHY, "faulty"]) else 1)
