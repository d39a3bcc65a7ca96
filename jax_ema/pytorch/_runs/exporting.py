"""`export_run`: a run that went on in JAX, handed back to its PyTorch script."""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from flax import nnx

from jax_ema._base import keywords
from jax_ema._base.errors import CheckpointError, listing
from jax_ema._base.weights import folds, ties
from jax_ema._base.weights.tensors import Tensors
from jax_ema._core import decay, readers, taking
from jax_ema._core import state as states
from jax_ema._files.formats.torch import dcp
from jax_ema._files.index.index import Index
from jax_ema._files.index.locations import is_within_any, last, parent, parse
from jax_ema._files.optimizers import optimizer_states
from jax_ema._files.optimizers.optimizer_states import Group, Optimizer
from jax_ema._files.reading.reading import read
from jax_ema._files.reading.result import Average
from jax_ema._files.reading.views.checkpoint import Checkpoint
from jax_ema._trees import paths, placement
from jax_ema._trees.paths import Path
from jax_ema.pytorch._converting.rules import Rule
from jax_ema.pytorch._runs import (
    companions,
    file_editing,
    lightning_loops,
    moments,
    optax_counters,
    schedulers,
    step_counters,
    torch_run,
    tx_check,
    tx_probe,
)
from jax_ema.pytorch._runs.average_counts import Counting
from jax_ema.pytorch._runs.file_editing import PASS_LIKE, Replacement
from jax_ema.pytorch._runs.moments import Crossing
from jax_ema.pytorch._runs.run_files import RunFiles
from jax_ema.pytorch._runs.scheduler_advance import SchedulerAdvance
from jax_ema.pytorch._runs.step_counters import Advance, Numbers, Progress
from jax_ema.pytorch._runs.torch_run import Parameter, TorchRun


@dataclasses.dataclass(frozen=True)
class _JaxRun:
    """Optax's side. `keys` has, for each trained leaf of the model, its key in `params`."""

    state: Any
    tx: Any
    params: Any
    keys: Mapping[Path, Path]
    step: int

    @classmethod
    def of(cls, model: Any, optimizer: Any, tx: Any, step: int | None) -> "_JaxRun":
        holder = optimizer if isinstance(optimizer, nnx.Optimizer) else None
        state, tx = (optimizer, tx) if holder is None else (holder.opt_state, tx or holder.tx)
        root, params = torch_run.find_parameters(model, getattr(holder, "wrt", None))
        step = _count_steps(state, holder) if step is None else decay.whole("step", step, 0)
        return cls(state, tx, params, torch_run.map_keys(root, params), step)


class _Exported(NamedTuple):
    """One of the file's averages, its model's prefix, and Optax's leaves and link for it."""

    average: Average
    prefix: str
    leaves: dict[Path, Any]
    link: Mapping[str, Any]


class _Hints(NamedTuple):
    """What the caller says of the file. `counters` are by their locations."""

    optimizer_at: str | Sequence[str] | None
    param_names: list[str] | None
    counters: Numbers
    steps_per_epoch: int | None


class _Edit(NamedTuple):
    """A file with its new values, the entries that stay, and what could not be moved on."""

    files: RunFiles
    carried: list[str]
    stuck: dict[str, str]


