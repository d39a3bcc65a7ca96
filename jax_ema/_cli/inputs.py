"""Turns the text of flags into the arguments of public functions."""

import dataclasses
import functools
import importlib
import os
import sys
from typing import Any

import typer

import jax_ema
from jax_ema import Checkpoint, CheckpointError, Weights
from jax_ema._base.errors import listing, warn
from jax_ema._cli.sources import Reading
from jax_ema._files.layouts.layout import Layout
from jax_ema._files.reading.runs import series
from jax_ema._files.storage import addresses


def read_merged(
    sources: list[str], last: int | None, reading: Reading
) -> list[tuple[str, Checkpoint]]:
    """The checkpoints that `merge` was given, or the last ones of the run that it was given."""
    if last is None:
        ckpts = series.narrow_together(list(map(reading.read, sources)))
        opened = list(zip(sources, ckpts, strict=True))
    elif len(sources) > 1:
        raise typer.BadParameter("--last goes with one folder, which holds a run's checkpoints.")
    else:
        whole = dataclasses.replace(reading, step=None)
        read_one = functools.partial(jax_ema.read, **whole.list_arguments())
        run = series.open_series(sources[0], read_one, reading.step, last)
        if len(run) < last:
            raise CheckpointError(
                f"{sources[0]} holds {len(run)} checkpoints of a run, and --last asks for {last}. "
                "Pass the folder that has all of them, or a smaller number."
            )
        opened = [(str(path), ckpt) for path, ckpt in run.items()]
    if len(opened) == 1:
        warn(
            "There is only one checkpoint, so nothing is averaged. Pass several, or a run's folder "
            "with --last N."
        )
    return opened


def require_one_copy(opened: list[tuple[str, Checkpoint]], taken: list[Weights]) -> None:
    """Only some of a run's checkpoints may have an average, as when it began late."""
    lacking = [path for (path, _), one in zip(opened, taken, strict=True) if one.role != "ema"]
    is_run = all(ckpt.step is not None for _, ckpt in opened)
    paired = (ckpt._decision.averages.values() for _, ckpt in opened)
    has_trained = all(average.copies.trained for own in paired for average in own)
    if is_run and has_trained and 0 < len(lacking) < len(taken):
        raise CheckpointError(
            "Some of these checkpoints have an average, and some have none. Pass --weights online "
            f"to merge the trained weights.{listing('without one', map(addresses.show, lacking))}"
        )


def take(ckpt: Checkpoint, role: str | None, name: str | None, buffers: Any) -> Weights:
    if role == "online":
        return ckpt.online(name)
    return (ckpt.ema if role else ckpt.weights)(name, buffers=buffers)


def take_for_layout(
    ckpt: Checkpoint, layout: Layout, role: str | None, name: str | None, buffers: Any
) -> list[Weights]:
    """As many copies as the layout holds, unless the flags choose one."""
    if layout.holds == "components" and name is None and not ckpt._decision.default:
        return [take(ckpt, role, one, buffers) for one in ckpt.names or [None]]
    first = take(ckpt, role, name, buffers)
    wants_both = layout.holds == "both" and role is None and first.role == "ema"
    return (
        [first, ckpt.online(name)] if wants_both and ckpt._decision.has_trained(name) else [first]
    )


def convert_all(copies: list[Weights], factory: str, to: Any) -> list[Weights]:
    model, rules = build_model(factory)
    try:
        return [jax_ema.convert(copy, model, to=to, rules=rules) for copy in copies]
    except TypeError as error:
        raise CheckpointError(f"--model {factory} gave no model. {error}") from error


def build_model(factory: str) -> tuple[Any, Any]:
    """Calls a function that returns a model, or the pair of a model and rules."""
    made = load_function("--model", factory)()
    return made if isinstance(made, tuple) and isinstance(made[-1], list | tuple) else (made, ())


def load_function(flag: str, text: str) -> Any:
    module, _, function = text.partition(":")
    sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise CheckpointError(
            f"Cannot load {flag} {text}: {error}. Pass package.module:function, importable from "
            "the current folder."
        ) from error
