"""How this package, and the JAX projects that names cannot explain, store an average."""

import collections

from jax_ema._layouts import nesting, optimizers
from jax_ema._layouts.copies import Copies, Found, Place
from jax_ema._layouts.optimizers import AVERAGES
from jax_ema._layouts.tree import Tree, is_within, join, last
from jax_ema._weights import order

_USUAL_KEYS = ("params", "model")


def own_averages(tree: Tree) -> Found:
    """The states of `ema` and `averager`. Those over disjoint weights hold parts of one average."""
    states = collections.defaultdict(list)
    for state in tree.holders(AVERAGES):
        for name in nesting.find(tree.whole.contents.root, join(tree.base, state, AVERAGES)):
            states[name].append(state)
    found = {}
    for name, holders in sorted(states.items()):
        parts = [Place(tree, join(state, AVERAGES, name)) for state in holders]
        names = [key for part in parts for key in part.tensors]
        if len(set(names)) == len(names):
            found[name] = _copies(tree, holders, name)
        else:
            found |= {join(state, name): _copies(tree, [state], name) for state in holders}
    return found


def _copies(tree: Tree, states: list[str], name: str) -> Copies:
    first, *more = (join(state, AVERAGES, name) for state in states)
    average, note = Place(tree, first, more=tuple(more)), tree.contents.note
    if "snapshot" in note:
        return Copies(average, count=note["snapshot"].get("count"))
    settings = tree.settings(states[0], "every", "start", "debias")
    settings["last_decay"] = tree.value(states[0], "last_decay", name)
    copies = Copies(
        average, find_trained(average), count=tree.count(states[0], "count"), settings=settings
    )
    if not copies.online and average.entries.keys() - average.tensors.keys():
        return copies.but(
            doubts=("the average leaves out some weights, and no trained ones were found.",)
        )
    return copies


def find_trained(average: Place) -> Place | None:
    """The subtree outside the optimizers that has an average's names and shapes.

    Of several, the one nearest to the average, as `params` is within one `TrainState`.
    """
    tree, home = average.tree.whole, join(average.tree.base, average.location)
    first, apart = next(iter(average.tensors), ""), [home, *optimizers.locations(tree)]
    starts = [name[: -len(first) - 1] for name in tree.entries if f".{name}".endswith(f".{first}")]
    starts += [name for name in tree.entries if first == nesting.LONE and name not in tree.groups]
    places = (Place(tree, at) for at in starts if not any(is_within(at, other) for other in apart))
    shapes = {(name, tensor.shape) for name, tensor in average.tensors.items()}
    fitting = [p for p in places if shapes <= {(k, t.shape) for k, t in p.tensors.items()}]

    def nearness(place: Place) -> tuple[int, bool]:
        shared = order.shared_start(place.location.split("."), home.split("."))
        return shared, last(place.location) in _USUAL_KEYS

    best = [place for place in fitting if nearness(place) == max(map(nearness, fitting))]
    return best[0] if len(best) == 1 else None


def openpi(tree: Tree) -> Found:
    """It moves the average to the item `params`, or the trained weights if there is none."""
    if not tree.has("", "train_state.ema_params", "params.params", "train_state.params"):
        return {}
    if "train_state.ema_params" in tree.groups or "train_state.params" not in tree.groups:
        return {}
    return {"": Copies(Place(tree, "params.params"), Place(tree, "train_state.params"))}
