"""Finds where else in a checkpoint a candidate's tensors recur, with the same names and shapes."""

from jax_ema._base.weights import dtypes, folds, wrappers
from jax_ema._base.weights.tensors import Shape
from jax_ema._files.index import values
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import is_within, is_within_any, join, last, parent, relative
from jax_ema._files.optimizers import optimizer_states

# An average may lack the buffers and the frozen weights, but not most of its model.
MIRROR_SHARE = 0.5
_MOST_MIRRORS = 64  # What recurs more often than this is a layer.
_WRAPPERS = wrappers.CERTAIN + wrappers.DOUBTFUL


def find(candidate: Candidate) -> list[Candidate]:
    """The candidates outside the optimizers that have most of this one's tensors."""
    index = candidate.index
    roots = _list_roots(index, list(_list_shapes(candidate)))
    if len(roots) > _MOST_MIRRORS:
        return []
    states, found = optimizer_states.locate(index), []
    for root in roots:
        if _is_own(root, candidate) or is_within_any(root, states):
            continue
        mirror = _take_model_at(root, candidate, states)
        if mirror and has_most_of(mirror, candidate):
            found.append(mirror)
    return found


def covers(candidate: Candidate, mirror: Candidate) -> bool:
    """Whether the candidate is large enough to be a copy of its mirror, and no layer of it."""
    folded_away = len(mirror.bare) - len(mirror.bare_as_in(candidate))
    return len(candidate.tensors) >= MIRROR_SHARE * (len(mirror.tensors) - folded_away)


def has_most_of(mirror: Candidate, candidate: Candidate) -> bool:
    """Whether it has most of the candidate's floats, with the same names and shapes."""
    shapes, theirs = _list_shapes(candidate), mirror.bare_as_in(candidate)
    shared = sum(name in theirs and theirs[name].shape == shape for name, shape in shapes.items())
    return shared > MIRROR_SHARE * len(shapes)


def list_near(candidate: Candidate) -> list[Candidate]:
    """The whole copies of it whose values are near, whatever they are called."""
    found = (mirror for mirror in find(candidate) if covers(candidate, mirror))
    return [mirror for mirror in found if values.are_near(candidate.bare, mirror.bare)]


def _list_shapes(candidate: Candidate) -> dict[str, Shape]:
    return {name: t.shape for name, t in candidate.bare.items() if dtypes.is_inexact(t.dtype)}


def _list_roots(index: Index, names: list[str]) -> list[str]:
    """The locations under which the first, the middle or the last of the names recurs."""
    if not names:
        return []
    roots: dict[str, None] = {}
    probes = dict.fromkeys((names[0], names[(len(names) - 1) // 2], names[-1]))
    for probe in (form for name in probes for form in (name, *folds.spell_spectral(name))):
        for name in index.by_leaf.get(last(probe), ()):
            if f".{wrappers.skeleton(name)}".endswith(f".{probe}"):
                roots[_climb(index, name, probe.count(".") + 1)] = None
    return list(roots)


def _climb(index: Index, name: str, segments: int) -> str:
    """The location so many segments above a name. Wrappers do not count."""
    while segments:
        if last(name) not in _WRAPPERS or name in index.entries:
            segments -= 1
        name = parent(name)
    while last(name) in _WRAPPERS and name not in index.containers:
        name = parent(name)
    return name


def _is_own(root: str, candidate: Candidate) -> bool:
    left_out = (join(candidate.location, key) for key in candidate.without)
    return is_within(root, candidate.location) and not is_within_any(root, left_out)


def _take_model_at(root: str, candidate: Candidate, states: list[str]) -> Candidate | None:
    """What lies at the root, less the candidate itself and any optimizer."""
    index = candidate.index
    inside = [at for at in (candidate.location, *states) if is_within(at, root)]
    if not inside:
        return Candidate(index, root)
    if inside == [candidate.location] and candidate.location not in index.containers:
        return Candidate(index, root, (relative(candidate.location, root),))
    tops = {name.partition(".")[0] for name in candidate.tensors}
    if len(tops) == 1 and not candidate.is_renamed:
        return None  # That child is the model, and a search one level down finds it.
    names = (name for name in index.under(root) if name.partition(".")[0] in tops)
    return Candidate.of_names(index, root, names)
