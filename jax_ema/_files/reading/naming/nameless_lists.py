"""Names the tensors of an average that is stored as a list."""

import collections
import itertools
import re
from collections.abc import Collection, Iterable

import numpy as np

from jax_ema._base.errors import CheckpointError, differences, listing
from jax_ema._base.weights import order
from jax_ema._base.weights.tensors import Shape, Tensor, Tensors
from jax_ema._files.index import values
from jax_ema._files.optimizers import param_order
from jax_ema._files.reading.naming.model_names import Names, NamesNeeded

_PASS_LIKE = "Pass like= (--like), the names of the averaged parameters in their order"
_NUMBERED = re.compile(r"(.*?)(?<![0-9])(0|[1-9][0-9]{0,8})([^0-9]*)")
_SAMPLE = 256
# These bound the searches among tensors of one shape, which are quadratic.
_MOST_SUSPECTS, _MOST_ALIKE = 256, 1024
# The odds that are accepted for a pairing by value to be chance, and for a refusal by value.
_PAIRING_ODDS, _REFUSAL_ODDS = 1e-4, 1e-12


def is_numbered(names: Collection[str]) -> bool:
    """Whether the names differ only in a number that counts from 0."""
    matches = list(filter(None, map(_NUMBERED.fullmatch, names)))
    if len(matches) < len(names) or any(name.endswith(".weight") for name in names):
        return False
    forms = {(match[1], match[3]) for match in matches}
    return len(forms) == 1 and {int(match[2]) for match in matches} == set(range(len(names)))


def name_list(stored: Tensors, trained: Names, like: Names | None) -> Tensors:
    """Tries each order that could be the list's, and takes the first that nothing contradicts."""
    if set(stored) != set(map(str, range(len(stored)))):
        raise CheckpointError(
            "its averaged tensors have numbers for names, and those do not go 0, 1, 2 and so on, "
            "so their order is unknown. Save the average as a dict from each parameter's name to "
            "its tensor." + listing("numbers", stored)
        )
    tensors = [stored[str(position)] for position in range(len(stored))]
    like = like and like.unwrap(trained.tensors)
    is_full = like is not None and len(like.tensors) == len(tensors)
    errors = []
    for names in _list_orders(trained, like, is_full):
        try:
            return _name_in_order(tensors, names, trained.known, is_full)
        except NamesNeeded as error:
            errors.append(error)
    if not (like and like.ordered) and (found := _name_by_values(tensors, trained)):
        return found
    unordered = ", and nothing keeps the model's order: safetensors and sets have none"
    raise errors[0] if errors else _refuse(tensors, unordered)


def name_groups(stored: Tensors, sizes: Iterable[int], trained: Names) -> Tensors:
    """An optimizer lists its state group by group, each in the model's order."""
    rest = iter(stored.values())
    groups: list[param_order.Shapes] = [[t.shape for t in itertools.islice(rest, n)] for n in sizes]
    pool = {name: trained.known[name].shape for name in order.possible_parameters(trained.known)}
    names = param_order.divide_among_groups(groups, pool)
    if names is None or trained.ordered is False:
        return name_list(stored, trained, None)
    return name_list(stored, trained, Names(dict.fromkeys(names), True))


def _list_orders(trained: Names, like: Names | None, is_full: bool) -> list[Names]:
    """A real order from the caller stands alone. One that is only sorted comes second."""
    if like and like.ordered:
        return [like]
    if like and is_full:
        trained = _narrow(trained, like)
    return [n for n in (trained, like) if n and n.tensors and n.ordered is not False]


def _narrow(trained: Names, like: Names) -> Names:
    """The caller's names in the order of the trained weights, if those have them all."""
    chosen = {name: tensor for name, tensor in trained.tensors.items() if name in like.tensors}
    return Names(chosen if len(chosen) == len(like.tensors) else {}, trained.ordered)


def _name_in_order(tensors: list[Tensor], names: Names, trained: Tensors, is_full: bool) -> Tensors:
    found = _name_one_each(tensors, names, trained) if is_full else _name_by_shapes(tensors, names)
    unconfirmed = _check_values(found, trained)
    shapes = {name: tensor.shape for name, tensor in found.items()}
    hanging = [] if names.ordered or names.is_stated else order.hanging(shapes)
    if hanging := [name for name in hanging if name in unconfirmed]:
        raise NamesNeeded(
            "its average is a list without names, and the only order at hand may be merely "
            f"alphabetical. {_PASS_LIKE}, or the model's own state_dict()."
            + listing("these could change places", hanging)
        )
    return found


