"""An optimizer's momentum, where its stored state settles which way that moves the weights.

Most optimizers keep a mean of gradients, and step against it. Some keep a mean of the updates, and
step along it. The same key may serve both, so a momentum whose sign is open is left out.
"""

import re
from typing import Any, NamedTuple

from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import is_within, join, last, parent
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.optimizers.optimizer_states import Group, Optimizer

_AGAINST, _ALONG = -1, 1
_SECOND_MOMENTS = ("exp_avg_sq", "nu", "grad_sq_ema")
_FALLEN = 0.5  # The share of its initial value below which a rate counts as fallen.
# Keras stores each optimizer under its default name. These have the rate inside their momentum.
_KERAS_SIGNS_WITH_RATE = {"sgd": _ALONG, "rm_sprop": _AGAINST}
_KERAS_GRADIENT_MEANS = ("adam", "adam_w", "adamax", "nadam", "lamb", "lion", "muon")


class Momentum(NamedTuple):
    """One parameter's moments. A step is `sign * rate * first`, over the root of `second`."""

    name: str | None
    first: Tensor
    second: Tensor | None
    rate: float | None
    sign: int = _AGAINST


class Motion(NamedTuple):
    """What one optimizer stores about the weights' last step.

    Attributes:
        momenta: For each parameter whose sign is settled.
        steps: How many it has taken, or 0 if it does not count them.
        may_have_fallen: Whether its rate has fallen, or follows a schedule that is not stored.
        may_have_restarted: Whether a scheduler has its rate at the peak. The stored rate is the
            next step's, so the last one may have ended a cycle, at almost none.
    """

    momenta: list[Momentum]
    steps: int
    may_have_fallen: bool
    may_have_restarted: bool = False


def read(index: Index, optimizer: Optimizer) -> Motion:
    if last(optimizer.location) == "optimizer_variables":
        return _read_keras(index, optimizer.location)
    names, found = dict(enumerate(optimizer.names or ())), []
    for group in optimizer.groups:
        fields = _list_gradient_means(index, optimizer, group)
        rate = _as_rate(group.settings.get("lr", group.settings.get("learning_rate")))
        for position in group.positions:
            slot = optimizer.slots[position]
            if first := _pick(slot, fields):
                found.append(
                    Momentum(names.get(position), first, _pick(slot, _SECOND_MOMENTS), rate)
                )
    is_unstored = optimizer.has_schedule and any(one.rate is None for one in found)
    shares = [share for group in optimizer.groups if (share := _find_rate_share(group)) is not None]
    may_have_fallen = is_unstored or any(share < _FALLEN for share in shares)
    return Motion(found, max(optimizer.steps, default=0), may_have_fallen, 1 in shares)


def _pick(slot: Tensors, fields: tuple[str, ...]) -> Tensor | None:
    return next((slot[field] for field in fields if field in slot), None)


def _as_rate(stored: Any) -> float | None:
    return stored if isinstance(stored, int | float) else None


def _find_rate_share(group: Group) -> float | None:
    """The rate, over the initial one that a scheduler has noted."""
    now, first = (_as_rate(group.settings.get(key)) for key in ("lr", "initial_lr"))
    return now / first if now is not None and first else None


def _list_gradient_means(index: Index, optimizer: Optimizer, group: Group) -> tuple[str, ...]:
    """The fields of a parameter's state that are known to be one."""
    if last(optimizer.location) == "param_states":  # flax.optim
        return ("grad_ema", "momentum")
    if group.location:  # PyTorch. Only its own SGD has `dampening`; a script's may keep updates.
        is_known = group.kind != "SGD" or "dampening" in group.settings
        return ("exp_avg", "momentum_buffer") if is_known else ()
    tests = {"mu": _is_moment, "trace": _precedes_rate}
    return tuple(
        field
        for field, test in tests.items()
        if all(test(index, state) for state in _list_states(index, optimizer.location, field))
    )


def _list_states(index: Index, location: str, field: str) -> list[str]:
    """The Optax states that have a field. A layer of that name lies within another field."""
    holders = (at for at in index.holders(field) if is_within(at, location))
    return [at for at in holders if optimizer_states.OPTAX_FIELDS.isdisjoint(at.split("."))]


def _is_moment(index: Index, state: str) -> bool:
    """SM3's `mu` holds squares. It has no count, as Adam's and Lion's have."""
    return index.has(state, "count")


def _precedes_rate(index: Index, state: str) -> bool:
    """`optax.sgd` is a `trace` and then the rate. `rmsprop` and `lars` have the rate first.

    A constant rate has no state. So a `trace` must come first of several, or before a schedule.
    """
    if not last(state).isdecimal() or len(last(state)) > 8:
        return False
    following = join(parent(state), str(int(last(state)) + 1))
    is_schedule = list(index.groups.get(following, ())) == ["count"]
    return is_schedule or (last(state) == "0" and index.has(following))


def _read_keras(index: Index, location: str) -> Motion:
    """Each variable is named after its weight's whole path, below the name of its optimizer."""
    weights = Candidate(index, join(parent(location), "trainable_variables")).tensors
    found, steps, has_schedule = [], 0, False
    for state in index.subgroups(location):
        kind, stored = re.sub(r"_\d+$", "", last(state)), Candidate(index, state).tensors
        rate = _as_rate(index.value(state, "learning_rate"))
        steps, has_schedule = index.count(state, "iteration") or steps, has_schedule or rate is None
        for name in weights:
            stem = name.replace(".", "_")
            first, second = stored.get(f"{stem}_momentum"), stored.get(f"{stem}_velocity")
            if first and kind in _KERAS_SIGNS_WITH_RATE:
                found.append(Momentum(name, first, None, 1.0, _KERAS_SIGNS_WITH_RATE[kind]))
            elif first and kind in _KERAS_GRADIENT_MEANS:
                found.append(Momentum(name, first, second, rate))
    return Motion(found, steps, has_schedule)
