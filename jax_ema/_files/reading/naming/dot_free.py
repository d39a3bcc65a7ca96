"""Names the tensors of an average whose names have lost their dots."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable

from jax_ema._base import keywords
from jax_ema._base.errors import describe, listing
from jax_ema._base.weights import order, wrappers
from jax_ema._base.weights.tensors import Tensors
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.locations import is_within, join, parent
from jax_ema._files.layouts.claims import Claim
from jax_ema._files.reading.naming.model_names import NamesNeeded

Fits = dict[str, list[str]]  # For each dot-free key, the names that it could stand for.
_STAND_INS = "_-/|:"  # What a script may put in place of a dot.
_EVERY_WRAPPER = (*wrappers.CERTAIN, "_module", "module")
# What may be fused into a key, from the strictest reading to the loosest.
_FUSIONS = (
    (),
    wrappers.CERTAIN,
    _EVERY_WRAPPER,
    (*_EVERY_WRAPPER, *_STAND_INS),
    (*_EVERY_WRAPPER, keywords.SPELLED_OUT, "ema", "EMA", "shadow", *_STAND_INS),
)
_USUAL_SCOPES = ("model", "")
_MOST_SCOPES = 50


def restore_dots(stored: Tensors, known: list[str]) -> Tensors:
    """The tensors under those of the known names that they stand for."""
    if not known:
        raise NamesNeeded(
            "the average's names have no dots, and the file has no trained weights to "
            "restore them from. Pass like= (--like), the model's state dict or its names."
        )
    fits = _fit_best_scope(stored, list(wrappers.unwrap(known, known).values()))
    unknown = (f"{key} {describe(stored[key])}" for key, names in fits.items() if not names)
    shared = (f"{key}: {' and '.join(names)}" for key, names in fits.items() if len(names) > 1)
    problems = listing("no such weight", unknown)
    problems += listing("one buffer served several weights, so it is the average of none", shared)
    if problems:
        raise NamesNeeded(
            f"the average's dot-free names do not match the model's.{problems}\n"
            "Pass like= with the right model's names, or take the trained weights."
        )
    return {names[0]: stored[key] for key, names in fits.items()}


def can_restore_dots(stored: Tensors, known: list[str]) -> bool:
    try:
        restore_dots(stored, known)
    except NamesNeeded:
        return False
    return True


def _fit_best_scope(keys: Collection[str], known: list[str]) -> Fits:
    """LitEma averages some child of the module, and names the weights from there."""
    tried = {scope: _fit(keys, known, scope) for scope in _list_scopes(known, len(keys))}
    whole = [scope for scope, fits in tried.items() if all(fits.values())]
    if not whole:
        return max(tried.values(), key=lambda fits: sum(map(bool, fits.values())))
    if len(whole) > 1 and whole[0] not in _USUAL_SCOPES:
        raise NamesNeeded(f"the average fits each of {whole}. Pass like= with only one's names.")
    return tried[whole[0]]


def _list_scopes(known: list[str], size: int) -> list[str]:
    """The usual scopes, then the children and grandchildren that have enough weights."""
    sizes = collections.Counter[str]()
    for depth in (1, 2):
        sizes.update(".".join(k.split(".")[:depth]) for k in known if k.count(".") >= depth)
    large = [
        scope for scope, count in sizes.items() if count >= size and scope not in _USUAL_SCOPES
    ]
    return [*_USUAL_SCOPES, *large[:_MOST_SCOPES]]


def _fit(keys: Iterable[str], known: list[str], scope: str) -> Fits:
    """Each looser reading is tried only for the keys that the last one left without a name."""
    prefix = scope + "." if scope else ""
    inside = [name.removeprefix(prefix) for name in known if name.startswith(prefix)]
    fits: Fits = {key: [] for key in keys}
    for fused in _FUSIONS:
        if all(fits.values()):
            break
        by_fusion = collections.defaultdict(list)
        for name in inside:
            by_fusion[_fuse(name, fused)].append(join(scope, name))
        fits = {key: names or by_fusion[_fuse(key, fused)] for key, names in fits.items()}
    return fits


def _fuse(name: str, segments: tuple[str, ...]) -> str:
    for segment in (".", *segments):
        name = name.replace(segment, "")
    return name


def name_from_table(claim: Claim) -> list[Claim]:
    """The claim with its real names, if a table of those lies beside its dot-free ones.

    The table may name the weights from further out than the model's own dict does. So the claim
    comes again for each leading segment that they all share, without that.
    """
    average = claim.copies.average
    index, stored = average.index, average.tensors
    if claim.copies.naming == "position" or any("." in name for name in stored):
        return []
    for location in index.containers:
        if location in index.groups or not is_within(location, parent(claim.key)):
            continue
        if names := _read_table(index.under(location), stored):
            shared = order.shared_start(*(name.split(".")[:-1] for name in names))
            return [_rename(claim, names, dropped) for dropped in range(shared + 1)]
    return []


def _rename(claim: Claim, names: dict[str, str], dropped: int) -> Claim:
    only = {name.split(".", dropped)[-1]: stored for name, stored in names.items()}
    average = Candidate(claim.copies.average.index, claim.copies.average.location, only=only)
    return dataclasses.replace(
        claim, copies=dataclasses.replace(claim.copies, average=average, naming="model")
    )


def _read_table(table: dict[str, object], stored: Collection[str]) -> dict[str, str] | None:
    """Each real name with its stored one, from a dict in either direction or a list of names."""
    texts = {key: value for key, value in table.items() if isinstance(value, str)}
    if not texts or len(texts) != len(stored):
        return None
    by_letters = {_keep_letters(key): key for key in stored}
    readings = (
        texts,
        {value: key for key, value in texts.items()},
        {value: by_letters.get(_keep_letters(value), "") for value in texts.values()},
    )
    for names in readings:
        if sorted(names.values()) == sorted(stored) and "." in "".join(names):
            return names
    return None


def _keep_letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name)
