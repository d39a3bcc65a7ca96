"""Traces both models, and runs the search over the sites that the given rules leave open."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flax import nnx

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights.progress import show_progress
from jax_ema._base.weights.tensors import Tensors
from jax_ema._base.weights.weights import as_weights
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling.models import Model
from jax_ema.pytorch._compare import port_tracing, torch_watching
from jax_ema.pytorch._compare.port_tracing import Trace
from jax_ema.pytorch._converting import kinds, rules
from jax_ema.pytorch._converting import plan as plans
from jax_ema.pytorch._converting.torch_names import Namer
from jax_ema.pytorch._converting.units import Unit
from jax_ema.pytorch._find_rules import (
    flows,
    port_runner,
    printed_rules,
    rule_writing,
    search,
    sites,
    torch_uses,
)
from jax_ema.pytorch._find_rules.choices import Chooser
from jax_ema.pytorch._find_rules.experts import Experts
from jax_ema.pytorch._find_rules.flows import Flow
from jax_ema.pytorch._find_rules.given_rules import Given
from jax_ema.pytorch._find_rules.printed_rules import Line, Rules


@dataclasses.dataclass(frozen=True)
class Found:
    """The search's result, as rules and as the choices that they should say."""

    rules: Rules
    given: Given
    chooser: Chooser
    inputs: list[Any]

    def load_choices(self, state: Mapping[str, Any]) -> Any:
        """The port with a state dict's weights, put in place without the rules."""
        model, chooser = self.given.model, copy.copy(self.chooser)
        chooser.tensors = _list_tensors(self.given, state)
        runner = port_runner.Runner(chooser.flow, model.values(), self.inputs)
        for site, choice in chooser.made.items():
            runner.assign(site, chooser.compute(site, choice) if choice.names else None)
        return model.rebuild(model.tree_with(runner.list_leaves()))


def run_search(
    torch_model: Any,
    probes: Mapping[str, Any],
    inputs: Any,
    given: Given,
    forward: Callable[..., Any],
    port_inputs: tuple[Any, ...],
    base: list[Line],
) -> Found:
    state = torch_uses.read_state(torch_model, probes)
    recorder, tensors = torch_uses.UseRecorder(state), _list_tensors(given, state)
    expected = torch_watching.watch(torch_model, inputs, recorder, probes)
    ignored = given.list_ignored(state)
    uses = {name: use for name, use in recorder.uses.items() if name not in ignored}
    experts = Experts.find(tensors, uses)
    experts.complete_uses(uses)

    model, leaves = given.model, given.model.values()
    trace = _trace(model, forward, port_inputs)
    flow = flows.follow(trace.program, list(leaves), _list_deep_leaves(model, experts), experts)
    base = base + _write_bare_layers(model, experts)
    units, namer = _divide(given, flow, base)
    units = [unit for unit in units if ignored.isdisjoint(unit.places)]
    every = sites.list_sites(flow, units, experts)
    given.mark_links(every)

    chooser = Chooser(
        flow, every, tensors, uses, experts, given.choose_names(every, namer, tensors)
    )
    arguments = trace.arguments[len(leaves) :]
    walk = search.Search(
        every, chooser, port_runner.Runner(flow, leaves, arguments), trace, expected
    )
    with show_progress("Finding rules", len(every)) as advance:
        walk.run(advance)
    if walk.idle:
        idle = listing("leaves", (site.place for site in walk.idle))
        raise CheckpointError(
            "These inputs cannot tell some weights apart, since they have no effect. Pass richer "
            f"ones, such as several different tokens.{idle}"
        )
    stored, learned = as_weights(state).tensors, torch_uses.list_learned(torch_model)
    found = rule_writing.write_rules(given, units, chooser, stored, learned, base)
    return Found(found, given, chooser, arguments)


def _list_tensors(given: Given, state: Mapping[str, Any]) -> Tensors:
    return given.reorder(plans.complete(as_weights(state).tensors, []))


def _trace(model: Model, forward: Callable[..., Any], inputs: tuple[Any, ...]) -> Trace:
    """The port's leaves are the program's first arguments."""
    leaves = model.values()

    def run(values: list[Any], *given: Any) -> Any:
        tree = model.tree_with(dict(zip(leaves, values, strict=True)))
        return forward(model.rebuild(tree), *given)

    return port_tracing.trace(run, list(map(port_runner.widen, leaves.values())), *inputs)


def _divide(given: Given, flow: Flow, base: list[Line]) -> tuple[list[Unit], Namer]:
    stacked = [
        rules.stack("{i}", "^" + ".".join(place), axis=axis)
        for place, axis in flows.find_stacks(flow, given.model.leaves).items()
        if all(given.namer.stack_axis(place[:end]) is None for end in range(len(place) + 1))
    ]
    # In Linen, any other square kernel of three axes gets a formula, which settles its kind.
    plain = [rules.KindOf("*", _any_kernel)] if not given.model.modules else []
    return plans.divide(given.model, [*given.rules, *stacked, *(x.rule for x in base), *plain])


def _list_deep_layers(model: Model) -> dict[Path, tuple[int, ...]]:
    """The linear layers whose kernel has an axis too many, with its shape."""
    layers = (at for at, module in model.modules.items() if isinstance(module, nnx.Linear))
    shapes = {at: model.leaves[*at, "kernel"].value.shape for at in layers}
    return {at: shape for at, shape in shapes.items() if len(shape) == 3}


def _list_deep_leaves(model: Model, experts: Experts) -> set[Path]:
    deep = {at for at, shape in _list_deep_layers(model).items() if not experts.is_in_stack(shape)}
    return {leaf.key for place, leaf in model.leaves.items() if place[:-1] in deep}


def _write_bare_layers(model: Model, experts: Experts) -> list[Line]:
    """Where PyTorch has the experts in one tensor too, their kernel is no stack of layers."""
    deep = _list_deep_layers(model).items()
    own = [".".join(at) for at, shape in deep if experts.is_in_stack(shape)]
    layers = list(map(".".join, model.modules))
    return [
        printed_rules.write(rules.kind, p, "bare") for p in printed_rules.cover(own, layers, True)
    ]


def _any_kernel(shapes: kinds.Shapes) -> Iterator[kinds.Link]:
    shape = shapes.get("kernel", ())
    return kinds.conv(shapes) if len(shape) > 2 and shape[-1] == shape[-2] else iter(())
