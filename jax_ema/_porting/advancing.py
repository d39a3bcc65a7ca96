"""Moves a PyTorch checkpoint's counters and learning rates on to a later step."""

import math
import re
from collections.abc import Callable

from jax_ema._layouts import optimizers, schedulers, words
from jax_ema._layouts.optimizers import Group, Optimizer
from jax_ema._layouts.pairing import Pair
from jax_ema._layouts.tree import Tree, join, parent

Numbers = dict[str, float]
# Batch norm's count, and fairseq's and Lightning's progress, if they have kept pace with the steps.
_PACED = re.compile(
    r"num_batches_tracked$|^optimizer_history\.\d+\.num_updates$"
    r"|^loops\.fit_loop\.epoch_loop\.(state_dict\._batches_that_stepped"
    r"|(batch_progress|scheduler_progress|.*optim_progress\.optimizer\.\w+)\.total\.\w+"
    r"|manual_optimization\.optim_step_progress\.total\.\w+)$"
)
_EPOCHS = re.compile(r"(^|\.)(epoch|start_epoch|cur_nimg)$")


def advance_steps(tree: Tree, found: list[Optimizer], then: int | None, now: int) -> Numbers:
    """`then` is the step of the file, if that is known."""
    steps = (join(o.location, "state", key, "step") for o in found for key in o.keys)
    numbers: Numbers = {name: now for name in steps if name in tree.entries}
    if then is None:
        return numbers
    own = optimizers.list_step_names(o.location for o in found)
    for name in (*own, *filter(_PACED.search, tree.entries)):
        # A script may save the number of its last step, counted from 0.
        if (count := tree.count(name)) is not None and count - then in (-1, 0):
            numbers[name] = now + count - then
    return numbers


def advance_average(pair: Pair, count: int) -> Numbers:
    """The average's own counter, which lies in it or beside it."""
    copies = pair.copies
    assert copies.ema is not None
    tree, at = copies.ema.tree, copies.ema.location
    homes = (at, parent(at), parent(parent(at)), "averaging_state", "ema_state_dict")
    for name in (join(home, key) for home in homes for key in words.COUNTERS):
        if copies.count is not None and tree.count(name) == copies.count:
            return {name: count}
    return {}


def advance_schedulers(
    tree: Tree,
    found: list[Optimizer],
    then: int | None,
    now: int,
    measure_rate: Callable[[Group, int], float],
) -> tuple[Numbers, list[str]]:
    """The new entries, and what could not be moved on. Only a scheduler that counts steps can."""
    numbers: Numbers = {}
    stuck = []
    for at in schedulers.locate(tree) if now != then else ():
        rates = schedulers.read_list(tree, join(at, "_last_lr"))
        owners = [o for o in found if [g.settings.get("lr") for g in o.groups] == rates]
        counts_steps = schedulers.count_calls(tree, at) == then
        if then is None:
            counts_steps = any(
                _follows_tx(tree, at, o.groups[0], now, measure_rate) for o in owners
            )
        if not counts_steps or tree.has(at, "patience"):
            stuck += [f"{at} and its rate: it is not known to count steps"] * bool(
                owners or not rates
            )
            continue
        for optimizer in owners:
            changes = [
                schedulers.find_settings(tree, at, group, number, now)
                or {"lr": measure_rate(group, now)}
                for number, group in enumerate(optimizer.groups)
            ]
            if any(math.isnan(own["lr"]) for own in changes):
                stuck.append(f"the rate of {at}: the file lacks its formula, and no tx= gave it")
                changes = [{"lr": rate} for rate in rates]
            for group, own in zip(optimizer.groups, changes, strict=True):
                numbers |= {join(group.location, key): value for key, value in own.items()}
            numbers = (
                schedulers.find_counters(tree, at, now, [own["lr"] for own in changes]) | numbers
            )
        stuck += [f"{at}: it is no scheduler of this optimizer"] * (not owners)
    epochs = (name for name in tree.entries if _EPOCHS.search(name) and name.count(".") < 2)
    stuck += [f"{name}: JAX counts only steps" for name in epochs if now != then]
    return numbers, stuck


def _follows_tx(
    tree: Tree, at: str, group: Group, now: int, measure_rate: Callable[[Group, int], float]
) -> bool:
    """Whether the scheduler has tx's rates, call for step, over a stretch in which they change."""

    def agree(a: float, b: float) -> bool:
        return math.isclose(a, b, rel_tol=1e-4)

    stored, calls = group.settings["lr"], schedulers.count_calls(tree, at)
    if calls is None or not agree(stored, measure_rate(group, calls)):
        return False
    later = schedulers.find_settings(tree, at, group, 0, now).get("lr", stored)
    will_change = not agree(later, stored) and agree(later, measure_rate(group, now))
    return will_change or not agree(stored, measure_rate(group, 0))