@placement.transfers
def export_run(
    path: str | os.PathLike[str],
    model: Any,
    optimizer: Any,
    *,
    like: Checkpoint | str | os.PathLike[str],
    rules: Iterable[Rule] = (),
    param_names: Iterable[Any] | None = None,
    name: str | None = None,
    optimizer_at: str | Sequence[str] | None = None,
    tx: Any = None,
    step: int | None = None,
    counters: Mapping[str, float] | None = None,
    overwrite: bool = False,
    keep: str | Iterable[str] = (),
    steps_per_epoch: int | None = None,
) -> list[str]:
    """The inverse of `resume`: writes a checkpoint that the unchanged PyTorch script loads.

    It is a copy of `like` with new weights, average, optimizer state, counters and learning rate.
    An average, an epoch or a scheduler that cannot be moved on is refused. A failure leaves
    what was at `path`.

    Args:
        path: The file or folder to write. A file may be a URL.
        model: The NNX or Equinox model, or Linen's variables.
        optimizer: The `nnx.Optimizer`, or the Optax state.
        like: What the script wrote after at least one step: a `torch.save` file, or a folder such
            as accelerate's, the transformers `Trainer`'s or `torch.distributed.checkpoint`'s. For
            NeMo's pair, it is the file without `-EMA`, and both are written.
        rules: As in `resume`.
        param_names: As in `resume`.
        name: As in `resume`.
        optimizer_at: As `optimizer` in `resume`.
        tx: Gives the rate under a `LambdaLR`, whose function no file holds. NNX knows its own.
        step: The steps taken so far, if the state does not count them.
        counters: Further numbers to set, by their locations, such as `{"epoch": 12}`. A scheduler
            that counts epochs follows the new epoch.
        overwrite: Whether to replace what is at `path`, which may then be `like` itself.
        keep: The locations of averages, counters and schedulers that may stay behind.
        steps_per_epoch: Lightning's optimizer steps in an epoch, where `like` does not show them.

    Returns:
        The entries that were carried over unchanged, and not understood.

    Raises:
        CheckpointError: The run does not fit `like`, something in it would stay behind, or `path`
            exists or cannot be replaced safely.
    """
    ckpt = like if isinstance(like, Checkpoint) else read(like)
    ours, names = _JaxRun.of(model, optimizer, tx, step), torch_run.flatten_names(param_names)
    ckpt = ckpt._without_siblings()
    run = TorchRun.of(
        ckpt._with_idle() if states.find(ours.state) else ckpt, name, model, rules, is_export=True
    )
    given = dict(zip(map(parse, counters or {}), (counters or {}).values(), strict=True))
    if steps_per_epoch is not None:
        steps_per_epoch = decay.whole("steps_per_epoch", steps_per_epoch, 1)
    hints = _Hints(optimizer_at, names, given, steps_per_epoch)
    edits = [
        _edit_file(dataclasses.replace(run, index=index), ours, hints) for index in _list_files(run)
    ]
    stuck = {location: why for edit in edits for location, why in edit.stuck.items()}
    _require_moved_on(stuck, list(map(parse, [keep] if isinstance(keep, str) else keep)))
    edits[0].files.write(path, [edit.files for edit in edits[1:]], overwrite)
    run.issue_warnings()
    return list(dict.fromkeys(entry for edit in edits for entry in edit.carried))


def _require_moved_on(stuck: Mapping[str, str], kept: list[str]) -> None:
    if left := [location for location in stuck if not is_within_any(location, kept)]:
        raise CheckpointError(
            "These would stay as they are in like, beside the new weights. Settle each as its line "
            f"says or, if that does no harm, pass keep={[*kept, *left]}."
            + listing("left behind", (f"{location}: {stuck[location]}" for location in left))
        )


def _edit_file(run: TorchRun, ours: _JaxRun, hints: _Hints) -> _Edit:
    """Gives new values to whatever `run.index` holds."""
    files = _open_files(run)
    found = _choose_optimizers(run, hints.optimizer_at)
    parameters = run.place_parameters(found, ours.keys, hints.param_names)
    crossings = moments.pair_up(run, parameters, ours.state, ours.keys, PASS_LIKE)
    probe = tx_probe.Probe(ours.tx, ours.params, ours.keys, crossings, ours.step)
    tx_check.require_kind(probe, crossings, PASS_LIKE)
    run.warnings.extend(tx_check.list_warnings(crossings))

    progress = Progress.of(run, found, ours.state, ours.step)
    advance = _advance_counters(progress, found, crossings, probe, hints)
    numbers, stuck = advance.numbers, advance.stuck
    if progress.then != progress.now:
        stuck |= _list_stale_averages(run, ours)
    rates = {parent(key): value for key, value in numbers.items() if last(key) == "lr"}
    tensors = list(moments.export_moments(run, crossings, ours.state, rates))
    known = [*(o.location for o in found), *schedulers.locate(run.index)]
    if run.ckpt._decision.get_model(run.name).index.whole is run.index.whole:
        tensors += _export_weights(run)
    for exported in _list_averages(run, ours):
        average = exported.average
        if average.copies.average.index.whole is run.index.whole:
            tensors += _export_average(run, exported, parameters)
            counting = Counting.of(average, exported.link, progress.then)
            numbers |= counting.advance(states.scalar(exported.link["count"]), progress.taken)
            known.append(average.copies.average.location)

    changed = file_editing.edit(files, run.index.whole, tensors, numbers, hints.counters)
    # The Trainer's scheduler counts updates, so it shows where JAX took over from any optimizer.
    then = run.find_scheduler_calls() if progress.then is None else progress.then
    files.advance_trainer(then, progress.now)
    carried = [*file_editing.list_unchanged(run.index.whole, changed, known), *files.list_copied()]
    return _Edit(files, carried, stuck)


