"""An average that this package stored, whole and in its stored structure, for no given model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax_ema._base.weights.tensors import Tensors
from jax_ema._base.weights.weights import Origin, Weights
from jax_ema._files.index import nesting
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.locations import join, last, parent
from jax_ema._files.saved_run.links import Piece
from jax_ema._files.saved_run.networks import Options, list_trained
from jax_ema.checkpoint._filling.completing import list_stored

_STREAM_FIELDS = ("key", "count")  # Of one of NNX's random streams.


def complete(pieces: Sequence[Piece]) -> Weights:
    """With the trained network's values for what it does not cover."""
    averaged: Tensors = {}
    for piece in pieces:
        averaged |= list_stored(piece.average)
    taken: Tensors = {}
    for piece in pieces:
        taken |= _take_trained(piece, averaged)
    nest = _make_nester([piece.average for piece in pieces])
    if not taken.keys() <= averaged.keys():
        nest = _make_whole_nester(pieces, is_nnx=nesting.is_nnx_state(nest(averaged)))
    return Weights(averaged | taken, _origin=Origin(nest=nest))


def _take_trained(piece: Piece, averaged: Tensors) -> Tensors:
    """What is not averaged, and what a link that has yet to be called only holds the place of."""
    placeholders = list_stored(piece.average) if piece.is_new else {}
    covered = averaged.keys() - placeholders.keys()
    trained = list_trained(piece)
    wanted = (name for name in trained if name not in covered and not _is_stream(name, trained))
    return {name: trained[name].take(name) for name in wanted}


def _make_whole_nester(pieces: Sequence[Piece], is_nnx: bool) -> Callable[[Mapping[str, Any]], Any]:
    """Into the structure of the trained networks, which have more than the average."""
    networks = [piece.networks[0] for piece in pieces if piece.networks]
    nest = _make_nester([*networks, *(piece.average for piece in pieces)])
    return lambda values: nesting.unbox_nnx_state(_prune(nest(values)), is_nnx)


def _make_nester(trees: list[Candidate]) -> Callable[[Mapping[str, Any]], Any]:
    locations = dict.fromkeys(one.full_location for tree in trees for one in (tree, *tree.more))
    return nesting.make_nester(trees[0].index.whole.contents.root, list(locations))


def _is_stream(name: str, trained: Mapping[str, Options]) -> bool:
    """`nnx.update` would put a stored key's bare data in place of the key."""
    fields = [trained.get(join(parent(name), field)) for field in _STREAM_FIELDS]
    if last(name) not in _STREAM_FIELDS or None in fields:
        return False
    return all(
        t.dtype.name == "uint32" for own in filter(None, fields) for t in own.tensors.values()
    )


def _prune(node: Any) -> Any:
    """Without the entries that got no value."""
    if not isinstance(node, dict):
        return node
    return {key: _prune(child) for key, child in node.items() if jax.tree.leaves(child)}
