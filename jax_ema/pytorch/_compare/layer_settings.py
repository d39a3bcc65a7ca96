"""Reads a layer's settings off the port's operations, and holds them against PyTorch's."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_ema.pytorch._compare.activation_matching import Match
from jax_ema.pytorch._compare.programs import Operation, Program
from jax_ema.pytorch._compare.torch_recording import Event

_GELUS = {"erf": "erf", "erfc": "erf", "tanh": "tanh", "logistic": "sigmoid"}
_HOW = {
    "erf": "gelu(x, approximate=False)",
    "tanh": "gelu(x, approximate=True)",
    "sigmoid": "x * sigmoid(1.702 * x)",
}
_RANDOM = {"random_bits", "threefry2x32", "rng_bit_generator"}


@dataclasses.dataclass(frozen=True)
class Cause:
    """Why a port parts from PyTorch.

    Attributes:
        at: The port's operation.
        module: It overrules the event's.
        is_about_weights: Other rules would mend it, and the port's code may be right.
        reordered: The event that the port has in another order.
    """

    text: str
    at: int | None = None
    module: str | None = None
    is_about_weights: bool = False
    reordered: int | None = None


@dataclasses.dataclass(frozen=True)
class LackingSetting:
    """One setting that some of PyTorch's modules have, and the port lacks."""

    text: str
    modules: list[str]

    def show(self) -> str:
        more = f" and {len(self.modules) - 1} more" if self.modules[1:] else ""
        return f"  At {self.modules[0] or 'the top'}{more}: {self.text}"


def _read_constant(program: Program, value: int) -> float | None:
    while (maker := program.find_maker(value)) and len(maker.inputs) == 1:
        if maker.name not in ("convert_element_type", "broadcast_in_dim"):
            return None
        value = maker.inputs[0]
    constant = program.constants.get(value)
    return float(np.asarray(constant)) if constant is not None and not np.ndim(constant) else None


def _read_epsilon(program: Program, operation: Operation) -> float | None:
    if operation.name in ("rsqrt", "sqrt", "pow"):
        maker = program.find_maker(operation.inputs[0])
        if maker is not None and maker.name == "add":
            constants = (_read_constant(program, value) for value in maker.inputs)
            return next((constant for constant in constants if constant is not None), None)
    return None


def _read_gelu(program: Program, operation: Operation) -> str | None:
    return _GELUS.get(operation.name)


def _read_padding(program: Program, operation: Operation) -> list[tuple[int, int]] | None:
    if operation.name == "conv_general_dilated":
        return [(int(low), int(high)) for low, high in operation.params["padding"]]
    if operation.name.startswith("reduce_window"):
        sides = zip(operation.params["padding"], operation.params["window_dimensions"], strict=True)
        return [(int(low), int(high)) for (low, high), size in sides if size > 1]
    return None


def _judge_epsilon(theirs: float, ours: float) -> str | None:
    is_same = math.isclose(theirs, ours, rel_tol=0.05, abs_tol=1e-30)
    return None if is_same else f"epsilon is {theirs:.2g} in PyTorch and {ours:.2g} in the port."


def _judge_gelu(theirs: str, ours: str) -> str | None:
    text = f"GELU has the {theirs} form in PyTorch and the {ours} form in the port."
    return None if theirs == ours else f"{text} Use {_HOW[theirs]}."


def _judge_padding(theirs: Any, ours: list[tuple[int, int]]) -> str | None:
    if isinstance(theirs, str):
        return None
    wanted = [(int(size), int(size)) for size in np.resize(theirs, len(ours))]
    text = f"The padding is {wanted} in PyTorch and {ours} in the port."
    advice = 'At a stride, "SAME" pads unevenly: give the padding in numbers.'
    return None if wanted == ours else f"{text} {advice}"


# For each setting: how to read it off an operation, and what to say if it is not PyTorch's.
_SETTINGS: dict[str, tuple[Any, Any]] = {
    "epsilon": (_read_epsilon, _judge_epsilon),
    "gelu": (_read_gelu, _judge_gelu),
    "padding": (_read_padding, _judge_padding),
}

