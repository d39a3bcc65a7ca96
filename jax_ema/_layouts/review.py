"""Checks what a family or a search found against the values."""

import contextlib

from jax_ema._errors import CheckpointError
from jax_ema._layouts import evidence, search, unnamed, values
from jax_ema._layouts.copies import Copies, Found
from jax_ema._layouts.pairing import Pair
from jax_ema._layouts.tree import Tree
from jax_ema._weights.tensors import Tensor, Tensors

_UNTOUCHED = "the average's count is 0, so it may still hold the initial weights."
_EXCHANGED = (
    "the average and the trained weights seem to have changed places for the save: by the "
    "optimizer's last step, the copy that is named as the average is ahead. The other is taken."
)


def review(tree: Tree, family: str, found: Found) -> Found:
    if family == "training state":
        return found
    if family in ("diffusers", "torch-ema") and len(found) == 1:
        found = {name: _prefer_names(tree, copies) for name, copies in found.items()}
    found = _merge_twins(found) if len(found) > 1 else found
    for check in _CHECKS.get(family, ()):
        found = {name: check(copies) for name, copies in found.items()}
    with contextlib.suppress(CheckpointError):
        if any(copies.tentative and not copies.usual for copies in found.values()):
            usual = unnamed.usual_weights(tree)
            found = {name: copies.but(usual=usual) for name, copies in found.items()}
    return found


def _named(copies: Copies) -> Tensors:
    """The average under its model's names, or as it is stored if those cannot be found."""
    with contextlib.suppress(CheckpointError):
        return Pair(copies).averaged.tensors
    return copies.ema.tensors if copies.ema else {}


def _merge_twins(found: Found) -> Found:
    """The same average stored twice is one, even if only one of the two is debiased."""
    kept: Found = {}
    for name, copies in found.items():
        ours = _named(copies)
        for key, other in kept.items():
            theirs = _named(other)
            is_model = ours.keys() == theirs.keys() and _share_a_model(copies, other)
            factor = is_model and (values.are_same(ours, theirs) or values.scale(ours, theirs))
            if factor:
                first, second = (copies, other) if factor > 1 else (other, copies)
                assert second.ema
                kept[key] = first.but(
                    count=second.count if first.count is None else first.count,
                    settings=second.settings | first.settings,
                    twins=(*other.twins, second.ema),
                    aliases=(*other.aliases, key, name),
                )
                break
        else:
            kept[name] = copies
    return kept


def _share_a_model(a: Copies, b: Copies) -> bool:
    """Averages that have settings of their own are equal only until they part."""
    are_rivals = a.settings and b.settings and a.settings != b.settings
    return not are_rivals and (not (a.online and b.online) or str(a.online) == str(b.online))


def _prefer_names(tree: Tree, listed: Copies) -> Copies:
    """A list that the file also holds with names is best read from there."""
    assert listed.ema
    marks = sorted(map(_mark, listed.ema.tensors.values())) if tree.members else None
    with contextlib.suppress(CheckpointError):
        for named in search.by_word(tree).values() if marks else ():
            is_named = (
                named.ema and named.naming == "model" and len(named.ema.tensors) == len(marks or ())
            )
            if is_named and sorted(map(_mark, _named(named).values())) == marks:
                return named.but(count=listed.count, settings=listed.settings, twins=(listed.ema,))
    return listed


def _mark(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.sample(16).tobytes()


def _doubt_untouched(copies: Copies) -> Copies:
    return copies.but(doubts=(*copies.doubts, _UNTOUCHED)) if copies.count == 0 else copies


def _drop_overwritten(copies: Copies) -> Copies:
    """When `fit` ends, Lightning copies the average over the trained weights."""
    if not (copies.ema and copies.online) or (copies.count or 0) < 2:
        return copies
    if values.are_same(copies.ema.tensors, copies.online.tensors):
        return copies.but(online=None, twins=(copies.online,))
    return copies


def _exchange_if_ahead(copies: Copies) -> Copies:
    """An average that lives among the model's own tensors is often swapped in for a save."""
    is_inside = copies.ema and copies.online and (copies.ema.keep or copies.online.less)
    with contextlib.suppress(CheckpointError):
        if is_inside and copies.naming != "model" and is_ahead(Pair(copies)):
            return copies.but(
                ema=copies.online, online=copies.ema, exchanged=True, doubts=(_EXCHANGED,)
            )
    return copies


def is_ahead(pair: Pair) -> bool:
    """Whether the supposed average is ahead of the supposed trained weights."""
    copies = pair.copies
    if not (copies.ema and copies.online) or copies.tentative:
        return False
    return evidence.lead(copies.online.tree, pair.online, pair.averaged.tensors) < 0


_CHECKS = {
    "lightning": (_doubt_untouched, _drop_overwritten),
    **dict.fromkeys(("averaged-model", "torchvision", "mmengine"), (_doubt_untouched,)),
    **dict.fromkeys(("dit", "generic"), (_exchange_if_ahead,)),
}
