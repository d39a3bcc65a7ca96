"""What the name of a key or of a file says about the weights under it."""

import functools
import re
from typing import Literal

TRAINED = (
    "model",
    "state_dict",
    "model_state_dict",
    "model_state",
    "net",
    "network",
    "params",
    "module",
    "weights",
    "online",
    "online_model",
)
COUNTERS = (
    *("num_updates", "updates", "n_averaged", "step", "steps", "optimization_step", "count"),
    *("cur_step", "current_step", "ema_step", "ema_updates", "n_updates", "update_count"),
)
EMA = re.compile(r"(?:(?<![A-Za-z])(?i:ema)s?|Ema|(?<=[a-z])EMA|(?<=[A-Z])ema)(?![a-z])")
_NEGATED = re.compile(r"(?i)(non?|without)[_-]?ema")

Meaning = Literal["ema", "averaged", "follower", "other"]
_MEANINGS: dict[Meaning, re.Pattern[str]] = {
    "other": re.compile(
        r"best|backup|ref|reference|init|initial|pretrained|frozen|prev|previous|old|snapshot"
        r"|orig|original|anchor|collected|stored|temp|master|grads?|gradients?"
    ),
    "averaged": re.compile(r"swa|avg|averaged?|averager|shadows?|polyak|smoothed|ewma"),
    "follower": re.compile(r"teacher|target|targ|tgt|slow|momentum|lagged"),
}


@functools.lru_cache(2**12)
def meaning(name: str) -> Meaning | None:
    """A "follower" trails the trained weights, as an average does, but may be a plain copy."""
    if EMA.search(name) and not _NEGATED.search(name):
        return "ema"
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    words = [] if name == "_orig_mod" else words
    return next((k for k, known in _MEANINGS.items() if any(map(known.fullmatch, words))), None)


def says_ema(name: str) -> bool:
    return meaning(name) == "ema"


def without_ema(name: str) -> str:
    """What the trained weights would be called, as `G` is to `G_ema`."""
    return EMA.sub("", name).strip("_-").replace("__", "_")


def is_other(location: str) -> bool:
    return any(meaning(segment) == "other" for segment in location.split("."))
