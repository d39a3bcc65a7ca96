"""Removes the segments that PyTorch's wrappers add to a model's names."""

import collections
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from jax_ema._base.errors import CheckpointError, listing

Value = TypeVar("Value")

# No model has a child with one of these names, so they go wherever they stand.
CERTAIN = (
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "_fpw_module",
    "_forward_module",
)
_CERTAIN_SET = frozenset(CERTAIN)
# DDP's and Opacus's segments, which can also be real children.
DOUBTFUL = ("module", "_module")
_BESIDE_THE_WRAPPED = "n_averaged"  # AveragedModel keeps this outside its `module`.


def strip_prefixes(
    state_dict: Mapping[str, Value], *, like: Iterable[str] | None = None
) -> dict[str, Value]:
    """The state dict under the unwrapped model's names.

    The segments of `torch.compile`, FSDP, activation checkpointing, Fabric and Opacus go at any
    depth. A leading `module.` goes while every name has it. Two names that would become one raise
    `CheckpointError`.

    >>> from jax_ema import pytorch
    >>> pytorch.strip_prefixes({"module.dit._orig_mod.pos": 1, "module.gate.module.bias": 2})
    {'dit.pos': 1, 'gate.module.bias': 2}

    Args:
        state_dict: Any mapping from names.
        like: The model's own names, as a state dict or a list. It settles whether a `module` is a
            wrapper or a real child.

    Returns:
        A dict with the same values.

    Raises:
        CheckpointError: Two names would become one.
    """
    return {new: state_dict[old] for old, new in unwrap(state_dict, checked_names(like)).items()}


def unwrap(names: Collection[str], like: Iterable[str] | None = None) -> dict[str, str]:
    """Each name's clean spelling."""
    if not may_be_wrapped(names):
        return dict(zip(names, names, strict=True))
    own = set(map(_segments, like or ()))
    clean = _without_leading({name: _segments(name) for name in names}, own)
    clean = _matched(clean, own) if own else _without_opacus(clean)
    result = {name: ".".join(parts) for name, parts in clean.items()}
    _require_distinct(result)
    return result


def _without_leading(
    names: dict[str, tuple[str, ...]], own: set[tuple[str, ...]]
) -> dict[str, tuple[str, ...]]:
    """Less the wrappers that all names begin with, or as many of those as fit the model's own."""
    most = _common_wrappers([parts for name, parts in names.items() if name != _BESIDE_THE_WRAPPED])

    def strip(count: int) -> dict[str, tuple[str, ...]]:
        return {name: parts[min(count, len(parts) - 1) :] for name, parts in names.items()}

    if not own:
        return strip(most)
    options = map(strip, reversed(range(most + 1)))
    return max(options, key=lambda option: sum(parts in own for parts in option.values()))


def _require_distinct(clean: dict[str, str]) -> None:
    if len(set(clean.values())) == len(clean):
        return
    groups = collections.defaultdict(list)
    for old, new in clean.items():
        groups[new].append(old)
    clashes = (f"{' and '.join(olds)} -> {new}" for new, olds in groups.items() if len(olds) > 1)
    raise CheckpointError(
        "Without their wrappers, different weights would share a name. Keep one of each."
        + listing("names", clashes)
    )


def may_be_wrapped(names: Iterable[str]) -> bool:
    """A quick test that spares most large models the work on each name."""
    text = "\n".join(names)
    return "module." in text or "_orig_mod." in text


def checked_names(like: Iterable[str] | None) -> list[str] | None:
    if like is None:
        return None
    names = list(like) if isinstance(like, Iterable) and not isinstance(like, str) else [None]
    if not all(isinstance(name, str) for name in names):
        raise TypeError("`like` must be the PyTorch model's state dict, or a list of its names.")
    return names  # type: ignore[return-value]


def ordered_names(param_names: Iterable[str] | None) -> list[str] | None:
    """`checked_names`, for an argument whose order counts."""
    if isinstance(param_names, set | frozenset):
        raise TypeError("param_names gives an order, and a set has none. Pass a list.")
    return checked_names(param_names)


def skeleton(name: str) -> str:
    """What is left of a name without anything that might be a wrapper."""
    return ".".join(_without(name.split("."), CERTAIN + DOUBTFUL)) if "mod" in name else name


def _segments(name: str) -> tuple[str, ...]:
    parts = name.split(".")
    return tuple(parts) if _CERTAIN_SET.isdisjoint(parts) else _without(parts, CERTAIN)


def _without(parts: list[str], wrappers: tuple[str, ...]) -> tuple[str, ...]:
    return (*(part for part in parts[:-1] if part not in wrappers), parts[-1])


def _common_wrappers(names: list[tuple[str, ...]]) -> int:
    count = 0
    while names and all(count < len(p) - 1 and p[count] in DOUBTFUL for p in names):
        if len({p[count] for p in names}) > 1:
            break
        count += 1
    return count


def _without_opacus(names: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """A wrapper has no other child, so a `_module` with siblings is real."""
    if not any("_module" in p for p in names.values()):
        return names
    mixed = {p[:i] for p in names.values() for i, part in enumerate(p) if part != "_module"}
    return {
        name: (*(s for i, s in enumerate(p[:-1]) if s != "_module" or p[:i] in mixed), p[-1])
        for name, p in names.items()
    }


def _matched(
    names: dict[str, tuple[str, ...]], own: set[tuple[str, ...]]
) -> dict[str, tuple[str, ...]]:
    """Gives each stray name the one unclaimed name of the model that has only wrappers less."""
    if own.issuperset(names.values()):
        return names
    free = collections.defaultdict(list)
    for parts in own - set(names.values()):
        free[_without(list(parts), DOUBTFUL)].append(parts)
    result = _without_opacus(names) | {name: p for name, p in names.items() if p in own}
    for name, parts in names.items():
        if parts not in own:
            fits = [p for p in free[_without(list(parts), DOUBTFUL)] if _is_within(p, parts)]
            result[name] = fits[0] if len(fits) == 1 else result[name]
    return result


def _is_within(short: tuple[str, ...], long: tuple[str, ...]) -> bool:
    remaining = iter(long)
    return all(part in remaining for part in short)
