"""`resume`: a PyTorch training run, continued in Optax."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import optax
from flax import nnx

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.state_fields import AVERAGES
from jax_ema._base.weights.tensors import Tensor
from jax_ema._core import decay
from jax_ema._core import state as states
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.optimizers.optimizer_states import Optimizer
from jax_ema._files.reading.reading import read
from jax_ema._files.reading.views.checkpoint import Checkpoint
from jax_ema._files.saved_run import run_step
from jax_ema._trees import paths, placement
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling import loading
from jax_ema.pytorch._converting import converting
from jax_ema.pytorch._converting.rules import Rule
from jax_ema.pytorch._runs import (
    average_check,
    changes,
    companions,
    group_settings,
    moments,
    optax_counters,
    parameter_check,
    torch_run,
    tx_check,
    tx_probe,
)
from jax_ema.pytorch._runs.average_counts import Counting
from jax_ema.pytorch._runs.changes import Difference
from jax_ema.pytorch._runs.moments import Crossing
from jax_ema.pytorch._runs.torch_run import Parameter, TorchRun

_START_ANEW = "Pass optimizer=False to start a new one."
_CHOOSE_ONE = (
    "Pass optimizer= its location or a list of them, or optimizer=False to start a new one."
)


@placement.transfers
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
    changed: str | Iterable[str] = (),
) -> tuple[Any, Any]:
    """Continues a PyTorch run: the weights, the average, the optimizer's state and the step.

    Returns `(model, nnx.Optimizer)` for an NNX model. Otherwise `(like's type, opt_state)`, with
    the state over `variables["params"]` for Linen and over the inexact arrays for Equinox.

    Args:
        ckpt: From `read`, or a path.
        tx: The Optax counterpart of the run's optimizer. All hyperparameters come from here, and
            they must be the file's, unless `changed` names them.
        like: The model, as in `to_flax`.
        name: Which average, and with it which model, where the file has several. An average in `tx`
            that has the name of another of that model's takes that one.
        wrt: For NNX, the Variables to train; by default `nnx.Param`.
        rules: As in `to_flax`.
        param_names: The optimizer's parameters in the order of its groups, frozen ones too. Without
            it or names in the file, an order is assumed only if exactly one fits.
        optimizer: Its location, where the file has several, or a list of them, as for Muon beside
            AdamW. False starts a new one.
        step: The steps taken so far, where the file does not say. Schedules go on from it.
        changed: What differs from the file on purpose: "learning_rate", "weight_decay", "betas",
            "eps", "momentum", "nesterov", "dampening", "alpha" or "maximize"; "decay" for the
            average's rule; "frozen" to train what PyTorch did not; "steps" to give parameters that
            took fewer steps the others' bias correction; "optimizer" for a `tx` of another rule, as
            any is for AMSGrad, or one that cannot be checked; or a key of the file's optimizer that
            is not understood.

    Returns:
        The model and its optimizer, ready for the next step.

    Raises:
        CheckpointError: The model or `tx` does not fit the file, or the file leaves the parameters'
            order or the step open.
    """
    ckpt = ckpt if isinstance(ckpt, Checkpoint) else read(ckpt)
    run = TorchRun.of(ckpt, name, like, rules, is_export=False)
    trained = converting.load_model(run.model, run.plan, run.weights)
    root, params = torch_run.find_parameters(trained, wrt)
    keys, holder = torch_run.map_keys(root, params), None
    if isinstance(trained, nnx.Module):
        holder = nnx.Optimizer(trained, tx, wrt=nnx.Param if wrt is None else wrt)
    state = tx.init(params) if holder is None else holder.opt_state

    found = _choose_optimizers(run, state, optimizer)
    parameters = _place_parameters(run, found, keys, torch_run.flatten_names(param_names))
    crossings = moments.pair_up(run, parameters, state, keys, _START_ANEW)
    make_probe = functools.partial(tx_probe.Probe, tx, params, keys, crossings)
    if step is None:
        is_needed = optimizer is not False and optax_counters.needs_step(state)
        step = _find_step(run, found, is_needed, make_probe, crossings)
    else:
        step = decay.whole("step", step, 0)

    probe = make_probe(step or 0)
    tx_check.require_kind(probe, crossings, _START_ANEW)
    averages, differences = _list_averages(run, probe, state, step, keys)
    if found:
        differences += tx_check.list_differences(probe, crossings)
        differences += parameter_check.list_frozen(run, parameters, probe)
        differences += parameter_check.list_other_corrections(parameters)
    _require_named(run, differences, changed, crossings)

    updates = 0 if optimizer is False else run_step.count_steps(found)
    new = _list_counters(state, probe.step, updates)
    new |= dict(moments.import_moments(run, crossings)) | averages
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
    holder.step[...] += probe.step
    return trained, holder


def _choose_optimizers(run: TorchRun, state: Any, wanted: Any) -> list[Optimizer]:
    """The file's optimizers whose state is to cross."""
    has_optimizer = bool(optimizer_states.locate(run.index))
    if wanted is False or not (has_optimizer or any(moments.list_fields(state))):
        return []
    remedy = _CHOOSE_ONE if has_optimizer else _START_ANEW
    wanted = wanted or run.bookkeeping.optimizer
    return optimizer_states.choose(run.index, wanted, run.weights, remedy)


