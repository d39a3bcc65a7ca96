"""The pieces of an average that this package stored, and the trained weights of each."""

import dataclasses

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.locations import join
from jax_ema._files.layouts.claims import Piece
from jax_ema._files.reading.decision import Average
from jax_ema._files.reading.networks import Options
from jax_ema._trees import covering
from jax_ema.checkpoint._filling import loading


def take(name: str, options: Options) -> Tensor:
    if agreed := options.find_agreed():
        return agreed
    raise CheckpointError(
        f"{name} is not averaged, and nothing in the checkpoint says whose value it should have. "
        "Pass the location of the network that was averaged, as in "
        f"online={next(iter(options.tensors))!r}." + listing("it is in", options.tensors)
    )


def list_all(average: Average, online: str | None) -> list[Piece]:
    """`online` is the location of the trained network, if the caller has named it."""
    copies = average.copies
    trained = (copies.trained,) if copies.trained else ()
    first, *_ = pieces = list(average.claim.pieces) or [Piece(copies.average, networks=trained)]
    if online is None:
        return pieces
    named = _find_named(first, online)
    others = tuple(one for one in first.all_networks if not one.overlaps(named))
    return [
        dataclasses.replace(piece, networks=(named,), others=others)
        if piece.networks == first.networks
        else piece
        for piece in pieces
    ]


def _find_named(piece: Piece, online: str) -> Candidate:
    """The location may also hold Linen's variables, or only a base that was stored apart."""
    whole = piece.average.index.whole
    location = whole.resolve(online)
    for network in piece.all_networks:
        if network.location in (location, join(location, covering.WEIGHTS)):
            return network
    return Candidate(whole, location, more=piece.networks if len(piece.networks) == 1 else ())


def list_stored(copy: Candidate) -> Tensors:
    """Its tensors. A piece whose mask left out every weight has none."""
    return copy.require_whole() if copy.tensors else {}


def name_leaves(copy: Candidate) -> Tensors:
    """Its tensors, under the names that the same leaves have in a live tree."""
    return loading.trim_names(list_stored(copy))


def outline(average: Candidate) -> covering.Outline:
    holes = (key for key, value in average.entries.items() if value is None)
    return covering.Outline(name_leaves(average), {key.removesuffix(".value") for key in holes})
