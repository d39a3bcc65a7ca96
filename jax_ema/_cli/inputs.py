"""Turns the text of flags into the arguments of public functions."""

import importlib
import math
import os
import sys
from typing import Any

import typer

import jax_ema
from jax_ema import CheckpointError, Weights
from jax_ema.pytorch import Checkpoint


def read(
    path: str,
    at: str | None,
    like: str | None = None,
    ema_at: str | None = None,
    online_at: str | None = None,
) -> Checkpoint:
    layout = {role: place for role, place in {"ema": ema_at, "online": online_at}.items() if place}
    return jax_ema.read(path, like=read_names(like) if like else None, layout=layout or None, at=at)


def read_names(path: str) -> Weights | list[str]:
    if not path.lower().endswith(".txt"):
        return jax_ema.read(path).weights()
    import fsspec

    with fsspec.open(path, expand=False) as file:
        data = file.read()
    is_wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    return data.decode("utf-16" if is_wide else "utf-8-sig", "replace").split()


def take(ckpt: Checkpoint, role: str | None, name: str | None, buffers: Any = "stored") -> Weights:
    if role == "online":
        return ckpt.online(name)
    return (ckpt.ema if role else ckpt.weights)(name, buffers=buffers)


def build_model(factory: str) -> tuple[Any, Any]:
    """Calls `package.module:function`, which returns a model or the pair of a model and rules."""
    module, _, function = factory.partition(":")
    sys.path.append(os.getcwd())
    try:
        make = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise CheckpointError(
            f"Cannot load --model {factory}: {error}. Pass package.module:function, importable "
            "from the current folder."
        ) from error
    made = make()
    return made if isinstance(made, tuple) and isinstance(made[-1], list | tuple) else (made, ())


def parse_shares(text: str | None, decay: float | None, count: int) -> list[float]:
    """A decay gives those of an average that starts as the first source."""
    if decay is not None and text is None:
        return [
            (1 - decay if index else 1) * decay ** (count - 1 - index) for index in range(count)
        ]
    try:
        shares = [1.0] * count if text is None else list(map(float, text.split(",")))
    except ValueError:
        shares = []
    if decay is not None or len(shares) != count or not 0 < sum(shares) < math.inf:
        raise typer.BadParameter(
            f"Pass either --decay, or --shares with {count} numbers that have a positive sum."
        )
    return [share / sum(shares) for share in shares]
