"""`checkpoint.load_ema`: the averaged model in a JAX checkpoint, whoever stored it."""

import functools
from typing import Any

from jax_ema._base.errors import CheckpointError
from jax_ema._files.layouts.claims import Ground
from jax_ema._files.reading.checks.batch_statistics import Buffers
from jax_ema._files.reading.result import Average
from jax_ema._files.reading.views.checkpoint import Checkpoint
from jax_ema._files.saved_run import networks
from jax_ema._files.saved_run.links import Piece
from jax_ema._trees import covering, paths
from jax_ema.checkpoint._evaluating import plain_average
from jax_ema.checkpoint._filling import completing, loading
from jax_ema.checkpoint._filling.matching import Edits


def load(
    read: functools.partial[Checkpoint],
    like: Any,
    name: str | None,
    online: str | None,
    edits: Edits,
    buffers: Buffers,
) -> Any:
    """`read` has the caller's path and arguments. `like` has no NNX objects, only their states."""
    ckpt = read()
    name = _settle_name(ckpt, like) if name is None and like is not None else name
    if _wants_device_axis(ckpt, name, like):
        read = functools.partial(read, unreplicate=False)
        ckpt = read()
    average = ckpt._decision.get_average(name)
    if average is not None and _is_ours(ckpt, average):
        return _load_ours(ckpt, average, like, online, edits)
    if average is not None and online is not None:
        ckpt, name = read(layout={"ema": str(average.copies.average), "online": online}), None
    weights = ckpt.ema(name, buffers=buffers)
    if weights.framework == "pytorch":
        raise CheckpointError(
            "These weights have PyTorch's names and axes. "
            "Use pytorch.to_flax(read(path).ema(), like)."
        )
    if like is None:
        return loading.load_tree(weights)
    return loading.load_into(like, functools.partial(completing.from_weights, weights), edits)


def _wants_device_axis(ckpt: Checkpoint, name: str | None, tree: Any) -> bool:
    """Whether `like` is replicated too, where `read` has dropped `pmap`'s axis."""
    if not ckpt._decision.index.whole.contents.dropped_replicas:
        return False
    shapes = {getattr(leaf, "shape", ()) for leaf in paths.named(tree).values()}
    stored = {tensor.shape for tensor in ckpt._decision.get_model(name).tensors.values()}
    return not stored <= shapes and stored <= {shape[1:] for shape in shapes}


def _settle_name(ckpt: Checkpoint, tree: Any) -> str | None:
    """Of several averages, the only one that `like` asks for, as weights beside statistics are."""
    averages = ckpt._decision.averages
    if ckpt._decision.default or len(averages) < 2:
        return None
    outlines = {
        name: completing.outline(average.copies.average) for name, average in averages.items()
    }
    asked = list(covering.place(outlines, tree))
    return asked[0] if len(asked) == 1 else None


def _is_ours(ckpt: Checkpoint, average: Average) -> bool:
    is_stored_by_us = average.layout.is_ours or average.claim.ground is Ground.METADATA
    return is_stored_by_us and ckpt._decision.index.is_jax


def _load_ours(
    ckpt: Checkpoint, average: Average, like: Any, online: str | None, edits: Edits
) -> Any:
    """Our states show what they have left out, and may each hold a piece of the average."""
    ckpt._require_usable(average)
    with ckpt._name_errors():
        average.copies.average.require_whole()
    pieces = networks.settle(_list_pieces(average), online)
    ckpt._warn(())
    if like is None:
        return loading.load_tree(plain_average.complete(pieces))
    return loading.load_into(like, functools.partial(completing.from_pieces, pieces), edits)


def _list_pieces(average: Average) -> tuple[Piece, ...]:
    """What `write` has stored is one piece."""
    if average.claim.saved:
        return average.claim.saved.pieces
    copies = average.copies
    return (Piece(copies.average, networks=(copies.trained,) if copies.trained else ()),)
