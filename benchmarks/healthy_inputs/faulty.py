"""Files whose plain reading is wrong. Each is caught if it is refused, or still read rightly."""

import copy
import functools
from collections.abc import Iterator
from pathlib import Path

import torch

from healthy_inputs import torch_runs, training
from healthy_inputs.training import Moment, State
from healthy_inputs.trials import Trial, WrongResult, of_file
from jax_ema import posthoc


def list_trials(setup: tuple[str, str, str]) -> Iterator[tuple[str, Trial]]:
    """Each with its fault."""
    moments, others = training.train(*setup), training.train(*setup, seed=1)
    for moment, other in ((moments[6], others[0]), (moments[-1], others[0])):
        yield from _list_files(moment, other.averages[0.9999])
    mixed = [*moments[:10], *others[10:]]
    yield "Two runs in one folder", Trial("", functools.partial(_open_run, mixed, None, None))
    yield (
        "A wrong decay for post-hoc",
        Trial("", functools.partial(_open_run, moments, 0.99, 0.999)),
    )


def _list_files(moment: Moment, other_start: State) -> Iterator[tuple[str, Trial]]:
    trained, average = moment.trained, moment.averages[0.99]
    rest = {"optimizer": moment.optimizer, "step": moment.step}
    start = {
        name: 0.2 * torch.randn(t.shape) if t.ndim > 1 else _reset(name, t)
        for name, t in trained.items()
    }
    pieces = {name: t.flatten()[: t.numel() // 2].clone() for name, t in average.items()}
    faults = {
        "The copies exchanged": ({"model": average, "ema": trained}, {"ema": average}),
        "Saved during a validation": (
            {"model": average, "ema": {"shadow": copy.deepcopy(average), "backup": trained}},
            {"online": trained},
        ),
        "An average that was never updated": (
            {"model": trained, "ema": start},
            {"weights": trained},
        ),
        "An average from another start": ({"model": trained, "ema": other_start}, {"ema": average}),
        "One rank's pieces": ({"model": trained, "ema": pieces}, {"weights": average}),
        "An average as one vector": (
            {"model": trained, "ema": torch.cat([t.flatten() for t in average.values()])},
            {"weights": average},
        ),
        "An average that started at zero": (
            {
                "model": trained,
                "ema": {k: t * (1 - 0.999**moment.step) for k, t in average.items()},
            },
            {"ema": average},
        ),
    }
    for fault, (tree, expected) in faults.items():
        yield fault, of_file(fault, tree | rest, **expected)


def _reset(name: str, tensor: torch.Tensor) -> torch.Tensor:
    return torch.full_like(tensor, name.endswith(("weight", "var")))


def _open_run(
    moments: list[Moment], stored: float | None, given: float | None, folder: Path
) -> None:
    torch_runs.save_run(folder, moments, stored)
    posthoc.read(folder, decay=given)
    raise WrongResult("the run was accepted")
