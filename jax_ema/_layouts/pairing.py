"""Gives an average and its trained weights the same, clean names."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_ema._errors import CheckpointError, describe, differences, listing
from jax_ema._layouts.copies import Copies, Place
from jax_ema._layouts.tree import Tensors, join
from jax_ema._weights import dtypes
from jax_ema._weights import names as _names

Shape = tuple[int, ...]
_PASS_LIKE = "Pass like= (--like), the names of the averaged parameters in their order"


@dataclasses.dataclass
class Pair:
    """One model's copies, named on first use: a fault in one leaves the other readable.

    `like` is the model's own names, and `listed` those that `write` recorded for the average.
    """

    copies: Copies
    like: Mapping[str, Any] | list[str] | None
    listed: list[str] | None = None
    like_ordered: bool = True
    wrappers: set[str] = dataclasses.field(default_factory=set)
    guessed_order: bool = False

    @functools.cached_property
    def online(self) -> Tensors:
        """The trained or the unlabelled weights; empty if the file has neither."""
        copies = self.copies
        place = copies.online or copies.unlabelled
        if place is None:
            return {}
        if copies.exchanged and copies.ema:
            return self._filled(self._named(place), self.averaged)
        stored = place.tensors()
        # A `module` inside a name is a wrapper if the average has the same weight without it.
        if self.like is None and copies.ema and copies.naming == "model":
            inner = any(
                ".module." in name or name.startswith("module.")
                for name in _names.unwrapped(stored).values()
            )
            if inner:
                stored = self._clean(stored, None)
                return self._clean(stored, [*_names.unwrapped(copies.ema.tensors()).values()])
        return self._clean(stored, self.like)

    @functools.cached_property
    def averaged(self) -> Tensors:
        """The tensors that the average itself holds."""
        place = self.copies.ema
        assert place is not None
        if self.copies.exchanged:
            return self._clean(place.tensors(), self.like)
        by_naming: dict[str, Callable[[Place], Tensors]] = {
            "model": self._named,
            "dot-free": self._dot_free,
            "position": self._positional,
        }
        return by_naming[self.copies.naming](place)

    @functools.cached_property
    def ema(self) -> Tensors:
        """The average, completed from the trained weights."""
        if not self.copies.online or self.copies.exchanged:
            return self.averaged
        return self._filled(self.averaged, self.online)

    def collected(self) -> Tensors:
        assert self.copies.collected
        return self._positional(self.copies.collected)

    def is_ordered(self) -> bool:
        """Whether `online` and `ema` are in the model's order. safetensors sorts them."""
        place = self.copies.online or self.copies.unlabelled or self.copies.ema
        return place is not None and place.tree.is_ordered(place.location)

    def model_order(self) -> list[str] | None:
        """The model's names in their order, from anything that keeps it."""
        if self.is_ordered():
            return list(self.online)
        if self.like and self.like_ordered:
            return [name for name in self.like if name in self.online]
        ema = self.copies.ema
        return list(self.averaged) if ema and ema.tree.is_ordered(ema.location) else None

    def _clean(self, tensors: Tensors, like: Iterable[str] | None) -> Tensors:
        names = _names.unwrapped(tensors, like)
        for old, new in names.items():
            if old != new:
                self.wrappers |= set(
                    collections.Counter(old.split(".")) - collections.Counter(new.split("."))
                )
        return {new: tensors[old] for old, new in names.items()}

    def _named(self, place: Place) -> Tensors:
        copies = self.copies
        full = self.averaged if copies.exchanged else self.online
        tensors = self._clean(place.tensors(), full or self.like)
        if copies.spare:  # It also lists buffers that no state dict has.
            buffers = self._clean(copies.spare.tensors(), full)
            tensors |= {name: tensor for name, tensor in buffers.items() if name in full}
        return tensors

    def _filled(self, partial: Tensors, full: Tensors) -> Tensors:
        strays = partial.keys() - full.keys()
        compared = {name: tensor for name, tensor in full.items() if strays or name in partial}
        problems = differences(partial, compared, ("the average", "the trained weights"))
        if problems:
            assert self.copies.ema
            location = self.copies.ema.tree.show(self.copies.ema.location)
            raise CheckpointError(
                f"the average does not fit the trained weights.{problems}\nPass like= with the "
                f"model's own names, or read the average alone with layout={{'ema': {location!r}}} "
                "(--ema-at)."
            )
        twins = {full[name].identity: tensor for name, tensor in partial.items()}
        return {name: partial.get(name) or twins.get(t.identity, t) for name, t in full.items()}

    def _dot_free(self, place: Place) -> Tensors:
        stored, known = place.tensors(), self.listed or list(self.online or self.like or ())
        if not known:
            raise CheckpointError(
                "LitEma deletes the dots from its names, and the file has no trained weights to "
                "restore them from. Pass like= (--like), the model's state dict or its names."
            )
        known = list(_names.unwrapped(known, known).values())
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
        tried = {scope: _undotted(stored, known, scope) for scope in (*usual, *others)}
        whole = [scope for scope, fits in tried.items() if all(fits.values())]
        if len(whole) > 1 and whole[0] not in usual:
            raise CheckpointError(
                f"the average fits each of {whole}. Pass like= with only one's names."
            )
        fits = (
            tried[whole[0]]
            if whole
            else max(tried.values(), key=lambda f: sum(map(bool, f.values())))
        )
        problems = listing(
            "no such weight",
            (f"{k} {describe(stored[k])}" for k, names in fits.items() if not names),
        ) + listing(
            "one buffer served several weights, so it is the average of none",
            (f"{key}: {' and '.join(names)}" for key, names in fits.items() if names[1:]),
        )
        if problems:
            raise CheckpointError(
                f"LitEma's dot-free names do not match the model's.{problems}\n"
                "Pass like= with the right model's names, or take the trained weights."
            )
        return {names[0]: stored[key] for key, names in fits.items()}

    def _positional(self, place: Place) -> Tensors:
        stored = place.tensors()
        if stored.keys() <= self.online.keys():
            return stored  # The numbers are names: the model is a ParameterList.
        if set(stored) != set(map(str, range(len(stored)))):
            raise CheckpointError("its list of averaged tensors has gaps. Save it again.")
        tensors = [stored[str(i)] for i in range(len(stored))]
        given = self.listed or (self.like if self.like_ordered else None)
        reference: Mapping[str, Any] = given if isinstance(given, Mapping) else self.online
        if given is not None and len(given) == len(tensors):
            names = list(_names.unwrapped(given, self.online or given).values())
            reference = (
                dict(zip(names, given.values(), strict=True)) if reference is given else reference
            )
        else:
            names = self._inferred([t.shape for t in tensors], given, reference)
        found = dict(zip(names, tensors, strict=False))
        compared = {
            name: reference[name] for name in names if hasattr(reference.get(name), "shape")
        }
        problems = differences({k: found[k] for k in compared}, compared, ("the list", "the model"))
        if problems or len(found) != len(tensors):
            raise CheckpointError(f"its list does not follow these names.{problems}\n{_PASS_LIKE}.")
        return found

    def _inferred(self, shapes: list[Shape], given: Any, reference: Mapping[str, Any]) -> list[str]:
        cause = f"its average is a list of {len(shapes)} tensors without names"
        if given is not None and not isinstance(given, Mapping):
            cause += f", but like has {len(given)}"
        elif given is not None or (self.online and self.is_ordered()):
            candidates = parameter_names(reference)
            fit = only_fit(shapes, [reference[name].shape for name in candidates])
            if fit is not None:
                self.guessed_order = True
                clean = _names.unwrapped(reference, self.online or reference)
                return [clean[candidates[index]] for index in fit]
            cause += ", and their shapes do not settle which weights they are"
        raise CheckpointError(f"{cause}. {_PASS_LIKE}, as from model.named_parameters().")

    def check_guessed_order(self) -> None:
        """Refuses an order taken from shapes if two averages each resemble the other's weight."""
        groups = collections.defaultdict(list)
        for name, tensor in self.averaged.items() if self.online else ():
            groups[tensor.shape].append(name)
        for names in (group for group in groups.values() if len(group) > 1):
            ours, theirs = (_samples(side, names) for side in (self.averaged, self.online))
            own = ((ours - theirs) ** 2).sum(1)
            for index, sample in enumerate(ours):
                closer = ((theirs - sample) ** 2).sum(1) < np.minimum(own, own[index]) / 4
                if closer.any():
                    raise CheckpointError(
                        f"its nameless list is not in the model's order: the place of "
                        f"{names[index]!r} holds what looks like {names[closer.argmax()]!r}. "
                        f"{_PASS_LIKE}."
                    )


