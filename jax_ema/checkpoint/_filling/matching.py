"""Pairs the leaves of a JAX model with stored tensors that have the same names. It loads none."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError, differences
from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._trees import paths, placement
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling import resizing, selecting
from jax_ema.checkpoint._filling.selecting import Patterns, Spelling

_STATISTICS = {"mean": 0, "var": 1}  # Flax's names, each with its initial value.


@dataclasses.dataclass(frozen=True)
class Edits:
    """The weights in which a model differs from the stored one, as the caller has named them."""

    fresh: Patterns = ()
    resized: Patterns = ()


@dataclasses.dataclass(frozen=True)
class Source:
    """Where the leaves of a model come from.

    Attributes:
        tensors: Those that the model must all take, by its own names.
        find_other: For a leaf that is not among them, its tensor elsewhere in the checkpoint.
        list_kept: Of the leaves that the checkpoint lacks, those that may keep their own values.
        ignored: The leaves that are no part of the stored model, such as random streams.
    """

    tensors: Tensors
    find_other: Callable[[Path], Tensor | None]
    list_kept: Callable[[Mapping[Path, Any]], Collection[Path]]
    ignored: Collection[Path] = ()


def match(
    tree: Any, leaves: Mapping[Path, Any], source: Source, edits: Edits | None
) -> dict[Path, Tensor]:
    """The tensor for each leaf, but for those that keep their own values.

    One that is to be resized has another shape than its leaf.
    """
    by_name = {".".join(path): path for path in leaves if path not in source.ignored}
    wanted = {name: leaves[path] for name, path in by_name.items()}
    found = paths.without(source.tensors, set(map(".".join, source.ignored)))
    spellings = _spell(tree, by_name, found)
    asked = edits or Edits()
    fresh = selecting.select("fresh", asked.fresh, spellings)
    named = selecting.select("resized", asked.resized, spellings)

    found, kept = _complete(
        paths.without(found, fresh), paths.without(by_name, fresh), leaves, source
    )
    if edits is not None:
        kept -= {name for name in kept if _is_new_statistic(name, wanted[name])}
    resized = {name for name in named if resizing.can_resize(found.get(name), wanted.get(name))}
    settled = fresh | kept | resized
    _require_fit(paths.without(wanted, settled), paths.without(found, settled), spellings, edits)
    _require_values(wanted, found, fresh, resized)
    return {path: found[name] for name, path in by_name.items() if name in found}


def _spell(tree: Any, by_name: Mapping[str, Path], stored: Tensors) -> dict[str, Spelling]:
    """Of both sides, since a weight that was removed has a name too."""
    labels = paths.labels(tree)
    names = {name: name for name in stored} | {k: labels.get(p, k) for k, p in by_name.items()}
    return {name: Spelling.of((), label) for name, label in names.items()}


def _complete(
    found: Tensors, by_name: Mapping[str, Path], leaves: Mapping[Path, Any], source: Source
) -> tuple[Tensors, set[str]]:
    """The tensors with those found elsewhere, and the names that keep the model's own values."""
    absent = paths.without(by_name, found)
    others = {name: tensor for name, path in absent.items() if (tensor := source.find_other(path))}
    lacking = {path: leaves[path] for path in paths.without(absent, others).values()}
    kept = (path for path in source.list_kept(lacking) if not placement.is_abstract(lacking[path]))
    return found | others, set(map(".".join, kept))


def _is_new_statistic(name: str, leaf: Any) -> bool:
    """A batch norm that has seen no data would spoil every output of the trained weights."""
    start = _STATISTICS.get(name.rpartition(".")[2])
    return start is not None and bool((placement.read_ref(leaf) == start).all())


def _require_values(
    wanted: Mapping[str, Any], found: Tensors, fresh: set[str], resized: set[str]
) -> None:
    grown = {name for name in resized if resizing.grows(found[name], wanted[name])}
    resizing.require_values({name: wanted[name] for name in wanted.keys() & (fresh | grown)})


def _require_fit(
    wanted: Mapping[str, Any],
    found: Tensors,
    spellings: Mapping[str, Spelling],
    edits: Edits | None,
) -> None:
    wanted = {name: placement.describe_stored(leaf) for name, leaf in wanted.items()}
    if problems := differences(wanted, found, ("the model", "the checkpoint")):
        advice = _advise(wanted, found, spellings, edits) if edits else ""
        raise CheckpointError(
            f"The checkpoint does not fit the model.{problems}\nPass the model that was trained, "
            f"or the right subtree with at= (--at). An abstract leaf needs a stored value.{advice}"
        )


def _advise(
    wanted: Mapping[str, Any], found: Tensors, spellings: Mapping[str, Spelling], edits: Edits
) -> str:
    if wanted.keys().isdisjoint(found):
        return ""  # It is another model, or the wrong part of the checkpoint.
    same = {k for k in wanted.keys() & found.keys() if np.shape(wanted[k]) == found[k].shape}
    changed = list(paths.without({**wanted, **found}, same))
    reshaped = {name for name in changed if resizing.can_resize(found.get(name), wanted.get(name))}
    before = dataclasses.asdict(edits)
    return selecting.advise(
        selecting.list_options(changed, reshaped, set(changed), spellings, before)
    )
