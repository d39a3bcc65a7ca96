"""The averages of `ema` and `averager` in a checkpoint, as claims."""

import dataclasses
from collections.abc import Callable

from jax_ema._base.weights.tensors import Tensor
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import join
from jax_ema._files.layouts.claims import Aside, Bookkeeping, Claim, Copies
from jax_ema._files.saved_run.description import SavedAverage, SavedRun
from jax_ema._files.saved_run.links import Piece

_INCOMPLETE = "the average leaves out some weights, and no trained ones were found."
_PLACEHOLDER = "The link has not been called yet, so its average is the trained weights."


def own_averages(index: Index) -> list[Claim]:
    return list(map(_make_claim, SavedRun(index).list_averages()))


def _make_claim(saved: SavedAverage) -> Claim:
    trained = _join_networks(saved.pieces)
    new = [piece.average for piece in saved.pieces if piece.is_new and trained]
    return Claim(
        Copies(saved.whole, trained, derive=_replace_placeholders(new) if new else None),
        saved.whole.location,
        Bookkeeping(saved.scalars.count, saved.scalars.settings),
        name=join(saved.link.key, saved.name) if saved.is_rivalled else saved.name,
        asides=tuple(Aside(placeholder, "other", _PLACEHOLDER) for placeholder in new),
        warnings=_list_warnings(saved),
        fault=_explain_fault(saved),
        saved=saved,
    )


def _explain_fault(saved: SavedAverage) -> str | None:
    fault = saved.fault
    if fault is None:
        return None
    return f"{fault.cause}\nTo take it all the same, pass at={fault.location!r} (--at)."


def _list_warnings(saved: SavedAverage) -> tuple[str, ...]:
    """A snapshot never has the trained weights."""
    has_holes = len(saved.whole.tensors) < len(saved.whole.entries)
    is_snapshot = "snapshot" in saved.link.index.contents.metadata
    found = [_INCOMPLETE] if has_holes and not saved.pieces[0].networks and not is_snapshot else []
    if saved.scalars.damage:
        found.append(f"the average's count cannot be read. {saved.scalars.damage}")
    return tuple(found)


def _join_networks(pieces: tuple[Piece, ...]) -> Candidate | None:
    """Averaged batch statistics have their trained values apart from the weights, or have none."""
    if len(pieces[0].networks) != 1:
        return None
    own = (piece.networks[0] if len(piece.networks) == 1 else piece.average for piece in pieces)
    first, *more = {network.full_location: network for network in own}.values()
    return dataclasses.replace(first, more=tuple(more))


def _replace_placeholders(new: list[Candidate]) -> Callable[[Tensor, Tensor], Tensor]:
    """A `derive` that gives the trained weights for the tensors of these new links."""
    placeholders = {tensor for piece in new for tensor in piece.tensors.values()}
    return lambda weight, stored: weight if stored in placeholders else stored
