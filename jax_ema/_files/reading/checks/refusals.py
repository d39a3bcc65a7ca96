"""Why some weights of a checkpoint may be wrong, and so cannot be taken.

Each function gives the cause with its remedy, or None. Only the call that it affects is refused.
"""

import collections
import re
from collections.abc import Iterator

from jax_ema._base import keywords
from jax_ema._base.errors import listing
from jax_ema._base.weights import fragments, order
from jax_ema._base.weights.tensors import Opaque
from jax_ema._base.weights.weights import Weights
from jax_ema._files.formats import folder_format
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.locations import is_within_any, last, list_prefixes
from jax_ema._files.index.values import Likeness
from jax_ema._files.layouts import table, torch_finders
from jax_ema._files.layouts.claims import Ground, Sole
from jax_ema._files.optimizers import coverage, optimizer_states
from jax_ema._files.optimizers.direction import Strength
from jax_ema._files.reading.checks import advice, idleness, overwriting
from jax_ema._files.reading.proposals import usual_weights
from jax_ema._files.reading.result import Average, Decision

_BY_LIKENESS = {
    Likeness.UNRELATED: (
        "is no more like {trained} than another initialisation would be. It may have hardly left a "
        "start of its own, or be another model's"
    ),
    Likeness.ALIEN: "is nothing like {trained}. It may be an average of something else",
}
_REGISTERED = re.compile(r"custom_checkpoint_\d+\..*")  # accelerate saves an average so.


def for_average(decision: Decision, average: Average) -> str | None:
    claim = average.claim
    return claim.gap or claim.fault or _check_likeness(average) or _check_lead(decision, average)


def for_trained(decision: Decision, average: Average) -> str | None:
    return _check_lead(decision, average) or _check_overwriting(decision, average)


def _check_likeness(average: Average) -> str | None:
    copies = average.copies
    if average.claim.ground is not Ground.EMA_WORD or not idleness.can_check_values(average):
        return None
    likeness = average.checked.likeness
    # Only an optimizer shows that a run made both. Without one, they may be two published models.
    is_telling = likeness is Likeness.ALIEN or coverage.has_stepped(copies.model.index)
    if likeness not in _BY_LIKENESS or not is_telling or average.checked.shares_a_start:
        return None
    return (
        f"{copies.average} is named as an average, but "
        f"{_BY_LIKENESS[likeness].format(trained=copies.trained)}. online() (--weights online) "
        "gives the trained weights. To take it all the same, pass "
        f"{advice.write_layout(ema=copies.average, online=copies.trained)}."
        + advice.list_near_copies(copies.average)
    )


def _is_open_to_doubt(decision: Decision, average: Average) -> bool:
    """Whether only the file's keys say which copy is which."""
    is_settled = decision.stated.exchanged is not None or average.claim.ground is Ground.CALLER
    return not is_settled and average.is_sure and idleness.can_check_values(average)


def _check_lead(decision: Decision, average: Average) -> str | None:
    """Neither copy can be taken while the names and the values disagree on which is which."""
    if not _is_open_to_doubt(decision, average):
        return None
    if not average.checked.lead.is_behind(Strength.PLAUSIBLE):
        return None
    return (
        "the two copies may have changed places for the save. By the optimizer's last step, "
        f"{average.copies.average} is ahead of {average.copies.trained}, and an average trails. "
        "Pass exchanged=True (--exchanged) if the average is under the model's names, or "
        "exchanged=False (--no-exchanged) if it is not."
    )


def _check_overwriting(decision: Decision, average: Average) -> str | None:
    if not _is_open_to_doubt(decision, average) or average.claim.ground is Ground.METADATA:
        return None
    if not (third := overwriting.list_third_copies(average)):
        return None
    if len(third) == 1:
        remedy = f"If it did, pass exchanged=True (--exchanged), which takes {third[0]} for them"
    else:
        remedy = f"If it did, name them, as in {advice.write_layout(online=third[0])}"
    return (
        f"{average.copies.trained} equals the average bit for bit, so the script may have copied "
        f"that over the trained weights, as for a validation. {remedy}. If not, pass "
        "exchanged=False (--no-exchanged)." + listing("copies that differ", map(str, third))
    )


def for_tensors(decision: Decision, copy: Candidate, weights: Weights, role: str) -> str | None:
    """`weights` are about to be given, and lie at `copy`. `role` is its key in `layout=`."""
    if decision.layout == table.CUSTOM or copy.index.is_jax or copy.index.contents.metadata:
        return None
    if not (empty := fragments.list_empty_weights(weights.tensors)):
        return None
    return (
        "it may hold one rank's flat pieces of the weights, as FSDP and ZeRO keep them. "
        f"{fragments.REMEDY} If the model's weights really are empty, pass "
        f"{advice.write_layout(**{role: copy})}.{listing('empty', empty)}"
    )


def for_usual(decision: Decision, usual: Sole) -> str | None:
    """The trained weights must not stand in for an average that is there and cannot be read."""
    if decision.averages:
        return None
    if not (lost := [*_list_lost_files(decision), *_list_unknown_forms(usual)]):
        return None
    return (
        "it may have an average that cannot be read. Save or download that again, as a state dict, "
        f"or take the trained weights with online() (--weights online).{listing('it is', lost)}"
    )


def _list_lost_files(decision: Decision) -> Iterator[str]:
    if decision.index.base or decision.layout == table.CUSTOM:
        return  # The caller has chosen a part.
    for name, why in decision.index.contents.unread.items():
        is_suspect = keywords.says_average(name) or _REGISTERED.fullmatch(name)
        if keywords.says_ema(name) or (is_suspect and why.startswith(folder_format.UNREADABLE)):
            yield f"{name}: {why}"
    yield from torch_finders.list_damaged_twin(decision.index)


def _list_unknown_forms(usual: Sole) -> Iterator[str]:
    """Something that is called just the average and could hold one, or has the model's very size.

    Class prototypes and running statistics are neither.
    """
    weights = usual.weights
    if usual.layout or usual.role == "online" or weights.index.contents.metadata:
        return
    for key, size in _count_values_named_ema(weights).items():
        if _could_be_copy(last(key), size, weights):
            yield f"{key}: its form is not understood"


def _could_be_copy(key: str, size: int, model: Candidate) -> bool:
    tensors = model.tensors
    whole = sum(tensor.size for tensor in tensors.values())
    if keywords.says_only_ema(key, last(model.location)):
        return size > usual_weights.FEW * whole
    parameters = sum(tensors[name].size for name in order.possible_parameters(tensors))
    return size in (whole, parameters) and len(tensors) > 1 and not keywords.says_quantity(key)


def _count_values_named_ema(weights: Candidate) -> collections.Counter[str]:
    """Outside the weights and the optimizers, by the outermost location that has the word."""
    explained = [weights.location, *optimizer_states.locate(weights.index)]
    sizes = collections.Counter[str]()
    for name, value in weights.index.entries.items():
        if "ema" not in name.lower() or is_within_any(name, explained):
            continue
        marked = (at for at in list_prefixes(name) if keywords.says_ema(last(at)))
        if outermost := next(marked, None):
            is_bytes = isinstance(value, Opaque) and value.may_be_weights
            sizes[outermost] += value.nbytes if is_bytes else getattr(value, "size", 1)
    return sizes
