"""The claim that one of a model's PEFT adapters is the average of another.

PEFT puts an adapter's name in the middle of each of its keys, as in `fc.lora_A.ema.weight`.
"""

import collections
import re
from collections.abc import Iterator

from jax_ema._index import keywords
from jax_ema._index.candidates import Candidate
from jax_ema._index.claims import Claim, Copies, Ground
from jax_ema._index.index import Index
from jax_ema._index.locations import parent

_FIRST_FACTORS = ("lora_A", "lora_embedding_A")
_KEY = re.compile(r"(?P<head>.*\b(lora_\w+|modules_to_save)\.)(?P<adapter>[^.]+)(?P<tail>.*)")
_GROUNDS = {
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
    grounds = {name: _GROUNDS.get(keywords.meaning(name) or "") for name in adapters}
    plain = [name for name in adapters if keywords.meaning(name) is None]
    trained = "default" if "default" in plain else plain[0] if len(plain) == 1 else None
    if trained is None:
        return
    followers = {
        name: ground
        for name, ground in grounds.items()
        if ground and adapters[name].keys() == adapters[trained].keys()
    }
    taken = {key for name in followers for key in adapters[name].values()}
    model = Candidate.of_names(
        index, location, (k for k in index.under(location) if k not in taken)
    )
    for name, ground in followers.items():
        only = {adapters[trained][around]: key for around, key in adapters[name].items()}
        reason = f"It is a second adapter, named {name}."
        copies = Copies(Candidate(index, location, only=only), model)
        yield Claim(copies, location, ground=ground, name=name, reason=reason)


def _list_adapters(index: Index, location: str) -> dict[str, Keys]:
    adapters: dict[str, Keys] = collections.defaultdict(dict)
    for key in Candidate(index, location).tensors:
        if match := _KEY.fullmatch(key):
            adapters[match["adapter"]][match["head"], match["tail"]] = key
    return adapters
