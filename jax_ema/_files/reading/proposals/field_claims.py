"""The claims that words in the names of single tensors make: `weight_ema`, or a field `ema`.

A quantiser keeps running means under such names too. So these stand only where they have a partner,
and the gate holds them to every weight.
"""

import collections
from collections.abc import Iterable, Iterator

from jax_ema._base import keywords
from jax_ema._base.weights import order
from jax_ema._files.index.candidates import Candidate, is_weight
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import (
    is_within,
    is_within_any,
    join,
    last,
    list_prefixes,
    parent,
    relative,
)
from jax_ema._files.layouts.claims import Claim, Copies, Ground
from jax_ema._files.optimizers import optimizer_states, slot_words
from jax_ema._files.reading.pairing import mirrors, partners


def list_claims(index: Index) -> list[Claim]:
    leaves = [leaf for leaf in index.by_leaf if _marks_average(leaf)]
    return [*_claim_among_weights(index, leaves), *_claim_fields(index, leaves)]


def _marks_average(leaf: str) -> bool:
    is_other = leaf in keywords.BOOKKEEPING or leaf in slot_words.WORDS
    return keywords.says_average(leaf) and not is_other


def _claim_among_weights(index: Index, leaves: list[str]) -> Iterator[Claim]:
    """One tensor for each parameter in the model's own dict, as `ema_fc_weight` or `weight_ema`."""
    by_container = collections.defaultdict(list)
    for leaf in filter(keywords.says_ema, leaves):
        for name in index.by_leaf[leaf]:
            container = index.find_container(parent(name))
            by_container[container].append(relative(name, container))
    for container, names in by_container.items():
        others = len(order.possible_parameters(Candidate(index, container).tensors)) - len(names)
        if len(names) < 2 or len(names) < mirrors.MIRROR_SHARE * others:
            continue
        copies = Copies(Candidate.of_names(index, container, names), naming="dot-free")
        reason = "Each of its names is a weight's, with the word ema added."
        claim = partners.pair([Claim(copies, container, ground=Ground.EMA_WORD, reason=reason)])
        if claim.copies.trained:
            yield claim


def _claim_fields(index: Index, leaves: list[str]) -> Iterator[Claim]:
    """An average that is one field of each weight's entry, as an optimizer's moments are."""
    states = optimizer_states.locate(index)
    for field in leaves:
        if len(index.by_leaf[field]) < 2 or keywords.says_quantity(field):
            continue
        by_owner = collections.defaultdict(list)
        for name in index.by_leaf[field]:
            owner = next((state for state in states if is_within(name, state)), None)
            by_owner[owner].append(name)
        claims = (_claim_field(index, field, names, owner) for owner, names in by_owner.items())
        yield from filter(None, claims)


def _claim_field(index: Index, field: str, names: list[str], optimizer: str | None) -> Claim | None:
    if any(keywords.meaning(last(parent(name))) for name in names):
        return None  # The entries are averages themselves, as Haiku's batch statistics are.
    claim = partners.pair(_list_levels(index, field, names, optimizer))
    return claim if claim.copies.trained and _has_whole_partner(claim.copies) else None


def _list_levels(index: Index, field: str, names: list[str], optimizer: str | None) -> list[Claim]:
    """The field under its entries' names, from each location at which those might begin."""
    is_plain_word = keywords.says_ema(field) and optimizer is None
    ground = Ground.EMA_WORD if is_plain_word else Ground.AVERAGE_WORD
    reason = f"Each weight's entry keeps it as {field}."
    above = _list_common_prefixes(map(parent, names))
    locations = [at for at in above if is_within(at, optimizer or "")] or above[-1:]
    copies = [Copies(Candidate(index, at, only=_name_entries(names, at))) for at in locations]
    if optimizer is not None:
        copies[-1] = _list_by_groups(index, optimizer, field) or copies[-1]
    return [
        Claim(own, at, ground=ground, name=field, reason=reason, field=field)
        for own, at in zip(copies, locations, strict=True)
    ]


def _list_by_groups(index: Index, location: str, field: str) -> Copies | None:
    """A PyTorch optimizer lists its parameters group by group, which is not the model's order."""
    found = (o for o in optimizer_states.read_all(index) if o.location == location)
    optimizer = next(found, None) if index.has(location, "param_groups", "state") else None
    if optimizer is None:
        return None
    only, sizes = optimizer.list_field(field)
    if not only:
        return None
    average = Candidate(index, join(location, "state"), only=only)
    return Copies(average, naming="model" if optimizer.names else "position", group_sizes=sizes)


def _list_common_prefixes(entries: Iterable[str]) -> list[str]:
    """The locations that lie above all the entries, outermost first."""
    above = [entry.split(".")[:-1] for entry in entries]
    return ["", *filter(None, list_prefixes(join(*above[0][: order.shared_start(*above)])))]


def _name_entries(names: list[str], location: str) -> dict[str, str]:
    stored = (relative(name, location) for name in names)
    return {parent(name): name for name in stored}


def _has_whole_partner(copies: Copies) -> bool:
    """Another field of the same entries is the model only if the file has no further weight."""
    if not copies.model.is_renamed:
        return True
    index, own = copies.average.index, copies.average.full_names | copies.model.full_names
    states = optimizer_states.locate(index)
    weights = (name for name, value in index.entries.items() if is_weight(value))
    return all(join(index.base, name) in own or is_within_any(name, states) for name in weights)
