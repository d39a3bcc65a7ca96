"""Part of the decision: what to tell whoever takes weights from a checkpoint."""

import collections
from collections.abc import Iterator

from jax_ema._errors import listing
from jax_ema._formats import folder_format
from jax_ema._index import keywords
from jax_ema._index.candidates import Candidate
from jax_ema._index.claims import Ground, Sole
from jax_ema._index.locations import is_within_any, last, list_prefixes
from jax_ema._optimizers import optimizer_states
from jax_ema._read import merging, values
from jax_ema._read.decision import Average, Decision
from jax_ema._read.direction import Strength
from jax_ema._read.values import Likeness
from jax_ema._weights.tensors import Tensors

_BY_GROUND = {
    Ground.OPTAX_EMA: (
        "it is the state of optax.ema, which starts at zero and is stored before debiasing. Divide "
        "it by 1 - decay ** count if the run was short."
    ),
    Ground.FOLLOWER_WORD: (
        "{average} is named as a network that follows another, so it may be a plain, older copy."
    ),
    Ground.TARGET_WORD: (
        "{average} is named as the target network of {trained}, so it may be a plain, older copy."
    ),
    Ground.DIRECTION: (
        "{average} is taken for the average because it trails {trained} along the optimizer's last "
        "step. An earlier snapshot would do the same."
    ),
}
_BY_LIKENESS = {
    Likeness.SCALED: (
        "{average} is {trained} times some factor. If it started at zero, it needs debiasing: "
        "divide it by 1 - decay ** count."
    ),
    Likeness.RELATED: "{average} is named as an average, but is far from {trained}.",
    Likeness.UNRELATED: (
        "{average} is no more like {trained} than another initialisation would be. Either its "
        "decay was far too high for the run, or it is no average of those weights."
    ),
    Likeness.ALIEN: (
        "{average} is named as an average, but its values are nothing like those of {trained}. It "
        "may be an average of something else, such as the gradients."
    ),
}
_EXCHANGED = (
    "the average and the trained weights seem to have changed places for the save: by the "
    "optimizer's last step, the copy that is named as the average is ahead. The other is taken."
)
OLDER_TRAINED = (
    "these are the trained weights as torch-ema last stored them for an evaluation. Training may "
    "have gone on since."
)
_AVERAGE_SHARE = 0.25  # Of the weights' values. Less under such a name is some other mean.
_REMOTE_LAYERS = 2  # Each is a request.


def for_average(average: Average, tensors: Tensors) -> list[str]:
    """`tensors` are the average's, as they will be handed over."""
    found = [*average.claim.warnings, *for_ground(average), average.names.averaged.warning]
    found += [_check_it_acted(average), _check_statistics(average, tensors), _check_lead(average)]
    return list(filter(None, found))


def for_taking(decision: Decision, average: Average, name: str | None) -> Iterator[str]:
    """What the caller may have meant instead. It reads all of a repeat that was only sampled."""
    rivals = [k for k, other in decision.averages.items() if other is not average and other.is_sure]
    for repeat, factor in average.unproven:
        if not values.are_equal(*merging.align(average, repeat), factor):
            rivals.append(repeat.name)
    if rivals and name is None:
        yield (
            f"taking the average at {average.copies.average}. There are others, which name= "
            f"(--name) chooses: {rivals}."
        )


def for_usual(decision: Decision, usual: Sole) -> list[str]:
    """For whoever gets the usual weights, since no average is sure."""
    if not decision.averages:
        return for_rivals(usual) or _check_for_unread_average(usual)
    average = next(iter(decision.averages.values()))
    stored = average.copies.average
    if average.claim.gap:
        return [f"taking {usual.weights}, but {average.claim.gap}"]
    if average.copies.trained is None or average.claim.ground is Ground.FILE_NAME:
        return []  # The caller has chosen a file, and gets what is in it.
    if average.measured.likeness is Likeness.ALIEN:
        return [f"taking {usual.weights}. {_fill(_BY_LIKENESS[Likeness.ALIEN], average)}"]
    return [
        f"taking {usual.weights} by its name. The average is probably {stored}, which ema() "
        "(--weights ema) gives."
    ]


def _check_for_unread_average(usual: Sole) -> list[str]:
    """Something that is named as an average and is as large as one, in a form that is unknown."""
    weights = usual.weights
    if usual.layout or not weights.location or weights.index.contents.metadata:
        return []
    least = _AVERAGE_SHARE * sum(tensor.size for tensor in weights.tensors.values())
    return [
        f"taking {weights}. {key} is named as an average, but its form is not understood. "
        "Save it as a state dict, with a tensor for each weight."
        for key, size in _count_values_named_ema(weights).items()
        if size > least and not keywords.says_quantity(last(key))
    ]


def _count_values_named_ema(weights: Candidate) -> collections.Counter[str]:
    """Outside the weights and the optimizers, by the outermost location that has the word."""
    explained = [weights.location, *optimizer_states.locate(weights.index)]
    sizes = collections.Counter[str]()
    for name, value in weights.index.entries.items():
        if "ema" not in name.lower() or is_within_any(name, explained):
            continue
        marked = (at for at in list_prefixes(name) if keywords.says_ema(last(at)))
        if outermost := next(marked, None):
            sizes[outermost] += getattr(value, "size", 1)
    return sizes


def for_rivals(usual: Sole) -> list[str]:
    if not usual.rivals:
        return []
    if usual.refusal and not values.are_near(usual.weights.tensors, usual.rivals[0].tensors):
        return [usual.refusal]
    copies = " and ".join(map(str, (usual.weights, *usual.rivals)))
    return [
        f"{copies} are near copies of one model, and nothing says which is an average. If it is "
        f"{usual.rivals[0]}, pass {_write_flags(usual.rivals[0], usual.weights)}"
    ]


