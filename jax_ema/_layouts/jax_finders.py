"""Where this package, and the JAX projects that words cannot explain, store an average."""

import collections

from jax_ema._errors import CheckpointError
from jax_ema._index import nesting
from jax_ema._index.candidates import Candidate
from jax_ema._index.claims import Bookkeeping, Claim, Copies
from jax_ema._index.index import Index
from jax_ema._index.locations import is_within, is_within_any, join, last
from jax_ema._optimizers import optimizer_states
from jax_ema._optimizers.optimizer_states import AVERAGES
from jax_ema._weights import order

_USUAL_KEYS = ("params", "model")
_INCOMPLETE = "the average leaves out some weights, and no trained ones were found."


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
    try:
        bookkeeping = _read_bookkeeping(index, states[0], name)
    except CheckpointError as error:  # The average itself may still be whole.
        warnings.append(f"the average's count cannot be read. {error}")
    return Claim(copies, first.location, bookkeeping, name=title, warnings=tuple(warnings))


def _read_bookkeeping(index: Index, state: str, name: str) -> Bookkeeping:
    settings = index.settings(state, "every", "start", "debias")
    settings["last_decay"] = index.value(state, "last_decay", name)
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


def openpi(index: Index) -> list[Claim]:
    """It moves the average to the item `params`, or the trained weights if there is none."""
    if not index.has("", "train_state.ema_params", "params.params", "train_state.params"):
        return []
    if "train_state.ema_params" in index.groups or "train_state.params" not in index.groups:
        return []
    copies = Copies(Candidate(index, "params.params"), Candidate(index, "train_state.params"))
    return [Claim(copies, "params")]


def keras(index: Index) -> list[Claim]:
    """Under `use_ema`, the optimizer has a variable for each weight, named after its whole path."""
    claims = []
    for state in index.holders("optimizer_variables"):
        variables = Candidate(index, join(state, "optimizer_variables"))
        trained = Candidate(index, join(state, "trainable_variables"))
        stored = {last(name): name for name in variables.tensors if name.endswith("_average")}
        wanted = {name: name.replace(".", "_") + "_average" for name in trained.tensors}
        if only := {name: stored[key] for name, key in wanted.items() if key in stored}:
            claims.append(
                _claim_keras(index, state, Candidate(index, variables.location, only=only))
            )
    return claims


def _claim_keras(index: Index, state: str, average: Candidate) -> Claim:
    rest = Candidate.first_of(index, join(state, "non_trainable_variables"))
    trained = Candidate(index, join(state, "trainable_variables"), more=(rest,) if rest else ())
    counters = (at for at in index.by_leaf.get("iteration", ()) if is_within(at, average.location))
    return Claim(
        Copies(average, trained), state, Bookkeeping(next(map(index.count, counters), None))
    )
