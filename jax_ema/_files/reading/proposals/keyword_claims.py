"""The claims that words in a checkpoint's keys make."""

import collections
import dataclasses

from jax_ema._base import keywords
from jax_ema._base.state_fields import AVERAGES
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import (
    holds_any,
    is_within_any,
    join,
    keep_outermost,
    last,
    list_prefixes,
    parent,
)
from jax_ema._files.layouts import holders
from jax_ema._files.layouts.claims import Bookkeeping, Claim, Ground
from jax_ema._files.optimizers import optimizer_states, slot_words
from jax_ema._files.reading.pairing import mirrors, partners
from jax_ema._files.reading.proposals import adapter_claims, field_claims, usual_weights

_MOST_USES = 32  # A key that a file uses more often than this is a layer's.
_REASONS = {
    Ground.EMA_WORD: "Its key, {key}, has the word ema in it.",
    Ground.TARGET_WORD: "Its key, {key}, calls it the target of an online network.",
    Ground.OPTAX_EMA: "It is the state of optax.ema, and its values follow the trained weights.",
}
_WEAK_REASON = "Its key, {key}, suggests it, and its values are near the trained."


def list_claims(index: Index) -> list[Claim]:
    """Each with its trained weights, unless it is plainly a model by itself."""
    claims = list(adapter_claims.list_claims(index))
    for key, ground in _locate_words(index):
        claims += _unfold(index, key, ground)
    claims += field_claims.list_claims(index)
    paired = [claim for claim in claims if claim.copies.trained]
    return [
        claim
        for claim in claims
        if claim.copies.trained
        or not any(claim.copies.average.overlaps(other.copies.average) for other in paired)
    ]


def _locate_words(index: Index) -> list[tuple[str, Ground]]:
    """The outermost locations that each kind of word marks."""
    by_meaning: dict[object, dict[str, Ground]] = collections.defaultdict(dict)
    for key, locations in index.groups_by_key.items():
        if len(locations) > _MOST_USES or not (meaning := keywords.meaning(key)):
            continue
        for location in locations:
            if ground := _find_ground(index, location):
                by_meaning[meaning][location] = ground
    return [(at, marked[at]) for marked in by_meaning.values() for at in keep_outermost(marked)]


def _find_ground(index: Index, location: str) -> Ground | None:
    key = last(location)
    if key in slot_words.WORDS or optimizer_states.is_beside_flax_optim(index, location):
        return None
    if is_within_any(parent(location), optimizer_states.locate(index)):
        return _find_ground_in_optimizer(index, location)
    if keywords.says_ema(key):
        if index.is_jax and index.groups[location].keys() == {"count", "ema"}:
            return Ground.OPTAX_EMA
        return Ground.QUANTITY_WORD if keywords.says_quantity(key) else Ground.EMA_WORD
    if "target" in key and join(parent(location), keywords.name_partner(key)) in index.groups:
        return Ground.TARGET_WORD
    weak = {"averaged": Ground.AVERAGE_WORD, "follower": Ground.FOLLOWER_WORD}
    return weak.get(keywords.meaning(key) or "")


def _find_ground_in_optimizer(index: Index, location: str) -> Ground | None:
    """An optimizer may keep an average of the whole model beside its moments."""
    is_moment = not (optimizer_states.OPTAX_FIELDS | slot_words.WORDS).isdisjoint(
        location.split(".")
    )
    is_ours = any(index.has(at, AVERAGES) for at in ("", *list_prefixes(location)))
    if is_moment or is_ours or not keywords.says_average(last(location)):
        return None
    return Ground.OPTAX_EMA if index.has(parent(location), "count", "ema") else Ground.AVERAGE_WORD


