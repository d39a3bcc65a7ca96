"""Estimates batch-norm statistics anew, for weights that never ran during training."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jax_ema._base.frameworks import get_class, is_equinox
from jax_ema._trees import paths, placement
from jax_ema._trees.paths import Path

Model = TypeVar("Model")
Forward = Callable[[Any, Any], Any]
Statistics = dict[Any, jax.Array]
EMPTY_BATCHES = "batches is empty. An iterator can be used once; pass a list or a new one."
_HIGH = 1024  # A start that is far from any batch's statistics, and exact in every type.
_SETTLED = 2**30  # A count at which Equinox's debiasing has no more effect.


def update_bn(model: Model, batches: Iterable[Any], forward: Forward | None = None) -> Model:
    """A new model whose batch-norm statistics are the mean of those of the batches.

    Every batch counts equally, whatever the layers' momentum. Other layers, such as dropout, run
    in the mode that they are in.

    Args:
        model: An NNX model, Linen's variables, or the pair of an Equinox model and its `State`.
        batches: Training data.
        forward: Runs one batch, as `forward(model, batch)`. By default `model(batch)`, for NNX. For
            Linen it returns the updated `batch_stats`. For Equinox it returns the new `State`, and
            by default maps `model(x, state)` over the batch.

    Returns:
        A model of the same form.

    Raises:
        ValueError: There are no batches, or `forward` is given and the model has no batch
            statistics.
    """
    if not has_statistics(model):
        if not _is_model(model):
            raise TypeError(
                "update_bn takes an NNX model, Linen's variables, or the pair of an Equinox model "
                f"and its State, not {type(model).__name__}."
            )
        if forward is not None:
            raise ValueError(
                "The model has no batch statistics for forward to update. For Linen, pass all the "
                'variables, with "batch_stats" beside "params". If it has no batch norm, omit '
                "forward or the whole call."
            )
        tree, join = paths.split_nnx(model)
        return join(jax.tree.map(_copy, tree))
    kind = (
        _nnx
        if paths.is_nnx(model, "Module")
        else _linen
        if isinstance(model, Mapping)
        else _equinox
    )
    measure, build = kind(model, forward)
    mean: Statistics = {}
    count = 0
    for count, batch in enumerate(batches, 1):
        found = {
            key: x.astype(jnp.promote_types(x.dtype, "f4")) for key, x in measure(batch).items()
        }
        mean = {key: mean.get(key, x) + (x - mean.get(key, x)) / count for key, x in found.items()}
    if not count:
        raise ValueError(EMPTY_BATCHES)
    result: Model = build(mean)
    return result


def has_statistics(model: Any) -> bool:
    if paths.is_nnx(model, "Module"):
        return bool(
            _running(sys.modules["flax.nnx"].state(model, sys.modules["flax.nnx"].BatchStat))
        )
    if isinstance(model, Mapping):
        return bool(_running(model.get("batch_stats")))
    return bool(_equinox_norms(model))


def _is_model(model: Any) -> bool:
    first = model[0] if type(model) is tuple and model else model
    return (
        is_equinox(first, "Module") or isinstance(model, Mapping) or paths.is_nnx(model, "Module")
    )


def _copy(leaf: Any) -> Any:
    return placement.place_like(leaf, leaf) if isinstance(leaf, jax.Array | jax.Ref) else leaf


def _running(tree: Any) -> dict[Path, jax.Array]:
    """Spectral norm keeps its vectors in the same place."""
    return {k: x for k, x in paths.named(tree).items() if k and k[-1].endswith(("mean", "var"))}


def _replace(tree: Any, new: Statistics) -> Any:
    old = paths.named(tree)
    return paths.replace(tree, {key: x.astype(old[key].dtype) for key, x in new.items()})


def _without_momentum(old: Statistics, step: Callable[[Statistics, Any], Statistics]) -> Any:
    """A layer gives `m * old + (1 - m) * batch`. Two starts tell `m`, and then the batch's own."""
    shares: Statistics = {}

    def measure(batch: Any) -> Statistics:
        if not shares:
            shares.update(_measure_shares(old, step, batch))
        found = step(old | _fill(old, shares, 0), batch)
        return {key: found[key] / share for key, share in shares.items()}

    return measure


