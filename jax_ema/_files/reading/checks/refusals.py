"""Part of the decision: why some weights of a checkpoint may be wrong, and so cannot be taken.

Each function gives the cause with its remedy, or None. Only the call that it affects is refused.
"""

import collections
import re
from collections.abc import Iterator

from jax_ema._base import keywords
from jax_ema._base.errors import listing
from jax_ema._base.weights.tensors import Opaque
from jax_ema._files.formats import folder_format
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.locations import is_within_any, last, list_prefixes
from jax_ema._files.index.values import Likeness
from jax_ema._files.layouts import table, torch_finders
from jax_ema._files.layouts.claims import Ground, Sole
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.optimizers.direction import Strength
from jax_ema._files.reading.checks import idleness
from jax_ema._files.reading.result import Average, Decision
from jax_ema._files.reading.views import cautions

_BY_LIKENESS = {
    Likeness.UNRELATED: (
        "is no more like {trained} than another initialisation would be. Either it has hardly left "
        "a start of its own, or it is another model's"
    ),
    Likeness.ALIEN: "is nothing like {trained}. It may be an average of something else",
}
_AVERAGE_SHARE = 0.25  # Of the weights' values. Less under such a name is some other mean.
_REGISTERED = re.compile(r"custom_checkpoint_\d+\..*")  # accelerate saves an average so.


def for_average(decision: Decision, average: Average) -> str | None:
    claim = average.claim
    return claim.gap or claim.fault or _check_likeness(average) or for_trained(decision, average)


def _check_likeness(average: Average) -> str | None:
    copies = average.copies
    if average.claim.ground is not Ground.EMA_WORD or not idleness.can_check_values(average):
        return None
    assert copies.trained is not None
    likeness = average.checked.likeness
    # A slow average stays related to its weights. Only an optimizer shows that a run made both.
    if likeness not in _BY_LIKENESS or (average.is_sure and not _was_trained(copies.trained)):
        return None
    return (
        f"{copies.average} is named as an average, but "
        f"{_BY_LIKENESS[likeness].format(trained=copies.trained)}. online() (--weights online) "
        "gives the trained weights. To take it all the same, pass "
        + cautions.write_flags(copies.average, copies.trained)
    )


def _was_trained(model: Candidate) -> bool:
    return any(any(optimizer.slots) for optimizer in optimizer_states.read_all(model.index))


def for_trained(decision: Decision, average: Average) -> str | None:
    """Neither copy can be taken while the names and the values disagree on which is which."""
    is_settled = decision.stated.exchanged is not None or average.claim.ground is Ground.CALLER
    if is_settled or not average.is_sure or not idleness.can_check_values(average):
        return None
    if not average.checked.lead.is_behind(Strength.PLAUSIBLE):
        return None
    return (
        "the two copies may have changed places for the save. By the optimizer's last step, "
        f"{average.copies.average} is ahead of {average.copies.trained}, and an average trails. "
        "Pass exchanged=True (--exchanged) if the average is under the model's names, or "
        "exchanged=False (--no-exchanged) if it is not."
    )


def for_usual(decision: Decision, usual: Sole) -> str | None:
    """The trained weights must not stand in for an average that is there and cannot be read."""
    if decision.averages:
        return None
    if not (lost := [*_list_lost_files(decision), *_list_unknown_forms(usual)]):
        return None
    return (
        "it has an average that cannot be read. Save or download that again, as a state dict, or "
        f"take the trained weights with online() (--weights online).{listing('it is', lost)}"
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
    """Something that is named as an average and is as large as one."""
    weights = usual.weights
    if usual.layout or usual.role == "online" or weights.index.contents.metadata:
        return
    least = _AVERAGE_SHARE * sum(tensor.size for tensor in weights.tensors.values())
    for key, size in _count_values_named_ema(weights).items():
        if size > least and not keywords.says_quantity(last(key)):
            yield f"{key}: its form is not understood"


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
