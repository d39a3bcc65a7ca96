"""A PyTorch checkpoint as a source of weights."""

import math
from typing import Any

from jax_ema._errors import CheckpointError
from jax_ema._layouts.families import FAMILIES
from jax_ema._layouts.pairing import Pair
from jax_ema._layouts.reading import Checkpoint
from jax_ema._transfer.taken import Taken, summary
from jax_ema._weights import tensors


class PyTorchSource:
    def __init__(self, checkpoint: Checkpoint, buffers: Any = "stored") -> None:
        self._checkpoint, self._buffers = checkpoint, buffers

    def take(self, role: str | None, name: str | None) -> Taken:
        checkpoint = self._checkpoint
        pair = checkpoint._pair(name)
        copies = pair.copies
        role = role or ("ema" if copies.ema else "online" if copies.online else "unlabelled")
        if role == "ema":
            found = tensors.lazily(checkpoint.ema(name, buffers=self._buffers))
            return Taken(
                role, found, "PyTorch", copies.count, copies.settings, ordered=pair.is_ordered()
            )
        weights = checkpoint.online(name) if role == "online" else checkpoint.weights(name)
        return Taken(role, tensors.lazily(weights), "PyTorch")

    def has_trained(self, name: str | None) -> bool:
        return self._checkpoint._pair(name).copies.online is not None

    def report(self) -> dict[str, Any]:
        checkpoint = self._checkpoint
        copies: list[dict[str, Any]] = []
        warnings: list[str] = []
        for name, pair in checkpoint._pairs.items():
            try:
                if pair.copies.ema:
                    warnings += checkpoint._doubts(pair, pair.ema)
                else:
                    checkpoint.weights()
            except CheckpointError as error:
                warnings.append(str(error))
            copies += _summaries(name, pair)
        if not checkpoint.names and copies[0]["role"] == "unlabelled":
            warnings.append("the file does not say whether its weights are averaged or trained.")
        family = FAMILIES.get(checkpoint.layout)
        return {
            "container": checkpoint._tree.contents.container,
            "layout": checkpoint.layout,
            "names": list(checkpoint.names),
            "copies": copies,
            "preset": family and family.preset and f"jax_ema.presets.{family.preset}",
            "warnings": warnings,
        }


def _summaries(name: str, pair: Pair) -> list[dict[str, Any]]:
    found = []
    for role in ("ema", "online", "unlabelled"):
        if place := getattr(pair.copies, role):
            at = place.tree.show(place.location)
            more: dict[str, Any] = {"wrappers": sorted(pair.wrappers), "file": str(place.tree.path)}
            if role == "ema":
                settings = pair.copies.settings.items()
                more["count"] = pair.copies.count
                more["settings"] = {k: _finite(value) for k, value in settings}
            elif pair.copies.ema and place.tree is not pair.copies.ema.tree:
                at = f"{at} in {place.tree.path.name}"
            found.append(
                summary(
                    role, name if pair.copies.ema else None, at, place.tensors().values(), **more
                )
            )
    return found


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
