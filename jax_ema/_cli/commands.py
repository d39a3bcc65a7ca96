"""The commands and their arguments."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer

from jax_ema._cli import display
from jax_ema._errors import CheckpointError, describe, warn
from jax_ema._layouts.families import WRITABLE
from jax_ema._transfer import arithmetic, ends
from jax_ema._transfer.taken import ROLES, Taken
from jax_ema._weights import dtypes

app = typer.Typer(
    help="Inspect, convert, compare and merge averaged weights, in PyTorch or Orbax checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_DST = "A .safetensors or .pt file or, with no suffix, an Orbax folder."
Source = Annotated[Path, typer.Argument(help="A PyTorch or Orbax checkpoint: a file or a folder.")]
Target = Annotated[Path, typer.Argument(help=_DST)]
Weights = Annotated[
    Literal["ema", "online"] | None,
    typer.Option(help="Which copy. By default the average, or else the only weights."),
]
Name = Annotated[str | None, typer.Option(help="Which average, where there are several.")]
At = Annotated[str | None, typer.Option(help="Read only this subtree, such as state/params.")]
Like = Annotated[
    Path | None,
    typer.Option(
        help="The model's own names: a checkpoint of it, or a .txt with one on each line."
    ),
]
EmaAt = Annotated[str | None, typer.Option(help="The average's location, in an unknown family.")]
OnlineAt = Annotated[str | None, typer.Option(help="The trained weights' location, likewise.")]
Dtype = Annotated[str | None, typer.Option(help="Cast the floats, for example to bfloat16.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the destination.")]
Decay = Annotated[float | None, typer.Option(min=0, max=1, help="A constant decay.")]


@app.command()
def inspect(
    path: Source,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    at: At = None,
    like: Like = None,
    ema_at: EmaAt = None,
    online_at: OnlineAt = None,
) -> None:
    """Show what a checkpoint holds, without reading its weights."""
    source = ends.open_source(path, at=at, like=like, ema_at=ema_at, online_at=online_at)
    found: dict[str, Any] = {"path": str(path)} | source.report()
    flags = {"--at": at, "--like": like, "--ema-at": ema_at, "--online-at": online_at}
    if len(found["names"]) > 1:
        flags["--name"] = found["names"][0]
    if not like and any("--like" in warning for warning in found["warnings"]):
        flags["--like"] = "names.txt"
    output = "weights.safetensors" if found["copies"][0]["role"] != "ema" else "ema.safetensors"
    words = [word for flag, value in flags.items() if value for word in (flag, value)]
    found["next"] = display.command("convert", path, output, *words)
    print(json.dumps(found, indent=2)) if as_json else display.report(found)


@app.command()
def convert(
    src: Source,
    dst: Target,
    weights: Weights = None,
    name: Name = None,
    at: At = None,
    dtype: Dtype = None,
    layout: Annotated[str, typer.Option(help=f"For the output: {', '.join(WRITABLE)}.")] = "plain",
    model: Annotated[
        str | None,
        typer.Option(
            help="package.module:function, which returns the Flax model or (model, rules)."
        ),
    ] = None,
    like: Like = None,
    ema_at: EmaAt = None,
    online_at: OnlineAt = None,
    buffers: Annotated[
        Literal["stored", "online"], typer.Option(help="Whose batch-norm statistics to take.")
    ] = "stored",
    decay: Annotated[
        float | None, typer.Option(min=0, max=1, help="For layouts that store one.")
    ] = None,
    force: Force = False,
) -> None:
    """Take the average out of a checkpoint, under clean names."""
    destination = _destination(dst, force, dtype, layout)
    source = ends.open_source(
        src, at=at, like=like, ema_at=ema_at, online_at=online_at, buffers=buffers
    )
    copies = [source.take(weights, name)]
    first = copies[0]
    if layout != "plain" and (first.role, layout) != ("online", "dit") and first.role != "ema":
        raise CheckpointError(
            f"The {layout} layout holds an average, but these are {ROLES[first.role]}. Omit "
            "--layout; or, if they are an average, say so with --ema-at and their location."
        )
    if layout != "plain" and weights is None and first.role == "ema" and source.has_trained(name):
        copies.append(source.take("online", name))
    if decay is not None:
        first.settings = first.settings | {"decay": decay}

    with display.watching("Converting", *(copy.tensors for copy in copies)) as watched:
        copies = [dataclasses.replace(c, tensors=t) for c, t in zip(copies, watched, strict=True)]
        if model:
            copies = _crossed(copies, model, destination)
        destination.write(*copies)
    display.say(f"Took {' and '.join(ROLES[copy.role] for copy in copies)} from {src}.")
    if model:
        display.say(f"Names and axes are now those of {copies[0].framework}.")
    else:
        display.say(
            f"Names and axes stay as they are ({first.framework}'s); --model converts them."
        )
    _wrote(copies[0], dst)


@app.command()
def diff(
    a: Source,
    b: Annotated[Path | None, typer.Argument(help="Omit it to compare A's two copies.")] = None,
    weights: Weights = None,
    name: Name = None,
    at: At = None,
    like: Like = None,
) -> None:
    """Show how far apart two checkpoints are, tensor by tensor."""
    sides = [(a, weights), (b, weights)] if b else [(a, "ema"), (a, "online")]
    taken = [ends.open_source(path, at=at, like=like).take(role, name) for path, role in sides]
    for letter, (path, _), side in zip("AB", sides, taken, strict=True):
        display.say(f"{letter}: {ROLES[side.role]} of {path}")
    with display.watching("Comparing", *(side.tensors for side in taken)) as (left, right):
        shared = [key for key in left if key in right and left[key].shape == right[key].shape]
        apart = {key: arithmetic.distance(left[key], right[key]) for key in shared}
    rows: list[tuple[str, ...]] = [("tensor", "type", "largest difference", "relative difference")]
    for key in left | right:
        if key in apart:
            rows.append((key, describe(left[key]), *(f"{value:.3g}" for value in apart[key])))
        elif key in left and key in right:
            rows.append((key, describe(left[key]), f"{describe(right[key])} in B", ""))
        else:
            rows.append(
                (
                    key,
                    describe(left.get(key) or right[key]),
                    f"only in {'A' if key in left else 'B'}",
                    "",
                )
            )
    display.columns(rows)
    same = sum(largest == 0 for largest, _ in apart.values())
    display.say(
        f"{same} identical, {len(apart) - same} different, {len(rows) - 1 - len(apart)} unmatched."
    )


@app.command()
def merge(
    sources: Annotated[list[Path], typer.Argument(help="Checkpoints of one model, oldest first.")],
    output: Annotated[Path, typer.Option("--output", "-o", help=_DST)],
    shares: Annotated[
        str | None, typer.Option(help="A weight for each, such as 1,1,2. Scaled to add up to 1.")
    ] = None,
    decay: Decay = None,
    weights: Weights = None,
    name: Name = None,
    at: At = None,
    dtype: Dtype = None,
    force: Force = False,
) -> None:
    """Average several checkpoints: equally, by given shares, or by a decay."""
    destination = _destination(output, force, dtype)
    parts = _shares(shares, decay, len(sources))
    taken = [(str(path), ends.open_source(path, at=at).take(weights, name)) for path in sources]
    if len({one.role for _, one in taken}) > 1:
        warn("These are not all the same copy. --weights takes the same one from each.")
    result = arithmetic.merged(taken, parts)
    with display.watching("Merging", result.tensors) as (watched,):
        destination.write(dataclasses.replace(result, tensors=watched))
    display.columns(
        [
            (f"{p:.6g}", f"{ROLES[t.role]} of {label}")
            for p, (label, t) in zip(parts, taken, strict=True)
        ]
    )
    _wrote(result, output)


@app.command()
def posthoc(
    folder: Annotated[Path, typer.Argument(help="Snapshots of jax_ema, ema-pytorch or EDM2.")],
    dst: Target,
    sigma_rel: Annotated[float | None, typer.Option(help="The width of a power profile.")] = None,
    decay: Decay = None,
    count: Annotated[
        int | None, typer.Option(min=1, help="By default the last snapshot's.")
    ] = None,
    stored_sigma_rel: Annotated[
        list[float] | None, typer.Option(help="For ema-pytorch: once for each stored average.")
    ] = None,
    update_every: Annotated[int | None, typer.Option(min=1, help="For ema-pytorch.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="For EDM2 with --decay.")] = None,
    dtype: Dtype = None,
    force: Force = False,
) -> None:
    """Make any average from a run's snapshots."""
    if (sigma_rel is None) == (decay is None):
        raise typer.BadParameter("Pass either --sigma-rel or --decay.")
    destination = _destination(dst, force, dtype)
    from jax_ema import posthoc, schedules
    from jax_ema._transfer import snapshots

    target: Any = decay if sigma_rel is None else _usage(schedules.power, sigma_rel=sigma_rel)
    run = posthoc.read(
        folder,
        sigma_rels=stored_sigma_rel or None,
        update_every=update_every,
        batch_size=batch_size,
    )
    with display.progress("Reading snapshots", len(run.averages)) as advance:
        taken, error = snapshots.take(run, target, count, advance)
    destination.write(taken)
    display.say(f"Made {target!r} at count {taken.count} from {len(run.averages)} stored averages.")
    display.say(f"Fit error: {error:.2%} of that average's distance from the trained weights.")
    _wrote(taken, dst)


