"""Reads the JSON that stands beside weights: shard indexes and configurations."""

import json
from pathlib import Path
from typing import Any

from jax_ema._files.storage import limits
from jax_ema._files.storage.spans import read_whole, reading


def read_object(path: Path) -> dict[str, Any]:
    with reading(path):
        return parse_object(read_bytes(path))


def read_bytes(path: Path) -> bytes:
    return read_whole(path, limits.JSON_BYTES, "bytes of JSON")


def parse_object(text: bytes | str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise limits.Malformed(f"its JSON is not valid ({error})") from error
    limits.require(isinstance(found, dict), "its JSON is not an object")
    return dict(found)
