"""`checkpoint.save`: the tree as Orbax can store it, with what only the live tree shows."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ema._base.errors import CheckpointError
from jax_ema._base.frameworks import get_class, is_equinox
from jax_ema._base.state_fields import AVERAGES
from jax_ema._core import state as states
from jax_ema._core import taking
from jax_ema._files.saved_run import facts
from jax_ema._files.storage.addresses import Address
from jax_ema._files.writing.orbax import saving
from jax_ema._trees import covering, paths
from jax_ema._trees.paths import Path

Leaves = dict[Path, Any]
# The classes whose `opt_state` trains another of their attributes, each with that one.
_TRAINING_STATES = {
    ("flax.training.train_state", "TrainState"): "params",
    ("flax.nnx", "TrainState"): "params",
    ("flax.nnx", "ModelAndOptimizer"): "model",
}


def save(path: Address, tree: Any, overwrite: bool, online: Iterable[str]) -> None:
    metadata = facts.encode(_describe_links(tree, online))
    plain = _without_activations(paths.split_nnx(tree)[0])
    saving.save(path, plain, overwrite=overwrite, metadata=metadata)


def _without_activations(tree: Any) -> Any:
    """An Equinox model has its functions for leaves. `restore` takes them from `like`."""

    def is_module(node: Any) -> bool:
        return is_equinox(node, "Module")

    def drop_functions(node: Any) -> Any:
        return jax.tree.map(lambda x: None if callable(x) else x, node) if is_module(node) else node

    return jax.tree.map(drop_functions, tree, is_leaf=is_module)


def _describe_links(tree: Any, online: Iterable[str]) -> dict[str, facts.LinkFacts]:
    leaves = paths.named(tree)
    averages = {
        at: paths.named(next(iter(fields[AVERAGES].values()), None))
        for at, fields in states.find(tree).items()
    }
    named = [_resolve(location, averages.values(), leaves) for location in online]
    found = {}
    for at, average in averages.items():
        by_class = _list_fitting(_list_by_class(tree, at), average, leaves)
        networks = _list_fitting(named, average, leaves) or by_class
        culprit = taking.find_culprit(tree, at)
        found[".".join(at)] = facts.LinkFacts(
            None if culprit is None else ".".join(culprit), tuple(map(".".join, networks))
        )
    return found


def _resolve(location: str, averages: Iterable[Leaves], leaves: Leaves) -> Path:
    root = paths.resolve(location, leaves)
    if not any(_list_fitting([root], average, leaves) for average in averages):
        raise CheckpointError(
            "online= takes the path of a network that has the names and shapes of an average, and "
            f"{location!r} is none. Nothing was saved."
        )
    return root


def _list_by_class(tree: Any, at: Path) -> list[Path]:
    """The network that the class of a training state around a link says is trained."""
    return [
        (*at[:depth], attribute)
        for depth, node in enumerate(paths.walk(tree, at)[:-1])
        for (module, name), attribute in _TRAINING_STATES.items()
        if at[depth] == "opt_state" and isinstance(node, get_class(module, name))
    ]


def _list_fitting(roots: Iterable[Path], average: Leaves, leaves: Leaves) -> list[Path]:
    """Of the roots and Linen's weights below them, those with the average's names and shapes."""

    def fits(network: Path) -> bool:
        own = paths.below(leaves, network)
        return all(k in own and jnp.shape(own[k]) == jnp.shape(x) for k, x in average.items())

    networks = (network for root in roots for network in (root, (*root, covering.WEIGHTS)))
    return list(filter(fits, networks)) if average else []