def _place_parameters(
    run: TorchRun, found: list[Optimizer], keys: Mapping[Path, Path], names: list[str] | None
) -> dict[str, Parameter]:
    parameters = run.place_parameters(found, keys, names)
    if not names and not all(optimizer.names for optimizer in found):
        parameter_check.require_own_moments(run, found, parameters)
    return parameters


def _find_step(
    run: TorchRun,
    found: list[Optimizer],
    is_needed: bool,
    make_probe: Callable[[int], tx_probe.Probe],
    crossings: list[Crossing],
) -> int | None:
    """An optimizer that is left behind still knows the step."""
    own = run.bookkeeping.optimizer
    counting = found or [
        o for o in optimizer_states.read_all(run.index) if own in (None, o.location)
    ]
    if (step := run.find_step(counting)) is not None:
        return step
    if rivals := run_step.list_script_steps(run.index):
        raise CheckpointError(
            "The file's counters disagree on the step, and its optimizer keeps none. Pass step=."
            + listing("counters", (f"{name} = {count}" for name, count in rivals.items()))
        )
    calls = run.find_scheduler_calls()
    if calls and tx_check.has_reached_files_rates(make_probe(calls), crossings):
        return calls
    if is_needed:
        raise CheckpointError(
            "tx counts steps, but no counter in the file is known to count them: an average or a "
            "scheduler may act once in an epoch. Pass step=."
        )
    return None


def _require_named(
    run: TorchRun,
    differences: list[Difference],
    changed: str | Iterable[str],
    crossings: list[Crossing],
) -> None:
    """Refuses what the caller has not named, and notes the differences that no chain avoids."""
    groups = tx_check.list_groups(crossings)
    unknown = {key for group in groups for key in group_settings.list_unknown(group)}
    changes.require_named(differences, changed, unknown)
    run.warnings.extend(tx_check.list_warnings(crossings))
    run.warnings.extend(line for group in groups for line in group_settings.list_warnings(group))


def _list_counters(state: Any, step: int, updates: int | None) -> dict[Path, Any]:
    """Adam's bias correction goes by the updates in its moments, and a schedule by the step."""
    own = step if updates is None else updates
    return {at: own if corrects else step for at, corrects in optax_counters.locate(state).items()}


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
    run: TorchRun, probe: tx_probe.Probe, state: Any, step: int | None, keys: Mapping[Path, Path]
) -> tuple[dict[Path, Any], list[Difference]]:
    """The new leaves of every average in the state, and how their rules differ from the file's."""
    ours, average = states.find(state), run.average
    if average is None or not ours:
        run.warnings.extend(_describe_lone_average(in_file=average is not None, in_tx=bool(ours)))
        return {}, []
    sources = run.match_averages(states.names_in(ours))
    if lacking := run.models.keys() - run.list_parts(run.name).keys():
        run.warnings.append(
            f"The file has no single average of {', '.join(sorted(lacking))}. Unless a mask leaves "
            "that out, it starts in tx's average as a copy of the weights."
        )
    carried = {source: _carry_average(run, source, keys) for source in set(sources.values())}
    new, differences = dict[Path, Any](), list[Difference]()
    for at, fields in ours.items():
        counting = Counting.of(average, fields, step)
        count = step if (calls := counting.count_calls()) is None else calls
        differences += counting.list_differences()
        for name in fields[AVERAGES]:
            if count is None and average_check.needs_count(probe, at, fields, name):
                raise CheckpointError(
                    "The file has neither a count for its average nor a step. tx's average would "
                    "start its warm-up again, and so overwrite the file's. Pass step=."
                )
            new |= states.list_full_average(at, name, count or 0, carried[sources[name]])
            stored = run.ckpt._decision.get_average(sources[name]) or average
            differences += average_check.list_differences(probe, at, fields, name, stored, count)
    return new, differences


def _describe_lone_average(in_file: bool, in_tx: bool) -> Iterator[str]:
    if in_file:
        yield "The file has an average, but tx keeps none. End its chain in jax_ema.ema(...)."
    if in_tx:
        yield "The file has no average, so the one in tx starts as a copy of the weights."


def _carry_average(
    run: TorchRun, name: str | None, keys: Mapping[Path, Path]
) -> dict[Path, Tensor]:
    """One of the file's averages, by the keys of the parameters."""
    tensors = dict(run.stored.tensors)
    for prefix, part in run.list_parts(name).items():
        tensors |= companions.add_prefix(prefix, run.ckpt.ema(part).tensors)
    leaves = run.carry({run.names[key]: tensor for key, tensor in tensors.items()})
    return {keys[path]: tensor for path, tensor in leaves.items() if path in keys}
