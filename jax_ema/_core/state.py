"""The state, and how to find it in any pytree. Its field names are a stored format."""

import functools
from collections.abc import Container, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ema._base import state_fields
from jax_ema._base.errors import listing
from jax_ema._base.state_fields import (
    AVERAGES,
    FADED,
    FRESH,
    IS_AVERAGER,
    NEW_MARK,
    SET_MARK,
    StateFields,
)
from jax_ema._trees import paths, placement
from jax_ema._trees.paths import Path


class WeightEmaState(StateFields):
    """The state of `ema` and `averager`: a plain pytree of arrays.

    Attributes:
        count: The calls so far.
        weight_ema: Each average by name, shaped like the weights.
        residual: Each average's carried rounding error. Empty unless `compensated`.
        last_decay: Each average's decay on the last call that changed it; 1 before the first.
        last_rate: `1 - last_decay`, at full relative precision.
        filled: Each average's share that came from updates, which `debias` divides by.
        filled_residual: The rounding error of `filled`. A tiny positive one marks a set value, and
            a tiny negative one the initial weights. A mark fades as its share of the average does.
            After that, it notes how often the schedule acts.
        every: The setting of the last call, as are `start`, `debias` and `offload`.
    """

    __slots__ = ()


class ScalarsOnly(WeightEmaState):
    """A state in which a link moves the counters and rates, and leaves the averages alone.

    It serves to measure a chain's settings, without compiling the step for every weight.
    """

    __slots__ = ()


@functools.cache
def make_class(axes: tuple[str, ...], is_averager: bool) -> type[WeightEmaState]:
    """The class of a link's or an averager's state under `shard_over=axes`.

    The class carries both through `jit` and `eval_shape`, and Orbax does not store it. So the
    stored form is the same for all.
    """
    if not axes and not is_averager:
        return WeightEmaState
    members = {
        "__slots__": (),
        "__module__": __name__,
        "__reduce__": lambda state: (_unpickle, (axes, tuple(state), is_averager)),
        "_shard_over": axes,
        IS_AVERAGER: is_averager,
    }
    return type(WeightEmaState.__name__, (WeightEmaState,), members)


def _unpickle(
    axes: tuple[str, ...], fields: tuple[Any, ...], is_averager: bool = False
) -> WeightEmaState:
    return make_class(axes, is_averager)(*fields)


def find_split(tree: Any) -> dict[Path, tuple[str, ...]]:
    """The `shard_over` axes of each state that has some, by its path."""
    nodes = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, WeightEmaState))
    return {
        paths.spell(path): axes
        for path, node in nodes
        if (axes := getattr(type(node), "_shard_over", ()))
    }


def find(tree: Any) -> dict[Path, Mapping[str, Any]]:
    """The fields of every state in the tree, by path. Orbax and NNX keep fields, not classes."""

    def is_state(node: Any) -> bool:
        return isinstance(node, WeightEmaState) or (isinstance(node, Mapping) and AVERAGES in node)

    return {
        paths.spell(path): node._asdict() if isinstance(node, WeightEmaState) else node
        for path, node in jax.tree.leaves_with_path(tree, is_state)
        if is_state(node)
    }


def scalar(field: Any) -> Any:
    """The Python value of a field, which NNX may have wrapped."""
    (leaf,) = jax.tree.leaves(field)
    return np.asarray(placement.read_ref(leaf)).item()


def is_new(fields: Mapping[str, Any], name: str) -> Any:
    """Whether an average has yet to take its start. It is a NumPy value, unless it is traced."""
    filled, mark = (_peek(fields, field, name) for field in ("filled", "filled_residual"))
    return state_fields.is_new(filled, mark)


def find_mark(filled: Any, residual: Any, was_debiased: Any, has_copied: Any) -> jax.Array:
    """An average's mark, as far as it has faded: positive, negative, or 0 if it has none.

    `has_copied` is whether `start` has replaced the initial weights.
    """
    is_mark = (jnp.abs(residual) >= FADED) & (jnp.abs(residual) <= SET_MARK)
    # The rounding error of a debiased average passes through the range of the negative marks.
    mark = jnp.where(is_mark & ((residual > 0) | ~was_debiased), residual, 0)
    has_not_moved = (filled == 0) & (residual <= 0)
    return jnp.where(has_not_moved, jnp.where(has_copied, 0, NEW_MARK), mark)


def note_stride(filled: jax.Array, residual: jax.Array, stride: Any) -> jax.Array:
    """`filled_residual`, with the schedule's stride in place of a mark that has faded.

    Post-hoc averaging cannot tell from `last_decay` for how many calls that stands.
    """
    noted = jnp.asarray(stride, jnp.float32) * state_fields.STRIDE_UNIT
    is_free = (filled == 1) & (jnp.abs(residual) < FADED)
    return jnp.where(is_free, jnp.where(noted > -FADED, noted, 0), residual)


