"""Reads a DeepSpeed ZeRO folder: the model's state, and flat slices of the rest for each rank."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights.tensors import Shape, Tensor, Tensors
from jax_ema._files.formats import pieces
from jax_ema._files.formats.contents import Contents
from jax_ema._files.formats.pieces import FlatStretch
from jax_ema._files.storage import addresses, limits
from jax_ema._files.storage.spans import Span, reading

FILE = re.compile(
    r"(?:bf16_)?(?:zero_pp_rank_(?P<rank>\d+)_?)?mp_rank_(?P<part>\d+)_(?P<kind>model|optim)_states.pt"
)
_SPLIT_MODEL = re.compile(r"layer_\d+.*model_\d*.*states\.pt|expp_rank_.*")
MASTER = "float32_master"  # The key for the weights that a narrower model is rounded from.
_FORMAT = "DeepSpeed ZeRO"
_JOIN_ERRORS = (limits.Malformed, LookupError, TypeError, AttributeError, ValueError)
_CONSOLIDATE = (
    "`python zero_to_fp32.py CHECKPOINT_FOLDER OUTPUT`, with the script that DeepSpeed saved, "
    "gives the trained weights but drops an average that is kept outside the model."
)


def is_rank_file(name: str) -> bool:
    """Whether the file is of no use without those of the other ranks."""
    return bool((match := FILE.fullmatch(name)) and match["rank"])


def read_latest_tag(folder: Path, names: list[str]) -> str | None:
    """The subfolder that DeepSpeed's file `latest` names, if there is one."""
    if "latest" not in names or not addresses.is_file(folder / "latest"):
        return None
    tag = Span.of(folder / "latest").read_head(256).decode(errors="replace").strip()
    return tag if tag in names else None


def read(folder: Path, open_file: Callable[[Path], Contents]) -> Contents:
    """The model's file, with whole tensors in `module` and in an `optimizer` that has names."""
    files = _list_files(folder)
    models = [open_file(folder / file[0]).root for file in files if file["kind"] == "model"]
    ranks = [open_file(folder / file[0]).root for file in files if file["kind"] == "optim"]
    is_sliced = any(file["rank"] and file["kind"] == "model" for file in files)
    with reading(folder):
        return (_read_stage_3 if is_sliced else _read_stage_1_or_2)(folder, models, ranks)


def _list_files(folder: Path) -> list[re.Match[str]]:
    """In the order of their ranks."""
    names = sorted(child.name for child in folder.iterdir())
    files = sorted(filter(None, map(FILE.fullmatch, names)), key=lambda m: int(m["rank"] or 0))
    if any(int(file["part"]) for file in files) or any(map(_SPLIT_MODEL.fullmatch, names)):
        raise CheckpointError(
            f"{folder} holds a model that DeepSpeed split by tensor, layer or expert, which only "
            "its own code can join. Save the whole model's state dict from the training script."
        )
    if not any(file["kind"] == "model" for file in files):
        raise CheckpointError(
            f"{folder} lacks the *_model_states.pt file that names DeepSpeed's slices. Copy that "
            "too; zero_to_fp32.py needs it as well."
        )
    return files


def _read_stage_3(folder: Path, models: list[Any], ranks: list[Any]) -> Contents:
    root = _drop_fragments(models[0])
    try:
        _require_one_step([model.get("global_steps") for model in models])
        master, root["optimizer"] = _join_ranks(root, ranks, is_sliced=True)
    except _JOIN_ERRORS as error:
        raise CheckpointError(
            f"Cannot join the ZeRO-3 slices in {folder}: {error}. Copy the files of every rank, "
            f"from one save. {_CONSOLIDATE}"
        ) from error
    root["module"] = _fill_module(root, master, [m.get("frozen_param_fragments") for m in models])
    return Contents(root, folder, _FORMAT, "pytorch")


