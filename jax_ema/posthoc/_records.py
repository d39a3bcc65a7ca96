"""What each Orbax snapshot says about itself. It is a stored format."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from jax_ema._base.errors import CheckpointError
from jax_ema._files.formats.orbax import folders
from jax_ema._files.storage.remote import Replaced
from jax_ema.posthoc._profiles import Break, Profile

VERSION = 1
_SAME_SHARE = 2e-3  # A long run's profile is this near to exact between its knots.
_MALFORMED = (TypeError, ValueError, LookupError, AttributeError, OverflowError)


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


@dataclasses.dataclass(frozen=True, slots=True)
class Snapshot:
    """What is kept in memory of a snapshot. Its profiles are large, so they are read when needed.

    Attributes:
        count: The state's count.
        order: Its serial and the time of its save. A run that overlooked a draft used that serial
            again.
        path: Where it was found.
        home: The same; or, if that is a draft, where it belongs.
    """

    count: int
    order: tuple[int, int]
    path: Path
    home: Path

    @classmethod
    def of(cls, path: Path, home: Path) -> "Snapshot":
        record, order = _read(path)
        return cls(record.count, order, path, home)

    def locate(self) -> Path:
        """Its writer may have moved a draft into place since it was found."""
        return self.path if self.path == self.home or self.path.exists() else self.home

    def read(self) -> Record:
        path = self.locate()
        record, order = _read(path) if path.exists() else (None, None)
        if record is None or order != self.order:
            raise Replaced(self.path)
        return record

    def read_profiles(self) -> tuple[Record, dict[str, Profile]]:
        record = self.read()
        try:
            profiles = {name: Profile.decode(text) for name, text in record.profiles.items()}
        except _MALFORMED as error:
            raise folders.damaged(self.path, error) from error
        if {profile.count for profile in profiles.values()} != {record.count}:
            raise folders.damaged(self.path, "its profiles do not end at its count")
        return record, profiles


def _read(path: Path) -> tuple[Record, tuple[int, int]]:
    whole = folders.read_step_metadata(path)
    stored = folders.find_our_metadata(whole).get("snapshot")
    if not isinstance(stored, dict):
        raise CheckpointError(
            f"{path} is not a post-hoc snapshot. Give posthoc.Snapshots a folder of its own, apart "
            "from the training checkpoints."
        )
    if stored.pop("version", None) != VERSION:
        raise CheckpointError(f"A later release of jax_ema wrote {path}. Upgrade to read it.")
    try:
        record = Record(**stored)
        unknown = {name: float(share) for name, share in record.unknown.items()}
        if not all(0 <= share <= 1 for share in unknown.values()):
            raise ValueError("its unknown shares are not between 0 and 1")
        numbers: dict[str, Any] = {"epsilon": float(record.epsilon), "count": int(record.count)}
        order = int(record.serial), int(whole.get("init_timestamp_nsecs") or 0)
        return dataclasses.replace(record, unknown=unknown, **numbers), order
    except _MALFORMED as error:
        raise folders.damaged(path, error) from error


def continues(earlier: Profile, later: Profile) -> bool:
    """Whether what the later average keeps of the steps up to the earlier one is that one."""
    kept = later.at(np.array(earlier.count))
    return bool(np.abs(later.at(earlier.steps) - kept * earlier.shares).max() <= _SAME_SHARE)


def find_unknown(
    name: str, profile: Profile, share: float, before: Profile | None
) -> dict[Break, float]:
    """An average's share from before its last break. `share` is what its own record says."""
    here = Break(name, profile.count)
    if before is None:
        return {here: share} if share else {}
    if not continues(before, profile):
        return {here: 1.0}
    kept = float(profile.at(np.array(before.count)))
    carried = {cause: kept * earlier for cause, earlier in before.unknown.items()}
    is_new = share > sum(carried.values()) * (1 + _SAME_SHARE) + 1e-6
    return {here: share} if is_new else carried
