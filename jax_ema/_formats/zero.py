"""Reads a DeepSpeed ZeRO folder: the model's state, and flat slices of the rest for each rank."""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jax_ema._errors import CheckpointError
from jax_ema._formats import pieces
from jax_ema._formats.contents import Contents
from jax_ema._formats.pieces import Run
from jax_ema._storage import limits
from jax_ema._storage.spans import reading
from jax_ema._weights.tensors import Tensor, Tensors

FILE = re.compile(
    r"(?:bf16_)?(?:zero_pp_rank_(?P<rank>\d+)_?)?mp_rank_(?P<part>\d+)_(?P<kind>model|optim)_states.pt"
)
_SPLIT_MODEL = re.compile(r"layer_\d+.*model_\d*.*states\.pt|expp_rank_.*")
_CONSOLIDATE = (
    "`python zero_to_fp32.py CHECKPOINT_FOLDER OUTPUT`, with the script that DeepSpeed saved, "
    "gives the trained weights but drops an average that is kept outside the model."
)


def is_rank_file(name: str) -> bool:
    """Whether the file is of no use without those of the other ranks."""
    return bool((match := FILE.fullmatch(name)) and match["rank"])


def read(folder: Path, open_file: Callable[[Path], Contents]) -> Contents:
    """The model's file, with whole tensors in `module` and in an `optimizer` that has names."""
    names = sorted(child.name for child in folder.iterdir())
    files = sorted(filter(None, map(FILE.fullmatch, names)), key=lambda m: int(m["rank"] or 0))
    if any(int(file["part"]) for file in files) or any(map(_SPLIT_MODEL.fullmatch, names)):
        raise CheckpointError(
            f"{folder} holds a model that DeepSpeed split by tensor, layer or expert, which only "
            "its own code can join. Save the whole model's state dict from the training script."
        )
    models, ranks = (
        [open_file(folder / file[0]).root for file in files if file["kind"] == kind]
        for kind in ("model", "optim")
    )
    if not models:
        raise CheckpointError(
            f"{folder} lacks the *_model_states.pt file that names DeepSpeed's slices. Copy that "
            "too; zero_to_fp32.py needs it as well."
        )
    root, is_sliced = dict(models[0]), any(f["rank"] and f["kind"] == "model" for f in files)
    fragments, unread = [model.get("frozen_param_fragments") for model in models], {}
    root.pop("frozen_param_fragments", None)
    with reading(folder):
        try:
            ranks = [rank["optimizer_state_dict"] for rank in ranks]
            master, root["optimizer"] = _join_ranks(root, ranks, is_sliced)
        except (limits.Malformed, LookupError, TypeError, AttributeError) as error:
            if is_sliced:
                raise CheckpointError(
                    f"Cannot join the ZeRO-3 slices in {folder}: {error}. Copy the files of every "
                    f"rank. {_CONSOLIDATE}"
                ) from error
            master, unread = {}, {"*_optim_states.pt": f"its slices do not join ({error})"}
        if is_sliced:
            root["module"] = _fill_module(root, master, fragments)
        elif any(root["module"].get(k, t).dtype != t.dtype for k, t in master.items()):
            root["float32_master"] = root["module"] | master
    return Contents(root, folder, "DeepSpeed ZeRO", "pytorch", unread=unread if ranks else {})


def _join_ranks(root: Any, ranks: list[Any], is_sliced: bool) -> tuple[Tensors, dict[str, Any]]:
    """The float32 weights, and the optimizer's state dict."""
    counts = ranks[0]["partition_count"]
    world = max(counts) if isinstance(counts, list) else counts
    limits.require(world == len(ranks), f"{world} ranks saved, and {len(ranks)} have a file")
    shapes = root["param_shapes"]
    shapes = [shapes] if isinstance(shapes, dict) else shapes
    paddings = ranks[0].get("param_alignment_paddings") or [[0] * len(group) for group in shapes]

    def join(index: int, flats: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Stage 3 gives each rank a share of each parameter; the others cut a whole group."""
        runs, start = [Run(flat, 0, flat.size) for flat in flats], 0
        for (name, shape), padding in zip(shapes[index].items(), paddings[index], strict=True):
            size = math.prod(shape)
            share = -(-size // world) if is_sliced else size
            rows = [[run] for run in runs] if is_sliced else [runs]
            own = [part for row in rows for part in pieces.cut(row, start, share)]
            yield (
                name,
                pieces.from_runs(name, flats[0].dtype, tuple(shape), pieces.cut(own, 0, size)),
            )
            start += share + padding

    key = "fp32_flat_groups" if is_sliced else "single_partition_of_fp32_groups"
    bases = [rank.get("base_optimizer_state") or rank.get("optimizer_state_dict") for rank in ranks]
    master: Tensors = {}
    state: dict[str, Any] = {}
    for index in range(len(shapes)):
        master |= join(index, [rank[key][index] for rank in ranks])
        slots = [b[index] if isinstance(b, list) else b["state"].get(str(index), {}) for b in bases]
        for field, value in slots[0].items():
            is_flat = isinstance(value, Tensor) and value.shape and field != "step"
            whole = dict(join(index, [slot[field] for slot in slots])) if is_flat else {}
            for name in shapes[index]:
                state.setdefault(name, {})[field] = whole.get(name, value)
    groups = (
        [{"params": range(len(shapes))}] if isinstance(bases[0], list) else bases[0]["param_groups"]
    )
    named = [g | {"params": [name for i in g["params"] for name in shapes[i]]} for g in groups]
    return master, {"state": state, "param_groups": named}


def _fill_module(root: Any, master: Tensors, fragments: list[Any]) -> dict[str, Any]:
    """Under stage 3, the module's own parameters are empty."""
    module, found = root["module"] or {}, dict(master)
    for name, shape in (root.get("frozen_param_shapes") or {}).items():
        runs = [Run(rank[name], 0, rank[name].size) for rank in fragments]
        runs = pieces.cut(runs, 0, math.prod(shape))
        found[name] = pieces.from_runs(name, fragments[0][name].dtype, tuple(shape), runs)
    shared = dict(root.get("shared_params") or {})
    found |= {name: found[twin] for name, twin in shared.items() if twin in found}
    tied = {module[name].identity: tensor for name, tensor in found.items() if name in module}
    for name, value in module.items():
        if name not in found and isinstance(value, Tensor) and value.shape == (0,):
            is_buffer = name in root["buffer_names"]
            limits.require(is_buffer or value.identity in tied, f"no rank has the data of {name!r}")
            found[name] = tied.get(value.identity, value)
    return {**module, **found}
