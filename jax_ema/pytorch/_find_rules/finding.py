"""`find_rules`: the rules under which a port computes what its PyTorch model does."""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights.weights import as_weights
from jax_ema._trees import placement
from jax_ema._trees.paths import Path
from jax_ema.checkpoint._filling import loading, models
from jax_ema.checkpoint._filling.models import Model
from jax_ema.pytorch._compare import comparing, port_tracing, torch_watching
from jax_ema.pytorch._compare.comparison import Comparison
from jax_ema.pytorch._converting import fitting, kind_detection, linen_tracing, transfer
from jax_ema.pytorch._converting.rules import Lora, Rule, kind, lora, of_type
from jax_ema.pytorch._find_rules import failures, printed_rules, search_setup, torch_uses
from jax_ema.pytorch._find_rules.given_rules import Given
from jax_ema.pytorch._find_rules.printed_rules import Line, Rules
from jax_ema.pytorch._find_rules.search_setup import Found


def find_rules(
    torch_model: Any,
    flax_model: Any,
    *inputs: Any,
    flax_inputs: Sequence[Any] | None = None,
    forward: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    rules: Iterable[Rule] = (),
) -> list[Rule]:
    """Finds the rules for `to_flax`, `from_flax` and `resume`. Neither model changes.

    The search goes back at most 400 times at one place, and 2,000 in all. Weights that the inputs
    never reach pair up by name. Those that only PyTorch has get an `ignore` rule that says so. A
    layer that the inputs reach never gets one.

    Args:
        torch_model: The PyTorch module.
        flax_model: An NNX or Equinox model, concrete or abstract, or Linen's `(module, variables)`.
        inputs: Arrays or tensors for the PyTorch model.
        flax_inputs: The port's arguments, if they are not the same.
        forward: `forward(model, *flax_inputs)` runs the port, if calling it does not. For Linen
            it gets the variables.
        tolerance: As in `compare`.
        rules: Your own, to start from. The search finds the rest.

    Returns:
        Rules under which `compare` passes, your own first. Print them, to paste into your code.

    Raises:
        CheckpointError: The port differs, the search gave up, the inputs never reach a layer of
            the port, or they reach one that only one model has. The message says which, and has
            the closest rules.
    """
    torch_model = torch_watching.unwrap(torch_model)
    ours = port_tracing.as_inputs(inputs if flax_inputs is None else flax_inputs)
    module, like = flax_model if port_tracing.is_linen_pair(flax_model) else (None, flax_model)
    given = Given(models.survey(like), [rules] if isinstance(rules, Rule) else list(rules))
    given.require_whole_model()
    forward = forward or (port_tracing.call if module is None else module.apply)
    base = _write_convolutions(given.model, forward, ours, module)
    if not of_type(given.rules, Lora):
        base = _write_lora(torch_model, given.model) + base

    probes = torch_uses.make_probes(torch_model)
    wide = torch_watching.as_inputs(torch_model, inputs, torch_watching.load_torch().float32)
    with jax.default_matmul_precision("highest"):
        found = search_setup.run_search(torch_model, probes, wide, given, forward, ours, base)

    def compare(weights: Any, theirs: Any, port: Any) -> Comparison:
        run = functools.partial(lambda port, *xs: forward(port_tracing.renew(port), *xs), port)
        return comparing.compare_with(torch_model, weights, theirs, run, ours, tolerance)

    # New weights may hide a mix-up that the probes show.
    for weights, theirs in ((None, inputs), (probes, wide)):
        state = torch_uses.read_state(torch_model, weights or {})
        _verify(found, state, functools.partial(compare, weights, theirs), bool(weights))
    if found.rules.unreached:
        raise failures.explain_unreached(found.rules)
    if found.rules.unpaired:
        raise failures.explain_unpaired(found.rules)
    return found.rules


def _verify(
    found: Found, state: Mapping[str, Any], compare: Callable[[Any], Comparison], are_probes: bool
) -> None:
    """Raises unless the port matches under the rules. If those are at fault, it says so."""
    error = result = None
    try:
        port = _load(found.given.model, found.rules, state)
    except CheckpointError as caught:
        error = caught
    else:
        result = compare(port)
        # The model's own weights may give constant outputs. The probes then have to prove the port.
        if result.ok or (result._is_open and not are_probes):
            return
    if result is None or found.rules.unwritten:
        result = compare(found.load_choices(state))
        if result.ok:
            raise failures.explain_lack_of_words(found.rules, error)
    raise failures.explain_mismatch(result, found.rules, are_probes)


def _load(model: Model, found: Rules, state: Mapping[str, Any]) -> Any:
    """As `to_flax`, with zeros for the abstract leaves that the rules leave out."""
    tensors, old = transfer.to_leaves(*fitting.fit(model, found, as_weights(state))), model.values()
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
    return [printed_rules.write(lora, scales.pop())] if is_nnx and len(scales) == 1 else []


def _write_convolutions(model: Model, forward: Any, given: Any, module: Any) -> list[Line]:
    """Linen's variables do not say which kernels are transposed convolutions'."""
    if model.modules or module is None:
        return []
    seen = linen_tracing.watch_linen(lambda: port_tracing.trace(forward, model.tree, *given))
    layers = {".".join(place[:n]) for place in model.leaves for n in range(len(place))}
    by_kind = collections.defaultdict(list)
    for place, leaf in model.leaves.items():
        by_kind[_classify_convolution(seen.get(place[:-1]), place, leaf.value.shape)].append(
            ".".join(place[:-1])
        )
    wanted = {"conv_transpose": by_kind["transposed"]}
    if by_kind["square"]:
        wanted["conv"] = by_kind["square"] + by_kind["plain"]
    return [
        printed_rules.write(kind, pattern, name)
        for name, own in wanted.items()
        for pattern in printed_rules.cover(own, layers, True)
    ]


def _classify_convolution(layer: Any, place: Path, shape: tuple[int, ...]) -> str | None:
    """A "square" one needs a rule as a "transposed" one does, since its shape fits both."""
    if isinstance(layer, linen.ConvTranspose) and not layer.transpose_kernel:
        return "transposed"
    if place[-1] != "kernel" or not isinstance(layer, linen.Conv | linen.ConvTranspose):
        return None
    name = place[-2] if len(place) > 1 else ""
    is_unclear = kind_detection.may_be_transposed(name, shape) or name.startswith("ConvTranspose_")
    return "square" if is_unclear else "plain"