def _read_stage_1_or_2(folder: Path, models: list[Any], ranks: list[Any]) -> Contents:
    """The model's own file is whole, so it is of use even if the ranks' files are not."""
    root = _drop_fragments(models[0])
    if not ranks:
        return Contents(root, folder, _FORMAT, "pytorch")
    try:
        master, root["optimizer"] = _join_ranks(root, ranks, is_sliced=False)
    except _JOIN_ERRORS as error:
        why = f"its slices do not join ({error})"
        warnings = (
            (f"the optimizer's files are left out: {error}.",) if isinstance(error, _Mixed) else ()
        )
        return Contents(
            root, folder, _FORMAT, "pytorch", unread={"*_optim_states.pt": why}, warnings=warnings
        )
    if any(root["module"].get(name, t).dtype != t.dtype for name, t in master.items()):
        root[MASTER] = root["module"] | master
    return Contents(root, folder, _FORMAT, "pytorch")


def _drop_fragments(model: Any) -> dict[str, Any]:
    """A model's file, less that one rank's pieces of the frozen weights."""
    root = dict(model)
    root.pop("frozen_param_fragments", None)
    return root


class _Mixed(limits.Malformed):
    """The ranks' files are from different saves."""


def _require_one_step(steps: list[Any]) -> None:
    numbers = {step.load().item() if isinstance(step, Tensor) else step for step in steps} - {None}
    if len(numbers) > 1:
        raise _Mixed(f"the ranks' files are from different steps, {sorted(numbers)}")


