"""Which pieces of an average a model asks for, and where in the model each belongs.

A piece is what one state holds. Linen's variables have a level of collections above the weights,
which the link usually does not see, and a run may average its batch statistics in a second state.
Live states and checkpoints both come here, so leaves go by their dotted names.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax

from jax_ema._trees import paths

Key = TypeVar("Key")
WEIGHTS, STATISTICS = "params", "batch_stats"


class Outline(NamedTuple):
    """The names of a piece's leaves; and, with dots for slashes, of what a mask left out."""

    leaves: Collection[str]
    holes: Collection[str]

    @classmethod
    def of(cls, tree: Any) -> "Outline":
        nodes = {".".join(path): node for path, node in paths.named(tree, paths.is_hole).items()}
        holes = {name for name, node in nodes.items() if paths.is_hole(node)}
        return cls(nodes.keys() - holes, set(map(paths.with_dots, holes)))

    def leaves_out(self, name: str) -> bool:
        return any(start in self.holes for start in paths.list_starts(name))


def has_collections(variables: Any) -> bool:
    if not isinstance(variables, Mapping) or paths.is_nnx(variables, "State"):
        return False
    return any(isinstance(variables.get(name), Mapping) for name in (WEIGHTS, STATISTICS))


def place(pieces: Mapping[Key, Outline], like: Any) -> dict[Key, str]:
    """The pieces that `like` asks for, each with the collection that it goes into, or with "".

    A piece that `like` has nothing of is passed over, unless it fills the holes of another, or no
    piece fits at all. It is then listed, so that the caller reports the mismatch.
    """
    found = _place_by_names(pieces, like)
    if not found:
        return dict.fromkeys(pieces, "")
    for key in pieces.keys() - found.keys():
        for other, level in list(found.items()):
            if any(map(pieces[other].leaves_out, pieces[key].leaves)):
                found[key] = level
    return {key: found[key] for key in pieces if key in found}


def _place_by_names(pieces: Mapping[Key, Outline], like: Any) -> dict[Key, str]:
    """The pieces that share names with `like`, each with the level at which it shares the most."""
    wanted = {".".join(path) for path in paths.named(like)}
    levels = ["", *map(str, like)] if has_collections(like) else [""]
    found = {}
    for key, piece in pieces.items():
        shared = {level: len(wanted.intersection(_shift(piece.leaves, level))) for level in levels}
        if any(shared.values()):
            found[key] = max(levels, key=shared.__getitem__)
    return found


def _shift(names: Collection[str], level: str) -> list[str]:
    return [f"{level}.{name}".strip(".") for name in names] if level else list(names)


def match_names(wanted: Iterable[str], stored: Collection[str]) -> dict[str, str]:
    """What some stored weights call each of a model's leaves, for those that they have.

    One side may hold Linen's variables, and the other only what is inside their collections.
    """
    names = list(wanted)
    inside = [re.sub(rf"^({WEIGHTS}|{STATISTICS})(\.|$)", "", name) for name in names]
    options = (
        {name: own for name, own in zip(names, theirs, strict=True) if own in stored}
        for theirs in (names, _shift(names, WEIGHTS), inside)
    )
    return max(options, key=len)


def list_other_collections(like: Any, averaged: Collection[str], is_all: bool) -> list[str]:
    """The collections of Linen's variables that have none of these averaged leaves.

    Unless those are all that is averaged, `params` is never among them: a piece that was passed
    over may be the average of other weights, and the trained ones must not stand in for it.
    """
    if not has_collections(like):
        return []
    covered = {name.partition(".")[0] for name in averaged}
    if covered.isdisjoint(map(str, like)):
        return []
    return [key for key in like if str(key) not in covered and (is_all or key != WEIGHTS)]


def list_parameters(weights: Any) -> set[paths.Path]:
    """The leaves that are parameters, frozen or not, and no batch statistics or caches."""
    if has_collections(weights):
        return {path for path in paths.named(weights) if path[0] == WEIGHTS}
    nodes = paths.named(weights, lambda node: paths.is_nnx(node, "Variable"))
    return {
        path
        for path, node in nodes.items()
        if paths.is_nnx(node, "Param") or not paths.is_nnx(node, "Variable")
    }


def count_elements(tree: Any) -> int:
    return sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(tree))
