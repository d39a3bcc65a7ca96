"""What the names in a folder say: which are weight files, and which number a run's checkpoints."""

import collections
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from jax_ema._files.storage.folder_swap import find_own_name

_SUFFIXES = r"(\.(pt|pth|th|ckpt|bin|pkl|pickle|tar|safetensors|msgpack|flax|npz))+"
WEIGHT_FILE = re.compile(rf"([^.].*?){_SUFFIXES}((\.\w+)?\.index(\.\w+)?\.json)?", re.IGNORECASE)
STEP_FOLDER = re.compile(r"(?i)((checkpoint|ckpt|(global_)?step|epoch|iter)[-_=]?)?\d+")
# Orbax and Flax take any prefix, and Flax took a float for a step.
ORBAX_STEP = re.compile(
    r"(?P<prefix>.*_|(?:checkpoint|ckpt|step)-?|)"
    r"(?P<number>-?[0-9]{1,18}(?:\.[0-9]+)?(?:e[-+][0-9]{1,2})?)"
)
# The snapshots of ema-pytorch's PostHocEMA, and of EDM2.
EMA_PYTORCH = re.compile(r"(?P<which>\d+)\.(?P<step>\d+)\.pt")
EDM2 = re.compile(r".*-(?P<step>\d+)-(?P<which>\d\.\d+)\.pkl")
_NAMED_STEP = re.compile(r"(?i)(?<![a-z])(?:steps?|iter(?:ation)?s?|it)[-_=]?(\d+)")
_NUMBER = re.compile(r"\d+(?:\.\d+(?:e-\d+)?)?")
_LAST_NUMBER = re.compile(r"(?<![\d.])\d+(?=\D*$)")
# These are numbered by order or by rank. Any other number at the end of a name counts steps.
_NO_STEP = re.compile(r"(model|optimizer|scheduler|custom_checkpoint)_\d\d?|(random_|rng_)state.*")
_UNFINISHED = re.compile(r"\..*|.*orbax-checkpoint-tmp.*|tmp-checkpoint-\d+")


def list_visible(names: Iterable[str]) -> list[str]:
    """Less hidden ones and drafts. A folder that was set aside counts under its own name."""
    return sorted(
        name for name in set(map(find_own_name, names)) if not _UNFINISHED.fullmatch(name)
    )


def has_number(path: Path) -> bool:
    return bool(_NUMBER.search(find_stem(path)))


def is_checkpoint_of_series(path: Path) -> bool:
    """Whether it is named as `checkpoint-500` or `epoch_3.pt` is."""
    is_file = WEIGHT_FILE.fullmatch(path.name) and has_number(path)
    return bool(is_file or STEP_FOLDER.fullmatch(path.name))


def find_pattern(path: Path) -> str:
    """The name without its numbers."""
    return _NUMBER.sub("#", path.name)


def list_whole_numbers(path: Path) -> tuple[int, ...]:
    return tuple(int(text) for text in _NUMBER.findall(find_stem(path)) if text.isdecimal())


def find_stem(path: Path) -> str:
    match = WEIGHT_FILE.fullmatch(path.name)
    return match[1] if match else path.name


def find_named_steps(paths: Sequence[Path]) -> list[int] | None:
    """Each name's number, if all call it a step, as `step_500.pt` does."""
    named = [_NAMED_STEP.search(path.name) for path in paths]
    return [int(match[1]) for match in named if match] if all(named) else None


def find_numbers(paths: Sequence[Path]) -> list[int] | None:
    """Each name's step, or else the one whole number in which the names differ."""
    if named := find_named_steps(paths):
        return named
    numbers = list(map(list_whole_numbers, paths))
    if len(set(map(len, numbers))) > 1:
        return None
    columns = [list(column) for column in zip(*numbers, strict=True)]
    varying = columns if len(columns) == 1 else [c for c in columns if len(set(c)) > 1]
    return varying[0] if len(varying) == 1 else None


def list_other_steps(stems: dict[Path, str]) -> set[Path]:
    """The members that are checkpoints of other steps."""
    series = {child: _name_series(child, stem) for child, stem in stems.items()}
    sizes = collections.Counter(filter(None, series.values()))
    steps = {child for child, name in series.items() if name and sizes[name] > 1}
    if any(WEIGHT_FILE.fullmatch(child.name) for child in stems):
        steps |= {c for c in stems if STEP_FOLDER.fullmatch(c.name) and c.is_dir()}
    return steps


def _name_series(child: Path, stem: str) -> str | None:
    """What the steps of one run have in common."""
    is_component = child.is_dir() and not STEP_FOLDER.fullmatch(stem) and stem[-2:-1] == "_"
    if _NO_STEP.fullmatch(stem) or not _LAST_NUMBER.search(stem) or is_component:
        return None
    return re.sub(r"\d+", "#", stem) if "=" in stem else _LAST_NUMBER.sub("#", stem)