def had_bad_decay(fields: Mapping[str, Any], name: str) -> bool:
    """Whether a decay above 1, or NaN, is known to have reached an average."""
    rate = _peek(fields, "last_rate", name)
    return not isinstance(rate, jax.core.Tracer) and bool(np.isnan(rate).any())


def read_count(fields: Mapping[str, Any]) -> Any:
    return _peek(fields, "count").max()


def _peek(fields: Mapping[str, Any], *path: str) -> Any:
    """A scalar field on the host, unless it is traced. `vmap` and `pmap` give it an axis.

    It is 0 if it has no value, as in a snapshot or after a partial restore.
    """
    array = placement.read_ref(paths.named({path[0]: fields.get(path[0])}).get(paths.trim(path)))
    if isinstance(array, jax.core.Tracer):
        return array
    if array is None or array is ... or placement.is_abstract(array):
        return np.zeros((), np.int32)
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return np.ravel(jax.device_get(array.addressable_data(0)))[0]
    return np.asarray(jax.device_get(array))


def list_stored(state: WeightEmaState, name: str) -> dict[Path, Any]:
    """For each leaf of one average, that leaf and its residual or None."""
    residuals = paths.named(state.residual.get(name))
    averages = paths.named(state.weight_ema[name])
    return {path: (average, residuals.get(path)) for path, average in averages.items()}


def list_averages(stored: dict[Path, Any]) -> dict[Path, Any]:
    return {path: average for path, (average, _) in stored.items()}


def replace_stored(state: WeightEmaState, name: str, stored: dict[Path, Any]) -> WeightEmaState:
    average = paths.replace(state.weight_ema[name], list_averages(stored))
    state = state._replace(weight_ema=state.weight_ema | {name: average})
    if name not in state.residual:
        return state
    residual = paths.replace(state.residual[name], {p: lost for p, (_, lost) in stored.items()})
    return state._replace(residual=state.residual | {name: residual})


def list_full_average(
    at: Path, name: str, count: Any, leaves: Mapping[Path, Any]
) -> dict[Path, Any]:
    """The leaves of the state at a path that make one average these values, with no debiasing."""
    new = {(*at, "count"): count}
    mark = (count > 0) * SET_MARK + (count == 0) * NEW_MARK
    full = FRESH | {"filled": 1.0, "filled_residual": mark}
    new |= {(*at, field, name): value for field, value in full.items()}
    new |= {(*at, AVERAGES, name, *path): leaf for path, leaf in leaves.items()}
    return {paths.trim(path): value for path, value in new.items()}


def find_set_share(parts: Iterable[Mapping[str, Any]], name: str) -> float:
    """The share of an average that is still a value which was put there in mid-run."""
    full = (own for own in parts if name in own[AVERAGES] and scalar(own["filled"][name]) == 1)
    marks = (scalar(own["filled_residual"][name]) for own in full)
    return max((mark / SET_MARK for mark in marks if 0 < mark <= SET_MARK), default=0.0)


def names_in(states: Mapping[Path, Mapping[str, Any]]) -> list[str]:
    return sorted({name for fields in states.values() for name in fields[AVERAGES]})


def choose(
    tree: Any, name: str | None, among: Container[Path] | None = None
) -> tuple[str, dict[Path, Any]]:
    """Settles the name, and returns that average's disjoint parts by their states' paths.

    With `among`, only the states at those paths count.
    """
    states = {at: fields for at, fields in find(tree).items() if among is None or at in among}
    if not states:
        raise ValueError(
            "There is no weight average here. The first argument must hold the state of an "
            "optimizer whose chain ends in jax_ema.ema(...), or of a jax_ema.averager(...). "
            "optax.ema averages updates, not weights."
        )
    name = _settle_name(names_in(states), name)
    parts = {
        at: fields[AVERAGES][name] for at, fields in states.items() if name in fields[AVERAGES]
    }
    leaves = [path for part in parts.values() for path in paths.named(part)]
    if len(set(leaves)) < len(leaves):
        raise explain_repeat(name, parts)
    return name, parts


def explain_repeat(name: str, states: Iterable[Path]) -> ValueError:
    return ValueError(
        f"Several states hold an average named {name!r} of the same weights. Pass only the "
        "one that you want." + listing("states", map(paths.show, states))
    )


def _settle_name(names: list[str], name: str | None) -> str:
    if name is None and len(names) > 1:
        raise ValueError(f"There are several averages. Pass name= with one of {names}.")
    if name is not None and name not in names:
        raise ValueError(f"There is no average named {name!r}. Pass one of {names}.")
    return names[0] if name is None else name
