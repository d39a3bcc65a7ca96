"""Finds the average that a JAX run kept by itself, for `checkpoint.adopt`."""

import functools
from typing import Any

from jax_ema._base.errors import CheckpointError, differences, listing, warn
from jax_ema._base.weights import dtypes
from jax_ema._base.weights.tensors import Tensor
from jax_ema._core.decay import whole
from jax_ema._files.index.locations import join
from jax_ema._files.reading.reading import read
from jax_ema._files.reading.views.checkpoint import Checkpoint
from jax_ema._files.storage.addresses import Address
from jax_ema._trees import covering, paths
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling import completing, loading
from jax_ema.checkpoint._restoring.changes import Adoption


def find_other_average(path: Address, step: int | None) -> str | None:
    """The location of a sure average that is in no link."""
    try:
        averages = read(path, step=step)._decision.averages.values()
    except CheckpointError:
        return None
    others = (average for average in averages if average.is_sure and not average.layout.is_ours)
    return next((str(average.copies.average) for average in others), None)


def describe(ckpt: Checkpoint, count: int | None) -> Adoption:
    decision = ckpt._decision
    if not decision.averages:
        raise CheckpointError(
            f"No average that has acted was found in {ckpt.path}. Pass at= its location, or start "
            "a new one with restore(init_ema_from=...)."
            + decision.index.list_choices("tensors are at")
        )
    average = decision.default
    rivals = (one for one in decision.averages.values() if one is not average and one.is_sure)
    if average is None or any(rivals):
        places = (str(one.copies.average) for one in decision.averages.values())
        raise CheckpointError(
            f"{ckpt.path} has several averages. Pass at= the one to adopt, and keep the others in "
            f"`like`.{listing('they are at', places)}"
        )
    if average.layout.is_ours:
        raise CheckpointError(f"The average in {ckpt.path} is in a link already. Use restore.")
    if average.copies.derive:
        raise CheckpointError(
            f"The average in {ckpt.path} is its optimizer's, which goes on keeping it. Use restore."
        )
    if average.copies.is_exchanged:
        raise CheckpointError(
            f"adopt would take the average in {ckpt.path} for its trained weights, since the two "
            "were exchanged. Restore the run as it is, exchange them, and save it for adopt."
        )
    holder = join(average.copies.average.index.base, average.claim.key)
    return Adoption(holder, _settle_count(ckpt, count), functools.partial(_load, ckpt))


def _settle_count(ckpt: Checkpoint, given: int | None) -> int:
    count = next((n for n in (given, ckpt.count(), ckpt.step) if n is not None), None)
    if count is None:
        raise CheckpointError(
            f"{ckpt.path} has neither a count for its average nor a step. Pass count=, the number "
            "of updates so far."
        )
    return whole("count", count, 0)


def _load(ckpt: Checkpoint, wanted: dict[Path, Any], name: str) -> dict[Path, Any]:
    tensors = completing.trim_names(ckpt.ema().tensors)
    leaves = {".".join(path): leaf for path, leaf in wanted.items()}
    names = covering.match_names(leaves, tensors)
    found = {name: tensors[stored] for name, stored in names.items()}
    if problems := differences(leaves, found, (f"the link's {name!r}", "the stored average")):
        raise CheckpointError(
            f"The average in {ckpt.path} does not fit the link.{problems}\nPass at= the tree that "
            "has the link's weights, or give the link the old average's mask."
        )
    _warn_of_dropped(ckpt, paths.without(tensors, set(names.values())))
    return {path: loading.load_leaf(path, found[".".join(path)], x) for path, x in wanted.items()}


def _warn_of_dropped(ckpt: Checkpoint, rest: dict[str, Tensor]) -> None:
    """What the old average only borrowed from the trained weights is not lost."""
    average = ckpt._decision.default
    own = set(average.names.averaged.values()) if average else set()
    if lost := [name for name, t in rest.items() if t in own and dtypes.is_inexact(t.dtype)]:
        warn(
            f"The link does not cover all that {ckpt.path} averaged. For the rest, the trained "
            f"values count from now on.{listing('dropped', lost)}"
        )
