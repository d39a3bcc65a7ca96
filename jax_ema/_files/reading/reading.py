"""`read`: any checkpoint, of either framework."""

import os
from collections.abc import Iterable, Mapping

from jax_ema._base import collector
from jax_ema._base.errors import ArgumentError
from jax_ema._files.formats import opening
from jax_ema._files.index.index import Index
from jax_ema._files.reading.checks import replicas
from jax_ema._files.reading.decision.decide import decide
from jax_ema._files.reading.naming.model_names import Names
from jax_ema._files.reading.proposals.evidence import Evidence
from jax_ema._files.reading.result import Stated
from jax_ema._files.reading.views.checkpoint import Checkpoint


def read(
    path: str | os.PathLike[str],
    *,
    like: Iterable[str] | None = None,
    layout: str | Mapping[str, str] | None = None,
    at: str | None = None,
    step: int | None = None,
    unreplicate: bool = True,
    decay: float | None = None,
    exchanged: bool | None = None,
) -> Checkpoint:
    """Opens a PyTorch or JAX checkpoint, without PyTorch. No code from the file runs.

    Args:
        path: A file or a folder, recognised by its content: a local path, an fsspec URL, or
            `hf://owner/name[@revision][/subfolder]`.
        like: The model's own PyTorch names, as a state dict or a list. It settles what the file
            cannot: a real child called `module`, dot-free names, and nameless lists, for which it
            is the averaged parameters in their order.
        layout: A layout's name, or the two locations, as in `{"ema": "teacher", "online":
            "student"}`. By default the layout is recognised.
        at: The location of a part of the file to read in place of the whole.
        step: The step to take from a folder of Orbax steps; by default the latest finished one.
        unreplicate: Whether to drop the device axis that `pmap` left on every leaf, if it did.
        decay: The average's decay, if the file does not store it. It is asked for where the average
            has the form of `optax.ema`'s state, which lacks its debiasing. 0 gives stored values.
        exchanged: Whether the script swapped the two copies for the save, which puts the average
            under the model's names. It is asked for where the values contradict the names.

    Returns:
        The checkpoint, from which `ema()`, `online()` and `weights()` take a copy.

    Raises:
        CheckpointError: The file is missing, damaged or ambiguous.
    """
    if decay is not None and not 0 <= decay < 1:
        raise ArgumentError(f"decay must be at least 0 and below 1, not {decay!r}.")
    stated = Stated(None if like is None else Names.of(like), decay, exchanged)
    with collector.paused():
        index = Index.of(opening.open_address(path, step))
        index = replicas.drop_axis(index) if unreplicate else replicas.mark(index)
        if at:
            index = index.within(index.resolve(at))
        return Checkpoint(decide(Evidence(index, layout), stated))
