"""Which of several averages is meant where no name is given."""

from collections.abc import Iterable
from typing import NamedTuple

from jax_ema._base import keywords
from jax_ema._base.weights import order
from jax_ema._files.index import values
from jax_ema._files.index.locations import is_within, join, last
from jax_ema._files.reading.result import Average


class _Standing(NamedTuple):
    """A whole training state's step, or -1; and whether its key lets it be the present one."""

    step: int
    may_be_present: bool


def choose(found: list[Average]) -> Average | None:
    """The strongest, unless its source has several. Another model's idle one is a rival too."""
    live = [average for average in found if not average.idle]
    contenders = [a for a in found if not a.idle or not any(_share_model(a, b) for b in live)]
    if not contenders:
        return None
    strongest = _keep_strongest(contenders, live)
    chosen = _choose_latest(strongest) if len(strongest) > 1 else strongest[0]
    return chosen if chosen in live else None


def _keep_strongest(averages: list[Average], live: list[Average]) -> list[Average]:
    """Those from the best one's source, and of these the sure ones if there are any."""
    ranked = sorted(averages, key=lambda a: (not a.is_sure, bool(a.idle), _yields_to_ema(a, live)))
    same_source = [average for average in ranked if average.source == ranked[0].source]
    return [average for average in same_source if average.is_sure] or same_source


def _share_model(a: Average, b: Average) -> bool:
    return a.copies.trained is None or a.copies.trained.is_same(b.copies.model)


def _yields_to_ema(average: Average, averages: Iterable[Average]) -> bool:
    def is_called_ema(one: Average) -> bool:
        return one.is_sure and keywords.says_ema(last(one.claim.key))

    is_mean = average.layout.may_be_plain_mean and not is_called_ema(average)
    return is_mean and any(map(is_called_ema, averages))


def _choose_latest(averages: list[Average]) -> Average | None:
    """A script may save earlier training states beside the present one, as `best_state`."""
    keys = [average.claim.key.split(".") for average in averages]
    states = [join(*key[: order.shared_start(*keys) + 1]) for key in keys]
    standings = {a: _find_standing(a, state) for a, state in zip(averages, states, strict=True)}
    if len(set(states)) < len(states) or any(standing.step < 0 for standing in standings.values()):
        return None
    latest = max(averages, key=standings.__getitem__)

    def is_earlier(other: Average) -> bool:
        ours, theirs = latest.copies.average, other.copies.average
        if standings[other] == standings[latest] or ours.skeletons != theirs.skeletons:
            return False
        return not standings[other].may_be_present or values.are_near(ours.bare, theirs.bare)

    return latest if all(is_earlier(other) for other in averages if other is not latest) else None


def _find_standing(average: Average, state: str) -> _Standing:
    model = average.copies.trained
    step = model.index.count(state, "step") if model and is_within(model.location, state) else None
    return _Standing(-1 if step is None else step, not keywords.says_other(state))
