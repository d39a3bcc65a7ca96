"""Writes the Optax chain that matches a file's optimizer and average, as Python source."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax_ema._layouts import counterparts
from jax_ema._layouts.counterparts import COUNTERPARTS
from jax_ema._layouts.optimizers import Group, Optimizer
from jax_ema._weights.tensors import Tensors

_DECAYS = ("decay", "model_ema_decay", "ema_decay", "smoothing")
_STRIDES = ("model_ema_steps", "every_n_steps", "ema_update_freq")
# For each preset, its argument for each setting that a file may have beside the decay.
_ARGUMENTS = {
    "diffusers": {
        name: name
        for name in ("min_decay", "update_after_step", "use_ema_warmup", "inv_gamma", "power")
    },
    "torch_ema": {"use_num_updates": "use_num_updates"},
    "lit_ema": {"use_num_updates": "use_num_updates"},
    "timm": {"model_ema_warmup": "use_warmup"},
    "averaged_model": {},
}


def write(
    found: Sequence[Optimizer],
    weights: Tensors,
    preset: str | None,
    settings: Mapping[str, Any] | None,
) -> str | None:
    """None if an optimizer has no counterpart. `settings` are the average's, if there is one."""
    groups: dict[tuple[str, ...], set[bool | None]] = {}
    notes: dict[str, None] = {}
    for optimizer in found:
        named = [getattr(weights.get(name), "shape", None) for name in optimizer.names or ()]
        shapes = optimizer.shapes()
        shapes = shapes if any(shapes) or len(named) != len(shapes) else named
        for group in optimizer.groups:
            if (links := _write_group(group, notes)) is None:
                return None
            known = (shapes[at] for at in group.positions if shapes[at] is not None)
            groups.setdefault(links, set()).update({len(s or ()) > 1 for s in known} or {None})
    if not groups:
        return None
    lines = list(next(iter(groups))) if len(groups) == 1 else _write_partition(groups, notes)
    lines += [] if settings is None else [_write_average(preset, settings, notes)]
    body = "".join(f"    {line}{'' if line[-1] in '({' else ','}\n" for line in lines)
    return "".join(f"# {note}\n" for note in notes) + f"tx = optax.chain(\n{body})"


def _is_number(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_number, value))
    return isinstance(value, int | float) and math.isfinite(value)


def _write_group(group: Group, notes: dict[str, None]) -> tuple[str, ...] | None:
    """Only numbers go into the source, so no text from the file can run when it is pasted."""
    settings = {k: v for k, v in group.settings.items() if _is_number(v) or k == "adjust_lr_fn"}
    if group.kind not in COUNTERPARTS:
        return None
    if "initial_lr" in settings:
        notes["The rate is the one at this step. Put your schedule in its place."] = None
    if counterparts.decouples(group.kind, settings) is None and settings.get("weight_decay"):
        notes["The file does not tell Adam from AdamW. For AdamW, use optax.adamw."] = None
    try:
        return tuple(COUNTERPARTS[group.kind].source(settings))
    except (KeyError, TypeError, IndexError, OverflowError):  # It lacks a usual setting.
        return None


def _write_partition(
    groups: Mapping[tuple[str, ...], set[bool | None]], notes: dict[str, None]
) -> list[str]:
    kinds = list(groups.values())
    if kinds in ([{True}, {False}], [{False}, {True}]):
        first = kinds.index({True})
        labels = (
            f"lambda params: jax.tree.map(lambda p: {first} if p.ndim > 1 else {1 - first}, params)"
        )
    else:
        labels = "labels"
        notes["Define labels: a tree like the parameters, with each one's group number."] = None
    texts = (f"optax.chain({', '.join(links)})" if links[1:] else links[0] for links in groups)
    entries = (f"        {number}: {text}" for number, text in enumerate(texts))
    return ["optax.partition(", "    {", *entries, "    }", f"    {labels}", ")"]


def _write_average(preset: str | None, given: Mapping[str, Any], notes: dict[str, None]) -> str:
    settings = {name: value for name, value in given.items() if _is_number(value)}
    decay = next((settings[name] for name in _DECAYS if name in settings), None)
    every = find_stride(settings)
    if decay is not None and decay > 0:
        decay **= 1 / every  # `every` multiplies the decays of the calls that it skips.
    if "sigma_rel" in settings:
        rule = f"jax_ema.schedules.power(sigma_rel={settings['sigma_rel']!r})"
    elif preset is None:
        rule = repr(0.9999 if decay is None else decay)
    else:
        known = _ARGUMENTS.get(preset, {}).items()
        texts = [repr(decay)] * (decay is not None and preset in _ARGUMENTS)
        texts += [f"{name}={settings[key]!r}" for key, name in known if key in settings]
        rule = f"jax_ema.presets.{preset}({', '.join(texts)})"
    if decay is None and "sigma_rel" not in settings:
        notes["The file does not store the average's decay. Give it your script's."] = None
    return f"jax_ema.ema({rule}{f', every={every}' * (every > 1)})"


def find_stride(settings: Mapping[str, Any]) -> int:
    """How many steps lie between two updates of the average, as far as the file says."""
    found = (settings.get(name) for name in _STRIDES)
    return next((value for value in found if type(value) is int and value > 0), 1)
