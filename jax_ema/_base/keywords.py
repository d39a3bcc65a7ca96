"""What the name of a key or of a file says about the weights under it."""

import functools
import re
from typing import Literal

# The usual keys of the trained weights, likeliest first.
TRAINED = (
    *("model", "state_dict", "model_state_dict", "model_state", "net", "network", "params"),
    *("module", "weights", "online", "online_model"),
)
JAX_MODELS = ("params", "model")  # Those that mean the same in a JAX tree.
COUNTERS = (
    *("num_updates", "updates", "n_averaged", "step", "steps", "optimization_step", "count"),
    *("cur_step", "current_step", "ema_step", "ema_updates", "n_updates", "update_count"),
)
DECAYS = ("decay", "beta", "momentum", "ema_decay", "decay_rate", "ema_rate")
BOOKKEEPING = (*COUNTERS, *DECAYS, "initted")
ARGUMENTS = ("args", "config", "cfg", "hparams", "hyper_parameters")  # A script's settings.

SPELLED_OUT = "ExponentialMovingAverage"  # TensorFlow puts it after each weight's name.
# "ema" as a word of its own, in snake case or camel case.
_EMA = re.compile(
    rf"(?:(?<![A-Za-z])(?i:ema)s?|Ema|(?<=[a-z])EMA|{SPELLED_OUT})(?![a-z]|(?<=[A-Z])[A-Z](?![a-z]))"
)
_NEGATED = re.compile(r"(?i)(non?|without)[_-]?ema")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# What scripts average besides the weights.
_QUANTITY = re.compile(
    r"grads?|gradients?|sq|square[ds]?|var|variances?|moments?|momentum|fisher|hessian|updates?"
    r"|loss|losses|norms?"
)
# These say that a key holds weights, and not whose.
PLAIN_WORDS = frozenset(
    {"model", "models", "net", "network", "unet", "generator", "module", "state", "dict", "params"}
    | {"param", "parameters", "weights", "weight", "flat", "vector", "list", "helper", "hook"}
)
_BACKUP_WORDS = frozenset({"backup", "collected", "stored", "temp", "orig", "original"})

Meaning = Literal["ema", "averaged", "follower", "other"]
_MEANINGS: dict[Meaning, re.Pattern[str]] = {
    "other": re.compile(
        r"best|backup|ref|reference|init|initial|pretrained|frozen|prev|previous|old|snapshot"
        r"|orig|original|anchor|collected|stored|temp|master|grads?|gradients?"
    ),
    "averaged": re.compile(r"swa|avg|averaged?|averager|averaging|shadows?|polyak|smoothed|ewma"),
    "follower": re.compile(r"teacher|target|targ|tgt|slow|momentum|lagged"),
}


@functools.lru_cache(2**12)
def meaning(name: str) -> Meaning | None:
    """What a key is called. A "follower" trails the trained weights, but may be a plain copy."""
    if name.isdigit():
        return None  # Most keys of a large file are the numbers of layers, experts or list items.
    is_negated = bool(_NEGATED.search(name))
    if _EMA.search(name) and not is_negated:
        return "ema"
    if is_negated or name == "_orig_mod":
        return None
    for found, pattern in _MEANINGS.items():
        if any(map(pattern.fullmatch, split_words(name))):
            return found
    return None


def split_words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def says_ema(name: str) -> bool:
    return meaning(name) == "ema"


def says_average(name: str) -> bool:
    return meaning(name) in ("ema", "averaged")


def says_quantity(name: str) -> bool:
    """Whether the key names something other than weights, as `grad_ema` does."""
    return any(map(_QUANTITY.fullmatch, split_words(name)))


def says_other(location: str) -> bool:
    """Whether some key on the way names a copy that is neither the trained nor the averaged one."""
    return any(meaning(segment) == "other" for segment in location.split("."))


def says_backup(name: str) -> bool:
    """Whether it is named as where the trained weights wait while the average is evaluated."""
    return not _BACKUP_WORDS.isdisjoint(split_words(name))


def says_only_ema(name: str, partner: str = "") -> bool:
    """Whether it calls the average of the weights so, as `ema_state` does and `ema_scores` not.

    `partner` is the key of the trained weights, as `G` for `G_ema`.
    """
    own = set(split_words(_EMA.sub("_", name))) - PLAIN_WORDS - set(split_words(partner))
    return says_ema(name) and all(map(_MEANINGS["averaged"].fullmatch, own))


def name_partner(name: str) -> str:
    """What the trained weights would be called, as `G` for `G_ema` and `online` for `target`."""
    if meaning(name) == "follower":
        return name.replace("target", "online")
    rest = _EMA.sub("", name) if says_ema(name) else _WORD.sub(_drop_if_average, name)
    return rest.strip("_-").replace("__", "_")


def _drop_if_average(word: re.Match[str]) -> str:
    return "" if _MEANINGS["averaged"].fullmatch(word[0].lower()) else word[0]


def only_the_name(name: str) -> str:
    """The warning for weights that nothing but a file's or a folder's name calls an average."""
    return f"only the name {name} says that these weights are an average."
