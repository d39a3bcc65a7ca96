"""What each Orbax snapshot says about itself. It is a stored format."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from jax_ema._errors import CheckpointError
from jax_ema._formats.orbax import folders
from jax_ema.posthoc._profiles import Break, Profile

VERSION = 1
_SAME_SHARE = 2e-3  # A long run's profile is this near to exact between its knots.


@dataclasses.dataclass(frozen=True)
class Record:
    """A snapshot's metadata.

    Attributes:
        serial: It counts the saves into the folder.
        fingerprint: A checksum of the weights.
        unknown: For an average that was set or had another decay, the share from before that.
    """

    count: int
    profiles: dict[str, dict[str, str]]
    epsilon: float
    fingerprint: int
    serial: int = dataclasses.field(compare=False)
    unknown: dict[str, float] = dataclasses.field(default_factory=dict)

    def encode(self) -> dict[str, Any]:
        return {"snapshot": {"version": VERSION, **dataclasses.asdict(self)}}


def read(path: Path) -> tuple[Record, dict[str, Profile]]:
    stored = folders.read_our_metadata(path).get("snapshot")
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
        unknown = {name: float(share) for name, share in record.unknown.items()}
        if not all(0 <= share <= 1 for share in unknown.values()):
            raise ValueError("its unknown shares are not between 0 and 1")
        numbers: dict[str, Any] = {"epsilon": float(record.epsilon), "serial": int(record.serial)}
        return dataclasses.replace(record, unknown=unknown, **numbers), profiles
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


def continues(earlier: Profile, later: Profile) -> bool:
    """Whether what the later average keeps of the steps up to the earlier one is that one."""
    kept = later.at(np.array(earlier.count))
    return bool(np.abs(later.at(earlier.steps) - kept * earlier.shares).max() <= _SAME_SHARE)


def mark_unknown(
    found: dict[int, tuple[Record, dict[str, Profile]]],
) -> dict[int, dict[str, Profile]]:
    """The snapshots' profiles, each with its share from before the last break in its average."""
    latest: dict[str, Profile] = {}
    marked: dict[int, dict[str, Profile]] = {}
    for number, (record, profiles) in found.items():
        for name, profile in profiles.items():
            unknown = _find_unknown(name, profile, record.unknown.get(name, 0), latest.get(name))
            latest[name] = dataclasses.replace(profile, unknown=unknown)
        marked[number] = {name: latest[name] for name in profiles}
    return marked


def _find_unknown(
    name: str, profile: Profile, share: float, before: Profile | None
) -> dict[Break, float]:
    here = Break(name, profile.count)
    if before is None:
        return {here: share} if share else {}
    if not continues(before, profile):
        return {here: 1.0}
    kept = float(profile.at(np.array(before.count)))
    carried = {cause: kept * earlier for cause, earlier in before.unknown.items()}
    is_new = share > sum(carried.values()) * (1 + _SAME_SHARE) + 1e-6
    return {here: share} if is_new else carried
