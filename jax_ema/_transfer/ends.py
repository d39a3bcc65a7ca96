"""Opens a source and writes a destination, importing JAX only if one of them is Orbax."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jax_ema import pytorch
from jax_ema._errors import CheckpointError
from jax_ema._formats import saving
from jax_ema._layouts import writing as _writing
from jax_ema._storage import folders
from jax_ema._transfer.pytorch_source import PyTorchSource
from jax_ema._transfer.taken import Taken
from jax_ema._weights import dtypes
from jax_ema._weights.tensors import Weights

if TYPE_CHECKING:
    from jax_ema._transfer.orbax_source import OrbaxSource


def open_source(
    path: Path,
    *,
    at: str | None = None,
    like: Path | None = None,
    ema_at: str | None = None,
    online_at: str | None = None,
    buffers: str = "stored",
) -> "PyTorchSource | OrbaxSource":
    layout = {role: place for role, place in {"ema": ema_at, "online": online_at}.items() if place}
    if not folders.is_orbax(path):
        names = None if like is None else _names_in(like)
        return PyTorchSource(pytorch.read(path, like=names, layout=layout or None, at=at), buffers)
    if layout or like or buffers != "stored":
        raise CheckpointError(
            f"{path} is an Orbax checkpoint, and --like, --ema-at, --online-at and --buffers are "
            "for PyTorch files. Choose a subtree with --at."
        )
    from jax_ema._core import paths
    from jax_ema._orbax.reading import Stored
    from jax_ema._transfer.orbax_source import OrbaxSource

    return OrbaxSource(Stored(path), paths.parse(at or ""))


def _names_in(path: Path) -> Any:
    if path.suffix.lower() != ".txt":
        return pytorch.read(path).weights()
    data = path.read_bytes()
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").split()


@dataclasses.dataclass
class Destination:
    """A file if the path has one of PyTorch's suffixes, and otherwise an Orbax folder."""

    path: Path
    force: bool
    dtype: str | None = None
    layout: str = "plain"

    @property
    def is_orbax(self) -> bool:
        return self.path.suffix.lower() not in _writing.SUFFIXES

    def require_free(self) -> None:
        empty_folder = self.path.is_dir() and not any(self.path.iterdir())
        if saving.existing(self.path) and not (self.force or empty_folder):
            raise CheckpointError(f"{self.path} exists. Pass --force to replace it.")

    def write(self, taken: Taken, trained: Taken | None = None) -> None:
        if not self.is_orbax:
            copies: dict[str, Any] = {
                "weights" if taken.role == "unlabelled" else taken.role: Weights(
                    taken.tensors, taken.ordered
                )
            }
            if trained:
                copies["online"] = Weights(trained.tensors)
            return pytorch.write(
                self.path,
                **copies,
                layout=self.layout,
                count=taken.count,
                dtype=self.dtype,
                settings=taken.settings,
            )
        from jax_ema._orbax import writing

        found = taken.tensors
        if self.dtype:
            found = _writing.cast_floats(found, dtypes.float_dtype(self.dtype))
        record = {"weights": taken.role, "count": taken.count, "framework": taken.framework}
        tree = taken.nest({name: tensor.load() for name, tensor in found.items()})
        writing.begin_save(self.path, tree, overwrite=self.force, record=record)()
