"""One input with what must come of it, and the verdict on that."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

import jax_ema

State = Mapping[str, Any]


class WrongResult(Exception):
    """jax_ema has given something else than the live model held."""


@dataclasses.dataclass(frozen=True)
class Trial:
    """`run` gets an empty folder. It raises `WrongResult` or lets a `CheckpointError` through."""

    name: str
    run: Callable[[Path], None]


class Verdict(NamedTuple):
    outcome: Literal["right", "warned", "refused", "wrong"]
    message: str = ""


def judge(trial: Trial, folder: Path) -> Verdict:
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            trial.run(folder)
        except jax_ema.CheckpointError as error:
            return Verdict("refused", str(error))
        except WrongResult as error:
            return Verdict("wrong", str(error))
    ours = [str(one.message) for one in caught if one.category is jax_ema.EmaWarning]
    return Verdict("warned", ours[0]) if ours else Verdict("right")


def require_same(found: State, expected: State, what: str) -> None:
    if strays := found.keys() ^ expected.keys():
        raise WrongResult(f"{what} has or lacks {sorted(strays)[:4]}")
    for name, value in expected.items():
        if not np.array_equal(found[name], value):
            raise WrongResult(f"{what} differs at {name}")


def of_file(name: str, tree: Any, file: str = "run.pt", **expected: State) -> Trial:
    """A `torch.save` of the tree. `expected` has a state dict for each of `Checkpoint`'s calls."""

    def run(folder: Path) -> None:
        torch.save(tree, folder / file)
        require_copies(folder / file, expected)

    return Trial(name, run)


def require_copies(path: Path, expected: Mapping[str, State]) -> None:
    ckpt = jax_ema.read(path)
    for call, state in expected.items():
        require_same(getattr(ckpt, call)(), state, f"{call}()")


def add_prefix(prefix: str, state: State) -> dict[str, Any]:
    return {f"{prefix}.{name}": value for name, value in state.items()}
