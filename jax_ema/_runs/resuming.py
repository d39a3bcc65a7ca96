"""`resume`: a PyTorch training run, continued in Optax."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import optax
from flax import nnx

from jax_ema._convert import converting, loading
from jax_ema._convert.rules import Rule
from jax_ema._core import decay, paths, placement
from jax_ema._core import state as states
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, listing, warn
from jax_ema._optimizers import optimizer_states
from jax_ema._optimizers.optimizer_states import Optimizer
from jax_ema._read.checkpoint import Checkpoint
from jax_ema._read.decision import Average
from jax_ema._read.reading import read
from jax_ema._runs import average_check, companions, moments, optax_counters, torch_run, tx_probe
from jax_ema._runs.moments import Crossing
from jax_ema._runs.torch_run import Run
from jax_ema._weights.tensors import Tensor

_START_ANEW = "Pass optimizer=False to start a new one."
_CHOOSE_ONE = (
    "Pass optimizer= its location or a list of them, or optimizer=False to start a new one."
)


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
        tx: The Optax counterpart of the run's optimizer. All hyperparameters come from here, and a
            warning names those that are not the file's.
        like: The model, as in `to_flax`.
        name: Which average, and with it which model, where the file has several. An average in `tx`
            that has the name of another of that model's takes that one.
        wrt: For NNX, the Variables to train; by default `nnx.Param`.
        rules: As in `to_flax`.
        param_names: The optimizer's parameters in the order of its groups, frozen ones too. Without
            it or names in the file, an order is assumed only if exactly one fits.
        optimizer: Its location, where the file has several, or a list of them, as for Muon beside
            AdamW. False starts a new one.
        step: The steps taken so far, where the file does not say.

    Returns:
        The model and its optimizer, ready for the next step.

    Raises:
        CheckpointError: The model or `tx` does not fit the file, or the file leaves the parameters'
            order or the step open.
    """
    ckpt = ckpt if isinstance(ckpt, Checkpoint) else read(ckpt)
    run = Run.of(ckpt, name, like, rules, unused_allowed=False)
    trained = converting.load_model(run.model, run.plan, run.weights)
    root, params = torch_run.find_parameters(trained, wrt)
    keys, holder = torch_run.map_keys(root, params), None
    if isinstance(trained, nnx.Module):
        holder = nnx.Optimizer(trained, tx, wrt=nnx.Param if wrt is None else wrt)
    state = tx.init(params) if holder is None else holder.opt_state

    found, crossings = _cross_optimizers(
        run, state, keys, optimizer, torch_run.flatten_names(param_names)
    )
    step = _settle_step(
        run, found, step, optimizer is not False and optax_counters.needs_step(state)
    )
    probe = tx_probe.Probe(tx, params, keys, crossings, step or 0)
    tx_probe.require_kind(probe, crossings, _START_ANEW)
    run.warnings.extend(tx_probe.list_warnings(probe, crossings))

    new = _list_counters(state, step or 0, is_new_optimizer=optimizer is False)
    new |= dict(moments.import_moments(run, crossings)) | _list_averages(
        run, probe, state, step, keys
    )
    # The old leaves are all freed before a new one is read, so the state is never held twice.
    structure, targets = jax.tree.structure(state), _describe_replaced(state, new)
    del state
    if holder is not None:
        holder.opt_state = nnx.data(None)
    placement.return_free_memory()
    state = jax.tree.unflatten(structure, _load_leaves(targets, new))
    run.issue_warnings()
    if holder is None:
        return trained, state
    holder.opt_state = nnx.data(state)
    holder.step[...] += step or 0
    return trained, holder


def _cross_optimizers(
    run: Run, state: Any, keys: Mapping[Path, Path], wanted: Any, param_names: list[str] | None
) -> tuple[list[Optimizer], list[Crossing]]:
    """The file's optimizers for this model, and how their state crosses."""
    has_optimizer = bool(optimizer_states.locate(run.index))
    if wanted is False or not (has_optimizer or any(moments.list_fields(state))):
        return [], []
    remedy = _CHOOSE_ONE if has_optimizer else _START_ANEW
    found = optimizer_states.choose(
        run.index, wanted or run.bookkeeping.optimizer, run.weights, remedy
    )
    parameters = run.place_parameters(found, keys, param_names)
    return found, moments.pair_up(run, parameters, state, keys, _START_ANEW)


