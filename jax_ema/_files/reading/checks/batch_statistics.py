"""Whose batch statistics an average gets. Many scripts average the parameters and forget these."""

from typing import Literal

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._files.index.locations import join, last, parent
from jax_ema._files.layouts.claims import Ground
from jax_ema._files.reading.result import Average

Buffers = Literal["stored", "online"] | None
# In PyTorch, Flax and Keras: a layer's variance, which starts at 1, and its mean, which is then 0.
_MEANS = {"running_var": "running_mean", "var": "mean", "moving_variance": "moving_mean"}
_COUNTER = "num_batches_tracked"
_REMOTE_LAYERS = 2  # Each is a request. The others are read only if these were never updated.


def choose(average: Average, tensors: Tensors, buffers: Buffers) -> Tensors:
    """By default, the average's own, except in the layers where it never updated them."""
    trained, layers = average.names.trained, list_layers(tensors)
    if buffers == "stored":
        return tensors
    if buffers is None:
        layers = _list_stale(average, tensors, layers)
    names = (name for variance in layers for name in _list_statistics(variance))
    return tensors | {name: trained[name] for name in names if name in trained}


def list_layers(tensors: Tensors) -> list[str]:
    """Each layer that has statistics, by the name of its variance."""
    ends = tuple(_MEANS)
    variances = [name for name in tensors if name.endswith(ends) and last(name) in _MEANS]
    return [name for name in variances if _list_statistics(name)[1] in tensors]


def _list_statistics(variance: str) -> tuple[str, str, str]:
    layer = parent(variance)
    return variance, join(layer, _MEANS[last(variance)]), join(layer, _COUNTER)


def _list_stale(average: Average, tensors: Tensors, layers: list[str]) -> list[str]:
    if not _may_be_stale(average, tensors, layers):
        return []
    if not (trained := average.names.trained):
        _require_updated(average, tensors, layers)
    return [k for k in layers if _is_initial(tensors, k) and not _is_initial(trained, k)]


def _may_be_stale(average: Average, tensors: Tensors, layers: list[str]) -> bool:
    if average.layout.is_ours or average.copies.derive:
        return False  # What these do not average is the trained model's already.
    looked_at = layers[:_REMOTE_LAYERS] if average.copies.model.index.is_remote else layers
    return any(_is_initial(tensors, variance) for variance in looked_at)


def _is_initial(tensors: Tensors, variance: str) -> bool:
    starts = zip(_list_statistics(variance), (1, 0), strict=False)
    return all(name in tensors and _is_all(tensors[name], start) for name, start in starts)


def _is_all(tensor: Tensor, value: float) -> bool:
    return bool((tensor.load() == value).all())


def _require_updated(average: Average, tensors: Tensors, layers: list[str]) -> None:
    """With no trained weights at hand, a scale that has moved shows that the model was trained."""
    if average.claim.ground is Ground.METADATA or not all(_is_initial(tensors, k) for k in layers):
        return
    scales = (tensors.get(join(parent(k), leaf)) for k in layers for leaf in ("weight", "scale"))
    if any(scale and scale.load().std() for scale in scales):
        raise CheckpointError(
            "its average's batch statistics are still 0 and 1, so they may be ones that were never "
            'updated, and it has no trained weights to take them from. Pass buffers="stored" '
            "(--buffers stored), and estimate them again on training data."
            f"{listing('layers', map(parent, layers))}"
        )