# Whether a setting of the port's can stand for a wrong one. A sigmoid is mostly a SiLU's, and even
# padding may be made up for by a separate `pad`.
_IS_RIVAL: dict[str, Any] = {
    "epsilon": lambda value: True,
    "gelu": lambda form: form != "sigmoid",
    "padding": lambda sides: any(low != high for low, high in sides),
}


def prove(program: Program, event: Event, match: Match, start: int) -> Cause | None:
    """A setting that differs although the values are alike. `start` made the layer's input."""
    if not match.is_near or match.at < 0 or "padding" in event.settings:
        return None
    return _check(program, event, [at for at in program.walk_back(match.at, 8) if at > start])


def _follow(program: Program, start: int) -> range:
    return range(start + 1, min(start + 80, len(program.operations)))


def find_batch_statistics(program: Program, event: Event, start: int) -> Cause | None:
    """Whether the port measures the variance where PyTorch's batch norm uses a stored one."""
    roots = (at for at in _follow(program, start) if _read_epsilon(program, program.operations[at]))
    for at in itertools.islice(roots, int(event.settings.get("training") is False)):
        if any(
            program.operations[n].name == "reduce_sum"
            for n in program.walk_back(at, 8)
            if n > start
        ):
            return Cause(
                "The port's batch norm is in training mode. Pass use_running_average=True.", at
            )
    return None


def suspect(program: Program, event: Event, start: int, before: list[Event]) -> Cause | None:
    """What may explain an event that the port lacks, from the operations after `start`."""
    if mode := event.settings.get("training"):
        return Cause(f"PyTorch's {mode} is in training mode. Call torch_model.eval().")
    following = _follow(program, start)
    if cause := find_batch_statistics(program, event, start):
        return cause
    if cause := _check(program, event, following):
        return cause
    for at in following:
        if program.operations[at].name in _RANDOM:
            dropout = next(
                (e.settings["dropout"] for e in before[-1:] if "dropout" in e.settings), None
            )
            text = "The port draws random numbers: its dropout is in training mode."
            return Cause(f"{text} Call its eval(), or pass deterministic=True.", at, dropout)
    return None


def _check(program: Program, event: Event, places: Sequence[int]) -> Cause | None:
    for key in _SETTINGS.keys() & event.settings.keys():
        read, judge = _SETTINGS[key]
        values = ((at, read(program, program.operations[at])) for at in places)
        for at, value in itertools.islice((found for found in values if found[1] is not None), 1):
            if text := judge(event.settings[key], value):
                return Cause(text, at)
    return None


def list_differences(program: Program, events: list[Event]) -> list[LackingSetting]:
    """All the settings that differ, also beyond the place where the values part.

    There, nothing pairs the layers. So a setting counts only if PyTorch has it more often than the
    port does, and the port has another one in its place.
    """
    found = collections.defaultdict(list)
    for key in _SETTINGS:
        for module, text in _pair_surplus(program, events, key):
            found[text].append(module)
    return [LackingSetting(text, modules) for text, modules in found.items()]


def _pair_surplus(program: Program, events: list[Event], key: str) -> Iterator[tuple[str, str]]:
    read, judge = _SETTINGS[key]
    theirs = [(event.module, event.settings[key]) for event in events if key in event.settings]
    values = (read(program, operation) for operation in program.operations)
    lacking, spare = _cancel_equal(theirs, [v for v in values if v is not None], judge)
    for (module, value), our in zip(lacking, filter(_IS_RIVAL[key], spare), strict=False):
        yield module, judge(value, our)


def _cancel_equal(
    theirs: list[tuple[str, Any]], ours: list[Any], judge: Callable[[Any, Any], str | None]
) -> tuple[list[tuple[str, Any]], list[Any]]:
    """What is left of PyTorch's modules with their settings, and of the port's settings."""
    if len(ours) == len(theirs):  # The lists are in step, which shows the odd one among equals.
        odd = [at for at, our in enumerate(ours) if judge(theirs[at][1], our)]
        theirs, ours = [theirs[at] for at in odd], [ours[at] for at in odd]
    lacking, spare = [], list(ours)
    for module, value in theirs:
        same = next((our for our in spare if not judge(value, our)), None)
        if same is None:
            lacking.append((module, value))
        else:
            spare.remove(same)
    return lacking, spare