def _measure_shares(
    old: Statistics, step: Callable[[Statistics, Any], Statistics], batch: Any
) -> Statistics:
    """`1 - m` for each statistic that a batch moves."""
    high = _fill(old, old, _HIGH)
    after = step(high, batch)
    moving = [key for key in old if (after[key] != high[key]).any()]
    if not moving:
        raise ValueError(
            "forward changed no statistics. It must run the model in training mode and, "
            'for Linen, with mutable=["batch_stats"].'
        )
    # Frozen layers keep their values, which the layers after them depend on.
    low, top = (step(old | _fill(old, moving, start), batch) for start in (0, _HIGH))
    return {key: 1 - (top[key] - low[key]) / _HIGH for key in moving}


def _fill(like: Statistics, keys: Iterable[Any], value: float) -> Statistics:
    return {key: jnp.full(like[key].shape, value, "f4") for key in keys}


def _nnx(model: Any, forward: Forward | None) -> tuple[Any, Any]:
    nnx = sys.modules["flax.nnx"]
    graph, stats, rest = nnx.split(model, nnx.BatchStat, ...)
    runner = nnx.merge(graph, *jax.tree.map(_copy, (stats, rest)))
    runner.set_attributes(use_running_average=False, raise_if_not_found=False)

    def step(start: Statistics, batch: Any) -> Statistics:
        nnx.update(runner, paths.replace(stats, start))
        forward(runner, batch) if forward else runner(batch)
        return _running(nnx.state(runner, nnx.BatchStat))

    def build(new: Statistics) -> Any:
        return nnx.merge(graph, *jax.tree.map(_copy, (_replace(stats, new), rest)))

    return _without_momentum(_running(stats), step), build


def _linen(variables: Any, forward: Forward | None) -> tuple[Any, Any]:
    if forward is None:
        raise TypeError(
            "Linen's variables cannot run by themselves. Pass forward=lambda variables, batch: "
            'module.apply(variables, batch, mutable=["batch_stats"])[1]["batch_stats"].'
        )
    stats = variables["batch_stats"]

    def having(new: Any) -> Any:
        return type(variables)({**variables, "batch_stats": new})

    def step(start: Statistics, batch: Any) -> Statistics:
        new = forward(having(paths.replace(stats, start)), batch)
        new = new[-1] if type(new) is tuple else new
        found = _running(new.get("batch_stats", new) if isinstance(new, Mapping) else None)
        if found.keys() != start.keys():
            raise ValueError('For Linen, forward must return the updated "batch_stats".')
        return found

    return _without_momentum(_running(stats), step), lambda new: having(_replace(stats, new))


def _equinox_norms(model: Any) -> list[Any]:
    cls = get_class("equinox.nn", "BatchNorm")
    return [n for n in jax.tree.leaves(model, lambda n: isinstance(n, cls)) if isinstance(n, cls)]


def _equinox(pair: Any, forward: Forward | None) -> tuple[Any, Any]:
    if type(pair) is not tuple:
        raise TypeError("Equinox keeps the statistics in a State. Pass the pair (model, state).")
    model, state = pair
    norms = _equinox_norms(model)
    runner = sys.modules["equinox"].tree_at(_list_inference_flags, model, [False] * len(norms))

    def measure(batch: Any) -> Statistics:
        blank = _set_equinox_statistics(state, norms, None)
        if forward:
            new = forward((runner, blank), batch)
        else:
            new = jax.vmap(runner, (0, None), (0, None), norms[0].axis_name)(batch, blank)
        return _read_equinox_statistics(new[-1] if type(new) is tuple else new, norms)

    return measure, lambda values: (model, _set_equinox_statistics(state, norms, values))


def _list_inference_flags(model: Any) -> list[bool]:
    return [norm.inference for norm in _equinox_norms(model)]


def _set_equinox_statistics(state: Any, norms: list[Any], values: Statistics | None) -> Any:
    """A new state with these statistics or, given None, as before any batch."""
    state = jax.tree.map(_copy, state)
    for number, norm in enumerate(norms):
        index = norm.ema_state_index or norm.batch_state_index
        old = enumerate(state.get(index))
        new = [0 * x if values is None else values[number, i].astype(x.dtype) for i, x in old]
        state = state.set(index, tuple(new))
        if norm.ema_state_index:
            clock, time = norm.ema_first_time_index, int(values is None)
        else:
            clock, time = norm.batch_counter, 0 if values is None else _SETTLED
        state = state.set(clock, jnp.full_like(state.get(clock), time))
    return state


def _read_equinox_statistics(state: Any, norms: list[Any]) -> Statistics:
    found: Statistics = {}
    for number, norm in enumerate(norms):
        share = 1 if norm.ema_state_index else 1 - norm.momentum
        both = state.get(norm.ema_state_index or norm.batch_state_index)
        found |= {(number, i): x / share for i, x in enumerate(both)}
    return found
