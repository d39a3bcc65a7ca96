"""Names the tensors of an average whose names have lost their dots."""

import collections
import functools
from collections.abc import Iterable

from jax_ema._errors import describe, listing
from jax_ema._layouts.names import NamesNeeded
from jax_ema._layouts.tree import join
from jax_ema._weights import wrappers
from jax_ema._weights.tensors import Tensors

_STAND_INS = "_-/|:"  # What a script may put in place of a dot.
_WORDS = ("ema", "EMA", "shadow")


def restore_dots(stored: Tensors, known: list[str]) -> Tensors:
    if not known:
        raise NamesNeeded(
            "the average's names have no dots, and the file has no trained weights to "
            "restore them from. Pass like= (--like), the model's state dict or its names."
        )
    known = list(wrappers.unwrap(known, known).values())
    # LitEma averages some child of the module, and names the weights from there.
    above = (
        ".".join(name.split(".")[:depth])
        for depth in (1, 2)
        for name in known
        if name.count(".") >= depth
    )
    scopes = collections.Counter(above)
    usual = ("model", "")
    others = [s for s, size in scopes.items() if size >= len(stored) and s not in usual][:50]
    tried = {scope: _match(stored, known, scope) for scope in (*usual, *others)}
    whole = [scope for scope, fits in tried.items() if all(fits.values())]
    if len(whole) > 1 and whole[0] not in usual:
        raise NamesNeeded(f"the average fits each of {whole}. Pass like= with only one's names.")
    fits = (
        tried[whole[0]] if whole else max(tried.values(), key=lambda f: sum(map(bool, f.values())))
    )
    problems = listing(
        "no such weight",
        (f"{k} {describe(stored[k])}" for k, names in fits.items() if not names),
    ) + listing(
        "one buffer served several weights, so it is the average of none",
        (f"{key}: {' and '.join(names)}" for key, names in fits.items() if names[1:]),
    )
    if problems:
        raise NamesNeeded(
            f"the average's dot-free names do not match the model's.{problems}\n"
            "Pass like= with the right model's names, or take the trained weights."
        )
    return {names[0]: stored[key] for key, names in fits.items()}


def _match(keys: Iterable[str], known: list[str], scope: str) -> dict[str, list[str]]:
    """For each dot-free key, the names under the scope that it could stand for.

    Wrappers are fused into the keys, so each looser spelling is tried only if the last found none.
    """
    prefix = scope + "." if scope else ""
    inside = [name.removeprefix(prefix) for name in known if name.startswith(prefix)]
    found: dict[str, list[str]] = {key: [] for key in keys}
    every = (*wrappers.CERTAIN, "_module", "module")
    for fused in (
        (),
        wrappers.CERTAIN,
        every,
        (*every, *_STAND_INS),
        (*every, *_WORDS, *_STAND_INS),
    ):
        if all(found.values()):
            break
        index = collections.defaultdict(list)
        for name in inside:
            index[_fuse(name, fused)].append(join(scope, name))
        found = {key: names or index[_fuse(key, fused)] for key, names in found.items()}
    return found


def _fuse(name: str, segments: tuple[str, ...]) -> str:
    return functools.reduce(lambda text, part: text.replace(part, ""), (".", *segments), name)
