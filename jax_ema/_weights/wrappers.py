"""Removes the segments that PyTorch's wrappers add to a model's names."""

import collections
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from jax_ema._errors import CheckpointError, listing

Value = TypeVar("Value")

# No model has a child with one of these names, so they go wherever they stand.
CERTAIN = (
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "_fpw_module",
    "_forward_module",
)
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
        like: The model's own names, as a state dict or a list. It settles whether a `module` is
            a wrapper or a real child.
    """
    return {new: state_dict[old] for old, new in unwrap(state_dict, checked_names(like)).items()}


def unwrap(names: Collection[str], like: Iterable[str] | None = None) -> dict[str, str]:
    """Each name's clean spelling."""
    if not may_be_wrapped(names):
        return dict(zip(names, names, strict=True))
    parts = {name: _segments(name) for name in names}
    own = {_segments(name) for name in like or ()}
    lead = _common_wrappers([p for name, p in parts.items() if name != _BESIDE_THE_WRAPPED])

    def stripped(count: int) -> dict[str, tuple[str, ...]]:
        return {name: p[min(count, len(p) - 1) :] for name, p in parts.items()}

    options = map(stripped, range(lead, -1 if own else lead - 1, -1))
    clean = max(options, key=lambda option: sum(p in own for p in option.values()))
    clean = _matched(clean, own) if own else _without_opacus(clean)

    result = {name: ".".join(p) for name, p in clean.items()}
    if len(set(result.values())) < len(result):
        groups = collections.defaultdict(list)
        for old, new in result.items():
            groups[new].append(old)
        raise CheckpointError(
            "Without their wrappers, different weights would share a name. Keep one of each."
            + listing("names", (f"{' and '.join(g)} -> {n}" for n, g in groups.items() if g[1:]))
        )
    return result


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


def skeleton(name: str) -> str:
    """What is left of a name without anything that might be a wrapper."""
    return ".".join(_without(name.split("."), CERTAIN + DOUBTFUL)) if "mod" in name else name


def _segments(name: str) -> tuple[str, ...]:
    return _without(name.split("."), CERTAIN)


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
