"""Gives a run's checkpoint new values, and says what it left as it was."""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping

from jax_ema._base import keywords
from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import wrappers
from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import holds_any, is_within_any, last, list_prefixes, parent
from jax_ema._files.reading.result import Decision
from jax_ema.pytorch._runs.run_files import RunFiles

Replacement = tuple[Tensor, Tensor]  # One of the file's tensors, and its new value.
PASS_LIKE = "like= must be a checkpoint that this run's script wrote after a step."


def list_replacements(
    decision: Decision, old: Tensors, new: Tensors, is_kin: Callable[[str], bool]
) -> Iterator[Replacement]:
    """One copy's tensors with their new values, also where a key of its kin repeats that copy."""
    yield from ((tensor, new[name]) for name, tensor in old.items() if name in new)
    by_skeleton = {wrappers.skeleton(name): name for name in old}
    for other in _list_undecided(decision, is_kin):
        if other.bare.keys() == by_skeleton.keys():
            repeats = {by_skeleton[key]: tensor for key, tensor in other.bare.items()}
            yield from _replace_repeat(repeats, old, new)


def _replace_repeat(repeats: Tensors, old: Tensors, new: Tensors) -> list[Replacement]:
    if not all(_repeats(tensor, old[name]) for name, tensor in repeats.items()):
        return []
    return [(tensor, new[name]) for name, tensor in repeats.items() if name in new]


def replace_list(
    listed: Candidate, positions: Mapping[str, int | None], copies: list[tuple[Tensors, Tensors]]
) -> list[Replacement]:
    """A list in the optimizer's order takes the new values of the copy whose old ones it has."""
    tensors = listed.tensors
    repeats = {name: tensors[str(at)] for name, at in positions.items() if str(at) in tensors}
    for old, new in copies:
        if replacements := _replace_repeat(repeats, old, new):
            return replacements
    raise CheckpointError(
        f"The list at {listed} in {listed.index.path} is neither copy of the weights in the "
        "optimizer's order. Pass param_names= with that order."
    )


def _list_undecided(decision: Decision, is_kin: Callable[[str], bool]) -> Iterator[Candidate]:
    """The candidates with such a key, apart from the averages and their models."""
    taken = [decision.first_model.location]
    for average in decision.averages.values():
        taken += [average.copies.average.location, average.copies.model.location]
    for location in decision.index.groups:
        is_named = is_kin(last(location)) and not keywords.says_other(location)
        if is_named and not is_within_any(location, taken) and not holds_any(location, taken):
            yield Candidate(decision.index, location)


def _repeats(tensor: Tensor, original: Tensor) -> bool:
    """Perhaps in a narrower type, as fairseq's does."""
    ours, theirs = tensor.sample(64), original.sample(64)
    return tensor.shape == original.shape and bool((ours == theirs.astype(tensor.dtype)).all())


def edit(
    stored: RunFiles,
    index: Index,
    tensors: list[Replacement],
    numbers: Mapping[str, float],
    given: Mapping[str, float],
) -> set[str]:
    """Returns the names that have new values. The `given` numbers are the caller's."""
    changed = _replace_tensors(stored, index, tensors)
    for name, value in {**numbers, **given}.items():
        if stored.replace(name, value):
            changed.add(name)
        elif name in given:
            raise CheckpointError(f"{index.path} has no number at {name!r}. Correct counters=.")
    return changed


def _replace_tensors(stored: RunFiles, index: Index, tensors: list[Replacement]) -> set[str]:
    twins = collections.defaultdict(list)
    for name, value in index.entries.items():
        if isinstance(value, Tensor):
            twins[value.identity].append(name)
    edited, changed = set[str](), set[str]()
    for old, new in dict.fromkeys(tensors):
        # Tied names get one edit each, so that the editor notices if their new values differ.
        names = twins[old.identity] or [""]
        name = next((name for name in names if name not in edited), names[0])
        if not stored.replace(name, new):
            raise CheckpointError(f"{name or 'A weight'} is no plain tensor. {PASS_LIKE}")
        edited.add(name)
        changed.update(names)
    return changed


def list_unchanged(index: Index, changed: set[str], known: list[str]) -> list[str]:
    """The outermost locations in which nothing has changed. `known` ones have only settings."""
    above = {prefix for name in changed for prefix in list_prefixes(parent(name))}
    counted = {parent(name) for name in changed if last(name) in keywords.COUNTERS} - {""}
    known = list(filter(None, known))

    def is_setting(name: str) -> bool:
        is_known = is_within_any(name, known) or parent(name) in counted
        return is_known and getattr(index.entries[name], "size", 1) == 1

    def find_outermost(name: str) -> str:
        return next((prefix for prefix in list_prefixes(name) if prefix not in above), name)

    unchanged = itertools.filterfalse(
        is_setting, itertools.filterfalse(changed.__contains__, index.entries)
    )
    return list(dict.fromkeys(map(find_outermost, unchanged)))
