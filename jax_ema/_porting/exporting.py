"""`export_run`: a run that went on in JAX, handed back to its PyTorch script."""

import collections
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from flax import nnx

from jax_ema._core import decay, paths
from jax_ema._core import state as states
from jax_ema._core.paths import Path
from jax_ema._errors import CheckpointError, listing
from jax_ema._formats.torch_editor import Editor, can_edit
from jax_ema._layers.rules import Rule
from jax_ema._layouts import optimizers, schedulers, words
from jax_ema._layouts.checkpoints import Checkpoint
from jax_ema._layouts.copies import Place
from jax_ema._layouts.counterparts import COUNTERPARTS
from jax_ema._layouts.optimizers import Group
from jax_ema._layouts.pairing import Pair
from jax_ema._layouts.reading import read
from jax_ema._layouts.tree import Tree, flatten, is_within, join, last, parent
from jax_ema._porting import advancing, moments, probing, runs
from jax_ema._porting import counters as optax_counters
from jax_ema._porting.runs import Run
from jax_ema._storage import locations
from jax_ema._storage.replacing import replace_files
from jax_ema._weights import folds, ties, wrappers
from jax_ema._weights.tensors import Tensor, Tensors

_PASS_LIKE = "like= must be a checkpoint that this run's script wrote after a step."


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
) -> list[str]:
    """The inverse of `resume`: writes a checkpoint that the unchanged PyTorch script loads.

    It is a copy of `like` with new weights, average, optimizer state, counters and learning rate.
    A warning names what could not be moved on. A failure leaves what was at `path`.

    Args:
        path: The file to write. It may be `like` itself, or an fsspec URL.
        model: The NNX or Equinox model, or Linen's variables.
        optimizer: The `nnx.Optimizer`, or the Optax state.
        like: A `torch.save` file that the script wrote after at least one step.
        rules: As in `resume`; so are `param_names` and `name`.
        optimizer_at: As `optimizer` in `resume`.
        tx: Gives the rate under a `LambdaLR`, whose function no file holds. NNX knows its own.
        step: The steps taken so far, if the state does not count them.
        counters: Further numbers to set, by their locations, such as `{"epoch": 12}`.

    Returns:
        The entries that were carried over unchanged, and not understood.
    """
    ckpt = like if isinstance(like, Checkpoint) else read(like)
    run = Run.of(ckpt, name, model, rules, unused_allowed=True)
    tree, holder = run.tree.whole, optimizer if isinstance(optimizer, nnx.Optimizer) else None
    _require_one_file(run)
    state, tx = (optimizer, tx) if holder is None else (holder.opt_state, tx or holder.tx)
    root, params = runs.find_parameters(model, None if holder is None else holder.wrt)
    keys = runs.map_keys(root, params)
    remedy = "Pass optimizer_at= its location." if optimizers.locations(tree) else _PASS_LIKE
    found = optimizers.choose(tree, optimizer_at or run.pair.copies.optimizer, run.weights, remedy)
    if not any(o.slots and (any(o.slots) or o.groups[0].kind) for o in found):
        raise CheckpointError(f"The optimizer in {ckpt.path} has no state yet. {_PASS_LIKE}")
    crossings = moments.pair_up(
        run, run.place_parameters(found, keys, param_names), state, keys, _PASS_LIKE
    )
    now = _count_steps(state, holder) if step is None else decay.whole("step", step, 0)
    then, probe = run.find_step(found), probing.Probe(tx, params, keys, crossings, now)
    probing.require_kind(probe, crossings, _PASS_LIKE)

    def measure_rate(group: Group, step: int) -> float:
        own = (c for c in crossings if any(p.group is group for p in c.parameters.values()))
        return next((probe.measure_rate(crossing, group, step) for crossing in own), math.nan)

    numbers, stuck = advancing.advance_schedulers(tree, found, then, now, measure_rate)
    numbers |= advancing.advance_steps(tree, found, then, now)
    # An optimizer that was started anew in JAX has taken fewer steps than the run.
    for place in [place for place, own in optax_counters.locate(state).items() if own][:1]:
        numbers |= advancing.advance_steps(tree, found, None, int(paths.named(state)[place]))
    rates = {parent(key): value for key, value in numbers.items() if last(key) == "lr"}
    tensors = list(moments.export_moments(run, crossings, state, rates))
    online = _name_tensors(run, run.carry_back(run.model.values()))
    tensors += _pair_copies(ckpt, run.pair.online, online, words.TRAINED.__contains__)
    known = [*(o.location for o in found), *schedulers.locate(tree)]
    for pair, leaves, count in _list_averages(run, state, keys):
        own = _name_tensors(run, run.carry_back(run.model.values() | leaves))
        is_kin = words.says_ema if len(ckpt.names) == 1 else lambda key: False
        tensors += _pair_copies(ckpt, pair.averaged.tensors, own, is_kin)
        numbers |= advancing.advance_average(pair, count // runs.count_calls_per_update(ckpt, pair))
        known += [pair.copies.ema.location] if pair.copies.ema else []
    given = {location.replace("/", "."): value for location, value in (counters or {}).items()}
    changed = _write(path, tree, tensors, numbers, given)

    stuck = [line for line in stuck if line.partition(":")[0] not in given]
    if stuck:
        run.doubts.append(
            listing("These were not moved on; counters= sets any number", stuck).strip()
        )
    if carried := _list_unchanged(tree, changed, known):
        run.doubts.append(listing("These were carried over unchanged", carried[:30]).strip())
    for kind, group in {c.kind: p.group for c in crossings for p in c.parameters.values()}.items():
        if note := COUNTERPARTS[kind].difference(group.settings):
            run.doubts.append(f"{kind} differs in Optax. {note}")
    run.warn_of_doubts()
    return carried


def _require_one_file(run: Run) -> None:
    contents, copies = run.tree.whole.contents, run.pair.copies
    files = {place.tree.path for place in (copies.ema, copies.model) if place}
    is_saved = contents.container in ("torch.save", "pickle") and can_edit(contents.path)
    if not is_saved or len(files) > 1 or run.tree.base:
        raise CheckpointError(
            f"export_run needs one whole file from torch.save as like=, and {contents.path} is not "
            "that. Save the model, the average and the optimizer in one, or export the weights "
            "alone with from_flax and write."
        )


def _count_steps(state: Any, holder: Any) -> int:
    leaves = paths.named(state)
    counts = [int(leaves[path]) for path in optax_counters.locate(state)]
    # An nnx.Optimizer counts its calls, and an accumulating one steps only on some.
    counts += [int(holder.step[...])] if holder is not None and not counts else []
    counts = counts or [states.scalar(fields["count"]) for fields in states.find(state).values()]
    if not counts:
        raise CheckpointError("The Optax state does not count its steps. Pass step=.")
    return max(counts)


def _list_averages(
    run: Run, state: Any, keys: Mapping[Path, Path]
) -> Iterator[tuple[Pair, dict[Path, Any], int]]:
    """Each of the file's averages that Optax keeps, with its leaves in the model and its count."""
    ours = states.find(state)
    if bool(ours) != bool(run.ckpt.names):
        run.doubts.append(
            f"{'like' if ours else 'The Optax state'} has no average, so none is exported."
        )
    sources = run.match_averages(states.names_in(ours) if run.ckpt.names else ())
    named = {name: source for name, source in sources.items() if name == source}
    if not named and len(sources) > 1:
        raise CheckpointError(
            f"Optax has the averages {list(sources)}, and like has {list(run.ckpt.names)}. "
            "Give those to export the file's names."
        )
    for name, source in (named or sources).items():
        run.ckpt.ema(source)  # It warns of whatever is unsure about the file's average.
        _, parts = states.choose(state, name)
        leaves = {key: leaf for part in parts.values() for key, leaf in paths.named(part).items()}
        count = states.scalar(ours[next(iter(parts))]["count"])
        yield (
            run.ckpt._pair(source),
            {k: leaves[own] for k, own in keys.items() if own in leaves},
            count,
        )


def _name_tensors(run: Run, exported: Tensors) -> Tensors:
    """Under the file's names, with weight norms unfolded and the twins of tied weights."""
    for weight, (length, direction) in run.plan.norms.items():
        if tensor := exported.get(weight):
            like = run.weights[length]
            load = functools.partial(
                lambda t, shape: folds.length_of(t.load(), shape), tensor, like.shape
            )
            exported |= {length: Tensor(like.dtype, like.shape, load), direction: tensor}
    rest = {name: tensor for name, tensor in run.weights.items() if name not in exported}
    twins = ties.find_twins(rest, {k: t for k, t in run.weights.items() if k in exported})
    exported |= {name: exported[twin] for name, twin in twins.items()}
    return {name: exported[ours] for name, ours in run.names.items() if ours in exported}


def _pair_copies(
    ckpt: Checkpoint, old: Tensors, new: Tensors, is_kin: Callable[[str], bool]
) -> Iterator[tuple[Tensor, Tensor]]:
    """One copy's tensors with their new values, wherever else the file repeats that copy too."""
    yield from ((tensor, new[name]) for name, tensor in old.items() if name in new)
    tree, by_skeleton = ckpt._tree, {wrappers.skeleton(name): name for name in old}
    every = (pair.copies for pair in ckpt._pairs.values())
    taken = [place.location for copies in every for place in (copies.ema, copies.model) if place]
    for at in (at for at in tree.groups if is_kin(last(at)) and not words.is_other(at)):
        if not any(is_within(at, own) or is_within(own, at) for own in taken):
            other = {wrappers.skeleton(k): t for k, t in Place(tree, at).tensors.items()}
            pairs = [(t, by_skeleton[k]) for k, t in other.items() if k in by_skeleton]
            if len(pairs) == len(other) == len(old) and all(_repeats(t, old[k]) for t, k in pairs):
                yield from ((tensor, new[name]) for tensor, name in pairs if name in new)


def _repeats(tensor: Tensor, original: Tensor) -> bool:
    """Perhaps in a narrower type, as fairseq's does."""
    ours, theirs = tensor.sample(64), original.sample(64)
    return tensor.shape == original.shape and bool((ours == theirs.astype(tensor.dtype)).all())


def _write(
    path: Any,
    tree: Tree,
    tensors: list[tuple[Tensor, Tensor]],
    numbers: advancing.Numbers,
    given: Any,
) -> set[str]:
    """Returns the names that have new values."""
    editor, names = Editor.open(tree.path), collections.defaultdict(list)
    entries, changed = flatten(editor.root)[0], set()
    for name, value in tree.entries.items():
        if isinstance(value, Tensor):
            names[value.identity].append(name)
    own = {(id(old), id(new)): (names[old.identity], new) for old, new in tensors}
    for twins, new in own.values():
        name = next((name for name in twins if name not in changed), join(*twins[:1]))
        if not editor.replace(name, entries.get(name), new):
            raise CheckpointError(f"{name or 'A weight'} is no plain tensor. {_PASS_LIKE}")
        changed.add(name)
    changed.update(name for twins, _ in own.values() for name in twins)
    for name, value in (numbers | given).items():
        if editor.replace(name, entries.get(name), value):
            changed.add(name)
        elif name in given:
            raise CheckpointError(f"{tree.path} has no number at {name!r}. Correct counters=.")
    path = locations.resolve(path)
    replace_files(path, {path: editor.write})
    return changed


def _list_unchanged(tree: Tree, changed: set[str], known: list[str]) -> list[str]:
    """The outermost locations in which nothing has changed. `known` ones have only settings."""
    above = {name[: dot.start()] for name in changed for dot in re.finditer(r"\.", name)}
    homes = {parent(name) for name in changed if last(name) in words.COUNTERS} - {""}
    found: dict[str, None] = {}
    for name, value in tree.entries.items():
        is_setting = any(is_within(name, at) for at in known if at) or parent(name) in homes
        is_setting = is_setting and getattr(value, "size", 1) == 1
        if name not in changed and not is_setting:
            starts = itertools.accumulate(name.split("."), join)
            found[next((at for at in starts if at not in above), name)] = None
    return list(found)
