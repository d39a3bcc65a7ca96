"""Where each leaf of a model comes from, when it gets an average that this package stored.

The average comes first, then the network that was averaged, then what lies beside that network,
such as Linen's batch statistics. The model's own values serve last.
"""

import functools
from collections.abc import Mapping
from typing import Any

from jax_ema._base import keywords
from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._files.index import neighbours
from jax_ema._files.index.locations import join, last
from jax_ema._files.layouts.claims import Piece
from jax_ema._files.reading import weight_facts
from jax_ema._files.reading.networks import Options, list_trained
from jax_ema._trees import covering, paths, placement
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._evaluating.pieces import name_leaves, outline, take
from jax_ema.checkpoint._filling import loading
from jax_ema.checkpoint._filling.matching import Source

# The words of a key under which a run stores the weights that it does not train.
_BASE_WORDS = frozenset({"base", "frozen", "backbone", "pretrained", "rest", "static"})


def make_source(pieces: list[Piece], tree: Any) -> Source:
    completion = _Completion(pieces, tree)
    return Source(completion.averaged, completion.find_other, completion.list_kept)


class _Completion:
    """`averaged` and `_trained` go by the names that their leaves have in the model."""

    def __init__(self, pieces: list[Piece], tree: Any) -> None:
        self._tree, self._parameters = tree, covering.list_parameters(tree)
        self._outlines = {piece: outline(piece.average) for piece in pieces}
        self._levels = covering.place(self._outlines, tree)
        self.averaged: Tensors = {}
        self._trained: dict[str, Options] = {}
        for piece, level in self._levels.items():
            self._add(piece, level)

    def _add(self, piece: Piece, level: str) -> None:
        own = {join(level, name): tensor for name, tensor in name_leaves(piece.average).items()}
        if not own.keys().isdisjoint(self.averaged):
            raise CheckpointError(
                "Several states hold an average of the same weights. Pass at= the one to take."
                + listing("the averages are at", (str(one.average) for one in self._levels))
            )
        for name, options in loading.trim_names(list_trained(piece)).items():
            self._trained.setdefault(join(level, name), options)
        if piece.is_new:
            own |= {name: take(name, self._trained[name]) for name in own if name in self._trained}
        self.averaged |= own

    def find_other(self, path: Path) -> Tensor | None:
        name = ".".join(path)
        if name in self._trained:
            return take(name, self._trained[name])
        found = self._neighbours.find(name)
        if not found and covering.has_collections(self._tree):
            found = self._neighbours.find(".".join(path[1:]))
        if path in self._parameters:  # It may as well be another model's.
            found = {
                at: t for at, t in found.items() if _BASE_WORDS & neighbours.list_own_words([at])
            }
        return take(name, Options(found, len(found))) if found else None

    @functools.cached_property
    def _neighbours(self) -> neighbours.Neighbours:
        first = next(iter(self._levels))
        models = (one for piece in self._levels for one in (piece.average, *piece.all_networks))
        taken = {name for model in models for name in model.full_names}
        rest = weight_facts.list_rest(first.average.index.whole, taken.__contains__)
        home = first.networks[0] if len(first.networks) == 1 else first.average
        return neighbours.Neighbours(loading.trim_names(rest), home.full_location)

    def list_kept(self, lacking: Mapping[Path, Any]) -> set[Path]:
        """Of the leaves that the checkpoint lacks, those that the run did not train."""
        is_all = len(self._levels) == len(self._outlines)
        others = set(map(str, covering.list_other_collections(self._tree, self.averaged, is_all)))
        kept = {path for path in lacking if others.intersection(path[:1]) or self._is_hole(path)}
        if lacking and paths.is_nnx(self._tree, "State"):
            kept |= self._list_nnx_base(lacking.keys() - kept)
        for path in sorted(kept & self._parameters):
            self._require_no_stored_value(".".join(path), lacking[path])
        return kept

    def _is_hole(self, path: Path) -> bool:
        return any(
            self._outlines[piece].leaves_out(".".join(path[1:] if level else path))
            for piece, level in self._levels.items()
            if not level or path[:1] == (level,)
        )

    def _list_nnx_base(self, lacking: set[Path]) -> set[Path]:
        """The optimizer's `wrt` filter leaves no trace, so a base must be told from an added layer.

        A base is of another type of Variable than what was averaged, as a LoRA's is, or it is at
        least half of the model. Without a trained network, nothing shows that a layer was added.
        """
        variables = paths.named(self._tree, lambda node: paths.is_nnx(node, "Variable"))
        kinds = tuple({type(v) for path, v in variables.items() if ".".join(path) in self.averaged})
        sizes = {
            p: covering.count_elements(v) for p, v in variables.items() if isinstance(v, kinds)
        }
        alike = lacking & sizes.keys()
        is_base = 2 * sum(sizes[path] for path in alike) >= sum(sizes.values())
        return lacking if is_base or not self._trained else lacking - alike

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
