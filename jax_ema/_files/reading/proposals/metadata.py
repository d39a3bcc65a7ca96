"""Reads the metadata that `write` leaves in a checkpoint. The stored tensors outrank it."""

import dataclasses
from typing import Any

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import wrappers
from jax_ema._base.weights.tensors import Tensor, Tensors
from jax_ema._base.weights.weights import Framework, Role
from jax_ema._files.index.candidates import Candidate
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import join, with_dots
from jax_ema._files.layouts import table
from jax_ema._files.layouts.claims import Bookkeeping, Claim, Finding, Ground, Sole
from jax_ema._files.reading.pairing import partners
from jax_ema._files.reading.proposals import layout_claims
from jax_ema._files.storage import spans

VERSION = 1
# The stored words for a role and for a framework.
ROLES: dict[str, Role] = {"ema": "ema", "online": "online", "unlabelled": "weights"}
FRAMEWORKS: dict[str, Framework] = {"PyTorch": "pytorch", "Flax": "jax"}
_REASON = "The metadata that jax_ema left in the file says so."


def speaks_for_all(index: Index) -> bool:
    """Whether the index is all of a file or folder that has metadata."""
    is_whole = not index.base or index.base in index.whole.contents.members
    return is_whole and "weights" in index.contents.metadata


def list_findings(index: Index) -> list[Finding]:
    """What the checkpoint's metadata says, or that of the one file in a folder with an average."""
    if speaks_for_all(index):
        return _read(index)
    keys = [
        k for k, file in index.members.items() if file.contents.metadata.get("weights") == "ema"
    ]
    if index.contents.main in keys:
        keys = [index.contents.main]
    if len(keys) != 1:
        return []
    return [_add_trained_file(found, index, keys[0]) for found in _read(index.members[keys[0]])]


def _read(index: Index) -> list[Finding]:
    """Nothing, if the tensors are no longer where the metadata says."""
    stored = index.contents.metadata
    with spans.reading(index.path):
        if not index.is_jax and stored["version"] != VERSION:
            raise CheckpointError(
                f"A later release of jax_ema wrote {index.path}. Upgrade to read it."
            )
        layout, role = table.ORBAX if index.is_jax else stored["layout"], ROLES[stored["weights"]]
        count = None if stored["count"] is None else int(stored["count"])
        bookkeeping = Bookkeeping(count, dict(stored.get("settings", {})))
    if role != "ema":
        weights = Candidate.first_of(index, table.get(layout).sole_key or "")
        return [Sole(weights, role, layout, _REASON, bookkeeping)] if weights else []
    claims = layout_claims.find_in_file(index, layout)
    return [_add_bookkeeping(claim, bookkeeping) for claim in claims if isinstance(claim, Claim)]


def _add_bookkeeping(claim: Claim, stored: Bookkeeping) -> Claim:
    bookkeeping = Bookkeeping(stored.count, {**claim.bookkeeping.settings, **stored.settings})
    return dataclasses.replace(
        claim, bookkeeping=bookkeeping, ground=Ground.METADATA, reason=_REASON
    )


def _add_trained_file(found: Finding, folder: Index, key: str) -> Finding:
    if isinstance(found, Sole) or found.copies.trained:
        return found
    average = found.copies.average
    in_folder = Candidate(folder, join(key, average.location), average.without)
    search = Claim(dataclasses.replace(found.copies, average=in_folder), key)
    copies = dataclasses.replace(found.copies, trained=partners.pair([search]).copies.trained)
    return dataclasses.replace(found, copies=copies, name=key)


def read_names(index: Index, key: str) -> list[str] | None:
    """A list of names from the metadata."""
    with spans.reading(index.path):
        return wrappers.checked_names(index.contents.metadata.get(key))


def restore_ties(tensors: Tensors, index: Index) -> Tensors:
    """Ties the names that the metadata calls twins, if they still hold the same values."""
    replacements: dict[Any, Tensor] = {}
    with spans.reading(index.path):
        twins = index.contents.metadata.get("twins", {}).items()
        pairs = [
            (index.entries.get(with_dots(a)), index.entries.get(with_dots(b))) for a, b in twins
        ]
    if not pairs:
        return dict(tensors)
    wanted = set(tensors.values())
    for tensor, twin in pairs:
        if tensor in wanted and isinstance(twin, Tensor) and tensor.equals(twin):
            replacements[tensor] = twin
    return {name: replacements.get(tensor, tensor) for name, tensor in tensors.items()}
