"""A PyTorch run's checkpoint, lined up with a Flax model. `resume` and `export_run` share it."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_ema._base.errors import warn
from jax_ema._base.weights import order, wrappers
from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._base.weights.weights import Weights
from jax_ema._files.formats.torch import zero
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import last
from jax_ema._files.layouts.claims import Bookkeeping
from jax_ema._files.optimizers import param_order
from jax_ema._files.optimizers.optimizer_states import Group, Optimizer
from jax_ema._files.reading.naming import name_recovery
from jax_ema._files.reading.result import Average
from jax_ema._files.reading.views.checkpoint import Checkpoint
from jax_ema._files.saved_run import run_step
from jax_ema._trees import covering, paths, placement
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling import models
from jax_ema.pytorch._converting import fitting, transfer
from jax_ema.pytorch._converting.plan import Plan
from jax_ema.pytorch._converting.rules import Rename, Rule
from jax_ema.pytorch._runs import companions, flax_order, run_files, schedulers


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A weight's group, state and position in a PyTorch optimizer, and the steps that it took."""

    group: Group
    slot: Tensors
    position: int | None = None
    steps: int | None = None


@dataclasses.dataclass(frozen=True)
class TorchRun:
    """A checkpoint, and the plan that carries its weights into a model.

    Attributes:
        ckpt: The checkpoint.
        name: Which of its averages, and so which model.
        stored: The trained weights, under the file's names.
        model: The Flax model.
        plan: How the two correspond.
        weights: The trained weights, under the plan's names.
        index: The file whose optimizer and counters are meant; at first, the trained weights'.
        models: If `stored` joins several of the file's models, each by its key.
        warnings: What the caller is to be told, once the call has succeeded.
    """

    ckpt: Checkpoint
    name: str | None
    stored: Weights
    model: models.Model
    plan: Plan
    weights: Mapping[str, Tensor]
    index: Index
    models: dict[str, Candidate]
    warnings: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(
        cls,
        ckpt: Checkpoint,
        name: str | None,
        like: Any,
        rules: Iterable[Rule],
        is_export: bool,
    ) -> "TorchRun":
        ckpt = ckpt if name else ckpt._without_layers()
        stored = ckpt.online(name) if ckpt._decision.get_average(name) else ckpt.weights(name)
        stored, model = _with_masters(ckpt, stored), models.survey(like)
        rules, own = list(rules), ckpt._decision.get_model(name)
        beside, key = companions.find(ckpt._decision, own), last(own.location)
        if joined := companions.keep_named(beside, key, stored, _list_children(model, rules)):
            stored = companions.join(joined, key, stored)
        plan, weights = fitting.fit(model, rules, stored, is_export)
        return cls(ckpt, name, stored, model, plan, weights, own.index, joined)

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """The plan's name for each of the file's."""
        return dict(zip(self.stored, self.weights, strict=True))

    @property
    def average(self) -> Average | None:
        return self.ckpt._decision.get_average(self.name)

    @property
    def bookkeeping(self) -> Bookkeeping:
        return self.ckpt._get_bookkeeping(self.name)

    def list_parts(self, name: str | None) -> dict[str, str | None]:
        """The averages that make up the one of this name, by their models' prefixes in `stored`."""
        if not self.models:
            return {"": name}
        decision, parts = self.ckpt._decision, {}
        for key, model in self.models.items():
            own = [
                k for k, average in decision.averages.items() if average.copies.model.is_same(model)
            ]
            if model.is_same(decision.get_model(name)):
                parts[key] = name
            elif len(own) == 1:
                parts[key] = own[0]
        return parts

    def match_averages(self, ours: Iterable[str]) -> dict[str, str | None]:
        """For each of Optax's averages: the model's own of that name, or else the chosen one."""
        decision = self.ckpt._decision
        model = str(decision.get_model(self.name))
        own = [name for name in self.ckpt.names if str(decision.get_model(name)) == model]
        return {name: name if name in own else self.name for name in ours}

    def place_parameters(
        self, found: list[Optimizer], keys: Collection[Path], param_names: list[str] | None
    ) -> dict[str, Parameter]:
        """By the plan's names. `keys` are the leaves that Optax trains."""
        trainable = self._list_trainable(keys)
        tables = self._name_positions(found, trainable, param_names)
        placed: dict[str, Parameter] = {}
        for optimizer, positions in zip(found, tables, strict=True):
            groups = {at: group for group in optimizer.groups for at in group.positions}
            for name, at in positions.items():
                steps = self.index.count(optimizer.location, "state", optimizer.keys[at], "step")
                placed[self.names[name]] = Parameter(groups[at], optimizer.slots[at], at, steps)
        return self._add_ties(placed or self._place_without_state(found, trainable))

    def _place_without_state(
        self, found: list[Optimizer], trainable: set[str]
    ) -> dict[str, Parameter]:
        """No shape shows which parameter is which. That is no matter if all are treated alike."""
        groups = [group for optimizer in found for group in optimizer.groups]
        count = sum(len(group.positions) for group in groups)
        if not count or any(any(optimizer.slots) for optimizer in found):
            return {}
        own = order.possible_parameters({name: self.stored.tensors[name] for name in trainable})
        if count < len(own) or any(group.settings != groups[0].settings for group in groups):
            raise param_order.ask_for_names(count, "it keeps no tensors whose shapes could tell")
        return {self.names[name]: Parameter(groups[0], {}) for name in trainable}

    def _name_positions(
        self, found: list[Optimizer], trainable: set[str], given: list[str] | None
    ) -> list[dict[str, int]]:
        """By the file's names. The optimizer may also train models that Flax's lacks."""
        own = self.ckpt._decision.get_model(self.name)
        beside, key = companions.find(self.ckpt._decision, own), last(own.location)
        if self.models or not beside or not self._is_outnumbered(found, beside, given):
            model = self._describe(trainable)
            return param_order.name_positions(found, model, given, self.warnings)
        return self._name_shared_positions(found, beside, key, given)

    def _name_shared_positions(
        self,
        found: list[Optimizer],
        beside: Mapping[str, Candidate],
        key: str,
        given: list[str] | None,
    ) -> list[dict[str, int]]:
        """Names the positions of all the models `beside`, and keeps those of the one at `key`."""
        joined = companions.join(beside, key, self.stored)
        names = list(joined) if joined.ordered is not False else None
        model = param_order.ModelFacts(joined.tensors, names, ())
        tables = param_order.name_positions(found, model, given, self.warnings)
        if others := {name.partition(".")[0] for table in tables for name in table} - {key}:
            self.warnings.append(
                f"The optimizer also trains {', '.join(sorted(others))}, which the Flax model "
                f"lacks. To move the whole run, give it the attributes {sorted({key, *others})}."
            )
        prefixed = {f"{key}.{name}": name for name in self.stored}
        return [{prefixed[k]: at for k, at in table.items() if k in prefixed} for table in tables]

    def _is_outnumbered(
        self, found: list[Optimizer], beside: Collection[str], given: list[str] | None
    ) -> bool:
        """Whether the optimizers have parameters that cannot be this model's."""
        names = given or [name for optimizer in found for name in optimizer.names or ()]
        if any(name not in self.stored and name.partition(".")[0] in beside for name in names):
            return True
        positions = sum(len(optimizer.slots) for optimizer in found)
        return positions > len(order.possible_parameters(self.stored.tensors))

    def _describe(self, trainable: set[str]) -> param_order.ModelFacts:
        is_from_trainer = bool(run_files.find_trainer_state(self.index.whole.contents))
        names = self._find_order()
        is_flax_order = names is None
        if is_flax_order and (
            planned := flax_order.list_names(self.model, self.plan, self.weights)
        ):
            files_names = {ours: name for name, ours in self.names.items()}
            names = [files_names[name] for name in planned]
        return param_order.ModelFacts(
            self.stored.tensors, names, trainable, is_flax_order, is_from_trainer
        )

    def _list_trainable(self, keys: Collection[Path]) -> set[str]:
        """The file's names for the weights that Optax trains."""
        planned = set()
        for unit, slot in self.plan.slots():
            if any(leaf.key in keys for leaf in unit.leaves):
                planned.add(slot.name)
        return {name for name, ours in self.names.items() if ours in planned}

    def _add_ties(self, placed: dict[str, Parameter]) -> dict[str, Parameter]:
        """An optimizer lists a tied weight under only one of its names."""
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
        if self.models:
            return None
        if self.average and name_recovery.is_ordered(self.average.copies.average) is not False:
            return list(self.average.names.averaged)
        return None

    def find_step(self, found: list[Optimizer]) -> int | None:
        """The steps that the run had taken, from a counter whose unit is known.

        None if there is no such counter, or if the script's own disagree. Where the optimizer has
        skipped steps that its scheduler has counted, it is the scheduler's, which sets the rate.
        """
        if (updates := run_step.count_steps(found)) is not None:
            led = self.find_scheduler_calls() or updates
            return led if run_step.keeps_pace(self.index, led, updates) else updates
        index = self.index
        calls = {at: schedulers.count_calls(index, at) for at in schedulers.locate(index)}
        counters = [count for at, count in calls.items() if index.has(at, "total_steps")]
        if self.average is not None and self.average.layout.counts == "steps":
            counters.insert(0, self.bookkeeping.count)
        known = [count for count in counters if count is not None]
        if scripts := list(run_step.list_script_steps(index).values()):
            return _choose_script_step(scripts, known)
        return next(iter(known), None)

    def find_scheduler_calls(self) -> int | None:
        """How often the schedulers were called, if they agree. They may count steps or epochs."""
        calls = {schedulers.count_calls(self.index, at) for at in schedulers.locate(self.index)}
        return calls.pop() if len(calls) == 1 else None

    def carry(self, tensors: Mapping[str, Tensor], plan: Plan | None = None) -> dict[Path, Tensor]:
        return transfer.to_leaves(plan or self.plan, tensors)

    def carry_back(self, values: Mapping[Path, Any], plan: Plan | None = None) -> Tensors:
        """The state dict's entries for other values of some leaves."""
        plan, steps = plan or self.plan, []
        for step in plan.steps:
            if step.unit.leaves and all(leaf.key in values for leaf in step.unit.leaves):
                leaves = [models.Leaf(leaf.key, values[leaf.key]) for leaf in step.unit.leaves]
                unit = dataclasses.replace(step.unit, leaves=leaves)
                steps.append(dataclasses.replace(step, unit=unit))
        return transfer.to_state_dict(dataclasses.replace(plan, steps=steps))

    def issue_warnings(self) -> None:
        if self.warnings:
            warn("\n".join(dict.fromkeys(self.warnings)))


