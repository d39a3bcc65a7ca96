"""`resume`: a PyTorch training run, continued in Optax."""

import contextlib
import ctypes
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
import optax
from flax import nnx

from jax_ema._core import decay, paths, placement
from jax_ema._core import state as states
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, warn
from jax_ema._layers.rules import Rule
from jax_ema._layouts import optimizers
from jax_ema._layouts.checkpoints import Checkpoint
from jax_ema._layouts.reading import read
from jax_ema._porting import converting, counters, loading, moments, probing, runs
from jax_ema._porting.runs import Run
from jax_ema._weights.tensors import Tensor

_START_ANEW = "Pass optimizer=False to start a new one."


def resume(
    ckpt: Checkpoint | str | os.PathLike[str],
    tx: optax.GradientTransformation,
    like: Any,
    *,
    name: str | None = None,
    wrt: Any = None,
    rules: Iterable[Rule] = (),
    param_names: Iterable[Any] | None = None,
    optimizer: str | Sequence[str] | Literal[False] | None = None,
    step: int | None = None,
) -> tuple[Any, Any]:
    """Continues a PyTorch run: the weights, the average, the optimizer's state and the step.

    Returns `(model, nnx.Optimizer)` for an NNX model. Otherwise `(like's type, opt_state)`, with
    the state over `variables["params"]` for Linen and over the inexact arrays for Equinox.

    Args:
        ckpt: From `read`, or a path.
        tx: The Optax counterpart of the run's optimizer. All hyperparameters come from here,
            and a warning names those that are not the file's.
        like: The model, as in `to_flax`.
        name: Which average, and with it which model, where the file has several. An average in
            `tx` that has the name of another of that model's takes that one.
        wrt: For NNX, the Variables to train; by default `nnx.Param`.
        rules: As in `to_flax`.
        param_names: The optimizer's parameters in the order of its groups, frozen ones too.
            Without it or names in the file, an order is assumed only if exactly one fits.
        optimizer: Its location, where the file has several, or a list of them, as for Muon
            beside AdamW. False starts a new one.
        step: The steps taken so far, where the file does not say.
    """
    ckpt = ckpt if isinstance(ckpt, Checkpoint) else read(ckpt)
    step = step if step is None else decay.whole("step", step, 0)
    run = Run.of(ckpt, name, like, rules, unused_allowed=False)
    trained = converting.load_model(run.model, run.plan, run.weights)
    root, params = runs.find_parameters(trained, wrt)
    keys, holder = runs.map_keys(root, params), None
    if isinstance(trained, nnx.Module):
        holder = nnx.Optimizer(trained, tx, wrt=nnx.Param if wrt is None else wrt)
    state = tx.init(params) if holder is None else holder.opt_state

    found, crossings = [], []
    if optimizer is not False and (
        any(moments.list_fields(state)) or optimizers.locations(run.tree)
    ):
        remedy = (
            "Pass optimizer= its location or a list of them, or optimizer=False to start a new one."
        )
        remedy = remedy if optimizers.locations(run.tree) else _START_ANEW
        found = optimizers.choose(
            run.tree, optimizer or run.pair.copies.optimizer, run.weights, remedy
        )
        parameters = run.place_parameters(found, keys, param_names)
        crossings = moments.pair_up(run, parameters, state, keys, _START_ANEW)
    step = run.find_step(found) if step is None else step
    if step is None and optimizer is not False and counters.needs_step(state):
        raise CheckpointError(
            "tx counts steps, but no counter in the file is known to count them: an average or a "
            "scheduler may act once in an epoch. Pass step=."
        )
    probe = probing.Probe(tx, params, keys, crossings, step or 0)
    probing.require_kind(probe, crossings, _START_ANEW)
    run.doubts.extend(probing.list_doubts(probe, crossings))

    # A new Adam needs its bias correction from the start, while a schedule goes on.
    owners = counters.locate(state).items()
    new: dict[Path, Any] = {p: 0 if own and optimizer is False else step or 0 for p, own in owners}
    new |= dict(moments.import_moments(run, crossings)) | _list_average(run, state, step, keys)
    # The old leaves are all freed before a new one is read, so the state is never held twice.
    structure = jax.tree.structure(state)
    leaves = {
        path: placement.describe(leaf) if isinstance(new.get(path), Tensor) else leaf
        for path, leaf in paths.named(state).items()
    }
    del state
    if holder is not None:
        holder.opt_state = nnx.data(None)
    _return_free_memory()
    for path in filter(new.__contains__, leaves):
        if isinstance(new[path], Tensor):
            leaves[path] = loading.load_leaf(path, new[path], leaves[path])
        else:
            leaves[path] = placement.place_like(new[path], leaves[path])
    state = jax.tree.unflatten(structure, leaves.values())
    run.warn_of_doubts()
    if holder is None:
        return trained, state
    holder.opt_state = nnx.data(state)
    holder.step[...] += step or 0
    return trained, holder


def _return_free_memory() -> None:
    """glibc keeps what XLA's threads have freed, where this thread cannot use it."""
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Other systems lack it.
        ctypes.CDLL(None).malloc_trim(0)


def _list_average(
    run: Run, state: Any, step: int | None, keys: Mapping[Path, Path]
) -> dict[Path, Any]:
    """The new leaves of every average in the state."""
    ours, ckpt = states.find(state), run.ckpt
    if not ours or not ckpt.names:
        if ckpt.names:
            warn("The file has an average, but tx keeps none. End its chain in jax_ema.ema(...).")
        if ours:
            warn("The file has no average, so the one in tx starts as a copy of the weights.")
        return {}
    updates = ckpt.count(run.name)
    count = step if updates is None else updates * runs.count_calls_per_update(ckpt, run.pair)
    if count is None:
        warn("The file has no count for the average, so its schedule starts again. Pass step=.")
    sources = run.match_averages(states.names_in(ours))
    carried = {
        source: run.carry({run.names[key]: t for key, t in ckpt.ema(source).tensors.items()})
        for source in set(sources.values())
    }
    new: dict[Path, Any] = {}
    for at, fields in ours.items():
        new[*at, "count"] = count or 0
        for name in fields[states.AVERAGES]:
            new |= {(*at, k, name): v for k, v in (states.FRESH | {"filled": 1.0}).items()}
            new |= {
                (*at, states.AVERAGES, name, *keys[k]): t
                for k, t in carried[sources[name]].items()
                if k in keys
            }
    return {paths.trim(path): value for path, value in new.items()}
