"""The TensorStore inside an Orbax folder."""

import json
from pathlib import Path
from typing import Any

import tensorstore

from jax_ema._errors import CheckpointError
from jax_ema._storage import locations


def open_store(folder: Path) -> Any:
    base = _describe(folder)
    packed = (folder / "manifest.ocdbt").exists()
    context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 2**23}})
    spec = {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#index"} if packed else base
    return tensorstore.KvStore.open(spec, context=context).result()


def _describe(folder: Any) -> Any:
    scheme = locations.scheme(folder)
    if not scheme:
        return {"driver": "file", "path": f"{folder}/"}
    bucket, _, inside = folder.path.partition("/")
    place = {"bucket": bucket, "path": f"{inside}/"}
    if scheme in ("gs", "gcs"):
        return {"driver": "gcs"} | place
    if scheme == "s3":
        client = folder.fs.s3.meta
        is_amazon = client.endpoint_url.endswith(".amazonaws.com")
        own = {"endpoint": client.endpoint_url, "aws_region": client.region_name or "us-east-1"}
        return {"driver": "s3"} | place | ({} if is_amazon else own)
    raise CheckpointError(
        f"An Orbax folder cannot be read from {scheme}://. Copy {folder} to a disk."
    )


def is_whole(tree: Path) -> bool:
    """Whether every array of one tree is there. It reads them all."""
    try:
        index = json.loads((tree / "_METADATA").read_bytes())["tree_metadata"].values()
        store = open_store(tree)
        keys = store.list().result()
        stored = {key.decode().partition("/")[0] for key in keys}
        kinds = ((entry["key_metadata"], entry["value_metadata"]) for entry in index)
        arrays = (
            ks
            for ks, kind in kinds
            if not kind["skip_deserialize"] and kind["value_type"] != "string"
        )
        names = {".".join(str(key["key"]) for key in keys).partition("/")[0] for keys in arrays}
        return names <= stored and all(store.read(key).result().state == "value" for key in keys)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
