"""The one gate: whether a claim is a sure average, a probable one, or none.

`weights()` takes only a sure one. So what is less than sure can never cost a healthy file a weight.
"""

import dataclasses

from jax_ema._base import keywords
from jax_ema._base.weights import order
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import holds_any, last, parent
from jax_ema._files.index.values import Likeness
from jax_ema._files.layouts.claims import Ground, Sole
from jax_ema._files.optimizers import coverage, optimizer_states
from jax_ema._files.optimizers.direction import Strength
from jax_ema._files.reading.decision.enclosures import Enclosure
from jax_ema._files.reading.proposals.evidence import Evidence
from jax_ema._files.reading.result import Average, Inside

_ANY = frozenset(Likeness)
_NEAR = frozenset({Likeness.NEAR})
_NONE = frozenset[Likeness]()
# For each ground that is no fact, the values that make its claim sure, and those that make it
# probable.
_NEEDS = {
    Ground.EMA_WORD: (_ANY - {Likeness.ALIEN}, _ANY),
    Ground.AVERAGE_WORD: (_NEAR, frozenset({Likeness.RELATED})),
    Ground.QUANTITY_WORD: (_NEAR, _NONE),
    Ground.OPTAX_EMA: (_NONE, _NEAR | {Likeness.SCALED}),
    Ground.TARGET_WORD: (_NONE, _ANY),
    Ground.FOLLOWER_WORD: (_NONE, _NEAR),
    Ground.DIRECTION: (_NONE, _ANY),
    Ground.FILE_NAME: (_NONE, _ANY),
}
_WEAK_WORDS = (Ground.AVERAGE_WORD, Ground.QUANTITY_WORD, Ground.FOLLOWER_WORD)
_KINDRED = (Likeness.NEAR, Likeness.SCALED, Likeness.RELATED)


def admit(average: Average, evidence: Evidence) -> Average | None:
    """The average, sure or probable, if its values bear out its ground."""
    claim = average.claim
    if claim.gap:
        return _doubt(average)
    if claim.ground not in _NEEDS or _is_plainly_named(average, evidence):
        return average
    (sure, probable), likeness = _NEEDS[claim.ground], average.measured.likeness
    if likeness not in sure | probable or _is_contradicted(average, evidence):
        return None
    needs_pair = claim.ground is Ground.AVERAGE_WORD and not keywords.says_ema(_get_word(average))
    is_sure = likeness in sure and (claim.is_named_pair or not needs_pair)
    return average if is_sure else _doubt(average)


def _doubt(average: Average) -> Average:
    return dataclasses.replace(average, is_sure=False)


def _get_word(average: Average) -> str:
    return average.claim.field or last(average.claim.key)


def _is_plainly_named(average: Average, evidence: Evidence) -> bool:
    """`model_ema` is the average whatever its values, and a check may then refuse it.

    `ema_scores` may be something else. Over a network, a check alone reads values.
    """
    if average.claim.ground is not Ground.EMA_WORD:
        return False
    partner = last(average.copies.model.location)
    return evidence.index.is_remote or keywords.says_only_ema(_get_word(average), partner)


def _is_contradicted(average: Average, evidence: Evidence) -> bool:
    """A firm direction outranks a weak word, and a usual key outranks a faint direction."""
    ground = average.claim.ground
    if ground not in (Ground.EMA_WORD, Ground.FILE_NAME) and _is_trained(average):
        return True
    if ground in _WEAK_WORDS:
        return average.measured.lead.is_behind(Strength.FIRM)
    if ground is Ground.DIRECTION and isinstance(usual := evidence.usual, Sole):
        is_usual = not usual.refusal and usual.weights.is_same(average.copies.average)
        return is_usual and not average.measured.lead.is_ahead(Strength.PLAUSIBLE)
    return False


def _is_trained(average: Average) -> bool:
    """Two towers from one start are near copies too, but the optimizer has state for both."""
    return average.copies.trained is not None and coverage.must_train(average.copies.average)


