"""The one decision: which candidates are averages, and which weights a plain request gets.

Claims are taken from the strongest ground to the weakest. One is passed over if the gate does not
admit it, or if a stronger one has given its tensors another role.
"""

import collections
import dataclasses

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import order
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.layouts import table
from jax_ema._files.layouts.claims import Claim, Ground, Sole
from jax_ema._files.reading.checks import idleness
from jax_ema._files.reading.decision import defaults, exchanges, gate, merging, stored_decays
from jax_ema._files.reading.naming.model_names import Names
from jax_ema._files.reading.proposals import usual_weights
from jax_ema._files.reading.proposals.evidence import Evidence
from jax_ema._files.reading.result import Average, Decision, Stated


def decide(evidence: Evidence, stated: Stated) -> Decision:
    index, findings = evidence.index, evidence.list_findings()
    found = _accept([claim for claim in findings if isinstance(claim, Claim)], stated, evidence)
    if not found:
        if sole := next((sole for sole in findings if isinstance(sole, Sole)), None):
            return Decision(index, sole.layout or "", usual=sole, stated=stated)
        found = _accept(evidence.list_last_resorts(), stated, evidence)
    found = _mark_idle(found)
    named = _list_names(found)
    averages = {name: average for name, average in named.items() if not average.idle}
    idle = {name: average for name, average in named.items() if average.idle}
    default = defaults.choose(found)
    layout = _name_layout(evidence, found, default)
    usual = _choose_usual(evidence, list(averages.values()), list(idle.values()))
    return Decision(index, layout, averages, default, usual, stated, idle)


def _mark_idle(averages: list[Average]) -> list[Average]:
    """One that never acted, and is only a probable part of a model, is a frozen layer."""
    marked = (dataclasses.replace(one, idle=idleness.explain(one)) for one in averages)
    return [one for one in marked if not (one.idle and one.inside)]


def _choose_usual(evidence: Evidence, averages: list[Average], idle: list[Average]) -> Sole | None:
    """What a plain request gets, unless that is a sure average."""
    if any(average.is_sure for average in averages):
        return None
    if idle and not averages:
        return _fall_back_on_trained(evidence, idle)
    if isinstance(evidence.usual, Sole):
        return evidence.usual
    if not averages:
        raise CheckpointError(evidence.usual)
    return None


def _fall_back_on_trained(evidence: Evidence, idle: list[Average]) -> Sole:
    """The keys may mislead here: a layout can have its average under the model's usual key."""
    first = idle[0].copies
    if not first.model.tensors and isinstance(evidence.usual, Sole):
        return evidence.usual
    if first.trained is None:
        return Sole(first.average, refusal=f"{evidence.index.path}: {idle[0].idle}")
    sole = Sole(first.trained, "online", reason="The average beside it has never acted.")
    if all(other.copies.model.is_same(first.trained) for other in idle):
        return sole
    cause = "it has several models, and none of their averages has acted"
    return dataclasses.replace(sole, refusal=usual_weights.explain_undecided(evidence.index, cause))


def _accept(claims: list[Claim], stated: Stated, evidence: Evidence) -> list[Average]:
    """The averages that the claims establish."""
    accepted, like = list[Average](), stated.like
    for claim in sorted(claims, key=lambda claim: list(Ground).index(claim.ground)):
        if clash := next((other for other in accepted if _clashes(claim, other.claim)), None):
            accepted[accepted.index(clash)] = _lend_layout(claim, clash, like)
        elif average := gate.admit(Average.of(_correct_partner(claim, accepted), like), evidence):
            accepted.append(exchanges.settle(average, stated.exchanged))
    accepted = _drop_refused(accepted, evidence)
    merged = merging.join_statistics(merging.merge_repeats(_give_names(accepted)))
    merged = gate.keep_models_whole(merged, evidence)
    return stored_decays.add(merged, stated.decay)


def _clashes(claim: Claim, stronger: Claim) -> bool:
    """Whether the stronger claim leaves no room for this one. Contents outrank a file's name."""
    average, theirs = claim.copies.average, stronger.copies
    if claim.ground is Ground.LAYOUT_FILE_NAME and not average.index.base:
        return True
    explained = [theirs.average, theirs.buffers, *(aside.candidate for aside in stronger.asides)]
    if any(average.overlaps(other) for other in filter(None, explained)):
        return True
    # The trained model may have an averaged part of its own, which has its partner in there too.
    if theirs.trained is None or not average.overlaps(theirs.trained):
        return False
    return claim.copies.trained is None or not average.full_names < theirs.trained.full_names


def _lend_layout(claim: Claim, accepted: Average, like: Names | None) -> Average:
    """A layout that agrees with a word on the tensors knows more of them, such as their count."""
    is_same = claim.copies.average.is_same(accepted.copies.average)
    if is_same and claim.layout and not accepted.claim.layout:
        return Average.of(claim, like)
    return accepted


def _correct_partner(claim: Claim, accepted: list[Average]) -> Claim:
    """What looked like the trained weights may be a layout's average, under the ordinary key."""
    trained = claim.copies.trained
    for other in accepted:
        if trained and trained.is_same(other.copies.average):
            copies = dataclasses.replace(claim.copies, trained=other.copies.trained)
            return dataclasses.replace(claim, copies=copies)
    return claim


def _drop_refused(accepted: list[Average], evidence: Evidence) -> list[Average]:
    """An unsettled claim stops the read, unless there is a sure average beside it."""
    refusals = [average.claim.refusal for average in accepted if average.claim.refusal]
    if refusals and not any(a.is_sure and not a.claim.refusal for a in accepted):
        raise CheckpointError(usual_weights.explain_undecided(evidence.index, refusals[0]))
    return [a for a in accepted if not a.claim.refusal or _is_model(a.copies.average)]


def _is_model(candidate: Candidate) -> bool:
    return len(candidate.tensors) > 1 and candidate.has_weights()


def _give_names(averages: list[Average]) -> list[Average]:
    """Averages from one source are named by the part in which their locations differ."""
    keys = collections.defaultdict(list)
    for average in averages:
        keys[average.source].append(average.claim.key.split("."))
    named: dict[str, Average] = {}
    for average in averages:
        shared = order.shared_start(*(key[:-1] for key in keys[average.source]))
        name = average.claim.name or ".".join(average.claim.key.split(".")[shared:]) or "ema"
        if name in named:
            name = average.copies.average.full_location
        named[name] = dataclasses.replace(average, name=name)
    return list(named.values())


def _list_names(averages: list[Average]) -> dict[str, Average]:
    if len(averages) == 1 and not averages[0].layout.is_ours:
        return {"ema": averages[0]}
    return {average.name: average for average in averages}


def _name_layout(evidence: Evidence, averages: list[Average], default: Average | None) -> str:
    """The default average's layout, the first that made a claim, or else a general one."""
    claims = [a.claim for a in averages if a.claim.ground is not Ground.FILE_NAME]
    if isinstance(evidence.wanted, str):
        _require_layout(evidence, evidence.wanted, claims)
        return evidence.wanted
    if default and default.claim.layout:
        return default.claim.layout
    known = (claim.layout for claim in claims if claim.layout)
    return next(known, None) or table.name_general_layout(evidence.index, claims)


def _require_layout(evidence: Evidence, name: str, claims: list[Claim]) -> None:
    describes = table.get(name).describes
    fits = describes(evidence.index, claims) if describes else any(c.layout for c in claims)
    if not fits:
        cause = f"it does not have the {name!r} layout"
        raise CheckpointError(usual_weights.explain_undecided(evidence.index, cause))
