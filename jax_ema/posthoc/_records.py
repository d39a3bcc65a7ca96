"""What each Orbax snapshot says about itself. It is a stored format."""

import dataclasses
from pathlib import Path
from typing import Any

from jax_ema._errors import CheckpointError
from jax_ema._storage import folders
from jax_ema.posthoc._profiles import Profile

VERSION = 1


@dataclasses.dataclass(frozen=True)
class Record:
    """`serial` counts the saves into the folder, and `fingerprint` is a checksum of the weights."""

    count: int
    profiles: dict[str, dict[str, str]]
    epsilon: float
    fingerprint: int
    serial: int = dataclasses.field(compare=False)

    def encode(self) -> dict[str, Any]:
        return {"snapshot": {"version": VERSION, **dataclasses.asdict(self)}}


def read(path: Path) -> tuple[Record, dict[str, Profile]]:
    stored = folders.our_record(path).get("snapshot")
    if not isinstance(stored, dict):
        raise CheckpointError(
            f"{path} is not a post-hoc snapshot. Give posthoc.Snapshots a folder of its own, apart "
            "from the training checkpoints."
        )
    if stored.pop("version", None) != VERSION:
        raise CheckpointError(f"A later release of jax_ema wrote {path}. Upgrade to read it.")
    try:
        record = Record(**stored)
        profiles = {name: Profile.decode(text) for name, text in record.profiles.items()}
        if {profile.count for profile in profiles.values()} != {record.count}:
            raise ValueError("its profiles do not end at its count")
        return dataclasses.replace(
            record, epsilon=float(record.epsilon), serial=int(record.serial)
        ), profiles
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise folders.damaged(path, error) from error


def current(records: dict[int, Record]) -> list[int]:
    """The counts of the latest run: a save at one count abandons the older saves beyond it."""
    kept, newest = [], -1
    for count in sorted(records):
        if records[count].serial > newest:
            kept.append(count)
            newest = records[count].serial
    return kept
