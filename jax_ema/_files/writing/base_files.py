"""The files that go with published weights: all that the model needs, and no old weights."""

import json
import re
from pathlib import Path

from jax_ema._base.errors import CheckpointError, listing, warn
from jax_ema._files.formats import file_names, folder_format
from jax_ema._files.storage import addresses, json_files
from jax_ema._files.storage.atomic_write import Files
from jax_ema._files.storage.copying import copy_file
from jax_ema._files.writing import model_config

# What a model needs beside its weights, out of all that a training folder may hold.
_COMPANIONS = re.compile(
    r"(generation_config|(pre)?processor_config|tokenizer.*|special_tokens_map|added_tokens|vocab"
    r"|merges|spiece|sentencepiece.*|normalizer|chat_template)\.(json|txt|model|jinja)"
)
_OTHER_WEIGHTS = re.compile(
    r".*\.(h5|keras|ot|onnx|onnx_data|gguf|ggml|tflite|mlmodel|nemo|pb|pte|engine|index\..*json)"
)
_RUNS_AND_EXPORTS = re.compile(r"checkpoint.*|runs|logs|onnx|openvino|coreml|metal|.*\.mlpackage")
_ORIGINAL = "original"  # The same model in its maker's own format.


def is_weight_file(name: str) -> bool:
    return bool(file_names.WEIGHT_FILE.fullmatch(name) or _OTHER_WEIGHTS.fullmatch(name))


def copy_companions(homes: list[Path], folder: Path) -> Files:
    """Out of a run's folders. A later one's file wins."""
    found = (file for home in homes for file in addresses.list_folder(home))
    return {
        folder / file.name: copy_file(file) for file in found if _COMPANIONS.fullmatch(file.name)
    }


def copy_without_weights(source: Path, folder: Path) -> Files:
    """One folder's own files."""
    found = (file for file in _list_visible(source) if not file.is_dir())
    return {folder / file.name: copy_file(file) for file in found if not is_weight_file(file.name)}


def copy_with_weights(source: Path, folder: Path) -> Files:
    """A model that stays as it is, in one of its formats."""
    found = [file for file in _list_visible(source) if not file.is_dir()]
    spare = folder_format.find_spare_formats([file.name for file in found])
    return {folder / file.name: copy_file(file) for file in found if file.name not in spare}


def copy_subfolders(source: Path, folder: Path) -> Files:
    """Their weights are copied only where they are known to be another model's."""
    plan: Files = {}
    for child in _list_visible(source):
        is_wanted = not _RUNS_AND_EXPORTS.fullmatch(child.name) and child.name != _ORIGINAL
        if not child.is_dir() or not is_wanted or child == folder:
            continue
        if _holds_another_model(child):
            plan |= copy_with_weights(child, folder / child.name)
        else:
            plan |= copy_without_weights(child, folder / child.name)
            _warn_of_weights_left_out(child)
    return plan


def _list_visible(folder: Path) -> list[Path]:
    return [child for child in addresses.list_folder(folder) if not child.name.startswith(".")]


def _holds_another_model(subfolder: Path) -> bool:
    if subfolder.name in _list_modules(subfolder.parent):
        return True
    own, outer = (_name_class(folder) for folder in (subfolder, subfolder.parent))
    return own is not None and own != outer


def _name_class(folder: Path) -> object:
    config = model_config.read(folder)
    return config.get("model_type") or config.get("_class_name")


def _list_modules(folder: Path) -> list[object]:
    """The subfolders that sentence-transformers loads after the model."""
    file = folder / "modules.json"
    if not addresses.is_file(file):
        return []
    try:
        return [module["path"] for module in json.loads(json_files.read_bytes(file))]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CheckpointError(
            f"{file} is not a list of modules with paths ({error!r}). Download the base again."
        ) from error


def _warn_of_weights_left_out(folder: Path) -> None:
    if names := [file.name for file in _list_visible(folder) if is_weight_file(file.name)]:
        warn(
            f"The weights in {folder} may be a copy of the base's, so they are not published. Copy "
            f"any that the model needs.{listing('left out', names)}"
        )
