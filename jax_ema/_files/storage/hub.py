"""`hf://` locations: their commits, and the cache that huggingface_hub keeps."""

import glob
import re
import urllib.parse
from pathlib import Path
from typing import Any

from jax_ema._base.errors import CheckpointError
from jax_ema._files.storage import addresses

# The driver needs the network to divide a path. Only the Hub's own refs have bare slashes.
_OFFLINE_PATH = re.compile(
    r"((?P<type>dataset|space|model)s/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?(/(?P<inside>.*))?"
)
# What each pinned commit was called. The cache learns a name only from a download under it.
_REVISIONS: dict[tuple[str, str | None], str] = {}


def pin(path: Any) -> Path:
    """The path at the commit that its revision means now. Offline, it is the cache's folder."""
    if addresses.scheme(path) != "hf":
        return path
    import huggingface_hub

    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return _find_in_cache(path)
    found = path.fs.resolve_path(path.path)
    api = huggingface_hub.HfApi()
    commit = api.repo_info(found.repo_id, revision=found.revision, repo_type=found.repo_type).sha
    _REVISIONS[found.repo_id, commit] = found.revision
    kind = "" if found.repo_type == "model" else f"{found.repo_type}s/"
    return addresses.resolve(
        f"hf://{kind}{found.repo_id}@{commit}/{found.path_in_repo}".rstrip("/")
    )


def _find_in_cache(path: Any) -> Path:
    """The folder that huggingface_hub has for the repository, and the path inside it."""
    import huggingface_hub

    match = _OFFLINE_PATH.fullmatch(path.path)
    if match is None:
        raise CheckpointError(f"{path} names no repository. Write it as hf://owner/name.")
    try:
        root = huggingface_hub.snapshot_download(
            match["repository"],
            repo_type=match["type"],
            revision=match["revision"] and urllib.parse.unquote(match["revision"]),
            local_files_only=True,
            allow_patterns=[],  # The cache may have only the files that were read.
        )
    except FileNotFoundError:
        raise CheckpointError(
            f"{path} is not in the cache, and HF_HUB_OFFLINE is set. Read it once without that."
        ) from None
    return Path(root, match["inside"] or "")


def _address(path: Any) -> dict[str, Any]:
    found = path.fs.resolve_path(path.path)
    keys = ("repo_id", "revision", "repo_type")
    return {key: getattr(found, key) for key in keys} | {"filename": found.path_in_repo}


def find_cached(path: Path) -> str | None:
    if addresses.scheme(path) != "hf":
        return None
    import huggingface_hub

    found = huggingface_hub.try_to_load_from_cache(**_address(path))
    return found if isinstance(found, str) else None


def download(path: Path) -> str:
    """Brings a file or a folder into the cache, and gives its path there."""
    import huggingface_hub

    with addresses.reaching(path):
        address, is_folder = _address(path), path.is_dir()
        inside, commit = address.pop("filename"), address.pop("revision")

        def fetch(revision: str) -> str:
            if not is_folder:
                return str(
                    huggingface_hub.hf_hub_download(**address, filename=inside, revision=revision)
                )
            files = f"{glob.escape(inside)}/*".lstrip("/")
            root = huggingface_hub.snapshot_download(
                **address, revision=revision, allow_patterns=files
            )
            return f"{root}/{inside}"

        found = fetch(_REVISIONS.get((address["repo_id"], commit), commit))
        return found if commit in Path(found).parts else fetch(commit)  # The name has moved on.