def _list_children(model: models.Model, rules: list[Rule]) -> set[str]:
    """What PyTorch may call the Flax model's outermost layers."""
    renamed = {rule.torch.lstrip("^") for rule in rules if isinstance(rule, Rename)}
    return renamed | {place[0] for place in model.leaves if place}


def _choose_script_step(counts: list[int], known: list[int]) -> int | None:
    """Two may differ by one, as a count and the number of the last step do."""
    if max(counts) - min(counts) <= 1:
        return counts[0]
    return next((count for count in counts if count in known), None)


def _with_masters(ckpt: Checkpoint, weights: Weights) -> Weights:
    """DeepSpeed trains a float32 copy of a narrower model, and the run goes on from that."""
    index = ckpt._decision.index
    if zero.MASTER not in index.groups:
        return weights
    masters = name_recovery.remove_wrappers(Candidate(index, zero.MASTER), weights)
    tensors = {name: masters.get(name, tensor) for name, tensor in weights.tensors.items()}
    return dataclasses.replace(weights, tensors=tensors)


def flatten_names(param_names: Any) -> list[str] | None:
    """The caller may give a list for each optimizer."""
    given = list(param_names) if isinstance(param_names, Iterator) else param_names
    if isinstance(given, list | tuple) and all(isinstance(own, list | tuple) for own in given):
        given = [name for own in given for name in own]
    return wrappers.ordered_names(given)


def find_parameters(model: Any, wrt: Any = None) -> tuple[Path, Any]:
    """Where in the model the tree that Optax trains is, and that tree."""
    if isinstance(model, nnx.Module):
        return (), nnx.state(model, nnx.Param if wrt is None else wrt)
    if covering.has_collections(model):
        return ("params",), model["params"]
    root, module = (("0",), model[0]) if type(model) is tuple else ((), model)
    return root, jax.tree.map(lambda leaf: leaf if is_inexact(leaf) else None, module)


def map_keys(root: Path, params: Any) -> dict[Path, Path]:
    """For each trained leaf of the model, its key among the parameters."""
    return {(*root, *key): key for key in paths.named(params)}


def is_inexact(leaf: Any) -> bool:
    return placement.is_array(leaf) and jax.dtypes.issubdtype(leaf.dtype, np.inexact)
