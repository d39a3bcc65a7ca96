"""Writes the Optax chain that matches a file's optimizer and average, as Python source."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax_ema._base.weights.tensors import Shape, Tensors
from jax_ema._files.optimizers import counterparts
from jax_ema._files.optimizers.counterparts import COUNTERPARTS
from jax_ema._files.optimizers.optimizer_states import Group, Optimizer

_MOST_FROZEN = 12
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
    frozen: list[str],
    preset: str | None,
    settings: Mapping[str, Any] | None,
) -> str | None:
    """None if an optimizer has no counterpart. `settings` are the average's, if there is one.

    `frozen` has the beginnings of the paths that the chain is to leave alone.
    """
    comments: dict[str, None] = {}
    groups = _list_groups(found, weights, comments)
    if not groups:
        return None
    lines = list(next(iter(groups))) if len(groups) == 1 else _write_partition(groups, comments)
    lines = _freeze(lines, frozen, comments)
    if settings is not None:
        lines.append(_write_average(preset, settings, comments))
    body = "".join(f"    {line}{'' if line[-1] in '({' else ','}\n" for line in lines)
    return "".join(f"# {comment}\n" for comment in comments) + f"tx = optax.chain(\n{body})"


def _list_groups(
    found: Sequence[Optimizer], weights: Tensors, comments: dict[str, None]
) -> dict[tuple[str, ...], set[bool | None]]:
    """The links of each distinct group, with whether its parameters are matrices."""
    groups: dict[tuple[str, ...], set[bool | None]] = {}
    for optimizer in found:
        shapes = _list_shapes(optimizer, weights)
        for group in optimizer.groups:
            if (links := _write_group(group, comments)) is None:
                return {}
            known = (shapes[position] for position in group.positions)
            are_matrices = {len(shape) > 1 for shape in known if shape is not None}
            groups.setdefault(links, set()).update(are_matrices or {None})
    return groups


def _list_shapes(optimizer: Optimizer, weights: Tensors) -> list[Shape | None]:
    """An optimizer without state shows its parameters' shapes only by their names."""
    named = [getattr(weights.get(name), "shape", None) for name in optimizer.names or ()]
    shapes = optimizer.shapes()
    return shapes if any(shapes) or len(named) != len(shapes) else named


def _is_number(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_number, value))
    return isinstance(value, int | float) and math.isfinite(value)


def _write_group(group: Group, comments: dict[str, None]) -> tuple[str, ...] | None:
    """Only numbers go into the links, so no text from the file can run when they are pasted."""
    settings = {k: v for k, v in group.settings.items() if _is_number(v) or k == "adjust_lr_fn"}
    if group.kind not in COUNTERPARTS:
        return None
    climb = ["optax.scale(-1)"] if settings.get("maximize") else []
    if "initial_lr" in settings:
        comments["The rate is the one at this step. Put your schedule in its place."] = None
    if counterparts.decouples(group.kind, settings) is None and settings.get("weight_decay"):
        comments["The file does not tell Adam from AdamW. For AdamW, use optax.adamw."] = None
    if cause := COUNTERPARTS[group.kind].other_rule(settings):
        comments[f'{cause}. To accept that, pass changed=("optimizer",).'] = None
    try:
        return (*climb, *COUNTERPARTS[group.kind].source(settings))
    except (KeyError, TypeError, IndexError, OverflowError):  # It lacks a usual setting.
        return None


def _freeze(lines: list[str], prefixes: list[str], comments: dict[str, None]) -> list[str]:
    """The links, for all weights but those whose paths begin so. `ascii` keeps a name a string."""
    if len(prefixes) > _MOST_FROZEN:
        comments[
            f"PyTorch did not train {prefixes[0][:-1]!a} and more. Freeze them with wrt=, or with "
            "optax.partition and optax.set_to_zero()."
        ] = None
    if not 0 < len(prefixes) <= _MOST_FROZEN:
        return lines
    comments["PyTorch did not train the weights below. If your model renames them, do so here."] = (
        None
    )
    name = "jax.tree_util.keystr(path, simple=True, separator='.') + '.'"
    return [
        "optax.partition(",
        "    {",
        "        True: optax.set_to_zero()",
        "        False: optax.chain(",
        *(f"            {line}" for line in lines),
        "        )",
        "    }",
        "    lambda params: jax.tree.map_with_path(",
        f"        lambda path, _: ({name}).startswith({tuple(prefixes)!a})",
        "        params",
        "    )",
        ")",
    ]


def _write_partition(
    groups: Mapping[tuple[str, ...], set[bool | None]], comments: dict[str, None]
) -> list[str]:
    kinds = list(groups.values())
    if kinds in ([{True}, {False}], [{False}, {True}]):
        first = kinds.index({True})
        labels = (
            f"lambda params: jax.tree.map(lambda p: {first} if p.ndim > 1 else {1 - first}, params)"
        )
    else:
        labels = "labels"
        comments["Define labels: a tree like the parameters, with each one's group number."] = None
    texts = (f"optax.chain({', '.join(links)})" if links[1:] else links[0] for links in groups)
    entries = (f"        {number}: {text}" for number, text in enumerate(texts))
    return ["optax.partition(", "    {", *entries, "    }", f"    {labels}", ")"]


@dataclasses.dataclass(frozen=True)
class AverageRule:
    """What a file says of its average's rule.

    Attributes:
        preset: Its function in `jax_ema.presets`, if the layout has one.
        decay: For each call of the link, if the file stores one that the rule takes.
        options: The preset's other arguments.
        every: The steps between two updates.
    """

    preset: str | None
    decay: float | None
    options: dict[str, Any]
    every: int

    @classmethod
    def of(cls, preset: str | None, given: Mapping[str, Any]) -> "AverageRule":
        settings = {name: value for name, value in given.items() if _is_number(value)}
        decay = next((settings[name] for name in _DECAYS if name in settings), None)
        every = find_stride(settings)
        if decay is not None and decay > 0:
            decay **= 1 / every  # `every` multiplies the decays of the calls that it skips.
        arguments = _ARGUMENTS.get(preset or "", {}).items()
        options = {name: settings[key] for key, name in arguments if key in settings}
        return cls(preset, decay if preset in (None, *_ARGUMENTS) else None, options, every)


def _write_average(preset: str | None, given: Mapping[str, Any], comments: dict[str, None]) -> str:
    rule, width = AverageRule.of(preset, given), given.get("sigma_rel")
    if _is_number(width):
        text = f"jax_ema.schedules.power(sigma_rel={width!r})"
    else:
        text = _write_rule(rule)
        if rule.decay is None:
            comments["No decay was found for this rule. Give it your script's."] = None
    return f"jax_ema.ema({text}, every={rule.every})" if rule.every > 1 else f"jax_ema.ema({text})"


def _write_rule(rule: AverageRule) -> str:
    if rule.preset is None:
        return repr(0.9999 if rule.decay is None else rule.decay)
    texts = [] if rule.decay is None else [repr(rule.decay)]
    texts += [f"{name}={value!r}" for name, value in rule.options.items()]
    return f"jax_ema.presets.{rule.preset}({', '.join(texts)})"


def has_decay(settings: Mapping[str, Any]) -> bool:
    return any(_is_number(settings.get(name)) for name in (*_DECAYS, "sigma_rel"))


def find_stride(settings: Mapping[str, Any]) -> int:
    """How many steps lie between two updates of the average, as far as the file says."""
    found = (settings.get(name) for name in _STRIDES)
    return next((value for value in found if type(value) is int and value > 0), 1)
