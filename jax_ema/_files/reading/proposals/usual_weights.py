"""The weights that the keys alone point to, in a checkpoint that has no sure average."""

from jax_ema._base import keywords
from jax_ema._base.errors import CheckpointError
from jax_ema._files.index.candidates import Candidate, is_weight
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import (
    holds_any,
    is_within,
    is_within_any,
    join,
    last,
    parent,
    relative,
)
from jax_ema._files.layouts import holders
from jax_ema._files.optimizers import coverage, optimizer_states
from jax_ema._files.reading.pairing import mirrors

MODEL_SHARE = 1 / 12  # Of a checkpoint's values. It holds fewer models than that.
FEW = 0.25  # Of a model's values. Less than this, and without layers, is no copy of it.
_JAX_DEPTH = 3  # Deeper than this, such a key is a layer's.
_FEWEST_LOOSE = 4  # A dict with so many keys is a model itself, and no wrapper of its one dict.


def find(index: Index) -> Candidate:
    """A bare set of weights, or the one with a usual key beside an optimizer and some counters."""
    if index.is_jax:
        return _find_in_jax_tree(index)
    states, location = optimizer_states.locate(index), ""
    while (inner := _enter(index, location, states)) is not None:
        location = inner
    _require_one_model(index, location, states)
    inside = (relative(state, location) for state in states if is_within(state, location))
    return Candidate(index, location, tuple(inside))


def count_values(candidate: Candidate) -> int:
    """The size of its tensors that lie outside the optimizers."""
    states = optimizer_states.locate(candidate.index)
    inside = [state for state in states if is_within(state, candidate.location)]
    starts = tuple(relative(state, candidate.location) + "." for state in inside)
    return sum(t.size for name, t in candidate.tensors.items() if not name.startswith(starts))


def explain_undecided(index: Index, cause: str) -> str:
    return (
        f"Cannot tell which weights in {index.path} are which: {cause}. Name their locations with "
        'layout={"ema": ..., "online": ...} (--ema-at, --online-at), or take one with at= (--at).'
        + index.list_choices("tensors are at")
    )


def _list_nested(index: Index, location: str, states: list[str]) -> list[str]:
    """The dicts at a location that could be a model."""
    children = (join(location, key) for key in index.groups.get(location, ()))
    nested = [child for child in children if child in index.containers and child not in states]
    if len(nested) < 2:
        return nested
    models = list(filter(_is_model, (Candidate(index, at) for at in nested)))
    dropped = list(filter(_is_surely_no_model, _list_few_numbers(models)))
    return [one.location for one in models if one not in dropped] or nested


def _is_model(candidate: Candidate) -> bool:
    return count_values(candidate) > 0 and candidate.has_weights() and not is_other_mean(candidate)


def is_other_mean(candidate: Candidate, location: str = "") -> bool:
    """Whether it is called the "ema" of something, and is no model: class prototypes, for one.

    `location` is that of its key, if that lies further out. A list of varied shapes may be one.
    """
    key = last(location or candidate.location)
    if not keywords.says_ema(key) or keywords.says_only_ema(key) or candidate.has_layers():
        return False
    shapes = {tensor.shape for tensor in candidate.tensors.values()}
    return len(shapes) < 2 or not holders.is_list(candidate)


def _is_surely_no_model(few: Candidate) -> bool:
    """A matrix may be a model's only weight, unless an optimizer is there and does not train it."""
    has_matrix = any(sum(size > 1 for size in t.shape) > 1 for t in few.tensors.values())
    return not has_matrix or coverage.has_stepped(few.index)


def is_few_numbers(candidate: Candidate, model: Candidate) -> bool:
    """Whether it is too little to be a model beside that one, as a loss's class weights are."""
    if candidate.has_layers() or not model.has_layers():
        return False
    if count_values(candidate) >= FEW * count_values(model):
        return False
    return not coverage.trains_just(candidate) and not coverage.must_train(candidate)


