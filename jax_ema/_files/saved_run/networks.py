"""Which network a state of `ema` or `averager` has averaged.

A checkpoint may have several with the average's names and shapes: a teacher, a target network, a
frozen reference, a second critic. The nearest in value is not always the trained one, since a
teacher or the initial weights may lie nearer. So unless `checkpoint.save` has noted it, keys and
values take turns, the surest first:

1. If one is like the average, those that are unrelated to it are out.
2. The closest in the tree stays, as `params` in one `TrainState`, or `critic` beside `critic_opt`.
3. A key such as `student` or `online` wins, and one such as `teacher` or `reference` loses.
4. One whose biases are still 0 is out, if the average's have moved.
5. The nearest in value wins, unless the average lies on the way from it to another. Then the one
   that is ahead along the optimizer's last step wins.
6. The key `params` wins, and so does `model` over a key such as `eval_model`.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jax_ema._base import network_keys
from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.state_fields import AVERAGES
from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._files.index import neighbours, nesting, values
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import is_within, is_within_any, join
from jax_ema._files.index.values import Likeness, Sample
from jax_ema._files.optimizers import direction, optimizer_states
from jax_ema._files.optimizers.direction import Strength
from jax_ema._files.saved_run.links import Piece, SavedLink

_FARTHER = 2.0  # In squared distance from the average. Less could be the chance of a sample.
_BETWEEN = 0.6  # The least cosine of an average that lies on the way from one network to another.
_LARGE_BYTES, _LARGE_TENSORS, _CORNER = 2**22, 2, 32  # Of so many large tensors, a corner is read.


class Options(NamedTuple):
    """A leaf's tensor in each network that may be the trained one, by the network's location.

    `networks` is how many such networks there are.
    """

    tensors: Tensors
    networks: int

    def find_agreed(self) -> Tensor | None:
        """Which network it was does not matter if they all have the same tensor."""
        return neighbours.take_same(self.tensors) if len(self.tensors) == self.networks else None

    def take(self, name: str) -> Tensor:
        if agreed := self.find_agreed():
            return agreed
        raise CheckpointError(
            f"{name} is not averaged, and nothing in the checkpoint says whose value it should "
            "have. Pass the location of the network that was averaged, as in "
            f"online={next(iter(self.tensors))!r}." + listing("it is in", self.tensors)
        )


def list_trained(piece: Piece) -> dict[str, Options]:
    """The leaves of its trained network, under their stored names."""
    by_name: dict[str, Tensors] = collections.defaultdict(dict)
    for network in piece.networks:
        for name, tensor in network.require_whole().items():
            by_name[name][network.location] = tensor
    return {name: Options(tensors, len(piece.networks)) for name, tensors in by_name.items()}


class _Sampled:
    """An average, whose values are read once for each network that it is held against."""

    def __init__(self, average: Candidate) -> None:
        self.average = average
        self._differing: dict[Candidate, list[Sample]] = {}

    def list_differing(self, network: Candidate) -> list[Sample]:
        if network not in self._differing:
            self._differing[network] = values.list_differing(
                _glance(self.average), _glance(network)
            )
        return self._differing[network]


def pair(piece: Piece, link: SavedLink, shared: list[Candidate]) -> Piece:
    """The piece, with its network. `shared` are those that fit all the pieces of its average."""
    fitting = shared or list_fitting(piece.average)
    noted = link.facts.networks if link.facts else ()
    networks = [network for network in fitting if network.location in noted] or fitting
    sampled = _Sampled(piece.average)
    for narrow in _BY_KEYS if piece.is_new else _BY_KEYS_AND_VALUES:
        if len(networks) > 1:
            with contextlib.suppress(CheckpointError):  # The average itself may still be whole.
                networks = narrow(sampled, networks) or networks
    others = tuple(network for network in fitting if network not in networks)
    return dataclasses.replace(piece, networks=tuple(networks), others=others)


def settle(pieces: Sequence[Piece], online: str | None) -> Sequence[Piece]:
    """The pieces, with the network at a location that the caller has named, if any."""
    if online is None:
        return pieces
    first = pieces[0]
    named = _find_named(first, online)
    others = tuple(one for one in first.all_networks if not one.overlaps(named))
    return [
        dataclasses.replace(piece, networks=(named,), others=others)
        if piece.networks == first.networks
        else piece
        for piece in pieces
    ]


def _find_named(piece: Piece, online: str) -> Candidate:
    """The location may also hold Linen's variables, or only a base that was stored apart."""
    whole = piece.average.index.whole
    location = whole.resolve(online)
    for network in piece.all_networks:
        if network.location in (location, join(location, "params")):
            return network
    return Candidate(whole, location, more=piece.networks if len(piece.networks) == 1 else ())


def take_undecided(average: Candidate, pieces: Iterable[Piece]) -> Tensors:
    """What an average lacks, where nothing says which network it has averaged.

    Raises unless they all have the same values there.
    """
    found: Tensors = {}
    for piece in pieces:
        if len(piece.networks) < 2:
            continue
        stored = {} if piece.is_new else average.require_whole()
        for name, options in list_trained(piece).items():
            if name in stored:
                continue
            if not (agreed := options.find_agreed()):
                raise CheckpointError(explain_undecided(average, piece))
            found[name] = agreed
    return found


def explain_undecided(average: Candidate, piece: Piece) -> str:
    layout = {"ema": str(average), "online": str(piece.networks[0])}
    return (
        "nothing says which of several networks was averaged. Name it, as in "
        f"layout={layout} (--ema-at, --online-at)."
        + listing("they are at", map(str, piece.networks))
    )


