"""Which of several networks an optimizer's state belongs to, as far as their keys can say.

Live trees and checkpoints both come here, so each is given by its dotted location.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from jax_ema._base import keywords
from jax_ema._base.weights import order

_Network = TypeVar("_Network")
_TRAINED_WORDS = frozenset({"student", "online", "policy"})
# These say what a key holds, and not whose it is.
_COMMON_WORDS = frozenset(
    {"params", "model", "variables", "batch", "stats", "state", "opt", "optimizer", "train"}
)


def list_own_words(keys: Iterable[str]) -> set[str]:
    """As `critic`, of `critic_params`."""
    return set(re.findall("[a-z0-9]+", " ".join(keys).lower())) - _COMMON_WORDS


def split_shared(a: str, b: str) -> tuple[int, list[str], list[str]]:
    """How many leading keys two locations share, and the rest of each."""
    ours, theirs = a.split("."), b.split(".")
    shared = order.shared_start(ours, theirs)
    return shared, ours[shared:], theirs[shared:]


def is_called_trained(key: str) -> bool:
    return key in keywords.TRAINED or not _TRAINED_WORDS.isdisjoint(keywords.split_words(key))


def choose(state: str, networks: Iterable[str]) -> list[str]:
    """The network of the state at a location, or all that its keys cannot tell from it."""
    return keep_usual(keep_related(state, networks))


def keep_related(state: str, networks: Iterable[str]) -> list[str]:
    """Those that lie nearest to the state, and of these the ones that are named as trained.

    `params` is near within one `TrainState`, and `critic` beside `critic_opt`. A student is the
    trained one, and a teacher, a reference or another average is not.
    """

    def rank(network: str) -> tuple[int, int, bool, bool]:
        shared, ours, theirs = split_shared(state, network)
        common = list_own_words(ours[:2]) & list_own_words(theirs)
        telling = sum(keywords.meaning(word) is None and not word.isdecimal() for word in common)
        words = {word for key in theirs for word in keywords.split_words(key)}
        is_plain = not any(map(keywords.meaning, theirs))
        return shared, telling, is_plain, not _TRAINED_WORDS.isdisjoint(words)

    return keep_best(networks, rank)


def keep_usual(networks: Iterable[str]) -> list[str]:
    """`params` is Flax's own key. `model` says only that `eval_model` is a copy of it."""
    keys = {network: network.rpartition(".")[2] for network in networks}

    def is_usual(network: str) -> bool:
        key = keys[network]
        is_in_all = all(key in other for other in keys.values())
        return key == "params" or (key in keywords.TRAINED and is_in_all)

    return keep_best(keys, is_usual)


def keep_best(networks: Iterable[_Network], rank: Callable[[_Network], Any]) -> list[_Network]:
    """All that share the highest rank."""
    ranks = {network: rank(network) for network in networks}
    best = max(ranks.values(), default=None)
    return [network for network, own in ranks.items() if own == best]
