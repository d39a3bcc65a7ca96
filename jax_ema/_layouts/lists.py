"""Names the tensors of an average that is stored as a list."""

import collections

import numpy as np

from jax_ema._errors import CheckpointError, differences, listing
from jax_ema._layouts import values
from jax_ema._layouts.names import Named, Names, NamesNeeded
from jax_ema._weights import order
from jax_ema._weights.tensors import Tensor, Tensors

_PASS_LIKE = "Pass like= (--like), the names of the averaged parameters in their order"
_SAMPLE = 256
_SUSPECTS = 256  # Bounds the search for a misplaced tensor, which would be quadratic.


def name_list(stored: Tensors, trained: Names, like: Names | None) -> Named:
    """Tries each order that could be the list's, and takes the first that nothing contradicts."""
    if set(stored) != set(map(str, range(len(stored)))):
        raise CheckpointError("its list of averaged tensors has gaps. Save it again.")
    tensors = [stored[str(index)] for index in range(len(stored))]
    like = like and like.unwrap(trained.tensors)
    stated = like is not None and len(like.tensors) == len(tensors)
    weights = {name: tensor for name, tensor in trained.tensors.items() if tensor}
    errors = []
    for names in _orders(trained, like, stated):
        try:
            found = _follow(tensors, names, weights, stated)
            unconfirmed = _check_values(found, weights)
        except NamesNeeded as error:
            errors.append(error)
            continue
        return Named(found, _doubt(found, unconfirmed, names, stated))
    found = {} if like and like.ordered else _by_values(tensors, weights)
    if found and (not trained.ordered or list(found) == [k for k in weights if k in found]):
        return Named(
            found, "its average is a list without names, paired with the weights by value."
        )
    unordered = "nothing keeps the model's order: safetensors and sets have none"
    raise errors[0] if errors else _unnamed(tensors, f", and {unordered}")


def _orders(trained: Names, like: Names | None, stated: bool) -> list[Names]:
    """A real order from the caller stands alone. One that is only sorted comes second."""
    if like and like.ordered:
        return [like]
    if like and stated:
        chosen = {name: t for name, t in trained.tensors.items() if name in like.tensors}
        trained = Names(chosen if len(chosen) == len(like.tensors) else {}, trained.ordered)
    return [n for n in (trained, like) if n and n.tensors and n.ordered is not False]


def _follow(tensors: list[Tensor], names: Names, weights: Tensors, stated: bool) -> Tensors:
    known = {name: tensor for name, tensor in names.tensors.items() if tensor}
    if stated:
        found = dict(zip(names.tensors, tensors, strict=True))
        model = {name: tensor for name, tensor in (weights | known).items() if name in found}
        if problems := differences({k: found[k] for k in model}, model, ("the list", "the model")):
            raise NamesNeeded(f"its list does not follow these names.{problems}\n{_PASS_LIKE}.")
        return found
    if not known:
        raise _unnamed(tensors, f", but like has {len(names.tensors)}")
    pool = order.possible_parameters(known)
    fit = order.only_fit([t.shape for t in tensors], [known[name].shape for name in pool])
    if fit is None:
        raise _unnamed(tensors, ", and their shapes do not settle which weights they are")
    return {pool[index]: tensor for index, tensor in zip(fit, tensors, strict=True)}


def _by_values(tensors: list[Tensor], trained: Tensors) -> Tensors:
    """Each tensor under the name of the one weight that is far nearer to it than any other."""
    groups, pools = collections.defaultdict(list), collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[tensor.shape].append(index)
    for name in order.possible_parameters(trained):
        pools[trained[name].shape].append(name)
    names: dict[int, str] = {}
    for shape, indexes in groups.items():
        pool = pools[shape]
        if not len(indexes) <= len(pool) <= _SUSPECTS * 4:
            return {}
        theirs = np.array([trained[name].sample(_SAMPLE) for name in pool])
        margin = min(1 / 4, 1e-4 ** (1 / max(1, theirs.shape[1])))
        for index in indexes:
            gaps = ((theirs - tensors[index].sample(_SAMPLE)) ** 2).sum(1)
            if len(pool) > 1 and not gaps.min() < margin * np.partition(gaps, 1)[1]:
                return {}
            names[index] = pool[gaps.argmin()]
    found = {names[index]: tensor for index, tensor in enumerate(tensors)}
    return found if len(found) == len(tensors) and values.are_near(found, trained) else {}


def _unnamed(tensors: list[Tensor], cause: str) -> NamesNeeded:
    return NamesNeeded(
        f"its average is a list of {len(tensors)} tensors without names{cause}. {_PASS_LIKE}, as "
        "from model.named_parameters()."
    )


def _check_values(average: Tensors, trained: Tensors) -> set[str]:
    """Refuses a tensor that resembles another's weight. Returns those that resemble none."""
    groups = collections.defaultdict(list)
    for name in filter(trained.__contains__, average):
        groups[average[name].shape].append(name)
    unconfirmed = average.keys() - trained.keys()
    for names in (group for group in groups.values() if len(group) > 1):
        ours, theirs = (np.array([s[k].sample(_SAMPLE) for k in names]) for s in (average, trained))
        own, spread = (((theirs - other) ** 2).sum(1) for other in (ours, theirs.mean(0)))
        unconfirmed |= {name for name, near in zip(names, own < spread, strict=True) if not near}
        # A few values come close by chance, so they must come much closer.
        margin = min(1 / 4, 1e-12 ** (1 / max(1, ours.shape[1])))
        for index in np.argsort(spread - own)[:_SUSPECTS]:
            closer = ((theirs - ours[index]) ** 2).sum(1) < np.minimum(own, own[index]) * margin
            if closer.any():
                raise NamesNeeded(
                    f"its nameless list is not in that order: the place of {names[index]!r} holds "
                    f"what looks like {names[closer.argmax()]!r}. {_PASS_LIKE}."
                )
    return unconfirmed


def _doubt(found: Tensors, unconfirmed: set[str], names: Names, stated: bool) -> str | None:
    hanging = [] if names.ordered else order.hanging({k: t.shape for k, t in found.items()})
    if hanging := [name for name in hanging if name in unconfirmed]:
        return (
            "its average is a list without names, paired by an order that may be only "
            f"alphabetical. {_PASS_LIKE}.{listing('these could change places unnoticed', hanging)}"
        )
    if not stated:
        return (
            "its average is a list without names, taken to be in the order of "
            "model.parameters(). Pass like= (--like) to state the order."
        )
    return None
