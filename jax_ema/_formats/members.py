"""A folder as one checkpoint, with a key for each file and subfolder."""

import collections
import mimetypes
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from jax_ema._errors import CheckpointError, listing
from jax_ema._formats import shards
from jax_ema._formats.contents import NO_ORDER, Contents
from jax_ema._weights.tensors import Tensor, Unreadable

# The files of a model folder, as Hugging Face's libraries name them. Best first.
MODEL_FILES = [
    stem + suffix + index
    for suffix in (".safetensors", ".bin", ".msgpack")
    for stem in (
        *("model", "diffusion_pytorch_model", "pytorch_model"),
        *("flax_model", "diffusion_flax_model", "adapter_model"),
    )
    for index in ("", shards.INDEX_SUFFIX)
]
_SUFFIXES = r"(\.(pt|pth|th|ckpt|bin|pkl|pickle|tar|safetensors|msgpack|flax|npz))+(\.index\.json)?"
WEIGHT_FILE = re.compile(rf"([^.].*?){_SUFFIXES}", re.IGNORECASE)
_VARIANT = re.compile(r"\.(fp16|bf16|fp32|fp8)(?=[.-])|(?<=\.index)\.(fp16|bf16)")
_REGISTERED = re.compile(r"(?:pytorch_)?(model_\d)\.(?:safetensors|bin)")
# These are numbered by order or by rank. Any other number at the end of a name counts steps.
_NO_STEP = re.compile(r"(model|optimizer|scheduler|custom_checkpoint)_\d\d?|(random_|rng_)state.*")
_LAST_NUMBER = re.compile(r"(?<![\d.])\d+(?=\D*$)")
_STEP_FOLDER = re.compile(r"(?i)((checkpoint|ckpt|(global_)?step|epoch|iter)[-_=]?)?\d+")
_NO_WEIGHTS = re.compile(
    r"\..*|__pycache__|wandb|latest|[A-Z]+|events\.out\..*|.*\.(ya?ml|toml|log|lock|jsonl|jinja|md|model)"
)
_MOST_MEMBERS = 256


class NothingThere(CheckpointError):
    """The folder holds nothing that could be a checkpoint."""


def read(folder: Path, children: list[Path], open_path: Callable[[Path], Contents]) -> Contents:
    keys, unread, main = _choose(children)
    opened = {}
    for key, child in keys.items():
        try:
            opened[key] = open_path(child)
        except NothingThere:
            continue
        except CheckpointError as error:
            is_weights = bool(WEIGHT_FILE.fullmatch(child.name))
            if key == main or (is_weights and len(keys) == 1):
                raise
            unread |= {child.name: f"{UNREADABLE}: {error}"} if is_weights or child.is_dir() else {}
    holding = [key for key, member in opened.items() if _has_tensors(member.root)]
    if len(holding) == 1 and not (unread and keys[holding[0]].is_dir() and main != holding[0]):
        return opened[holding[0]].but(unread=opened[holding[0]].unread | unread)
    if not holding:
        names = [f"{k}: {why}" for k, why in unread.items()] or [child.name for child in children]
        raise (CheckpointError if unread else NothingThere)(
            f"{folder} is not one checkpoint. Pass the file or subfolder that you want."
            + listing("it holds", names[:50])
        )
    for key, member in opened.items():
        unread |= {f"{keys[key].name}/{name}": why for name, why in member.unread.items()}
    lost = (k for k, member in opened.items() if member.unordered or member.note)
    is_jax = all(opened[key].framework == "jax" for key in holding)
    return Contents(
        {key: member.root for key, member in opened.items()},
        folder,
        "folder",
        "jax" if is_jax else None,
        NO_ORDER if is_jax else frozenset(lost),
        members=opened,
        main=main,
        unread=unread,
        doubts=tuple(doubt for member in opened.values() for doubt in member.doubts),
    )


UNREADABLE = "it cannot be read"


def _choose(children: list[Path]) -> tuple[dict[str, Path], dict[str, str], str | None]:
    """What to open under which key, what to leave shut and why, and the model's key."""
    names = {child.name for child in children}
    model = next((name for name in MODEL_FILES if name in names), None)
    stems, unread, spare = {}, {}, find_spare_formats(names)
    for child in children:
        weights, shard = WEIGHT_FILE.fullmatch(child.name), shards.NUMBERED.fullmatch(child.name)
        if shard and shard[1] + shard[3] + shards.INDEX_SUFFIX in names:
            continue
        if child.name in spare:
            unread[child.name] = f"by its name, it is {model} in another format"
        elif weights:
            registered = _REGISTERED.fullmatch(child.name)
            stems[child] = "model" if child.name == model else (registered or weights)[1]
        elif not _NO_WEIGHTS.fullmatch(child.name) and not _is_document(child):
            stems[child] = child.name
    series = collections.Counter(_series(child, stem) for child, stem in stems.items())
    has_files = any(WEIGHT_FILE.fullmatch(child.name) for child in stems)
    keys: dict[str, Path] = {}
    for child, stem in stems.items():
        is_step = bool(_series(child, stem)) and series[_series(child, stem)] > 1
        if is_step or (has_files and _STEP_FOLDER.fullmatch(child.name) and child.is_dir()):
            unread[child.name] = "it is one of a series; pass it by itself"
        elif len(keys) == _MOST_MEMBERS:
            unread[child.name] = f"only {_MOST_MEMBERS} of a folder's entries are opened"
        else:
            key = stem.replace(".", "_")
            is_taken = key in keys or (key == "model" and model not in (None, child.name))
            keys[child.name.replace(".", "_") + "_" * (child.name == key) if is_taken else key] = (
                child
            )
    return keys, unread, "model" if model else None


def find_spare_formats(names: Collection[str]) -> set[str]:
    """The files that hold a model folder's model again, in another format or precision."""

    def whole(name: str) -> str:
        shard = shards.NUMBERED.fullmatch(name)
        return shard[1] + shard[3] + shards.INDEX_SUFFIX if shard else name

    model = next((name for name in MODEL_FILES if name in names), None)
    known = (name for name in names if _VARIANT.sub("", whole(name)) in MODEL_FILES)
    adapter = "adapter" in (model or "")
    return {n for n in known if model and whole(n) != model and ("adapter" in n) == adapter}


def _is_document(child: Path) -> bool:
    kind = mimetypes.guess_type(child.name)[0] or ""
    return kind.startswith(("text", "image", "audio", "video")) or kind.endswith(("json", "pdf"))


def _series(child: Path, stem: str) -> str | None:
    """What the steps of one run have in common."""
    is_component = child.is_dir() and not _STEP_FOLDER.fullmatch(stem) and stem[-2:-1] == "_"
    if _NO_STEP.fullmatch(stem) or not _LAST_NUMBER.search(stem) or is_component:
        return None
    return re.sub(r"\d+", "#", stem) if "=" in stem else _LAST_NUMBER.sub("#", stem)


def _has_tensors(node: Any) -> bool:
    if isinstance(node, dict | list):
        return any(map(_has_tensors, node.values() if isinstance(node, dict) else node))
    return isinstance(node, Tensor | Unreadable)