def for_file(decision: Decision) -> list[str]:
    """What the format had to say, and what was not read and might have been weights."""
    whole = decision.index.whole
    found = [*whole.contents.warnings, *list_unopened(decision)]
    suspects = [
        f"{name}: {value.kind}, {value.nbytes:,} bytes"
        for name, value in decision.index.opaque.items()
        if value.may_be_weights
    ]
    if suspects:
        found.append(
            "it has objects that may be weights, in a form that cannot be read. Load it with its "
            f"own code, and save them as plain arrays.{listing('left out', suspects)}"
        )
    return found


def for_replicas(decision: Decision) -> list[str]:
    if (length := decision.index.whole.contents.replicas) is None:
        return []
    return [
        f"every leaf has a first axis of {length} equal slices, as pmap leaves it. Pass "
        "unreplicate=True (--unreplicate) to drop that axis."
    ]


def list_unopened(decision: Decision) -> Iterator[str]:
    """An average that cannot be read always matters. Other files do if no average was found."""
    for name, why in decision.index.whole.contents.unread.items():
        is_broken = why.startswith((folder_format.UNREADABLE, folder_format.EMPTY))
        is_average = keywords.says_ema(name)
        is_suspect = is_average or why.startswith(folder_format.UNREADABLE)
        if (is_broken and is_average) or (is_suspect and not decision.averages):
            yield f"{name} was not opened, because {why}"


def _fill(template: str, average: Average) -> str:
    return template.format(average=average.copies.average, trained=average.copies.trained)


def for_ground(average: Average) -> Iterator[str]:
    """Why it is taken for an average, if that is no proof."""
    ground = average.claim.ground
    if average.claim.may_be_exchanged and average.copies.is_exchanged:
        yield _EXCHANGED
    if ground in _BY_GROUND:
        yield _fill(_BY_GROUND[ground], average)
    elif ground in (Ground.EMA_WORD, Ground.AVERAGE_WORD) and _is_suspiciously_far(average):
        yield _fill(_BY_LIKENESS[average.measured.likeness], average)


def _is_suspiciously_far(average: Average) -> bool:
    """A slow average stays related to its weights. Only an optimizer shows that a run made both."""
    if not average.is_sure:
        return True
    index = average.copies.model.index
    if index.is_remote or not optimizer_states.locate(index):
        return False
    return average.measured.likeness in (Likeness.SCALED, Likeness.UNRELATED)


def _can_check_values(average: Average) -> bool:
    copies = average.copies
    if copies.derive:
        return False
    return bool(copies.trained) and not average.layout.is_ours and not copies.model.index.is_remote


def _check_it_acted(average: Average) -> str | None:
    count = average.claim.bookkeeping.count
    if count == 0 and _should_have_acted(average):
        return "the average's count is 0, so it may still hold the initial weights."
    if not _can_check_values(average):
        return None
    left = values.list_left_behind(average.measured.differing)
    if not left or (count and not _has_stepped(average)):  # Only a run can belie its count.
        return None
    return (
        "the average seems never to have been updated: it still has initial values that the "
        "trained weights have left. online() (--weights online) takes those."
        + listing("all 0 or all 1", left)
    )


def _should_have_acted(average: Average) -> bool:
    if average.layout.is_unset_at_zero:
        return True
    # This package can start an average in the middle of a run, as a copy of the weights.
    return _has_stepped(average) and (
        not average.layout.is_ours or bool(average.measured.differing)
    )


def _has_stepped(average: Average) -> bool:
    """Whether the checkpoint shows that the average's model was trained."""
    index, own = average.copies.model.index, average.claim.bookkeeping.optimizer
    if own is None:
        return bool(optimizer_states.find_step(index.whole))
    return any(any(o.steps) for o in optimizer_states.read_all(index) if o.location == own)


def _check_lead(average: Average) -> str | None:
    stored, trained = average.copies.average, average.copies.trained
    if trained is None or not average.is_sure or not _can_check_values(average):
        return None
    if not average.measured.lead.is_behind(Strength.PLAUSIBLE):
        return None
    return (
        f"the names may mislead. By the optimizer's last step, {stored} is ahead of {trained}, and "
        f"an average trails. To exchange them, pass {_write_flags(trained, stored)}"
    )


def _write_flags(average: Candidate, trained: Candidate) -> str:
    layout = {"ema": str(average), "online": str(trained)}
    return f"layout={layout} (--ema-at {layout['ema']!r} --online-at {layout['online']!r})."


def _check_statistics(average: Average, tensors: Tensors) -> str | None:
    if average.copies.derive:
        return None  # The optimizer averages no statistics.
    trained = average.names.trained
    layers = [name.removesuffix("running_var") for name in tensors if name.endswith("running_var")]
    if average.copies.model.index.is_remote:
        layers = layers[:_REMOTE_LAYERS]
    stale = [at for at in layers if _is_initial(tensors, at) and not _is_initial(trained, at)]
    if not stale:
        return None
    remedy = "Estimate them again by running the model on training data"
    if trained:
        remedy = 'ema(buffers="online") (--buffers online) takes the trained ones'
    names = listing("layers", (layer.rstrip(".") for layer in stale))
    return f"the average's batch-norm statistics were never updated. {remedy}.{names}"


def _is_initial(weights: Tensors, layer: str) -> bool:
    first = {layer + "running_mean": 0, layer + "running_var": 1}
    return all(name in weights and (weights[name].load() == v).all() for name, v in first.items())
