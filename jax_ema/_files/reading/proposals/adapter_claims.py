"""The claim that one of a model's PEFT adapters is the average of another.

PEFT puts an adapter's name in the middle of each of its keys, as in `fc.lora_A.ema.weight`.
"""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator

from jax_ema._base import keywords
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import parent
from jax_ema._files.layouts.claims import Claim, Copies, Ground

_FIRST_FACTORS = ("lora_A", "lora_embedding_A")
_KEY = re.compile(r"(?P<head>.*\b(lora_\w+|modules_to_save)\.)(?P<adapter>[^.]+)(?P<tail>.*)")
_GROUNDS: dict[str | None, Ground] = {
    "ema": Ground.EMA_WORD,
    "averaged": Ground.AVERAGE_WORD,
    "follower": Ground.FOLLOWER_WORD,
}
Keys = dict[tuple[str, str], str]  # An adapter's stored names, by what stands around its own name.


def list_claims(index: Index) -> Iterator[Claim]:
    """Both copies get the names of the model with only the trained adapter."""
    factors = [at for key in _FIRST_FACTORS for at in index.groups_by_key.get(key, ())]
    shared = (parent(at) for at in factors if len(index.groups[at]) > 1)
    for location in dict.fromkeys(map(index.find_container, shared)):
        yield from _claim_in(index, location)


def _claim_in(index: Index, location: str) -> Iterator[Claim]:
    adapters = _list_adapters(index, location)
    if (trained := _find_trained(adapters)) is None:
        return
    followers = {
        name: keys
        for name, keys in adapters.items()
        if keywords.meaning(name) in _GROUNDS and keys.keys() == trained.keys()
    }
    model = _take_rest(index, location, followers.values())
    for name, keys in followers.items():
        average = Candidate(index, location, only={trained[k]: key for k, key in keys.items()})
        ground, reason = _GROUNDS[keywords.meaning(name)], f"It is a second adapter, named {name}."
        claim = Claim(Copies(average, model), location, ground=ground, name=name, reason=reason)
        yield dataclasses.replace(claim, is_named_pair=trained is adapters.get("default"))


def _find_trained(adapters: dict[str, Keys]) -> Keys | None:
    plain = [keys for name, keys in adapters.items() if keywords.meaning(name) is None]
    return plain[0] if len(plain) == 1 else adapters.get("default")


def _take_rest(index: Index, location: str, averages: Iterable[Keys]) -> Candidate:
    taken = {key for keys in averages for key in keys.values()}
    return Candidate.of_names(index, location, (k for k in index.under(location) if k not in taken))


def _list_adapters(index: Index, location: str) -> dict[str, Keys]:
    adapters: dict[str, Keys] = collections.defaultdict(dict)
    for key in Candidate(index, location).tensors:
        if match := _KEY.fullmatch(key):
            adapters[match["adapter"]][match["head"], match["tail"]] = key
    return adapters