def _unfold(index: Index, key: str, ground: Ground) -> list[Claim]:
    """The claims at a marked key: one, or one for each average in a list or a dict of them."""
    parts = _list_state_dicts(index, key)
    if parts and not index.is_jax:
        return [_pair_at(index, part, ground, key) for part in parts]
    whole = _pair_at(index, key, ground, key)
    if whole.copies.trained:
        return [whole]
    if ground is Ground.TARGET_WORD:
        return []
    return _split(index, key, ground) or _keep_if_model(whole)


def _pair_at(index: Index, location: str, ground: Ground, key: str) -> Claim:
    reason = _REASONS.get(ground, _WEAK_REASON).format(key=last(key))
    levels = holders.list_levels(index, location)
    claim = partners.pair([dataclasses.replace(c, ground=ground, reason=reason) for c in levels])
    if ground is Ground.OPTAX_EMA and claim.bookkeeping.count is None:
        count = index.count(parent(location), "count")
        claim = dataclasses.replace(claim, bookkeeping=Bookkeeping(count))
    return claim


def _list_state_dicts(index: Index, location: str) -> list[str]:
    """The dicts or lists at a location that may each be an average, if it has only such."""
    children = index.children(location)
    if len(children) < 2 or not all(child in index.containers for child in children):
        return []
    return _drop_companions(index, children)


def _drop_companions(index: Index, parts: list[str]) -> list[str]:
    """Beside its averages, a holder may keep a backup, the model or an optimizer."""
    marked = [part for part in parts if keywords.says_average(last(part))]
    if len(marked) == 1:
        return []  # That is one average, a level down.
    states = optimizer_states.locate(index)
    models = [part for part in parts if not holds_any(part, states)]
    unmarked = [part for part in models if not keywords.says_other(last(part))]
    return (marked or unmarked or models)[:_MOST_USES]


def _split(index: Index, key: str, ground: Ground) -> list[Claim]:
    """Several averages below a key, if each has trained weights though the whole has none."""
    location = holders.list_levels(index, key)[-1].copies.average.location
    parts = [child for child in index.children(location) if child in index.groups]
    if len(parts) < 2:
        return []
    claims = []
    for part in _drop_companions(index, parts):
        claims.append(_pair_at(index, part, ground, key))
        model = claims[-1].copies.trained
        # The layers of a flat dict may each have a partner too, but not the same one.
        if model is None or not (index.is_jax or model.is_same(claims[0].copies.model)):
            return []
    return claims


def _keep_if_model(claim: Claim) -> list[Claim]:
    """With no trained weights, it may be a layer called `ema`, or the statistics of one."""
    average, key = claim.copies.average, claim.key
    index = average.index
    if index.is_jax:
        return [claim] if _is_bulk_of_tree(average, key) else []
    if key not in index.containers:
        return [claim] if list(index.groups[""]) == [key] else []
    if not _may_be_model(average, key):
        return []
    models = [at for at in index.subgroups(parent(key)) if last(at) in keywords.TRAINED]
    if models and claim.copies.naming == "model":
        refusal = f"{index.show(key)} shares no name with {index.show(models[0])}"
        return [dataclasses.replace(claim, refusal=refusal)]
    return [claim]


def _may_be_model(average: Candidate, key: str) -> bool:
    """Beside a model, running statistics and class prototypes are called "ema" too."""
    index = average.index
    beside = (Candidate(index, at) for at in index.subgroups(parent(key)) if at != key)
    models = [one for one in beside if one.has_layers() or last(one.location) in keywords.TRAINED]
    if not models or average.has_layers():
        return True
    is_few = any(usual_weights.is_few_numbers(average, model) for model in models)
    return not is_few and not usual_weights.is_other_mean(average, key)


def _is_bulk_of_tree(average: Candidate, key: str) -> bool:
    index = average.index
    share = usual_weights.count_values(average) / (
        usual_weights.count_values(Candidate(index, "")) or 1
    )
    has_model = not index.groups[""].keys().isdisjoint(keywords.TRAINED)
    is_top_model = not parent(key) and len(average.tensors) > 2 and not has_model
    return share > mirrors.MIRROR_SHARE or is_top_model
