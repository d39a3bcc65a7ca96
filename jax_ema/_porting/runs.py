"""A PyTorch run's checkpoint, lined up with a Flax model. `resume` and `export_run` share it."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_ema._core import paths, placement
from jax_ema._core.paths import Path
from jax_ema._errors import warn
from jax_ema._layers import fitting, models, moving
from jax_ema._layers.plan import Plan
from jax_ema._layers.rules import Rule
from jax_ema._layouts import chains, optimizers, pairing, positions, schedulers
from jax_ema._layouts.checkpoints import Checkpoint
from jax_ema._layouts.optimizers import Group, Optimizer
from jax_ema._layouts.pairing import Pair
from jax_ema._layouts.tree import Tree
from jax_ema._weights import wrappers
from jax_ema._weights.tensors import Tensor, Tensors
from jax_ema._weights.weights import Weights

# The families whose average counts every call, which scripts make once in a step.
_COUNT_STEPS = ("ema-pytorch", "diffusers", "torch-ema", "lit-ema", "mmengine", "ultralytics")


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A weight's place in a PyTorch optimizer."""

    group: Group
    slot: Tensors


@dataclasses.dataclass(frozen=True)
class Run:
    """`weights` are the trained ones under the plan's names, and `names` has those by the file's.

    `doubts` are the assumptions made so far.
    """

    ckpt: Checkpoint
    name: str | None
    stored: Weights
    model: models.Model
    plan: Plan
    weights: Mapping[str, Tensor]
    doubts: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(
        cls,
        ckpt: Checkpoint,
        name: str | None,
        like: Any,
        rules: Iterable[Rule],
        unused_allowed: bool,
    ) -> "Run":
        stored = ckpt.online(name) if ckpt._pair(name).copies.ema else ckpt.weights(name)
        model = models.survey(like)
        return cls(ckpt, name, stored, model, *fitting.fit(model, rules, stored, unused_allowed))

    @functools.cached_property
    def names(self) -> dict[str, str]:
        return dict(zip(self.stored, self.weights, strict=True))

    @property
    def pair(self) -> Pair:
        return self.ckpt._pair(self.name)

    @property
    def tree(self) -> Tree:
        return self.pair.copies.model.tree

    def match_averages(self, ours: Iterable[str]) -> dict[str, str | None]:
        """For each of Optax's averages: the model's own of that name, or else the chosen one."""
        model = str(self.pair.copies.model)
        own = [name for name in self.ckpt.names if str(self.ckpt._pair(name).copies.model) == model]
        return {name: name if name in own else self.name for name in ours}

    def place_parameters(
        self, found: list[Optimizer], keys: Collection[Path], param_names: Any
    ) -> dict[str, Parameter]:
        """By the plan's names. `keys` are the leaves that Optax trains."""
        planned = {s.name for u, s in self.plan.slots() if any(x.key in keys for x in u.leaves)}
        trainable = {name for name, ours in self.names.items() if ours in planned}
        given = list(param_names) if isinstance(param_names, Iterator) else param_names
        if isinstance(given, list | tuple) and all(isinstance(n, list | tuple) for n in given):
            given = [name for names in given for name in names]  # A list for each optimizer.
        given, order = wrappers.checked_names(given), self._find_order()
        tables = positions.name_positions(
            found, self.stored.tensors, order, trainable, given, self.doubts
        )
        placed: dict[str, Parameter] = {}
        for optimizer, table in zip(found, tables, strict=True):
            groups = {at: group for group in optimizer.groups for at in group.positions}
            placed |= {
                self.names[k]: Parameter(groups[at], optimizer.slots[at]) for k, at in table.items()
            }
        every = [group for optimizer in found for group in optimizer.groups]
        if not placed and every and all(g.settings == every[0].settings for g in every):
            return {self.names[name]: Parameter(every[0], {}) for name in trainable}
        by_storage = {self.weights[name].identity: own for name, own in placed.items()}
        tied = {
            k: by_storage[t.identity] for k, t in self.weights.items() if t.identity in by_storage
        }
        return {b: placed[a] for a, b in self.plan.ties if a in placed} | tied | placed

    def _find_order(self) -> list[str] | None:
        """The model's names in their order, from anything that keeps it."""
        if self.stored.ordered is not False:
            return list(self.stored)
        if self.stored.buffers is not None:
            return list(self.stored.parameters or ())
        average = self.pair.copies.ema
        is_kept = average and pairing.ordering(average) is not False
        return list(self.pair.averaged.tensors) if is_kept else None

    def find_step(self, found: list[Optimizer]) -> int | None:
        """The steps that the run had taken, from a counter whose unit is known."""
        tree, count = self.tree, self.pair.copies.count
        steps = {step for optimizer in found for step in optimizer.steps}
        if len(steps) > 1:
            self.doubts.append(
                f"The optimizer's parameters took from {min(steps)} to {max(steps)} steps. Optax "
                "keeps one count, so the largest serves for all."
            )
        calls = {at: schedulers.count_calls(tree, at) for at in schedulers.locate(tree)}
        counters = (
            max(steps, default=None),
            optimizers.run_step(tree),
            count if self.ckpt.layout in _COUNT_STEPS else None,
            *(n for at, n in calls.items() if tree.has(at, "total_steps")),
        )
        if (step := next((n for n in counters if n is not None), None)) is not None:
            return step
        epoch = tree.count("epoch")
        if count and set(calls.values()) == {count} and epoch not in (count, count - 1):
            self.doubts.append(
                f"The file has no step. Assumed {count}, which the average and the scheduler both "
                "count. If they count epochs, pass step=."
            )
            return count
        return None

    def carry(self, tensors: Mapping[str, Tensor], plan: Plan | None = None) -> dict[Path, Tensor]:
        return moving.to_leaves(plan or self.plan, tensors)

    def carry_back(self, values: Mapping[Path, Any], plan: Plan | None = None) -> Tensors:
        """The state dict's entries for other values of some leaves."""
        plan, steps = plan or self.plan, []
        for step in plan.steps:
            if step.unit.leaves and all(leaf.key in values for leaf in step.unit.leaves):
                leaves = [models.Leaf(leaf.key, values[leaf.key]) for leaf in step.unit.leaves]
                steps.append(
                    dataclasses.replace(step, unit=dataclasses.replace(step.unit, leaves=leaves))
                )
        return moving.to_state_dict(dataclasses.replace(plan, steps=steps))

    def warn_of_doubts(self) -> None:
        if self.doubts:
            warn("\n".join(dict.fromkeys(self.doubts)))


def count_calls_per_update(ckpt: Checkpoint, pair: Pair) -> int:
    """Optax's average counts every step. torchvision's counts only those on which it acts."""
    return chains.find_stride(pair.copies.settings) if ckpt.layout == "torchvision" else 1


def find_parameters(model: Any, wrt: Any = None) -> tuple[Path, Any]:
    """Where in the model the tree that Optax trains is, and that tree."""
    if isinstance(model, nnx.Module):
        return (), nnx.state(model, nnx.Param if wrt is None else wrt)
    if models.has_collections(model):
        return ("params",), model["params"]
    root, module = (("0",), model[0]) if type(model) is tuple else ((), model)
    return root, jax.tree.map(lambda leaf: leaf if is_inexact(leaf) else None, module)


def map_keys(root: Path, params: Any) -> dict[Path, Path]:
    """For each trained leaf of the model, its key among the parameters."""
    return {(*root, *key): key for key in paths.named(params)}


def is_inexact(leaf: Any) -> bool:
    return placement.is_array(leaf) and jax.dtypes.issubdtype(leaf.dtype, np.inexact)
