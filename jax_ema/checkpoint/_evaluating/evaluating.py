"""`checkpoint.load_ema`: the averaged model in a JAX checkpoint, whoever stored it."""

import functools
from typing import Any

from jax_ema._base.errors import CheckpointError
from jax_ema._files.layouts.claims import Ground
from jax_ema._files.reading.checkpoint import Checkpoint
from jax_ema._files.reading.decision import Average
from jax_ema._trees import covering, paths
from jax_ema.checkpoint._evaluating import completing, pieces, plain_average
from jax_ema.checkpoint._filling import loading
from jax_ema.checkpoint._filling.matching import Edits


def load(
    read: functools.partial[Checkpoint],
    like: Any,
    name: str | None,
    online: str | None,
    edits: Edits,
) -> Any:
    """`read` has the caller's path and arguments."""
    tree, ckpt = paths.split_nnx(like)[0], read()
    name = _settle_name(ckpt, tree) if name is None and like is not None else name
    if _wants_device_axis(ckpt, name, tree):
        read = functools.partial(read, unreplicate=False)
        ckpt = read()
    average = ckpt._decision.get_average(name)
    if average is not None and _is_ours(ckpt, average):
        return _load_ours(ckpt, average, like, tree, online, edits)
    if average is not None and online is not None:
        ckpt, name = read(layout={"ema": str(average.copies.average), "online": online}), None
    weights = ckpt.ema(name)
    if weights.framework == "pytorch":
        raise CheckpointError(
            "These weights have PyTorch's names and axes. "
            "Use pytorch.to_flax(read(path).ema(), like)."
        )
    return loading.load_tree(weights) if like is None else loading.load_into(like, weights, edits)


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
    outlines = {name: pieces.outline(average.copies.average) for name, average in averages.items()}
    asked = list(covering.place(outlines, tree))
    return asked[0] if len(asked) == 1 else None


def _is_ours(ckpt: Checkpoint, average: Average) -> bool:
    is_stored_by_us = average.layout.is_ours or average.claim.ground is Ground.METADATA
    return is_stored_by_us and ckpt._decision.index.is_jax


def _load_ours(
    ckpt: Checkpoint, average: Average, like: Any, tree: Any, online: str | None, edits: Edits
) -> Any:
    """Our states show what they have left out, and may each hold a piece of the average."""
    ckpt._require_usable(average)
    with ckpt._name_errors():
        average.copies.average.require_whole()
    own = pieces.list_all(average, online)
    ckpt._warn(())
    if like is None:
        return loading.load_tree(plain_average.complete(own))
    return loading.load_source(like, completing.make_source(own, tree), edits)