def _list_few_numbers(candidates: list[Candidate]) -> list[Candidate]:
    layerless = [one for one in candidates if not one.has_layers()]
    models = (one for one in candidates if one not in layerless) if layerless else ()
    largest = max(models, key=count_values, default=None)
    return [one for one in layerless if largest and is_few_numbers(one, largest)]


def _enter(index: Index, location: str, states: list[str]) -> str | None:
    """The dict at a location that holds the model, if one does."""
    nested = _list_nested(index, location, states)
    few = [one.location for one in _list_few_numbers([Candidate(index, at) for at in nested])]
    named = [child for child in nested if last(child) in keywords.TRAINED and child not in few]
    if index.contents.main in named:
        return index.contents.main
    if len(named) == 1:
        return named[0]
    return nested[0] if len(nested) == 1 and not _has_loose_weights(index, location) else None


def _has_loose_weights(index: Index, location: str) -> bool:
    children = (join(location, key) for key in index.groups[location])
    loose = (child for child in children if child not in index.containers)
    return any(
        child in index.groups or _is_loose_weight(Candidate(index, child)) for child in loose
    )


def _is_loose_weight(tensor: Candidate) -> bool:
    return is_weight(tensor.index.entries[tensor.location]) and not is_other_mean(tensor)


def _require_one_model(index: Index, location: str, states: list[str]) -> None:
    children = [join(location, key) for key in index.groups.get(location, ())]
    if location in states or set(children) <= set(states):
        raise CheckpointError(
            f"{index.path} holds no model weights. Pass the file with the model's state dict."
        )
    nested = _list_nested(index, location, states)
    if not nested or "_extra_state" in nested[0]:
        return
    if len(nested) > 1 or len(children) < _FEWEST_LOOSE:
        cause = "it holds several sets of tensors, and none is called an average"
        raise CheckpointError(explain_undecided(index, cause))


def _find_in_jax_tree(index: Index) -> Candidate:
    states = optimizer_states.locate(index)
    if not states and "" in index.groups:
        return Candidate(index, "" if index.base else index.contents.main or "")
    outside = [at for at in index.groups if _is_free(at, states)]
    unmarked = [at for at in outside if not any(map(keywords.says_average, at.split(".")))]
    for locations in (unmarked, outside):
        if len(found := _list_models(index, locations, states)) == 1:
            return Candidate(index, found[0])
    raise CheckpointError(
        f"{index.path} holds no average. Pass the location of its weights with at= (--at)."
        + index.list_choices("tensors are at")
    )


def _list_models(index: Index, locations: list[str], states: list[str]) -> list[str]:
    """The one under a usual key, unless that is a few numbers; or else what an optimizer trains."""
    usual = _list_usual_keys(locations)
    if len(usual) == 1 and Candidate(index, usual[0]).has_layers():
        return usual
    optimized = [at for at in _list_optimized(index, states) if at in locations]
    return (
        usual if len(usual) == 1 and not _is_outweighed(index, usual[0], optimized) else optimized
    )


def _is_outweighed(index: Index, location: str, optimized: list[str]) -> bool:
    return any(is_few_numbers(Candidate(index, location), Candidate(index, at)) for at in optimized)


def _is_free(location: str, states: list[str]) -> bool:
    """Whether it is neither an optimizer's, nor called some other copy."""
    is_optimizer = is_within_any(location, states) or holds_any(location, states)
    return not is_optimizer and not keywords.says_other(location)


def _list_usual_keys(locations: list[str]) -> list[str]:
    usual = [
        at for at in locations if last(at) in keywords.JAX_MODELS and at.count(".") < _JAX_DEPTH
    ]
    return [at for at in usual if parent(at) not in usual]


def _list_optimized(index: Index, states: list[str]) -> list[str]:
    """What an optimizer's moments mirror is what it trains."""
    moments = [
        at for at in index.groups if last(at) in ("mu", "trace") and is_within_any(at, states)
    ]
    found = [mirror.location for at in moments[:4] for mirror in mirrors.find(Candidate(index, at))]
    found += [at for at in index.groups if optimizer_states.is_beside_flax_optim(index, at)]
    return list(dict.fromkeys(found))
