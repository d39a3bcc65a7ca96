"""Where each leaf of a model comes from, when it gets a stored average.

The average comes first, then the network that was averaged, then what lies beside that network,
such as Linen's batch statistics. The model's own values serve last.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from jax_ema._base import keywords, network_keys
from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._base.weights.weights import Weights
from jax_ema._files.index import neighbours
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.locations import join, last
from jax_ema._files.index.neighbours import Neighbours
from jax_ema._files.reading.views import weight_facts
from jax_ema._files.saved_run.links import Piece
from jax_ema._files.saved_run.networks import Options, list_trained
from jax_ema._trees import covering, paths, placement
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling import inventory
from jax_ema.checkpoint._filling.matching import Source

_Value = TypeVar("_Value")
# The words of a key under which a run stores the weights that it does not train.
_BASE_WORDS = frozenset({"base", "frozen", "backbone", "pretrained", "rest", "static"})


def trim_names(tensors: Mapping[str, _Value]) -> dict[str, _Value]:
    """Under the names that `paths.named` gives the same leaves in a live tree."""
    return {".".join(paths.trim(tuple(name.split(".")))): t for name, t in tensors.items()}


def list_stored(copy: Candidate) -> Tensors:
    """Its tensors. A piece whose mask left out every weight has none."""
    return copy.require_whole() if copy.tensors else {}


def outline(average: Candidate) -> covering.Outline:
    holes = {key.removesuffix(".value") for key, value in average.entries.items() if value is None}
    return covering.Outline(trim_names(list_stored(average)), holes)


def from_weights(weights: Weights, tree: Any) -> Source:
    """For weights that are the whole model, but perhaps for its batch statistics."""
    own = inventory.list_weights(tree)
    stored, origin = trim_names(weights.tensors), weights._origin
    names = {old: new for new, old in covering.match_names(map(".".join, own), stored).items()}
    # Averaged batch statistics may go unused, as for a `like` that is only the parameters.
    unused = {name for name in stored.keys() - names.keys() if _is_statistic(name)}
    kept = paths.without(stored, unused if origin.has_joined_statistics else ())
    beside = Neighbours(trim_names(origin.rest), origin.home)

    def find_other(path: Path) -> Tensor | None:
        """What is no parameter may lie anywhere in the checkpoint."""
        options = {} if path[:1] == (covering.WEIGHTS,) else beside.find(".".join(path))
        return neighbours.take_same(options) if options else None

    def list_kept(lacking: Mapping[Path, Any]) -> list[Path]:
        """Statistics that the checkpoint has for several networks are not lacking, but unclear."""
        statistics = [path for path in lacking if _is_statistic(".".join(path))]
        return [path for path in statistics if not beside.find(".".join(path))]

    tensors = {names.get(name, name): tensor for name, tensor in kept.items()}
    return Source(tensors, find_other, list_kept, paths.named(tree).keys() - own.keys())


def _is_statistic(name: str) -> bool:
    return name.startswith(f"{covering.STATISTICS}.") or name.endswith((".mean", ".var"))


def from_pieces(
    pieces: Sequence[Piece],
    tree: Any,
    values: Mapping[str, Tensor] | None = None,
    is_trained: bool = False,
) -> Source:
    """For this package's own states, which show what they have left out.

    Args:
        pieces: Those of one average.
        tree: The model.
        values: Tensors to take in place of the pieces' own, under the same names.
        is_trained: The model is the trained one, so any NNX Variable may keep its value.
    """
    completion = _Completion(pieces, tree, trim_names(values or {}), is_trained)
    return Source(completion.averaged, completion.find_other, completion.list_kept)


class _Completion:
    """`averaged` and `_trained` go by the names that their leaves have in the model."""

    def __init__(self, pieces: Sequence[Piece], tree: Any, new: Tensors, is_trained: bool) -> None:
        self._tree, self._is_trained = tree, is_trained
        self._outlines = {piece: outline(piece.average) for piece in pieces}
        self._levels = covering.place(self._outlines, tree)
        self.averaged: Tensors = {}
        self._trained: dict[str, Options] = {}
        for piece, level in self._levels.items():
            self._add(piece, level, new)

    def _add(self, piece: Piece, level: str, new: Tensors) -> None:
        stored = trim_names(list_stored(piece.average))
        own = {join(level, name): new.get(name, tensor) for name, tensor in stored.items()}
        if not own.keys().isdisjoint(self.averaged):
            raise CheckpointError(
                "Several states hold an average of the same weights. Pass at= the one to take."
                + listing("the averages are at", (str(one.average) for one in self._levels))
            )
        for name, options in trim_names(list_trained(piece)).items():
            self._trained.setdefault(join(level, name), options)
        if piece.is_new and not new:
            own |= {name: self._trained[name].take(name) for name in own if name in self._trained}
        self.averaged |= own

    @functools.cached_property
    def _parameters(self) -> set[Path]:
        return covering.list_parameters(self._tree)

    def find_other(self, path: Path) -> Tensor | None:
        name = ".".join(path)
        if name in self._trained:
            return self._trained[name].take(name)
        found = self._neighbours.find(name)
        if not found and covering.has_collections(self._tree):
            found = self._neighbours.find(".".join(path[1:]))
        if path in self._parameters:  # It may as well be another model's.
            found = {
                at: t for at, t in found.items() if _BASE_WORDS & network_keys.list_own_words([at])
            }
        return Options(found, len(found)).take(name) if found else None

    @functools.cached_property
    def _neighbours(self) -> Neighbours:
        first = next(iter(self._levels))
        models = (one for piece in self._levels for one in (piece.average, *piece.all_networks))
        taken = {name for model in models for name in model.full_names}
        rest = weight_facts.list_rest(first.average.index.whole, taken.__contains__)
        home = first.networks[0] if len(first.networks) == 1 else first.average
        return Neighbours(trim_names(rest), home.full_location)

    def list_kept(self, lacking: Mapping[Path, Any]) -> set[Path]:
        """Of the leaves that the checkpoint lacks, those that the run did not train."""
        if not lacking:
            return set()
        is_all = len(self._levels) == len(self._outlines)
        others = set(map(str, covering.list_other_collections(self._tree, self.averaged, is_all)))
        kept = {path for path in lacking if others.intersection(path[:1]) or self._is_hole(path)}
        if paths.is_nnx(self._tree, "State"):
            kept |= self._list_nnx_base(lacking)
        for path in sorted(kept & self._parameters):
            self._require_no_stored_value(".".join(path), lacking[path])
        return kept

    def _is_hole(self, path: Path) -> bool:
        return any(
            self._outlines[piece].leaves_out(".".join(path[1:] if level else path))
            for piece, level in self._levels.items()
            if not level or path[:1] == (level,)
        )

    def _list_nnx_base(self, lacking: Collection[Path]) -> set[Path]:
        """The optimizer's `wrt` filter leaves no trace, so a base must be told from an added layer.

        A base is of another type of Variable than all the stored weights, as a LoRA's is.
        """
        if self._is_trained:
            return set(lacking)
        variables = paths.named(self._tree, lambda node: paths.is_nnx(node, "Variable"))
        trained = {path for path in self._parameters if ".".join(path) in self._trained}
        stored = (v for p, v in variables.items() if p in trained or ".".join(p) in self.averaged)
        kinds = tuple(set(map(type, stored)))
        return {path for path in lacking if not isinstance(variables.get(path), kinds)}

    def _require_no_stored_value(self, name: str, leaf: Any) -> None:
        """The model's own parameter must not stand in for one that is stored under another key."""
        for at, tensor in self._neighbours.find(name).items():
            is_teacher = keywords.meaning(last(at)) == "follower"
            if tensor.shape == leaf.shape and not is_teacher and not placement.is_abstract(leaf):
                raise CheckpointError(
                    f"{name} is not averaged, and only {at} has it. If that is the rest of the "
                    f"network, pass online={at!r}. To keep like's own values, name them with "
                    "`fresh`."
                )