def keep_models_whole(averages: list[Average], evidence: Evidence) -> list[Average]:
    """Holds each average that lies inside one state dict to the rules for such a part.

    It stays sure if it and its twin are the whole dict. It also does if it is called "ema", is near
    its twin and mirrors all of it, and the rest of the dict then comes with it.
    """
    parts = filter(None, (_judge_part(average, averages) for average in averages))
    kept = [_enclose(one) if _may_be_layer(one, evidence) else one for one in parts]
    has_sure = any(average.is_sure for average in kept)
    return [average for average in kept if not (has_sure and average.inside == "model")]


def _may_be_layer(average: Average, evidence: Evidence) -> bool:
    """Whether it would stand for a checkpoint of which it is only a corner, as a codebook is."""
    claim, model = average.claim, average.copies.model
    if claim.ground not in _NEEDS or claim.ground is Ground.FILE_NAME or average.inside:
        return False
    if average.copies.trained is None:
        return model.index.is_jax and _is_among_layers(model.index, claim.key)
    if model.has_layers() or coverage.trains_just(model) or not isinstance(evidence.usual, Sole):
        return False
    usual = evidence.usual.weights
    return (
        usual.has_layers()
        and not usual.is_same(model)
        and not usual.is_same(average.copies.average)
    )


def _is_among_layers(index: Index, key: str) -> bool:
    """In a JAX tree, a layer called `ema` is a dict as an average is. `ema_params` is no layer."""
    if not keywords.PLAIN_WORDS.isdisjoint(keywords.split_words(last(key))):
        return False
    states = optimizer_states.locate(index)
    beside = (at for at in index.subgroups(parent(key)) if not holds_any(at, (key, *states)))
    return any(
        Candidate(index, at).has_layers() for at in beside if not keywords.says_average(last(at))
    )


def _judge_part(average: Average, averages: list[Average]) -> Average | None:
    claim = average.claim
    enclosure = Enclosure.of(average, averages) if claim.ground in _NEEDS else None
    if enclosure is None:
        return average
    if claim.ground is not Ground.EMA_WORD:
        is_layer = enclosure.has_other_weights or claim.ground is Ground.DIRECTION
        return _enclose(average) if is_layer else _keep_pair(average)
    if _is_trained(average):
        return None
    if enclosure.has_other_weights:
        return _judge_among_layers(average, enclosure)
    return _judge_interleaved(average) if enclosure.is_interleaved else _keep_pair(average)


def _keep_pair(average: Average) -> Average:
    return average if average.is_sure else _enclose(average, "pair")


def _judge_interleaved(average: Average) -> Average | None:
    """`weight_ema` must stand beside every weight. A quantiser has `embed_ema` beside only some."""
    if _mirrors_all(average):
        return _keep_pair(average)
    has_layers = any(map(order.is_layer_weight, average.measured.average))
    return _enclose(average, "pair") if has_layers and _is_kindred(average) else None


def _judge_among_layers(average: Average, enclosure: Enclosure) -> Average | None:
    if not _is_kindred(average):
        return _enclose(average) if enclosure.has_usual_twin else None  # It is a layer's name.
    is_sure = average.checked.likeness is Likeness.NEAR and _mirrors_all(average)
    if is_sure and (copies := enclosure.widen()):
        return average.restate(copies=copies)
    return _enclose(average)


def _enclose(average: Average, inside: Inside = "model") -> Average:
    return dataclasses.replace(average, is_sure=False, inside=inside)


def _is_kindred(average: Average) -> bool:
    """Any two new norms are equal, so constants show no kinship."""
    return average.checked.likeness in _KINDRED and average.checked.has_varied_values


def _mirrors_all(average: Average) -> bool:
    """Buffers may be lacking. So may frozen layers, if an optimizer shows that they are frozen."""
    averaged, trained = average.measured.average, average.measured.trained
    lacking = [name for name in order.possible_parameters(trained) if name not in averaged]
    if not lacking or coverage.trains_just(average.copies.average):
        return True
    has_layers, lacks_layers = (any(map(order.is_layer_weight, own)) for own in (averaged, lacking))
    return has_layers and not lacks_layers
