"""Finds optimizer state that is stored without its settings, by the words of its slots.

LeRobot has `state/0/exp_avg` in a file of its own, and Megatron `optimizer.state.exp_avg.fc.weight`
among the weights.
"""

import itertools
from collections.abc import Collection, Iterator

from jax_ema._base import keywords
from jax_ema._base.weights import order
from jax_ema._base.weights.tensors import Tensor, Unreadable
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import is_within_any, join, last, list_prefixes, parent

WORDS = frozenset(
    {
        *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col"),
        *("exp_avg_var", "exp_avg_diff", "exp_inf", "momentum_buffer", "square_avg", "acc_delta"),
    }
)
_COMPANIONS = frozenset({"step", "grad_avg", "mu_product"})  # These alone show no optimizer.
_MASTER_COPIES = frozenset({"param", "fp32_param", "main_param", "master_param"})
_OPTIMIZER_WORDS = frozenset({"opt", "optim", "optimizer", "optimizers"})
_LOOKS = 4  # A step and some moments come first.


def locate(index: Index, known: Collection[str]) -> list[str]:
    """The outermost subtrees with nothing but slots, apart from the `known` optimizers."""
    slots = [slot for slot in _list_slots(index) if not is_within_any(slot, known)]
    mixed = _list_mixed(index, known) if slots else set()
    subtrees = (next((at for at in ("", *list_prefixes(s)) if at not in mixed), s) for s in slots)
    located = [at for at in dict.fromkeys(subtrees) if _is_no_layer(index, at)]
    return located + [at for at in _list_called_so(index) if not is_within_any(at, known)]


def _list_slots(index: Index) -> Iterator[str]:
    for word in sorted(WORDS):
        yield from index.by_leaf.get(word, ())
        yield from index.groups_by_key.get(word, ())


def _list_mixed(index: Index, known: Collection[str]) -> set[str]:
    """The locations that hold something else than slots."""
    tensors = (
        name for name, value in index.entries.items() if isinstance(value, Tensor | Unreadable)
    )
    mixed: set[str] = set()
    for location in (*known, *itertools.filterfalse(_is_in_slot, tensors)):
        while location not in mixed:
            mixed.add(location)
            location = parent(location)
    return mixed


def _list_called_so(index: Index) -> list[str]:
    """Below `optimizer.state`, or `optimizer.m` and `optimizer.v`, any words are those of slots."""
    if index.is_jax:
        return []
    called = (at for key in sorted(_OPTIMIZER_WORDS) for at in index.groups_by_key.get(key, ()))
    found = [at for at in called if index.groups[at].keys() in ({"state"}, {"m", "v"})]
    weights = _list_layer_weights(index, apart=frozenset(found)) if found else set()
    return [at for at in found if not _has_own_layers(index, at, weights)]


def _list_layer_weights(index: Index, apart: frozenset[str]) -> set[str]:
    """The shortened names of those that lie outside some locations."""
    names = (
        n for leaf in filter(order.is_layer_weight, index.by_leaf) for n in index.by_leaf[leaf]
    )
    return {_shorten(name) for name in names if apart.isdisjoint(list_prefixes(name))}


def _has_own_layers(index: Index, location: str, weights: set[str]) -> bool:
    """A slot such as `opt.m.fc.weight` is named after one of the `weights`. `opt.m.weight` is not.

    In a file with no other layer, nothing tells the two apart.
    """
    if index.is_state_dict(location) or not weights:
        return False
    own = [_shorten(name) for name in index.under(location) if order.is_layer_weight(name)]
    return bool(own) and not any(name in weights or last(name) in weights for name in own)


def _shorten(name: str) -> str:
    """A weight's own key and its layer's, which no prefix changes."""
    return join(*name.split(".")[-2:])


def _is_in_slot(name: str) -> bool:
    """Above other keys, `step` and `param` may also be a model's words."""
    keys = name.split(".")
    if not WORDS.isdisjoint(keys) or keys[-1] in _COMPANIONS:
        return True
    marked = (n for n, key in enumerate(keys) if key in _COMPANIONS or key in _MASTER_COPIES)
    return any(_is_called_optimizer(join(*keys[:position])) for position in marked)


def _is_called_optimizer(location: str) -> bool:
    return not _OPTIMIZER_WORDS.isdisjoint(keywords.split_words(location))


def _is_no_layer(index: Index, location: str) -> bool:
    """A layer may keep running moments under such words, but not one for each of other weights."""
    if location not in index.groups:
        return False
    if index.is_state_dict(location) or _is_called_optimizer(location):
        return True
    return any(_is_weight_elsewhere(index, name) for name in list(index.under(location))[:_LOOKS])


def _is_weight_elsewhere(index: Index, slot: str) -> bool:
    """Whether a slot's name, less its word, is that of a tensor outside all slots."""
    weight = join(*(segment for segment in slot.split(".") if segment not in WORDS))
    namesakes = index.by_leaf.get(last(weight), ()) if "." in weight else ()
    names = (name for name in namesakes if f".{name}".endswith(f".{weight}"))
    return any(WORDS.isdisjoint(name.split(".")) for name in names)
