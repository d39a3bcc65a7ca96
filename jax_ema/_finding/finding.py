"""`find_rules`: the rules under which a port computes what its PyTorch model does."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from jax_ema._comparing import comparing, ports, watching
from jax_ema._comparing.progress import show_progress
from jax_ema._core import placement
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, listing, warn
from jax_ema._finding import lines, running, search, sites, uses, writing
from jax_ema._finding.choices import Chooser
from jax_ema._finding.lines import Line, Rules
from jax_ema._layers import fitting, kinds, mismatches, models, moving, rules, tracing
from jax_ema._layers import plan as plans
from jax_ema._layers.models import Model
from jax_ema._porting import loading
from jax_ema._weights.weights import as_weights


def find_rules(
    torch_model: Any,
    flax_model: Any,
    *inputs: Any,
    flax_inputs: Sequence[Any] | None = None,
    forward: Callable[..., Any] | None = None,
    tolerance: float | None = None,
) -> list[rules.Rule]:
    """The rules for `to_flax`, `from_flax` and `resume`. Print them, and paste them into your code.

    They are returned only if `compare` passes under them. Otherwise `CheckpointError` shows the
    closest comparison. The search goes back at most 400 times at one place, and 2,000 in all.
    Weights that the inputs never reach get an `ignore` rule that says so. Neither model changes.

    Args:
        torch_model: The PyTorch module.
        flax_model: An NNX or Equinox model, concrete or abstract, or Linen's `(module, variables)`.
        inputs: Arrays or tensors for the PyTorch model.
        flax_inputs: The port's arguments, if they are not the same.
        forward: `forward(model, *flax_inputs)` runs the port, if calling it does not. For Linen
            it gets the variables.
        tolerance: As in `compare`.
    """
    torch_model = watching.unwrap(torch_model)
    given = ports.as_inputs(inputs if flax_inputs is None else flax_inputs)
    module, like = flax_model if ports.is_linen_pair(flax_model) else (None, flax_model)
    model = models.survey(like)
    forward = forward or (ports.call if module is None else module.apply)
    base = _write_lora(torch_model, model) + _write_convolutions(model, forward, given, module)

    probes = uses.make_probes(torch_model)
    wide = watching.as_inputs(torch_model, inputs, watching.load_torch().float32)
    with jax.default_matmul_precision("highest"):
        found = _search(torch_model, probes, wide, model, forward, given, base)
    # New weights may hide a mix-up that the probes show.
    for weights, own_inputs in ((None, inputs), (probes, wide)):
        port = _load(model, found, uses.read_state(torch_model, weights or {}))
        run = functools.partial(lambda port, *xs: forward(ports.renew(port), *xs), port)
        result = comparing.compare_with(torch_model, weights, own_inputs, run, given, tolerance)
        if not result.ok:
            under = " with other weights, so that no two are alike" * bool(weights)
            raise CheckpointError(
                f"No rules were found under which the port matches{under}. Correct the port where "
                f"the closest ones fail:\n{result}\nThose rules:\n" + _abridge(found)
            )
        del port, run
    own = {".".join(place) for place in model.leaves}
    if empty := [name for name in found.unreached if name in own]:
        warn(
            "The inputs never reach these leaves, so the rules leave them out. Pass inputs that "
            f"do, or replace the ignore rules.{listing('leaves', mismatches.shorten(empty))}"
        )
    return found


def _abridge(found: Rules) -> str:
    body = str(found).splitlines()[3:-1]
    return "\n".join(body[:20] + [f"    and {len(body) - 20} more"] * (len(body) > 20))


def _search(
    torch_model: Any,
    probes: Mapping[str, Any],
    inputs: Any,
    model: Model,
    forward: Callable[..., Any],
    given: tuple[Any, ...],
    base: list[Line],
) -> Rules:
    state = uses.read_state(torch_model, probes)
    recorder, stored = uses.UseRecorder(state), as_weights(state).tensors
    expected = watching.watch(torch_model, inputs, recorder, probes)
    leaves = model.values()

    def run(values: list[Any], *port_inputs: Any) -> Any:
        return forward(
            model.rebuild(model.tree_with(dict(zip(leaves, values, strict=True)))), *port_inputs
        )

    trace = ports.trace(run, [running.widen(leaf) for leaf in leaves.values()], *given)
    flow = sites.follow(trace.program, list(leaves), _list_deep_leaves(model))
    stacks = sites.find_stacks(flow, model.leaves).items()
    stacked = [rules.stack("{i}", "^" + ".".join(place), axis=axis) for place, axis in stacks]
    # In Linen, any other square kernel of three axes gets a formula, which settles its kind.
    plain = [rules.KindOf("*", _any_kernel)] if not model.modules else []
    units, _ = plans.divide(model, [*stacked, *(line.rule for line in base), *plain])
    every = sites.list_sites(flow, units)
    chooser = Chooser(flow, every, plans.complete(stored, []), recorder.uses)
    runner = running.Runner(flow, leaves, trace.arguments[len(leaves) :])
    walk = search.Search(every, chooser, runner, trace, expected)
    with show_progress("Finding rules", len(every)) as advance:
        walk.run(advance)
    if walk.idle:
        idle = listing("leaves", (site.place for site in walk.idle))
        raise CheckpointError(
            "These inputs cannot tell some weights apart, since they have no effect. Pass richer "
            f"ones, such as several different tokens.{idle}"
        )
    return writing.write_rules(model, units, chooser, stored, base)


def _list_deep_leaves(model: Model) -> set[Path]:
    """Those of the linear layers that have an axis too many."""
    layers = {at for at, module in model.modules.items() if isinstance(module, nnx.Linear)}
    deep = {at for at in layers if model.leaves[*at, "kernel"].value.ndim == 3}
    return {leaf.key for place, leaf in model.leaves.items() if place[:-1] in deep}


def _any_kernel(shapes: kinds.Shapes) -> Iterator[kinds.Link]:
    shape = shapes.get("kernel", ())
    return kinds.conv(shapes) if len(shape) > 2 and shape[-1] == shape[-2] else iter(())


def _load(model: Model, found: Rules, state: Mapping[str, Any]) -> Any:
    """As `to_flax`, with zeros for the abstract leaves that the rules leave out."""
    tensors, old = moving.to_leaves(*fitting.fit(model, found, as_weights(state))), model.values()
    blanks = {
        k: jnp.zeros(x.shape, x.dtype)
        for k, x in old.items()
        if k not in tensors and placement.is_abstract(x)
    }
    new = {key: loading.load_leaf(key, tensor, old[key]) for key, tensor in tensors.items()}
    return model.rebuild(model.tree_with(blanks | new))


def _write_lora(torch_model: Any, model: Model) -> list[Line]:
    """PEFT keeps the scale on each layer."""
    tables = (
        m.scaling for m in torch_model.modules() if hasattr(m, "lora_A") and hasattr(m, "scaling")
    )
    scales = {
        s for table in tables for s in (table.values() if isinstance(table, dict) else [table])
    }
    is_nnx = any(type(module).__name__ == "LoRA" for module in model.modules.values())
    return [lines.write(rules.lora, scales.pop())] if is_nnx and len(scales) == 1 else []


def _write_convolutions(model: Model, forward: Any, given: Any, module: Any) -> list[Line]:
    """Linen's variables do not say which kernels are transposed convolutions'."""
    if model.modules:
        return []
    seen = tracing.watch_linen(lambda: ports.trace(forward, model.tree, *given)) if module else {}
    layers = {".".join(place[:n]) for place in model.leaves for n in range(len(place))}
    by_kind = collections.defaultdict(list)
    for place, leaf in model.leaves.items():
        layer, shape = seen.get(place[:-1]), leaf.value.shape
        if isinstance(layer, linen.ConvTranspose) and not layer.transpose_kernel:
            by_kind["conv_transpose"].append(".".join(place[:-1]))
        elif place[-1] == "kernel" and isinstance(layer, linen.Conv | linen.ConvTranspose):
            is_clear = shape[-1] != shape[-2] or "".join(place[-2:-1]).startswith("Conv_")
            by_kind["" if is_clear else "conv"].append(".".join(place[:-1]))
    found = [(p, "conv_transpose") for p in lines.cover(by_kind["conv_transpose"], layers, True)]
    if by_kind["conv"]:
        found += [(p, "conv") for p in lines.cover(by_kind["conv"] + by_kind[""], layers, True)]
    return [lines.write(rules.kind, *pair) for pair in found]