def _usage(check: Any, **arguments: Any) -> Any:
    try:
        return check(**arguments)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


def _destination(
    path: Path, force: bool, dtype: str | None, layout: str = "plain"
) -> ends.Destination:
    destination = ends.Destination(path, force, dtype, layout)
    if dtype:
        _usage(dtypes.float_dtype, dtype=dtype)
    if layout not in WRITABLE or (destination.is_orbax and layout != "plain"):
        raise typer.BadParameter(
            f"--layout is one of {', '.join(WRITABLE)}, and needs a file for DST."
        )
    if destination.is_orbax and path.suffix[1:].isalpha():
        raise typer.BadParameter(f"{path.suffix!r} names no format. The destination is: {_DST}")
    destination.require_free()
    return destination


def _crossed(copies: list[Taken], factory: str, destination: ends.Destination) -> list[Taken]:
    if copies[0].framework == ("Flax" if destination.is_orbax else "PyTorch"):
        raise typer.BadParameter(
            "--model converts PyTorch weights to an Orbax folder, or Flax weights to a PyTorch "
            f"file. These are {copies[0].framework}'s already."
        )
    from jax_ema._transfer import crossing

    like, rules = crossing.build(factory)
    cross = crossing.to_flax if destination.is_orbax else crossing.to_pytorch
    return [cross(copy, like, rules) for copy in copies]


def _shares(text: str | None, decay: float | None, count: int) -> np.ndarray:
    if decay is not None and text is None:
        return arithmetic.decayed_shares(decay, count)
    try:
        shares = np.ones(count) if text is None else np.array(text.split(","), float)
    except ValueError:
        shares = np.zeros(0)
    if decay is not None or len(shares) != count or not 0 < shares.sum() < np.inf:
        raise typer.BadParameter(
            f"Pass either --decay, or --shares with {count} numbers that have a positive sum."
        )
    return shares / shares.sum()


def _wrote(taken: Taken, path: Path) -> None:
    display.say(f"Wrote {len(taken.tensors)} tensors to {path}.")