@dataclasses.dataclass(frozen=True)
class _FlatGroup:
    """One group's parameters, which DeepSpeed lays end to end and divides among the ranks."""

    shapes: dict[str, Shape]
    paddings: list[int]
    is_sliced: bool

    def join(self, flats: list[Tensor]) -> Tensors:
        """Stage 3 gives each rank a share of each parameter; the others cut the whole group."""
        stretches, found = [FlatStretch(flat, 0, flat.size) for flat in flats], {}
        rows = [[stretch] for stretch in stretches] if self.is_sliced else [stretches]
        for name, start, share in self._lay_out(len(rows)):
            own = [part for row in rows for part in pieces.cut(row, start, share)]
            found[name] = self._make(name, own, flats[0])
        return found

    def join_whole_parameters(
        self, flats: list[Tensor], partitions: list[Tensor]
    ) -> Tensors | None:
        """Muon needs whole matrices, so a rank has all of each that its partition touches.

        None if the sizes say that these flats are not of that kind.
        """
        found, low = {}, 0
        for flat, partition in zip(flats, partitions, strict=True):
            at, high = 0, low + partition.size
            for name, start, size in self._lay_out(1):
                if start < high and start + size > low:
                    found[name] = [FlatStretch(flat, at, size)]
                    at += size
            if at != flat.size:
                return None
            low = high
        return {name: self._make(name, stretches, flats[0]) for name, stretches in found.items()}

    def _lay_out(self, shares: int) -> Iterator[tuple[str, int, int]]:
        """Each parameter's start in a row, and its length there."""
        start = 0
        for (name, shape), padding in zip(self.shapes.items(), self.paddings, strict=True):
            length = -(-math.prod(shape) // shares)
            yield name, start, length
            start += length + padding

    def _make(self, name: str, stretches: list[FlatStretch], like: Tensor) -> Tensor:
        shape = tuple(self.shapes[name])
        unpadded = pieces.cut(stretches, 0, math.prod(shape))
        return pieces.from_stretches(name, like.dtype, shape, unpadded)


def _join_ranks(root: Any, files: list[Any], is_sliced: bool) -> tuple[Tensors, dict[str, Any]]:
    """The float32 weights, and the optimizer's state dict."""
    ranks = [file["optimizer_state_dict"] for file in files]
    world = int(np.max(ranks[0]["partition_count"]))
    limits.require(world == len(ranks), f"{world} ranks saved, and {len(ranks)} have a file")
    groups = _list_groups(root["param_shapes"], ranks[0], is_sliced)
    bases = [rank.get("base_optimizer_state") or rank.get("optimizer_state_dict") for rank in ranks]
    key = "fp32_flat_groups" if is_sliced else "single_partition_of_fp32_groups"
    master: Tensors = {}
    state: dict[str, Any] = {}
    for number, group in enumerate(groups):
        partitions = [rank[key][number] for rank in ranks]
        master |= group.join(partitions)
        state |= _join_state(group, [_get_slot(base, number) for base in bases], partitions)
    return master, {"state": state, "param_groups": _name_groups(bases[0], groups)}


def _list_groups(shapes: Any, rank: Any, is_sliced: bool) -> list[_FlatGroup]:
    shapes = [shapes] if isinstance(shapes, dict) else shapes
    paddings = rank.get("param_alignment_paddings") or [[0] * len(own) for own in shapes]
    return [_FlatGroup(own, gaps, is_sliced) for own, gaps in zip(shapes, paddings, strict=True)]


def _get_slot(base: Any, number: int) -> Any:
    return base[number] if isinstance(base, list) else base["state"].get(str(number), {})


def _join_state(group: _FlatGroup, slots: list[Any], partitions: list[Tensor]) -> dict[str, Any]:
    """Each parameter's state, from each rank's state for the whole group."""
    _require_one_step([slot.get("step") for slot in slots])
    state: dict[str, Any] = collections.defaultdict(dict)
    for field, value in slots[0].items():
        joined = _join_field(group, field, slots, partitions) if _is_flat(field, value) else {}
        for name in group.shapes:
            state[name][field] = joined.get(name, value)
    return state


def _is_flat(field: str, value: Any) -> bool:
    return isinstance(value, Tensor) and bool(value.shape) and field != "step"


def _join_field(
    group: _FlatGroup, field: str, slots: list[Any], partitions: list[Tensor]
) -> Tensors:
    flats = [slot[field] for slot in slots]
    if field == "momentum_buffer" and not group.is_sliced:
        return group.join_whole_parameters(flats, partitions) or group.join(flats)
    return group.join(flats)


def _name_groups(base: Any, groups: list[_FlatGroup]) -> list[dict[str, Any]]:
    """The optimizer's groups, with each parameter's name in place of a flat group's number."""
    stored = [{"params": range(len(groups))}] if isinstance(base, list) else base["param_groups"]
    return [
        g | {"params": [name for i in g["params"] for name in groups[i].shapes]} for g in stored
    ]


def _fill_module(root: Any, master: Tensors, fragments: list[Any]) -> dict[str, Any]:
    """Under stage 3, the module's own parameters are empty."""
    module, found = root["module"] or {}, master | _join_frozen(root, fragments)
    shared = dict(root.get("shared_params") or {})
    found |= {name: found[twin] for name, twin in shared.items() if twin in found}
    return module | found | _fill_ties(module, found, root["buffer_names"])


def _join_frozen(root: Any, fragments: list[Any]) -> Tensors:
    found = {}
    for name, shape in (root.get("frozen_param_shapes") or {}).items():
        stretches = [FlatStretch(rank[name], 0, rank[name].size) for rank in fragments]
        stretches = pieces.cut(stretches, 0, math.prod(shape))
        found[name] = pieces.from_stretches(name, fragments[0][name].dtype, tuple(shape), stretches)
    return found


def _fill_ties(module: dict[str, Any], found: Tensors, buffers: list[str]) -> Tensors:
    """An empty parameter that no rank has must be another name of one that they have."""
    tied = {module[name].identity: tensor for name, tensor in found.items() if name in module}
    filled = {}
    for name, value in module.items():
        if name not in found and isinstance(value, Tensor) and value.shape == (0,):
            limits.require(
                name in buffers or value.identity in tied, f"no rank has the data of {name!r}"
            )
            filled[name] = tied.get(value.identity, value)
    return filled