def _settle_step(
    run: Run, found: list[Optimizer], given: int | None, is_needed: bool
) -> int | None:
    if given is not None:
        return decay.whole("step", given, 0)
    step = run.find_step(found)
    if step is None and (rivals := optimizer_states.list_script_steps(run.index)):
        raise CheckpointError(
            "The file's counters disagree on the step, and its optimizer keeps none. Pass step=."
            + listing("counters", (f"{name} = {count}" for name, count in rivals.items()))
        )
    if step is None and is_needed:
        raise CheckpointError(
            "tx counts steps, but no counter in the file is known to count them: an average or a "
            "scheduler may act once in an epoch. Pass step=."
        )
    return step


def _list_counters(state: Any, step: int, is_new_optimizer: bool) -> dict[Path, Any]:
    """A new Adam needs its bias correction from the start, while a schedule goes on."""
    counters = optax_counters.locate(state).items()
    return {path: 0 if corrects and is_new_optimizer else step for path, corrects in counters}


def _describe_replaced(state: Any, new: Mapping[Path, Any]) -> dict[Path, Any]:
    """The state's leaves, with only a description of each that a stored tensor replaces."""
    return {
        path: placement.describe(leaf) if isinstance(new.get(path), Tensor) else leaf
        for path, leaf in paths.named(state).items()
    }


def _load_leaves(targets: Mapping[Path, Any], new: Mapping[Path, Any]) -> Iterator[Any]:
    for path, target in targets.items():
        if path not in new:
            yield target
        elif isinstance(new[path], Tensor):
            yield loading.load_leaf(path, new[path], target)
        else:
            yield placement.place_like(new[path], target)


def _list_averages(
    run: Run, probe: tx_probe.Probe, state: Any, step: int | None, keys: Mapping[Path, Path]
) -> dict[Path, Any]:
    """The new leaves of every average in the state."""
    ours, average = states.find(state), run.average
    if average is None or not ours:
        _warn_of_lone_average(in_file=average is not None, in_tx=bool(ours))
        return {}
    count, sources = _count_calls(average, step), run.match_averages(states.names_in(ours))
    if lacking := run.models.keys() - run.list_parts(run.name).keys():
        run.warnings.append(
            f"The file has no single average of {', '.join(sorted(lacking))}. Unless a mask leaves "
            "that out, it starts in tx's average as a copy of the weights."
        )
    carried = {source: _carry_average(run, source, keys) for source in set(sources.values())}
    new: dict[Path, Any] = {}
    for at, fields in ours.items():
        for name in fields[states.AVERAGES]:
            new |= states.list_full_average(at, name, count, carried[sources[name]])
            stored = run.ckpt._decision.get_average(sources[name]) or average
            run.warnings.extend(average_check.list_warnings(probe, at, fields, name, stored, count))
    return new


def _warn_of_lone_average(in_file: bool, in_tx: bool) -> None:
    if in_file:
        warn("The file has an average, but tx keeps none. End its chain in jax_ema.ema(...).")
    if in_tx:
        warn("The file has no average, so the one in tx starts as a copy of the weights.")


def _count_calls(average: Average, step: int | None) -> int:
    if (updates := average.claim.bookkeeping.count) is not None:
        return updates * torch_run.count_calls_per_update(average)
    if step is None:
        warn("The file has no count for the average, so its schedule starts again. Pass step=.")
    return step or 0


def _carry_average(run: Run, name: str | None, keys: Mapping[Path, Path]) -> dict[Path, Tensor]:
    """One of the file's averages, by the keys of the parameters."""
    tensors = dict(run.stored.tensors)
    for prefix, part in run.list_parts(name).items():
        tensors |= companions.add_prefix(prefix, run.ckpt.ema(part).tensors)
    leaves = run.carry({run.names[key]: tensor for key, tensor in tensors.items()})
    return {keys[path]: tensor for path, tensor in leaves.items() if path in keys}
