"""Keeps a folder of snapshots for one writer: holds its lock, and destroys nothing in it."""

import contextlib
import dataclasses
import weakref
from pathlib import Path

from jax_ema._base.errors import CheckpointError
from jax_ema._files.formats.orbax import swapping
from jax_ema._files.storage import locks
from jax_ema.posthoc import _courses
from jax_ema.posthoc._records import Record, Snapshot

_HOLDERS: weakref.WeakValueDictionary[Path, "Keeper"] = weakref.WeakValueDictionary()


class Keeper:
    """Of a distributed run's processes, only the first uses its methods.

    It holds the lock from `claim` until `release`, or until it is collected. A program may end a
    run with no more than `wait`, so an idle keeper gives way to a new one of its own process.

    Attributes:
        is_idle: No snapshot was begun since the last `wait`, and no `with` block is open.
        serial: That of the newest save that it knows of.
    """

    def __init__(self, folder: Path) -> None:
        self.is_idle, self.serial = True, 0
        self._folder = folder
        self._course: list[Snapshot] = []
        # After a restart or a failed save, later snapshots may be those of another course.
        self._own_up_to: int | None = None
        self._lock = contextlib.ExitStack()
        weakref.finalize(self, self._lock.close)

    def open(self) -> None:
        """Learns what the folder holds, and finishes what its last writer left undone."""
        if holder := _HOLDERS.get(self._folder):
            self.serial, self._course = holder.serial, list(holder._course)
        elif self._folder.is_dir():
            with locks.hold(self._folder, is_inside=True):
                self.serial = self._recover()

    def restart_from(self, count: int, fingerprint: int | None) -> None:
        there = self._read_at(count)
        is_other = there is not None and fingerprint not in (None, there.fingerprint)
        self._own_up_to = count - 1 if is_other else count

    def note_failure(self, count: int) -> None:
        """The run has reached this count, and nothing shows that it repeated what is there."""
        if any(one.count >= count for one in self._course):
            before = count if self._own_up_to is None else self._own_up_to
            self._own_up_to = min(before, count - 1)

    def claim(self) -> None:
        holder = _HOLDERS.get(self._folder)
        if holder is self:
            return
        if holder and not holder.is_idle:
            raise self._refuse("is still saving to")
        if holder:
            holder.release()
        self._lock.enter_context(locks.hold(self._folder, is_inside=True))
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._lock.close)
            if self._recover() > self.serial:
                raise self._refuse("has since saved to")
            on_error.pop_all()
        _HOLDERS[self._folder] = self

    def release(self) -> None:
        if _HOLDERS.get(self._folder) is self:
            del _HOLDERS[self._folder]
        self._lock.close()

    def read_last_before(self, count: int, name: str) -> Record | None:
        earlier = (one for one in reversed(self._course) if one.count < count and one.path.exists())
        return next(
            (record for record in map(Snapshot.read, earlier) if name in record.profiles), None
        )

    def is_repeat(self, record: Record) -> bool:
        """Whether the folder has this very snapshot, so that the later ones may hold too."""
        is_same = self._read_at(record.count) == record
        if is_same and self._own_up_to is not None:
            self._own_up_to = max(self._own_up_to, record.count)
        return is_same

    def begin(self, count: int) -> None:
        """Before a save. A reader could not tell these earlier snapshots from the run's own."""
        self.serial += 1
        if self._own_up_to is not None:
            self._set_aside([one for one in self._course if self._own_up_to < one.count < count])

    def make_room(self, count: int) -> None:
        """Once the new snapshot is whole."""
        self._set_aside([one for one in self._course if one.count >= count])
        self._own_up_to = None

    def add(self, count: int) -> None:
        """Once it is in place."""
        home = self._folder / str(count)
        if home.exists():
            self._course.append(Snapshot.of(home, home))

    def _read_at(self, count: int) -> Record | None:
        there = (one for one in self._course if one.count == count and one.path.exists())
        return next(map(Snapshot.read, there), None)

    def _set_aside(self, snapshots: list[Snapshot]) -> None:
        _courses.set_aside(self._folder, snapshots, self.serial)
        gone = set(snapshots)
        self._course = [one for one in self._course if one not in gone]

    def _recover(self) -> int:
        """Leaves in place the present course and nothing else. Returns its last serial."""
        _courses.remove_scraps(self._folder)
        found = _courses.list_snapshots(self._folder)
        course = _courses.follow(found)
        serial = course[-1].order[0] if course else 0
        _courses.set_aside(self._folder, set(found) - set(course), serial)
        for snapshot in course:
            if snapshot.path != snapshot.home:
                swapping.commit(snapshot.path, snapshot.home)
        self._course = [dataclasses.replace(one, path=one.home) for one in course]
        return serial

    def _refuse(self, doing: str) -> CheckpointError:
        return CheckpointError(
            f"Another Snapshots {doing} {self._folder}, so this one saved nothing. Give each run a "
            "folder of its own. To restart a run, end the old Snapshots, and then make a new one."
        )
