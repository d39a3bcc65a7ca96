"""Those runs as files, in the forms that scripts save, and as folders for post-hoc averaging."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from healthy_inputs import training
from healthy_inputs.training import Moment
from healthy_inputs.trials import Trial, WrongResult, add_prefix, of_file
from jax_ema import posthoc

SETUPS = list(itertools.product(training.MODELS, training.OPTIMIZERS, training.RATES))
_TARGET = 0.995
# Of the average's lag. Where the rate ends at zero, the lag is so small that 20 checkpoints give it
# only to about a quarter, which is the default limit. That limit is not on trial here.
_MOST_ERROR = 0.5


def list_trials(setup: tuple[str, str, str]) -> Iterator[tuple[str, Trial]]:
    """Each with its kind, "file" or "run"."""
    moments, title = training.train(*setup), ", ".join(setup)
    for moment in (moments[0], moments[6], moments[-1]):
        for trial in list_files(f"{title}, step {moment.step}", moment):
            yield "file", trial
    for decay in (None, 0.9, 0.99):
        yield (
            "run",
            Trial(f"{title}, decay {decay}", functools.partial(average_later, moments, decay)),
        )


def list_files(title: str, moment: Moment) -> Iterator[Trial]:
    trained, rest = moment.trained, {"optimizer": moment.optimizer, "step": moment.step}
    yield of_file(f"{title}: a state dict", trained, weights=trained)
    yield of_file(
        f"{title}: no average", {"model": trained} | rest, weights=trained, online=trained
    )
    for decay in (0.9, 0.9999):
        for form, (tree, average) in _list_forms(moment, moment.averages[decay]).items():
            name = f"{title}: {form} at {decay}"
            yield of_file(name, tree | rest, weights=average, online=trained)


def _list_forms(moment: Moment, average: training.State) -> dict[str, tuple[dict, training.State]]:
    """Each file's entries, and the average that they amount to."""
    trained, own = moment.trained, {name: average[name] for name in moment.trainable}
    module = add_prefix("net", trained) | add_prefix("net_ema", average)
    holder = {"decay": 0.9, "num_updates": moment.step, "shadow": own}
    return {
        "two dicts": ({"model": trained, "ema": average}, average),
        "one module": ({"state_dict": module}, average),
        "what was trained": ({"model": trained, "ema": holder}, trained | own),
    }


def save_run(folder: Path, moments: Sequence[Moment], decay: float | None) -> None:
    for moment in moments:
        state = {"model": moment.trained, "optimizer": moment.optimizer, "step": moment.step}
        state |= {"ema": moment.averages[decay]} if decay else {}
        torch.save(state, folder / f"step_{moment.step}.pt")


def average_later(moments: Sequence[Moment], decay: float | None, folder: Path) -> None:
    """Makes an average that the run did not store, and holds it against the tracked one."""
    save_run(folder, moments, decay)
    final, run = moments[-1], posthoc.read(folder, decay=decay)
    found = posthoc.weights(run, _TARGET, max_error=_MOST_ERROR)
    if found.keys() != final.trained.keys():
        raise WrongResult("it has other names than the model")
    error = measure_error(found, final, _TARGET)
    if error > min(_MOST_ERROR, 2 * (claimed := posthoc.fit(run, _TARGET).error)):
        raise WrongResult(f"it is off by {error:.2f} of the average's lag, and said {claimed:.2f}")


def measure_error(found: Mapping[str, Any], moment: Moment, decay: float) -> float:
    """The distance from the tracked average, as a share of that one's from the trained weights."""
    made, tracked, trained = (
        np.concatenate([np.asarray(state[name], "f8").ravel() for name in moment.trainable])
        for state in (found, moment.averages[decay], moment.trained)
    )
    return float(np.linalg.norm(made - tracked) / np.linalg.norm(trained - tracked))
