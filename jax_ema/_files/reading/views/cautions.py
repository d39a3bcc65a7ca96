"""What to tell whoever takes weights that are right, and may surprise."""

from collections.abc import Iterator

from jax_ema._base import keywords
from jax_ema._base.errors import listing
from jax_ema._files.formats import folder_format
from jax_ema._files.index import values
from jax_ema._files.index.values import Likeness
from jax_ema._files.layouts.claims import Ground, Sole
from jax_ema._files.reading.checks import advice, idleness
from jax_ema._files.reading.decision import merging
from jax_ema._files.reading.result import Average, Decision

_BY_GROUND = {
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
    Ground.AVERAGE_WORD: "{average} is named as an average, and is far from {trained}.",
}
_KERAS_COPY = "tf_model"  # Hugging Face's folders have the model again under this name.


def for_average(average: Average) -> list[str]:
    found = [*average.claim.warnings, *for_ground(average)]
    if average.claim.ground is not Ground.CALLER and (left := idleness.list_left_behind(average)):
        found.append(
            "the average has initial values where the trained weights have moved on. It leaves "
            f"those out, or its type is too coarse to follow them.{listing('all 0 or all 1', left)}"
        )
    return found


def for_ground(average: Average) -> Iterator[str]:
    """Why it is taken for an average, if that is no proof."""
    ground, copies = average.claim.ground, average.copies
    if average.is_sure or ground not in _BY_GROUND:
        return
    if ground is not Ground.AVERAGE_WORD or average.measured.likeness is not Likeness.NEAR:
        yield _BY_GROUND[ground].format(average=copies.average, trained=copies.trained)


def for_taking(decision: Decision, average: Average, name: str | None) -> Iterator[str]:
    """What the caller may have meant instead. It reads all of a repeat that was only sampled."""
    others = {k: other for k, other in decision.averages.items() if other is not average}
    rivals = [
        k for k, one in others.items() if one.is_sure or one.claim.ground is Ground.AVERAGE_WORD
    ]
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
        unexpected = (a for a in decision.idle.values() if a.claim.bookkeeping.count != 0)
        return [f"taking {usual.weights}, since {a.idle}" for a in unexpected] or for_rivals(usual)
    average = next(iter(decision.averages.values()))
    stored = average.copies.average
    if average.claim.gap:
        return [f"taking {usual.weights}, but {average.claim.gap}"]
    if average.copies.trained is None or average.claim.ground is Ground.FILE_NAME:
        return []  # The caller has chosen a file, and gets what is in it.
    if average.inside == "model" and not _is_called_so(average):
        return []  # It is most likely a layer, or a layer's state.
    if average.measured.likeness is Likeness.ALIEN:
        return [f"taking {usual.weights}. {stored} is named as an average, and is nothing like it."]
    return [
        f"taking {usual.weights} by its name. The average is probably {stored}, which ema() "
        "(--weights ema) gives."
    ]


def _is_called_so(average: Average) -> bool:
    claim = average.claim
    return (
        claim.ground is Ground.EMA_WORD or claim.is_named_pair
    ) and average.copies.model.has_layers()


def for_probable(average: Average) -> list[str]:
    """How to take an average that a plain request passes over."""
    if average.is_sure or average.claim.gap or average.copies.trained is None:
        return []
    return [
        f"{average.copies.average} may be an average of {average.copies.trained}. A plain request "
        "passes it over, and ema() (--weights ema) takes it."
    ]


def for_rivals(usual: Sole) -> list[str]:
    if not usual.rivals:
        return []
    if usual.refusal and not values.are_near(usual.weights.tensors, usual.rivals[0].tensors):
        return [usual.refusal]
    copies = " and ".join(map(str, (usual.weights, *usual.rivals)))
    return [
        f"{copies} are near copies of one model, and nothing says which is an average. If it is "
        f"{usual.rivals[0]}, pass {advice.write_layout(ema=usual.rivals[0], online=usual.weights)}."
    ]


def for_file(decision: Decision) -> list[str]:
    """What the format had to say, and what was not read and might have been weights."""
    whole = decision.index.whole
    found = [*whole.contents.warnings, *_list_unopened(decision)]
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


def _list_unopened(decision: Decision) -> Iterator[str]:
    """An average that cannot be read always matters. Other files do if no average was found."""
    for name, why in decision.index.whole.contents.unread.items():
        is_broken = why.startswith(folder_format.UNREADABLE) and not name.startswith(_KERAS_COPY)
        is_lost = why.startswith((folder_format.UNREADABLE, folder_format.EMPTY))
        if (is_lost and keywords.says_ema(name)) or (is_broken and not decision.averages):
            yield f"{name} was not opened, because {why}"
