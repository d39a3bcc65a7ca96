"""Which snapshots in a folder are the present run's, and which are of an abandoned course."""

import re
from collections.abc import Iterable
from pathlib import Path

from jax_ema._files.formats.orbax import folders, steps
from jax_ema._files.storage import addresses, files, folder_swap
from jax_ema.posthoc._records import Snapshot

ABANDONED = "abandoned"
_DRAFT = re.compile(r"\.(?P<count>\d+)(\.[0-9a-f]{8})?\.incoming")
_SCRAP = re.compile(rf"\.\d+\.(lock|lease)|{_DRAFT.pattern}\.orbax-checkpoint-tmp.*")


def list_snapshots(folder: Path) -> list[Snapshot]:
    """Those in place, and the whole drafts that a writer had no time to move there."""
    addresses.forget(folder)
    found = [Snapshot.of(path, path) for path in steps.list_finished(folder).values()]
    for child in folder.iterdir() if folder.is_dir() else ():
        if (draft := _DRAFT.fullmatch(child.name)) and steps.is_whole(child):
            found.append(Snapshot.of(child, folder / draft["count"]))
    return found


def remove_scraps(folder: Path) -> None:
    """What a writer left if it died in mid-save. The caller holds the folder's lock."""
    for child in list(folder.iterdir()) if folder.is_dir() else ():
        if _SCRAP.fullmatch(child.name):
            (files.remove_folder if child.is_dir() else files.remove)(child)


def follow(snapshots: Iterable[Snapshot]) -> list[Snapshot]:
    """The present course, by count. A save abandons the older saves from its own count on."""
    newest_first = sorted(snapshots, key=lambda snapshot: snapshot.order, reverse=True)
    course: list[Snapshot] = []
    for snapshot in newest_first:
        if not course or snapshot.count < course[-1].count:
            course.append(snapshot)
    return course[::-1]


def set_aside(folder: Path, snapshots: Iterable[Snapshot], serial: int) -> None:
    """Moves snapshots to a subfolder that is named for the save that displaced them."""
    course = folder / ABANDONED / f"course-{serial}"
    for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.count, reverse=True):
        if not snapshot.path.exists():
            continue  # Any snapshot may be deleted.
        target = course / str(snapshot.count)
        while target.exists():
            target = target.with_name(f"{target.name}.again")
        if not addresses.is_remote(course):
            course.mkdir(parents=True, exist_ok=True)
        folder_swap.move(snapshot.path, target, folders.FINISHED_MARKS)


def list_counts_set_aside(folder: Path) -> set[int]:
    home = folder / ABANDONED
    courses = [course for course in home.iterdir() if course.is_dir()] if home.is_dir() else []
    return {int(one.name) for course in courses for one in course.iterdir() if one.name.isdecimal()}