def _list_files(run: TorchRun) -> list[Index]:
    """The checkpoint, and the file beside it that has its average, as NeMo saves."""
    twin = run.average.copies.average.index.whole if run.average else run.index.whole
    if twin is run.index.whole:
        return [run.index]
    is_pair = run.index.path.stem in twin.path.stem and optimizer_states.locate(twin)
    if not is_pair or run.index.whole.contents.members:
        raise _refuse_files(run)
    if run.ckpt.path != run.index.path:
        raise CheckpointError(
            f"like= is the average's file of a pair. Pass {run.index.path}; both are then written."
        )
    return [run.index, twin]


def _open_files(run: TorchRun) -> RunFiles:
    contents = run.index.whole.contents
    is_whole = contents.format in ("torch.save", "pickle", dcp.FORMAT)
    if not (is_whole or contents.members) or run.ckpt._decision.index.base:
        raise _refuse_files(run)
    files = RunFiles(run.index.whole)
    if not any(map(files.has, run.ckpt._decision.get_model(run.name).full_names)):
        raise _refuse_files(run)
    return files


def _refuse_files(run: TorchRun) -> CheckpointError:
    return CheckpointError(
        "export_run needs one whole file from torch.save as like=, NeMo's pair of them, or a "
        f"folder of such files and safetensors, and {run.index.whole.path} is not that. Save the "
        "model, the average and the optimizer so, or export the weights with from_flax and write."
    )


def _choose_optimizers(run: TorchRun, wanted: str | Sequence[str] | None) -> list[Optimizer]:
    remedy = "Pass optimizer_at= its location." if optimizer_states.locate(run.index) else PASS_LIKE
    found = optimizer_states.choose(
        run.index, wanted or run.bookkeeping.optimizer, run.weights, remedy
    )
    if not any(o.slots and (any(o.slots) or o.groups[0].kind) for o in found):
        raise CheckpointError(f"The optimizer in {run.ckpt.path} has no state yet. {PASS_LIKE}")
    return found


def _count_steps(state: Any, holder: Any) -> int:
    """The moments' counters lag if they were started anew. An accumulating holder's leads."""
    leaves, counters = paths.named(state), optax_counters.locate(state)
    counts = [int(leaves[path]) for path in counters]
    if holder is not None and all(counters.values()):
        counts.append(int(holder.step[...]))
    if counts:
        return max(counts)
    if ours := states.find(state):
        return int(max(states.scalar(fields["count"]) for fields in ours.values()))
    raise CheckpointError("The Optax state does not count its steps. Pass step=.")


def _advance_counters(
    progress: Progress,
    found: list[Optimizer],
    crossings: list[Crossing],
    probe: tx_probe.Probe,
    hints: _Hints,
) -> Advance:
    """The new steps, epochs and learning rates."""

    def measure_rate(group: Group, step: int) -> float:
        own = (c for c in crossings if any(p.group is group for p in c.parameters.values()))
        return next((probe.measure_rate(crossing, group, step) for crossing in own), math.nan)

    given, ended = hints.counters, None
    advance = step_counters.advance(progress, found, given)
    loops = lightning_loops.Loops.find(progress.index)
    if loops and (step := (advance.numbers | given).get("global_step")) is not None:
        moved, ended = loops.advance(int(step), hints.steps_per_epoch, given.get("epoch"))
        advance, given = advance | moved, {"epoch": moved.numbers["epoch"]} | given
    return SchedulerAdvance(progress, found, measure_rate, given, ended).run() | advance