def list_fitting(average: Candidate) -> list[Candidate]:
    """The subtrees outside the optimizers that have all the average's names and shapes."""
    index = average.index.whole
    apart = [average.full_location, *optimizer_states.locate(index)]
    shapes = {(name, tensor.shape) for name, tensor in average.tensors.items()}
    found = []
    for location in _list_roots(index, next(iter(average.tensors), "")):
        if is_within_any(location, apart):
            continue
        network = _without_the_run(Candidate(index, location), average)
        if shapes <= {(name, tensor.shape) for name, tensor in network.tensors.items()}:
            found.append(network)
    return found


def _list_roots(index: Index, name: str) -> list[str]:
    """The locations that have a tensor of this name."""
    roots = [key[: -len(name) - 1] for key in index.entries if f".{key}".endswith(f".{name}")]
    if name == nesting.LONE:
        roots += [key for key in index.entries if key not in index.groups]
    return roots


def _without_the_run(network: Candidate, average: Candidate) -> Candidate:
    """Where the weights begin beside the optimizer, the run's other keys are no part of them."""
    if not is_within(average.full_location, network.location):
        return network
    own = {name.partition(".")[0] for name in (*average.entries, "batch_stats")}
    keys = {name.partition(".")[0] for name in network.entries}
    return dataclasses.replace(network, without=tuple(keys - own))


def _keep_alike(sampled: _Sampled, networks: list[Candidate]) -> list[Candidate]:
    """If one is like the average, another that is no more alike than chance is not the one."""
    ours = _glance(sampled.average)
    found = [values.judge_likeness(ours, _glance(n), sampled.list_differing(n)) for n in networks]
    has_relative = Likeness.NEAR in found or Likeness.RELATED in found
    unrelated = values.STRANGERS if has_relative else ()
    return [one for one, likeness in zip(networks, found, strict=True) if likeness not in unrelated]


def _keep_moved(sampled: _Sampled, networks: list[Candidate]) -> list[Candidate]:
    """Where the average has moved, the trained network has no bias still 0 or scale still 1."""

    def is_initial(network: Candidate) -> bool:
        network_first = [Sample(name, b, a) for name, a, b in sampled.list_differing(network)]
        return bool(values.list_left_behind(network_first, least=0))

    return [network for network in networks if not is_initial(network)]


def _keep_related(sampled: _Sampled, networks: list[Candidate]) -> list[Candidate]:
    state = sampled.average.full_location.rpartition(f"{AVERAGES}.")[0]
    kept = network_keys.keep_related(state, (network.location for network in networks))
    return [network for network in networks if network.location in kept]


def _keep_leader(sampled: _Sampled, networks: list[Candidate]) -> list[Candidate]:
    """The trained weights are ahead of the start, along their optimizer's last step.

    That says nothing of two networks that were both trained, so the average must lie between them.
    """
    gaps = _measure_gaps(sampled, networks)
    if len(gaps) != 2 or values.cosine(-gaps[0], gaps[1]) < _BETWEEN:
        return networks
    average = sampled.average
    first, second = (network.tensors for network in networks)
    lead = direction.measure_lead(average.index, first, second, holding=average.full_location)
    if lead.is_ahead(Strength.PLAUSIBLE):
        return networks[:1]
    return networks[1:] if lead.is_behind(Strength.PLAUSIBLE) else networks


def _measure_gaps(sampled: _Sampled, networks: list[Candidate]) -> list[np.ndarray]:
    """Each network's difference from the average, on one sample."""
    samples = map(sampled.list_differing, networks)
    gaps = [{sample.name: sample.b - sample.a for sample in own} for own in samples]
    zeros = {name: np.zeros_like(gap) for own in gaps for name, gap in own.items()}
    return [np.concatenate([np.zeros(1), *(zeros | own).values()]) for own in gaps]


def _keep_nearest(sampled: _Sampled, networks: list[Candidate]) -> list[Candidate]:
    """The nearest to the average, and any that it is on the way to from there.

    The nearest may then be only the weights that it started at.
    """
    gaps = _measure_gaps(sampled, networks)
    least = min(gaps, key=lambda gap: gap @ gap)
    return [
        network
        for network, gap in zip(networks, gaps, strict=True)
        if gap @ gap <= _FARTHER * (least @ least) or values.cosine(-least, gap - least) > _BETWEEN
    ]


def _keep_usual(sampled: _Sampled, networks: list[Candidate]) -> list[Candidate]:
    kept = network_keys.keep_usual(network.location for network in networks)
    return [network for network in networks if network.location in kept]


def _glance(copy: Candidate) -> Tensors:
    """The tensors, less the large ones. A few of those stay, as their corners."""
    small = {name: t for name, t in copy.tensors.items() if t.nbytes <= _LARGE_BYTES}
    large = sorted(copy.tensors.keys() - small.keys(), key=lambda k: (copy.tensors[k].size, k))
    return small | {name: _take_corner(copy.tensors[name]) for name in large[:_LARGE_TENSORS]}


def _take_corner(tensor: Tensor) -> Tensor:
    if tensor.region is None:
        return tensor
    shape = tuple(min(size, _CORNER) for size in tensor.shape)
    return Tensor(tensor.dtype, shape, functools.partial(tensor.region, tuple(map(slice, shape))))


_BY_KEYS_AND_VALUES = (
    *(_keep_alike, _keep_related, _keep_moved),
    *(_keep_nearest, _keep_leader, _keep_usual),
)
# The values of a link that has yet to be called say nothing: weights may have been loaded since.
_BY_KEYS = (_keep_related, _keep_usual)
