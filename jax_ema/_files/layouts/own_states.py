"""The states of `ema` and `averager` in a checkpoint."""

import collections
import itertools
import math

from jax_ema._base import chains
from jax_ema._base.errors import CheckpointError
from jax_ema._files.index import nesting
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import is_within, join, list_prefixes, relative
from jax_ema._files.layouts.claims import Bookkeeping, Claim, Copies, Piece
from jax_ema._files.optimizers.optimizer_states import AVERAGES

_NEW_MARK = -(2.0**-60)  # As in docs/formats.md.


def own_averages(index: Index) -> list[Claim]:
    """The states of `ema` and `averager`. Those over disjoint weights hold parts of one average."""
    states = collections.defaultdict(list)
    for state in index.holders(AVERAGES):
        location = join(index.base, state, AVERAGES)
        for name in nesting.find_subtree(index.whole.contents.root, location):
            states[name].append(state)
    claims = []
    for name, own in sorted(states.items()):
        parts = {state: Candidate(index, join(state, AVERAGES, name)) for state in own}
        weights = [key for part in parts.values() for key in part.tensors]
        if len(set(weights)) == len(weights):
            claims.append(_read_states(index, parts, name, name))
        else:
            claims += [_read_states(index, {s: parts[s]}, name, join(s, name)) for s in own]
    return claims


def _count_elements(part: Candidate) -> int:
    return sum(tensor.size for tensor in part.tensors.values())


def _read_states(index: Index, parts: dict[str, Candidate], name: str, title: str) -> Claim:
    """The largest state has the count, since another may only average the batch statistics."""
    states = sorted(parts, key=lambda state: -_count_elements(parts[state]))
    first, *more = (parts[state] for state in states)
    copies = Copies(Candidate(index, first.location, more=tuple(more)))
    if snapshot := index.contents.metadata.get("snapshot"):
        return Claim(copies, first.location, Bookkeeping(snapshot.get("count")), name=title)
    fault = next(filter(None, (_explain_position(index, state) for state in states)), None)
    warnings = []
    try:
        bookkeeping = _read_bookkeeping(index, states[0], name)
        fault = fault or next(filter(None, (_explain_decay(index, s, name) for s in states)), None)
        pieces = tuple(_read_piece(index, state, name, parts[state]) for state in states)
    except CheckpointError as error:  # The average itself may still be whole.
        bookkeeping, pieces = Bookkeeping(), tuple(Piece(parts[state]) for state in states)
        warnings.append(f"the average's count cannot be read. {error}")
    return Claim(
        copies,
        first.location,
        bookkeeping,
        name=title,
        warnings=tuple(warnings),
        fault=fault,
        pieces=pieces,
    )


def _read_piece(index: Index, state: str, name: str, average: Candidate) -> Piece:
    if index.count(state, "count"):
        return Piece(average)
    filled, mark = (index.value(state, field, name) for field in ("filled", "filled_residual"))
    return Piece(average, is_new=filled == 0 and mark == _NEW_MARK, is_set=bool(filled))


def _explain_decay(index: Index, state: str, name: str) -> str | None:
    if not _is_nan(index.value(state, "last_decay", name)):
        return None
    return (
        f"the average {name!r} was given a decay above 1, or NaN, which froze it. To take it all "
        f"the same, pass at={join(index.base, state, AVERAGES, name)!r} (--at)."
    )


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _explain_position(index: Index, state: str) -> str | None:
    """Why the link is not last, judged within the part that is being read."""
    location = join(index.base, state)
    if not state or not (_is_marked_misplaced(index, location) or _looks_misplaced(index, state)):
        return None
    return (
        f"{chains.MISPLACED}\nIf this is no chain, or what follows changes nothing, pass "
        f"at={location!r} (--at). The link's own state can always be read."
    )


def _is_marked_misplaced(index: Index, location: str) -> bool:
    """`checkpoint.save` saw the live state, and notes each such link with its chain or wrapper."""
    marks = index.contents.metadata.get("misplaced")
    culprit = marks.get(location) if isinstance(marks, dict) else None
    return isinstance(culprit, str) and is_within(culprit, index.base)


def _looks_misplaced(index: Index, state: str) -> bool:
    levels = ["", *(at for at in list_prefixes(state) if at in index.containers)]
    keys = [relative(inner, outer) for outer, inner in itertools.pairwise(levels)]
    nodes = [nesting.find_subtree(index.whole.contents.root, index.base)]
    for key in keys:
        nodes.append(nesting.find_subtree(nodes[-1], key))
    return chains.find_culprit(nodes, keys) is not None


def _read_bookkeeping(index: Index, state: str, name: str) -> Bookkeeping:
    settings = index.settings(state, "every", "start", "debias")
    last_decay = index.value(state, "last_decay", name)
    settings["last_decay"] = None if _is_nan(last_decay) else last_decay
    return Bookkeeping(index.count(state, "count"), settings)
