"""The states of `ema` and `averager` in a checkpoint."""

import collections
import itertools
import math

from jax_ema import _chains
from jax_ema._errors import CheckpointError
from jax_ema._index import nesting
from jax_ema._index.candidates import Candidate
from jax_ema._index.claims import Aside, Bookkeeping, Claim, Copies
from jax_ema._index.index import Index
from jax_ema._index.locations import is_within, is_within_any, join, last, list_prefixes, relative
from jax_ema._optimizers import optimizer_states
from jax_ema._optimizers.optimizer_states import AVERAGES
from jax_ema._weights import order

_USUAL_KEYS = ("params", "model")
_INCOMPLETE = "the average leaves out some weights, and no trained ones were found."
_NEW_MARK = -(2.0**-60)  # As in docs/formats.md.
_PLACEHOLDER = "The link has not been called yet, so its average is the trained weights."


def own_averages(index: Index) -> list[Claim]:
    """The states of `ema` and `averager`. Those over disjoint weights hold parts of one average."""
    states = collections.defaultdict(list)
    for state in index.holders(AVERAGES):
        location = join(index.base, state, AVERAGES)
        for name in nesting.find_subtree(index.whole.contents.root, location):
            states[name].append(state)
    claims = []
    for name, own in sorted(states.items()):
        parts = [Candidate(index, join(state, AVERAGES, name)) for state in own]
        weights = [key for part in parts for key in part.tensors]
        if len(set(weights)) == len(weights):
            claims.append(_read_states(index, own, name, name))
        else:
            claims += [_read_states(index, [state], name, join(state, name)) for state in own]
    return claims


def _read_states(index: Index, states: list[str], name: str, title: str) -> Claim:
    first, *more = (Candidate(index, join(state, AVERAGES, name)) for state in states)
    average = Candidate(index, first.location, more=tuple(more))
    if snapshot := index.contents.metadata.get("snapshot"):
        return Claim(
            Copies(average), first.location, Bookkeeping(snapshot.get("count")), name=title
        )
    copies, bookkeeping, warnings = Copies(average, _find_trained(average)), Bookkeeping(), []
    if copies.trained is None and len(average.tensors) < len(average.entries):
        warnings.append(_INCOMPLETE)
    fault, asides = next(filter(None, (_explain_position(index, s) for s in states)), None), []
    try:
        bookkeeping = _read_bookkeeping(index, states[0], name)
        fault = fault or next(filter(None, (_explain_decay(index, s, name) for s in states)), None)
        if copies.trained and all(_is_new(index, state, name) for state in states):
            copies = Copies(average, copies.trained, derive=lambda trained, stored: trained)
            asides.append(Aside(average, "other", _PLACEHOLDER))
    except CheckpointError as error:  # The average itself may still be whole.
        warnings.append(f"the average's count cannot be read. {error}")
    return Claim(
        copies,
        first.location,
        bookkeeping,
        name=title,
        asides=tuple(asides),
        warnings=tuple(warnings),
        fault=fault,
    )


def _is_new(index: Index, state: str, name: str) -> bool:
    if index.count(state, "count"):
        return False
    filled, mark = (index.value(state, field, name) for field in ("filled", "filled_residual"))
    return bool(filled == 0 and mark == _NEW_MARK)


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
        f"{_chains.MISPLACED}\nIf this is no chain, or what follows changes nothing, pass "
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
    return _chains.find_culprit(nodes, keys) is not None


def _read_bookkeeping(index: Index, state: str, name: str) -> Bookkeeping:
    settings = index.settings(state, "every", "start", "debias")
    last_decay = index.value(state, "last_decay", name)
    settings["last_decay"] = None if _is_nan(last_decay) else last_decay
    return Bookkeeping(index.count(state, "count"), settings)


def _find_trained(average: Candidate) -> Candidate | None:
    """The subtree outside the optimizers that has exactly the average's names and shapes.

    Of several, it is the one nearest to the average, as `params` is within one `TrainState`.
    """
    index = average.index.whole
    apart = [average.full_location, *optimizer_states.locate(index)]
    shapes = {(name, tensor.shape) for name, tensor in average.tensors.items()}
    ranked = collections.defaultdict(list)
    for location in _list_roots(index, next(iter(average.tensors), "")):
        candidate = Candidate(index, location)
        if is_within_any(location, apart):
            continue
        if shapes <= {(name, tensor.shape) for name, tensor in candidate.tensors.items()}:
            shared = order.shared_start(location.split("."), average.full_location.split("."))
            ranked[shared, last(location) in _USUAL_KEYS].append(candidate)
    best = ranked[max(ranked)] if ranked else []
    return best[0] if len(best) == 1 else None


def _list_roots(index: Index, name: str) -> list[str]:
    """The locations that have a tensor of this name."""
    roots = [key[: -len(name) - 1] for key in index.entries if f".{key}".endswith(f".{name}")]
    if name == nesting.LONE:
        roots += [key for key in index.entries if key not in index.groups]
    return roots