def _pair_trained(run: TorchRun) -> tuple[Tensors, Tensors]:
    """The trained weights as the file has them, and as JAX has them now."""
    return dict(run.stored.tensors), _name_tensors(run, run.carry_back(run.model.values()))


def _export_weights(run: TorchRun) -> Iterator[Replacement]:
    old, new = _pair_trained(run)
    return file_editing.list_replacements(
        run.ckpt._decision, old, new, keywords.TRAINED.__contains__
    )


def _export_average(
    run: TorchRun, exported: _Exported, parameters: Mapping[str, Parameter]
) -> Iterator[Replacement]:
    average = exported.average
    old = companions.add_prefix(exported.prefix, average.names.averaged)
    new = _name_tensors(run, run.carry_back(run.model.values() | exported.leaves))
    is_kin = keywords.says_ema if len(run.ckpt.names) == 1 else lambda key: False
    yield from file_editing.list_replacements(run.ckpt._decision, old, new, is_kin)
    if average.copies.model.index.whole is run.index.whole:
        return
    # NeMo goes on from a list in its optimizer, which has one tensor for each position.
    positions = {
        k: parameters[ours].position for k, ours in run.names.items() if ours in parameters
    }
    trained = _pair_trained(run)
    for aside in average.claim.asides:
        if aside.candidate.index.whole is run.index.whole:
            yield from file_editing.replace_list(aside.candidate, positions, [(old, new), trained])


def _list_averages(run: TorchRun, ours: _JaxRun) -> Iterator[_Exported]:
    """Each of the file's averages that Optax keeps."""
    links = states.find(ours.state)
    for name, source in _match_averages(run, states.names_in(links)).items():
        _, parts = taking.choose(ours.state, name)
        trained = paths.named(ours.params)
        values = readers.leaves_of(
            taking.start_with(trained, links[at], name, part) for at, part in parts.items()
        )
        leaves = {key: values[own] for key, own in ours.keys.items() if own in values}
        for prefix, part in run.list_parts(source).items():
            run.ckpt.ema(part)  # It warns of whatever is unsure about the file's average.
            average = run.ckpt._decision.get_average(part)
            assert average is not None
            yield _Exported(average, prefix, leaves, links[next(iter(parts))])


def _list_stale_averages(run: TorchRun, ours: _JaxRun) -> dict[str, str]:
    """The other averages of the exported weights, which now lag behind them."""
    decision = run.ckpt._decision
    models = list(run.models.values()) or [decision.get_model(run.name)]
    sources = _match_averages(run, states.names_in(states.find(ours.state))).values()
    exported = [decision.get_average(k) for own in sources for k in run.list_parts(own).values()]
    return {
        average.copies.average.location: (
            f"it is an old average. Give tx one named {name!r}, as with jax_ema.ema(...)"
        )
        for name, average in decision.averages.items()
        if any(map(average.copies.model.is_same, models)) and average not in exported
    }


def _match_averages(run: TorchRun, ours: list[str]) -> Mapping[str, str | None]:
    """The file's name for each of Optax's averages that is exported."""
    if not ours or not run.ckpt.names:
        if ours:
            run.warnings.append("like has no average, so none is exported.")
        return {}
    sources = run.match_averages(ours)
    if named := {name: source for name, source in sources.items() if name == source}:
        return named
    if len(sources) > 1:
        raise CheckpointError(
            f"Optax has the averages {list(sources)}, and like has {list(run.ckpt.names)}. "
            "Give those to export the file's names."
        )
    return sources


def _name_tensors(run: TorchRun, exported: Tensors) -> Tensors:
    """Under the file's names, with weight norms unfolded and the twins of tied weights."""
    for weight, (length, direction) in run.plan.norms.items():
        if tensor := exported.get(weight):
            like = run.weights[length], run.weights[direction]
            exported[length], exported[direction] = folds.unfold_weight_norm(tensor, *like)
    rest = {name: tensor for name, tensor in run.weights.items() if name not in exported}
    twins = ties.find_twins(rest, {k: t for k, t in run.weights.items() if k in exported})
    exported |= {name: exported[twin] for name, twin in twins.items()}
    return {name: exported[ours] for name, ours in run.names.items() if ours in exported}