def _samples(tensors: Tensors, names: list[str]) -> np.ndarray:
    flat = (tensors[name].load().reshape(-1).real for name in names)
    return np.array([values[:: max(1, len(values) // 256)].astype(float) for values in flat])


def parameter_names(tensors: Mapping[str, Any]) -> list[str]:
    """The names that `named_parameters()` may list: no integers, statistics or second ties."""
    first: dict[object, str] = {}
    for name, tensor in tensors.items():
        if dtypes.is_inexact(tensor.dtype) and not _names.is_statistic(name):
            first.setdefault(tensor.identity, name)
    return list(first.values())


def first_fit(wanted: Sequence[Shape | None], available: Sequence[Shape]) -> list[int] | None:
    """The earliest places at which the shapes stand, in order. None in `wanted` fits any shape."""
    remaining = enumerate(available)
    places = [next((i for i, s in remaining if shape in (None, s)), -1) for shape in wanted]
    return None if -1 in places else places


def only_fit(wanted: Sequence[Shape | None], available: Sequence[Shape]) -> list[int] | None:
    """`first_fit`, if no shape could stand anywhere else."""
    early, late = first_fit(wanted, available), first_fit(wanted[::-1], available[::-1])
    if early is None or late is None:
        return None
    places = zip(wanted, early, reversed(late), strict=True)
    return early if all(s is None or a + b == len(available) - 1 for s, a, b in places) else None


def _undotted(keys: Iterable[str], known: list[str], scope: str) -> dict[str, list[str]]:
    """For each dot-free key, the names under the scope that it could stand for.

    Wrappers are fused into the keys, so each looser spelling is tried only if the last found none.
    """
    prefix = scope + "." if scope else ""
    inside = [name.removeprefix(prefix) for name in known if name.startswith(prefix)]
    found: dict[str, list[str]] = {key: [] for key in keys}
    for wrappers in ((), _names.CERTAIN, (*_names.CERTAIN, "_module", "module")):
        index = collections.defaultdict(list)
        for name in inside:
            index[_fused(name, wrappers)].append(join(scope, name))
        found = {key: names or index[_fused(key, wrappers)] for key, names in found.items()}
    return found


def _fused(name: str, wrappers: tuple[str, ...]) -> str:
    return functools.reduce(lambda text, part: text.replace(part, ""), (".", *wrappers), name)
