"""Why a restore is refused, and the arguments that would settle it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jax_ema._base import chains
from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.state_fields import AVERAGES
from jax_ema._core import taking
from jax_ema._trees import covering, paths
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling import selecting
from jax_ema.checkpoint._filling.selecting import Arguments
from jax_ema.checkpoint._restoring import chain_positions, planning
from jax_ema.checkpoint._restoring.changes import Changes
from jax_ema.checkpoint._restoring.planning import RestorePlan, Sides
from jax_ema.checkpoint._restoring.stored import Stored

_MOST_PATHS = 6  # That a hint lists.


def check(stored: Stored, like: Any, plan: RestorePlan, changes: Changes) -> None:
    if plan.problems:
        raise _explain_mismatch(stored, plan, changes)
    if not changes.optimizer:
        _require_optimizer(plan)
    _require_links_were_last(stored, like, plan)
    for pattern in changes.fresh:
        _require_one_meaning(plan.sides, pattern)


def _explain_mismatch(stored: Stored, plan: RestorePlan, changes: Changes) -> CheckpointError:
    """The hints are for what the first option would leave unsettled."""
    options = [{}] if changes.adoption else _list_options(plan, changes)
    rest = planning.make(plan.sides, dataclasses.replace(changes, **next(iter(options), {})))
    remedy = "Build `like` with the model, optimizer and dtypes of the run that was saved."
    hints = " ".join((remedy, *_list_hints(rest, changes)))
    return CheckpointError(
        f"{stored.path} does not fit `like`.{plan.problems}\n{hints}{selecting.advise(options)}"
    )


def _list_options(plan: RestorePlan, changes: Changes) -> list[Arguments]:
    """Each is tried, and gets `optimizer=False` if the moments would still not fit."""
    sides, changed = plan.sides, _list_changed_weights(plan)
    before = {"fresh": changes.fresh, "resized": changes.resized}
    reshaped = set(filter(sides.can_resize, changed))
    options = selecting.list_options(
        changed, reshaped, sides.misfits, sides.owners.spellings, before
    )
    for arguments in options:
        tried = dataclasses.replace(changes, **arguments)
        without = dataclasses.replace(tried, optimizer=False)
        if planning.make(sides, tried).problems != planning.make(sides, without).problems:
            arguments["optimizer"] = False
    return options


def _list_changed_weights(plan: RestorePlan) -> list[Path]:
    """A whole tree that `like` lacks, such as an average of the run's own, is `ignore`'s matter."""
    sides, spellings = plan.sides, plan.sides.owners.spellings
    roots = {spellings[path].root for path in sides.wanted if spellings[path].names}
    moments = chain_positions.list_moments(sides.wanted.keys(), sides.optimizers)

    def is_weight(path: Path) -> bool:
        if spellings[path].names:
            return spellings[path].root in roots
        is_in_link = paths.ancestor(path, sides.links) is not None
        return path in sides.wanted and path not in moments and not is_in_link

    leaves = plan.needed | plan.read
    return [
        path
        for path in leaves
        if path in sides.misfits and path not in plan.resized and is_weight(path)
    ]


def _list_hints(plan: RestorePlan, changes: Changes) -> Iterator[str]:
    if plan.lacking:
        yield from _hint_at_lacking(changes)
    if extra := plan.read.keys() - plan.needed.keys():
        yield from _hint_at_extra(plan, extra, changes)


def _hint_at_lacking(changes: Changes) -> Iterator[str]:
    """For leaves of our states that the checkpoint lacks."""
    if location := changes.find_other_average():
        yield f"To go on with the average at {location} in the link, use checkpoint.adopt."
    if not changes.starts_averages:
        yield (
            "To start an average that the checkpoint lacks, pass init_ema_from= the path of the "
            'trained weights, such as "params".'
        )


def _hint_at_extra(plan: RestorePlan, extra: set[Path], changes: Changes) -> Iterator[str]:
    """For stored leaves that `like` lacks. `adopt` has none of these arguments."""
    if changes.adoption:
        return
    has_averages = any(AVERAGES in path for path in extra)
    if has_averages and plan.sides.links:
        ignored = _enclose(plan, extra)
        yield f"To drop the averages that `like` has no place for, pass ignore={ignored}."
        return
    if has_averages:
        yield "To keep the average outside the link, pass ema_into= its path in `like`."
    yield "To leave something out on purpose, pass ignore=."


def _enclose(plan: RestorePlan, extra: set[Path]) -> str:
    """The fewest paths in the checkpoint that hold these leaves and none that is kept."""
    kept = {
        at[:n] for path, at in plan.read.items() if path not in extra for n in range(len(at) + 1)
    }
    stored = [plan.read[path] for path in extra]
    found = {next((at[:n] for n in range(len(at)) if at[:n] not in kept), at) for at in stored}
    return (
        repr(tuple(sorted(map(paths.show, found)))) if len(found) <= _MOST_PATHS else " their paths"
    )


def _require_optimizer(plan: RestorePlan) -> None:
    """A state that is not recognised would be restored, against the caller's word."""
    sides = plan.sides
    if sides.optimizers <= set(sides.links) and not planning.list_stored_moments(sides):
        raise CheckpointError(
            "optimizer=False found no optimizer's state in `like`. If it is not Optax's, pass "
            "fresh= its path in place of that."
        )


def _require_links_were_last(stored: Stored, like: Any, plan: RestorePlan) -> None:
    """Readers refuse the average of a link that is not last. Moving the link must not hide that."""
    for at in plan.sides.links:
        old = plan.read.get((*at, "count"), (*at, "count"))[:-1]
        link = stored.find_link(old) if old != at else None
        if link and link.is_misplaced and taking.find_culprit(like, at) is None:
            raise CheckpointError(
                f"{stored.path}: {chains.MISPLACED}\nTo start its average again, pass "
                f"ignore={paths.show(old)!r} and init_ema_from= the path of the trained weights."
            )


def _require_one_meaning(sides: Sides, pattern: str) -> None:
    """Two networks may both have a `Dense_2`. If only one has changed, the other keeps it."""
    spellings = sides.owners.spellings
    trained = {weight for weights in sides.owners.weights.values() for weight in weights}
    named = selecting.match_own(pattern, spellings) & trained
    changed = {spellings[path].root for path in named & sides.misfits}
    same = {spellings[path].root for path in named} - changed
    statistics = {root for root in same if root[-1:] == (covering.STATISTICS,)}
    if changed and same - statistics:
        roots = (*sorted(changed), *sorted(same - statistics))
        raise CheckpointError(
            f"fresh={pattern!r} names weights of several networks, and only some have changed. "
            "Put the network's path first, for each one that you mean."
            + listing("the choices", (repr(".".join((*root, pattern))) for root in roots))
        )
