"""Estimates batch-norm statistics anew, for weights that never ran during training."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jax_ema._core import paths
from jax_ema._core.paths import Path

Model = TypeVar("Model")
Forward = Callable[[Any, Any], Any]
Statistics = dict[Any, jax.Array]
_SETTLED = 2**30  # A count at which Equinox's debiasing has no more effect.


def update_bn(model: Model, batches: Iterable[Any], forward: Forward | None = None) -> Model:
    """A new model whose batch-norm statistics are the mean of those of the batches.

    Every batch counts equally, whatever the layers' momentum. Other layers, such as dropout, run
    in the mode that they are in.

    Args:
        model: An NNX model, Linen's variables, or the pair of an Equinox model and its `State`.
        batches: Training data.
        forward: Runs one batch, as `forward(model, batch)`. By default `model(batch)`, for NNX.
            For Linen it returns the updated `batch_stats`. For Equinox it returns the new `State`,
            and by default maps `model(x, state)` over the batch.
    """
    if not has_statistics(model):
        if not _is_model(model):
            raise TypeError(
                "update_bn takes an NNX model, Linen's variables, or the pair of an Equinox model "
                f"and its State, not {type(model).__name__}."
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
        raise ValueError(
            "batches is empty. An iterator can be used once; pass a list or a new one."
        )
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
    is_equinox = isinstance(first, getattr(sys.modules.get("equinox"), "Module", ()))
    return is_equinox or isinstance(model, Mapping) or paths.is_nnx(model, "Module")


def _copy(leaf: Any) -> Any:
    return jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf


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
            high = {key: jnp.full(x.shape, 1024, "f4") for key, x in old.items()}
            after = step(high, batch)
            moving = [key for key in old if (after[key] != high[key]).any()]
            if not moving:
                raise ValueError(
                    "forward changed no statistics. It must run the model in training mode and, "
                    'for Linen, with mutable=["batch_stats"].'
                )
            # Frozen layers keep their values, which the layers after them depend on.
            ends = [
                step(old | {k: jnp.full(old[k].shape, x, "f4") for k in moving}, batch)
                for x in (0, 1024)
            ]
            shares.update({key: 1 - (ends[1][key] - ends[0][key]) / 1024 for key in moving})
        found = step(old | {key: jnp.zeros(old[key].shape, "f4") for key in shares}, batch)
        return {key: found[key] / share for key, share in shares.items()}

    return measure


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
    cls = getattr(sys.modules.get("equinox.nn"), "BatchNorm", ())
    return [n for n in jax.tree.leaves(model, lambda n: isinstance(n, cls)) if isinstance(n, cls)]


def _equinox(pair: Any, forward: Forward | None) -> tuple[Any, Any]:
    if type(pair) is not tuple:
        raise TypeError("Equinox keeps the statistics in a State. Pass the pair (model, state).")
    model, state = pair
    norms = _equinox_norms(model)
    flags = lambda tree: [norm.inference for norm in _equinox_norms(tree)]  # noqa: E731
    runner = sys.modules["equinox"].tree_at(flags, model, [False] * len(norms))

    def having(values: Statistics | None) -> Any:
        """The state with these statistics or, given None, as before any batch."""
        new = jax.tree.map(_copy, state)
        for number, norm in enumerate(norms):
            index = norm.ema_state_index or norm.batch_state_index
            old = new.get(index)
            both = [0 * x if values is None else values[number, i] for i, x in enumerate(old)]
            new = new.set(index, tuple(x.astype(y.dtype) for x, y in zip(both, old, strict=True)))
            clock = norm.ema_first_time_index or norm.batch_counter
            time = values is None if norm.ema_state_index else _SETTLED * (values is not None)
            new = new.set(clock, jnp.full_like(new.get(clock), time))
        return new

    def measure(batch: Any) -> Statistics:
        if forward:
            new = forward((runner, having(None)), batch)
        else:
            new = jax.vmap(runner, (0, None), (0, None), norms[0].axis_name)(batch, having(None))
        new = new[-1] if type(new) is tuple else new
        found: Statistics = {}
        for number, norm in enumerate(norms):
            share = 1 if norm.ema_state_index else 1 - norm.momentum
            both = new.get(norm.ema_state_index or norm.batch_state_index)
            found |= {(number, i): x / share for i, x in enumerate(both)}
        return found

    return measure, lambda values: (model, having(values))
