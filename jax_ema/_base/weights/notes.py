"""The notes in a safetensors header, which travel with the weights while they are true."""

import re
from collections.abc import Mapping, Sequence

Notes = Mapping[str, str]
ADAPTER = "lora_adapter_metadata"  # diffusers takes a LoRA's configuration from it.
FORMAT = "format"
_OTHER_AXES = ("flax", "tf", "mlx")  # The formats for which a loader moves the axes.

_HASH = re.compile(r"(hash|checksum|digest|sha-?\d+|md5|crc\d+|blake\d)(sum)?$", re.IGNORECASE)
# A hash of something else stays true. kohya's own file has `sshs_`, and its base has `ss_`.
_OF_ANOTHER = re.compile(
    r"^ss_|(\b|_)(base|parent|source|commit|git|dataset|config)(\b|_)", re.IGNORECASE
)
_TYPE = re.compile(r"(.*[._])?(dtype|save_precision)|precision", re.IGNORECASE)


def keep_lasting(header: Notes) -> Notes:
    """Less those about the very file: its hashes, its pieces, and a format with PyTorch's axes."""
    return {key: text for key, text in header.items() if not _is_about_file(key, text)}


def _is_about_file(key: str, text: str) -> bool:
    if key == FORMAT:
        return text not in _OTHER_AXES
    is_own_hash = bool(_HASH.search(key)) and not _OF_ANOTHER.search(key)
    return is_own_hash or key.startswith("DCP_")


def after_cast(notes: Notes) -> Notes:
    return {key: text for key, text in notes.items() if not _TYPE.fullmatch(key)}


def after_renaming(notes: Notes) -> Notes:
    """Less those that tell a loader how to take the old names and axes."""
    return {key: text for key, text in notes.items() if key not in (ADAPTER, FORMAT)}


def keep_shared(sources: Sequence[Notes]) -> Notes:
    first, *others = sources
    return {key: text for key, text in first.items() if all(o.get(key) == text for o in others)}
