"""A folder as one checkpoint, with a key for each file and subfolder."""

import dataclasses
import mimetypes
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights.tensors import Opaque, Tensor, Unreadable
from jax_ema._files.formats import file_names, shards
from jax_ema._files.formats.contents import NO_ORDER, Contents
from jax_ema._files.formats.file_names import WEIGHT_FILE
from jax_ema._files.storage import addresses

# The files of a model folder, as Hugging Face's libraries name them. Best first.
_MODEL_FILES = [
    stem + suffix + index
    for suffix in (".safetensors", ".bin", ".msgpack")
    for stem in (
        *("model", "diffusion_pytorch_model", "pytorch_model"),
        *("flax_model", "diffusion_flax_model", "adapter_model"),
    )
    for index in ("", shards.INDEX_SUFFIX)
]
_VARIANTS = ("fp32", "bf16", "fp16", "fp8")  # Widest first.
_VARIANT = re.compile(rf"\.({'|'.join(_VARIANTS)})(?=[.-])")
_REGISTERED = re.compile(r"(?:pytorch_)?(model_\d)\.(?:safetensors|bin)")
_NO_WEIGHTS = re.compile(
    r"\..*|__pycache__|wandb|latest|[A-Z]+|events\.out\..*|.*\.(ya?ml|toml|log|lock|jsonl|jinja|md|model)"
)
_MOST_MEMBERS = 256
IN_SERIES = "it is one of a series; pass it by itself"
UNREADABLE = "it cannot be read"
EMPTY = "it has a model's configuration and no weights, so its save or download is incomplete"


class NothingThere(CheckpointError):
    """The folder holds nothing that could be a checkpoint."""


@dataclasses.dataclass
class _Listing:
    """What to open under which key, what stays shut and why, and the model's key."""

    paths: dict[str, Path] = dataclasses.field(default_factory=dict)
    unread: dict[str, str] = dataclasses.field(default_factory=dict)
    main: str | None = None


def read(folder: Path, children: list[Path], open_path: Callable[[Path], Contents]) -> Contents:
    found = _list(children)
    members = _open_members(found, open_path)
    holding = [key for key, member in members.items() if _has_data(member.root)]
    if not holding:
        raise _explain_emptiness(folder, children, found.unread)
    if len(holding) == 1 and _may_stand_for_folder(holding[0], found):
        only = members[holding[0]]
        return dataclasses.replace(only, unread=only.unread | found.unread)
    return _join(folder, members, found, is_jax=all(members[k].framework == "jax" for k in holding))


def _open_members(found: _Listing, open_path: Callable[[Path], Contents]) -> dict[str, Contents]:
    """Adds to `unread` what should hold weights and cannot be opened."""
    members = {}
    for key, child in found.paths.items():
        is_weight_file = bool(WEIGHT_FILE.fullmatch(child.name))
        try:
            members[key] = open_path(child)
        except NothingThere:
            if addresses.is_file(child / "config.json"):
                found.unread[child.name] = EMPTY
        except CheckpointError as error:
            if key == found.main or (is_weight_file and len(found.paths) == 1):
                raise
            if is_weight_file or child.is_dir() or child.suffix in (".h5", ".keras"):
                found.unread[child.name] = f"{UNREADABLE}: {error}"
    return members


def _may_stand_for_folder(key: str, found: _Listing) -> bool:
    """A subfolder beside unread ones keeps its name, which tells it from those."""
    others = [why for why in found.unread.values() if why != EMPTY]
    return not others or key == found.main or not found.paths[key].is_dir()


def _explain_emptiness(
    folder: Path, children: list[Path], unread: dict[str, str]
) -> CheckpointError:
    names = [f"{name}: {why}" for name, why in unread.items()] or [c.name for c in children]
    return (CheckpointError if unread else NothingThere)(
        f"{folder} is not one checkpoint. Pass the file or subfolder that you want."
        + listing("it holds", names)
    )


def _join(folder: Path, members: dict[str, Contents], found: _Listing, is_jax: bool) -> Contents:
    unread, warnings, unordered = dict(found.unread), list[str](), set()
    for key, member in members.items():
        unread |= {f"{found.paths[key].name}/{name}": why for name, why in member.unread.items()}
        warnings += member.warnings
        if member.unordered or member.metadata:
            unordered.add(key)
    return Contents(
        {key: member.root for key, member in members.items()},
        folder,
        "folder",
        "jax" if is_jax else None,
        NO_ORDER if is_jax else frozenset(unordered),
        members=members,
        main=found.main,
        unread=unread,
        warnings=tuple(warnings),
    )


def _list(children: list[Path]) -> _Listing:
    names = {child.name for child in children}
    model, spare = find_model_file(names), find_spare_formats(names)
    listed = shards.list_oddly_named(children)
    found, stems = _Listing(main="model" if model else None), {}
    for child in children:
        if shards.find_index(child.name, names) or child.name in listed:
            continue
        if child.name in spare:
            found.unread[child.name] = f"by its name, it is {model} in another format"
        elif stem := _find_stem(child, model):
            stems[child] = stem
    steps = file_names.list_other_steps(stems)
    for child, stem in stems.items():
        if child in steps:
            found.unread[child.name] = IN_SERIES
        elif len(found.paths) == _MOST_MEMBERS:
            found.unread[child.name] = f"only {_MOST_MEMBERS} of a folder's entries are opened"
        else:
            found.paths[_choose_key(child.name, stem, model, found.paths)] = child
    return found


def _find_stem(child: Path, model: str | None) -> str | None:
    """What a member is called, or None if it holds no weights."""
    if child.name == model:
        return "model"
    if match := _REGISTERED.fullmatch(child.name) or WEIGHT_FILE.fullmatch(child.name):
        return match[1]
    return None if _NO_WEIGHTS.fullmatch(child.name) or _is_document(child) else child.name


def _choose_key(name: str, stem: str, model: str | None, taken: Collection[str]) -> str:
    key = stem.replace(".", "_")
    if key not in taken and (key != "model" or model in (None, name)):
        return key
    return f"{name}_" if name == key else name.replace(".", "_")


def find_model_file(names: Collection[str]) -> str | None:
    """The file that `from_pretrained` would load, or else its widest variant."""
    ranks = {name: rank for name in names if (rank := _rank_model_file(name))}
    return min(ranks, key=ranks.__getitem__, default=None)


def _rank_model_file(name: str) -> tuple[int, int] | None:
    plain, variant = _VARIANT.sub("", name), _VARIANT.search(name)
    if plain not in _MODEL_FILES:
        return None
    return _VARIANTS.index(variant[1]) if variant else -1, _MODEL_FILES.index(plain)


def find_spare_formats(names: Collection[str]) -> set[str]:
    """The files that hold a model folder's model again, in another format or precision."""
    model, spare = find_model_file(names), set()
    for name in names:
        whole = shards.find_index(name, names) or shards.name_index(name) or name
        is_same_kind = ("adapter" in name) == ("adapter" in (model or ""))
        if model and whole != model and _rank_model_file(whole) and is_same_kind:
            spare.add(name)
    return spare


def _is_document(child: Path) -> bool:
    kind = mimetypes.guess_type(child.name)[0] or ""
    return kind.startswith(("text", "image", "audio", "video")) or kind.endswith(("json", "pdf"))


def _has_data(node: Any) -> bool:
    if isinstance(node, dict | list):
        return any(map(_has_data, node.values() if isinstance(node, dict) else node))
    return isinstance(node, Tensor | Unreadable) or (
        isinstance(node, Opaque) and node.may_be_weights
    )
