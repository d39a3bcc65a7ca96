"""The checkpoints that one run has saved into a folder, oldest first."""

import collections
from collections.abc import Callable
from pathlib import Path

from jax_ema._base.errors import CheckpointError, warn
from jax_ema._base.weights import dtypes, progress
from jax_ema._base.weights.tensors import Shape
from jax_ema._files.formats import file_names, run_folders
from jax_ema._files.index import values
from jax_ema._files.reading.decision.decide import decide
from jax_ema._files.reading.proposals.evidence import Evidence
from jax_ema._files.reading.runs import kohya, series_steps
from jax_ema._files.reading.runs.series_steps import Series
from jax_ema._files.reading.views.checkpoint import Checkpoint
from jax_ema._files.storage import addresses
from jax_ema._files.storage.failures import Unavailable

_ONE_RUN = "Move one run's checkpoints into a folder of their own."
# How much of a run a checkpoint holds. The series that holds the most stands for the run.
_NOTHING, _WEIGHTS, _AVERAGE, _BOTH = range(4)


def open_series(
    address: addresses.Address,
    read: Callable[[Path], Checkpoint],
    step: int | None = None,
    last: int | None = None,
) -> Series:
    """Opens each checkpoint's index. It is empty if the folder has none.

    Files of an optimizer or of another model are passed over. One without a number, such as
    `last.ckpt`, counts if it stores a later step than the others. The series ends at `step`, and
    begins with the `last` few before that, of which none may be damaged.
    """
    opened, damaged = _open_all(run_folders.list_checkpoints(address), read)
    series = _find_series(kohya.keep_one_run(opened))
    kohya.warn_of_unused_final(opened, series)
    paths = list(series) if step is None or not series else series_steps.end_at(step, series)
    paths = paths[-last:] if last else paths
    patterns = set(map(file_names.find_pattern, series))
    for path in filter(lambda path: file_names.find_pattern(path) in patterns, damaged):
        if isinstance(damaged[path], Unavailable):
            raise damaged[path]
        if last and _lies_among(path, paths, is_open_ended=step is None):
            raise CheckpointError(
                f"{damaged[path]}\nIt is one of the last {last}. To merge the others, name each."
            )
        warn(f"{path} is left out of the run. {damaged[path]}")
    return share_warnings({path: series[path] for path in paths})


def _find_series(opened: Series) -> Series:
    numbered = {path: ckpt for path, ckpt in opened.items() if file_names.has_number(path)}
    series = _sort(_choose_fullest(numbered or opened))
    rest = {path: ckpt for path, ckpt in opened.items() if path not in numbered}
    return series | _find_later(series, rest) if numbered and series else series


def _lies_among(path: Path, paths: list[Path], is_open_ended: bool) -> bool:
    first, own, final = map(file_names.list_whole_numbers, (paths[0], path, paths[-1]))
    return first <= own and (is_open_ended or own <= final)


def share_warnings(series: Series) -> Series:
    """Makes the checkpoints give a warning that they have in common only once."""
    said: set[str] = set()
    for ckpt in series.values():
        ckpt._said = said
    return series


def narrow_to_params(ckpt: Checkpoint) -> Checkpoint:
    """In a JAX run that saves nothing but `params` and counters, the model is `params`.

    So its weights have the names that they would have beside an optimizer.
    """
    if not _saves_only_params(ckpt):
        return ckpt
    decision = ckpt._decision
    return Checkpoint(decide(Evidence(decision.index.within("params"), None), decision.stated))


def narrow_together(ckpts: list[Checkpoint]) -> list[Checkpoint]:
    """Narrows checkpoints that were named one by one, as those in a run's folder are narrowed.

    If one of them must keep `params.` in its names, as an export does, then all keep it.
    """
    if any(_has_params_prefix(ckpt) and not _saves_only_params(ckpt) for ckpt in ckpts):
        return ckpts
    return list(map(narrow_to_params, ckpts))


