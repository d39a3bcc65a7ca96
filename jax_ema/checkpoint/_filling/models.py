"""One view of an NNX model, Linen variables or an Equinox model: its leaves and its modules."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_ema._base.frameworks import is_equinox
from jax_ema._trees import covering, paths, placement
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling import inventory
from jax_ema.checkpoint._filling.walking import Visit, walk

_SEQUENTIALS = ("flax.Sequential", "equinox.Sequential")
# The attributes of Flax's and Equinox's classes that are no level in PyTorch's names.
_UNNAMED_LEVELS = {("flax.RNN", "cell"), *((name, "layers") for name in _SEQUENTIALS)}


@dataclasses.dataclass(frozen=True)
class Leaf:
    key: Path  # Its name in `Model.tree`. A shared Variable has several places and one key.
    value: Any


@dataclasses.dataclass(frozen=True)
class Model:
    """`leaves` and `modules` are by place: the attributes that lead there, without collections.

    `weights` is the framework's own list, by key. A conversion must account for each.
    """

    tree: Any
    rebuild: Callable[[Any], Any]
    weights: dict[Path, Any]
    leaves: dict[Path, Leaf]
    modules: dict[Path, Any]

    def values(self) -> dict[Path, Any]:
        return {leaf.key: leaf.value for leaf in self.leaves.values()}

    def list_unplaced(self) -> list[str]:
        """The weights that no attribute leads to, or that are no arrays, by their dotted keys."""
        return list(map(".".join, paths.without(self.weights, self.values())))

    def tree_with(self, values: Mapping[Path, Any]) -> Any:
        """A new tree. An abstract weight that has no new value stays abstract."""
        abstract = {key: x for key, x in self.weights.items() if placement.is_abstract(x)}
        return replace_leaves(self.tree, abstract | dict(values))

    def torch_spellings(self) -> dict[Path, str]:
        """PyTorch's likely spelling for the last segment of each place that it spells otherwise."""
        places = {place[:n] for place in self.leaves for n in range(1, len(place) + 1)}
        sizes = collections.Counter((place[:-1], place[-1].rpartition("_")[0]) for place in places)
        spellings = {place: self._spell(place, places, sizes) for place in places}
        return {place: text for place, text in spellings.items() if text is not None}

    def _spell(self, place: Path, places: set[Path], sizes: Mapping[Any, int]) -> str | None:
        above, segment = place[:-1], place[-1]
        classes = set(class_names(self.modules.get(above)))
        if any((name, segment) in _UNNAMED_LEVELS for name in classes):
            return ""
        numbered = re.fullmatch(r"([a-z_]\w*)_(\d+)", segment)
        if not numbered or isinstance(self.modules.get(above), nnx.Module):
            return None
        stem, index = numbered.groups()
        if stem != "layers":  # A lone `linear_1` is a name, not an index.
            return f"{stem}.{index}" if (*above, f"{stem}_0") in places else None
        if above in self.modules:
            is_sequential = not classes.isdisjoint(_SEQUENTIALS)
        else:  # Activations leave gaps in a Sequential.
            is_sequential = any(
                (*above, f"{stem}_{i}") not in places for i in range(sizes[above, stem])
            )
        return index if is_sequential else f"{stem}.{index}"


def class_names(layer: Any) -> list[str]:
    return [f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(layer).__mro__]


def replace_leaves(tree: Any, values: Mapping[Path, Any]) -> Any:
    """A new tree. The leaves that have no new value are copied or, if abstract, start blank."""
    new = dict(values)
    for index, (key, leaf) in enumerate(paths.named(tree).items()):
        if key not in new:
            old = _blank(leaf, index) if placement.is_abstract(leaf) else leaf
            new[key] = placement.place_like(old, leaf)
    return paths.replace(tree, new)


def _blank(leaf: Any, seed: int) -> jax.Array:
    if not placement.is_key(leaf):
        return jnp.zeros(leaf.shape, leaf.dtype)
    return jax.random.split(jax.random.key(seed, impl=placement.key_impl(leaf)), leaf.shape)


def survey(like: Any) -> Model:
    if isinstance(like, nnx.Module):
        return _nnx(like)
    if is_equinox(like, "Module") or (type(like) is tuple and is_equinox(like[0], "Module")):
        return _equinox(like)
    if isinstance(like, Mapping):
        return _variables(like)
    raise TypeError(
        f"Expected an NNX or Equinox model, or Linen variables, not {type(like).__name__}. "
        "For a Linen module, pass module.init(...) or jax.eval_shape(module.init, ...)."
    )


def _find_leaves(visits: Iterable[Visit], weights: dict[Path, Any]) -> Iterator[tuple[Path, Leaf]]:
    for place, path, node in visits:
        if placement.is_array(node) and (key := paths.trim(path)) in weights:
            yield place, Leaf(key, weights[key])


def _nnx(model: nnx.Module) -> Model:
    graph, state = nnx.graphdef(model), nnx.state(model)
    weights = inventory.list_weights(state)
    variables = jax.tree.leaves_with_path(state, lambda node: isinstance(node, nnx.Variable))
    homes = {id(v): paths.spell(path) for path, v in variables if isinstance(v, nnx.Variable)}

    def go_home(visit: Visit) -> Visit:
        """The state lists a shared Variable under only one of its paths."""
        return visit._replace(path=homes.get(id(visit.node), visit.path))

    visits = list(walk(model, go_home))
    modules = {place: node for place, _, node in visits if isinstance(node, nnx.Module)}
    leaves = dict(_find_leaves(visits, weights))
    return Model(state, lambda tree: nnx.merge(graph, tree), weights, leaves, modules)


def _equinox(like: Any) -> Model:
    """`like` is a model, or the pair of a model and its `State`."""
    weights = inventory.list_weights(like)
    marked = jax.tree.map_with_path(lambda path, x: Leaf(paths.key_of(path), x), like)
    model, state = marked if type(like) is tuple else (marked, None)

    def look_up(visit: Visit) -> Visit:
        if not inventory.is_state_index(visit.node):
            return visit
        return visit._replace(node=visit.node.init if state is None else state.get(visit.node))

    nodes = {place: node for place, _, node in walk(model, look_up)}
    arrays = {key for key, weight in weights.items() if placement.is_array(weight)}
    leaves = {at: x for at, x in nodes.items() if isinstance(x, Leaf) and x.key in arrays}
    modules = {place: node for place, node in nodes.items() if is_equinox(node, "Module")}
    return Model(like, lambda tree: tree, weights, leaves, modules)


def _variables(variables: Mapping[str, Any]) -> Model:
    weights, leaves = inventory.list_weights(variables), {}
    depth = int(covering.has_collections(variables))
    for place, leaf in _find_leaves(walk(variables), weights):
        if place[depth:] in leaves:
            raise ValueError(f"Two collections both have {paths.show(place[depth:])}. Rename one.")
        leaves[place[depth:]] = leaf
    return Model(variables, lambda tree: tree, weights, leaves, {})
