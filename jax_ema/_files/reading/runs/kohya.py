"""The files of kohya's training scripts: `name-000001`, `name-step00000500`, and last `name`."""

import itertools
import re
from pathlib import Path

from jax_ema._base.errors import CheckpointError, listing, warn
from jax_ema._files.formats import file_names
from jax_ema._files.reading.views.checkpoint import Checkpoint
from jax_ema._files.saved_run import run_step

Files = dict[Path, Checkpoint]
_NUMBER = re.compile(r"-(\d{6}|step\d{8})$")


def keep_one_run(opened: Files) -> Files:
    """They save every run into one folder, and the steps of two runs must not be mixed."""
    names = {path: _name_run(path, ckpt) for path, ckpt in opened.items()}
    runs = sorted({name for path, name in names.items() if name and _has_number(path)})
    if len(runs) > 1:
        raise CheckpointError(
            f"{next(iter(opened)).parent} holds several runs. Move one's checkpoints into a folder "
            f"of their own.{listing('they are', runs)}"
        )
    return {path: ckpt for path, ckpt in opened.items() if not runs or names[path] in runs}


def list_steps(files: Files) -> list[int] | None:
    """Each one's step, if each notes one. Files saved by epoch and by step may share a step."""
    steps = {path: step for path, ckpt in files.items() if (step := _read_step(ckpt)) is not None}
    return list(steps.values()) if len(steps) == len(files) else None


def has_restarted(files: Files) -> bool:
    """Whether the steps begin again, as after `--resume`, while the numbers in the names go on."""
    paths = sorted(
        files, key=lambda p: (file_names.find_pattern(p), file_names.list_whole_numbers(p))
    )
    return any(
        (_read_step(files[a]) or 0) >= (_read_step(files[b]) or 0)
        for a, b in itertools.pairwise(paths)
        if file_names.find_pattern(a) == file_names.find_pattern(b)
    )


def warn_of_unused_final(opened: Files, series: Files) -> None:
    stems = {_remove_number(path) for path in series if _has_number(path)}
    last = next(reversed(series.values()), None)
    for path, ckpt in opened.items():
        is_final = path not in series and file_names.find_stem(path) in stems
        if is_final and last and (ckpt.step is None or ckpt.step != last.step):
            warn(
                f"{path} may be the run's final file, but it stores no later step than the others, "
                "so it is left out. To use it, number it as they are."
            )


def _name_run(path: Path, ckpt: Checkpoint) -> str | None:
    if _read_step(ckpt) is None:
        return None
    return ckpt._decision.index.contents.header.get("ss_output_name") or _remove_number(path)


def _read_step(ckpt: Checkpoint) -> int | None:
    return run_step.read_kohya_step(ckpt._decision.index)


def _has_number(path: Path) -> bool:
    return _remove_number(path) != file_names.find_stem(path)


def _remove_number(path: Path) -> str:
    return _NUMBER.sub("", file_names.find_stem(path))