def has_average(ckpt: Checkpoint) -> bool:
    """Whether `weights()` would give an average."""
    return ckpt._decision.usual is None


def _saves_only_params(ckpt: Checkpoint) -> bool:
    """Whether `params` is a key of a training script's, and no part of the weights' own names."""
    decision = ckpt._decision
    is_export = bool(decision.index.contents.metadata)
    if not decision.index.is_jax or is_export or decision.averages:
        return False
    return not decision.first_model.full_location and _has_params_prefix(ckpt)


def _has_params_prefix(ckpt: Checkpoint) -> bool:
    tensors = ckpt._decision.first_model.tensors
    floats = [name for name, tensor in tensors.items() if dtypes.is_inexact(tensor.dtype)]
    return bool(floats) and all(name.startswith("params.") for name in floats)


def _open_all(
    paths: list[Path], read: Callable[[Path], Checkpoint]
) -> tuple[Series, dict[Path, CheckpointError]]:
    opened, damaged = {}, {}
    for path in progress.track(paths, "Opening checkpoints"):
        try:
            opened[path] = narrow_to_params(read(path))
        except CheckpointError as error:
            damaged[path] = error
    reasons = [error for error in damaged.values() if type(error) in (CheckpointError, Unavailable)]
    if reasons and not opened:
        raise reasons[0]
    return {path: ckpt for path, ckpt in opened.items() if _rank(ckpt)}, damaged


def _rank(ckpt: Checkpoint) -> int:
    decision = ckpt._decision
    if has_average(ckpt):
        is_paired = any(average.copies.trained for average in decision.averages.values())
        return _BOTH if is_paired else _AVERAGE
    return _NOTHING if decision.usual is None or decision.usual.refusal else _WEIGHTS


def _choose_fullest(opened: Series) -> Series:
    fullest = max(map(_rank, opened.values()), default=_NOTHING)
    patterns = {
        file_names.find_pattern(path) for path, ckpt in opened.items() if _rank(ckpt) == fullest
    }
    return {
        path: ckpt for path, ckpt in opened.items() if file_names.find_pattern(path) in patterns
    }


def _sort(chosen: Series) -> Series:
    """In the run's order, with one checkpoint for each place in it."""
    places = collections.defaultdict(list)
    for path, place in zip(chosen, series_steps.find_places(chosen), strict=True):
        places[place].append(path)
    paths = [_choose_one({p: chosen[p] for p in places[place]}) for place in sorted(places)]
    return {path: chosen[path] for path in paths}


def _choose_one(twins: Series) -> Path:
    """Two files may be halves of one checkpoint, as `model_7.pt` and `ema_7.pt` are."""
    first, *others = sorted(twins, key=lambda path: -_rank(twins[path]))
    for other in others:
        is_half = _rank(twins[other]) < _rank(twins[first])
        if not is_half and not _are_same(twins[first], twins[other]):
            raise CheckpointError(
                f"{first} and {other} have the same number and different weights. {_ONE_RUN}"
            )
    return first


def _are_same(a: Checkpoint, b: Checkpoint) -> bool:
    ours, theirs = (
        [ckpt._decision.first_model, *(x.copies.average for x in ckpt._decision.averages.values())]
        for ckpt in (a, b)
    )
    return len(ours) == len(theirs) and all(
        values.samples_agree(x.bare, y.bare) for x, y in zip(ours, theirs, strict=True)
    )


def _find_later(series: Series, unnumbered: Series) -> Series:
    last = next(reversed(series.values()))
    later = {
        ckpt.step: (path, ckpt)
        for path, ckpt in unnumbered.items()
        if last.step is not None and (ckpt.step or 0) > last.step
        if _rank(ckpt) == _rank(last) and _list_shapes(ckpt) == _list_shapes(last)
    }
    return dict(later[step] for step in sorted(later, key=lambda step: step or 0))


def _list_shapes(ckpt: Checkpoint) -> dict[str, Shape]:
    return {name: tensor.shape for name, tensor in ckpt._decision.first_model.bare.items()}