def _name_one_each(tensors: list[Tensor], names: Names, trained: Tensors) -> Tensors:
    found = dict(zip(names.tensors, tensors, strict=True))
    model = {name: tensor for name, tensor in (trained | names.known).items() if name in found}
    if problems := differences({k: found[k] for k in model}, model, ("the list", "the model")):
        raise NamesNeeded(f"its list does not follow these names.{problems}\n{_PASS_LIKE}.")
    return found


def _name_by_shapes(tensors: list[Tensor], names: Names) -> Tensors:
    known = names.known
    if not known:
        raise _refuse(tensors, f", but like has {len(names.tensors)}")
    pool = order.possible_parameters(known)
    fit = order.only_fit([t.shape for t in tensors], [known[name].shape for name in pool])
    if fit is None:
        raise _refuse(tensors, ", and their shapes do not settle which weights they are")
    return {pool[position]: tensor for position, tensor in zip(fit, tensors, strict=True)}


def _name_by_values(tensors: list[Tensor], trained: Names) -> Tensors:
    """Each tensor under the name of the one weight that is far nearer to it than any other."""
    weights = trained.known
    pools = _group_by_shape(order.possible_parameters(weights), weights)
    if any(not 0 < len(pools[tensor.shape]) <= _MOST_ALIKE for tensor in tensors):
        return {}
    samples = {shape: _sample_rows(pools[shape], weights) for shape in {t.shape for t in tensors}}
    found = {}
    for tensor in tensors:
        nearest = _find_clearly_nearest(tensor, samples[tensor.shape])
        if nearest is None:
            return {}
        found[pools[tensor.shape][nearest]] = tensor
    keeps_order = not trained.ordered or list(found) == list(filter(found.__contains__, weights))
    is_whole = len(found) == len(tensors) and keeps_order
    return found if is_whole and values.are_near(found, weights) else {}


def _find_clearly_nearest(tensor: Tensor, rows: np.ndarray) -> int | None:
    gaps = ((rows - tensor.sample(_SAMPLE)) ** 2).sum(1)
    if (
        len(gaps) > 1
        and not gaps.min() < _find_margin(_PAIRING_ODDS, rows) * np.partition(gaps, 1)[1]
    ):
        return None
    return int(gaps.argmin())


def _find_margin(odds: float, rows: np.ndarray) -> float:
    """A few values come close by chance, so they must come much closer than many."""
    return float(min(1 / 4, odds ** (1 / max(1, rows.shape[1]))))


def _group_by_shape(names: Iterable[str], tensors: Tensors) -> dict[Shape, list[str]]:
    groups = collections.defaultdict(list)
    for name in names:
        groups[tensors[name].shape].append(name)
    return groups


def _sample_rows(names: list[str], tensors: Tensors) -> np.ndarray:
    return np.array([tensors[name].sample(_SAMPLE) for name in names])


def _check_values(average: Tensors, trained: Tensors) -> set[str]:
    """Refuses a tensor that resembles another's weight. Returns those that resemble none."""
    unconfirmed = average.keys() - trained.keys()
    for names in _group_by_shape(filter(trained.__contains__, average), average).values():
        if len(names) > 1:
            unconfirmed |= _check_group(
                names, _sample_rows(names, average), _sample_rows(names, trained)
            )
    return unconfirmed


def _check_group(names: list[str], ours: np.ndarray, theirs: np.ndarray) -> set[str]:
    own_gaps = ((theirs - ours) ** 2).sum(1)
    spreads = ((theirs - theirs.mean(0)) ** 2).sum(1)
    margin = _find_margin(_REFUSAL_ODDS, ours)
    for suspect in np.argsort(spreads - own_gaps)[:_MOST_SUSPECTS]:
        gaps = ((theirs - ours[suspect]) ** 2).sum(1)
        closer = gaps < np.minimum(own_gaps, own_gaps[suspect]) * margin
        if closer.any():
            raise NamesNeeded(
                f"its nameless list is not in that order: the place of {names[suspect]!r} holds "
                f"what looks like {names[closer.argmax()]!r}. {_PASS_LIKE}."
            )
    return {name for name, is_near in zip(names, own_gaps < spreads, strict=True) if not is_near}


def _refuse(tensors: list[Tensor], cause: str) -> NamesNeeded:
    return NamesNeeded(
        f"its average is a list of {len(tensors)} tensors without names{cause}. {_PASS_LIKE}, as "
        "from model.named_parameters()."
    )
