"""The commands and their arguments."""

import dataclasses
import json
from typing import Annotated, Any

import typer

import jax_ema
from jax_ema import CheckpointError
from jax_ema._base.weights import sums
from jax_ema._cli import destinations, display, inputs, run_commands, run_summary, shares
from jax_ema._cli.destinations import Destination
from jax_ema._cli.display import ROLES
from jax_ema._cli.options import (
    DESTINATION,
    AdapterConfig,
    Base,
    Buffers,
    Copy,
    Decay,
    Dtype,
    Force,
    Layout,
    Name,
    ParamNames,
    Source,
    Target,
)
from jax_ema._cli.sources import Reading, read_names, with_flag_groups
from jax_ema._files.layouts import table
from jax_ema._files.reading.runs import series, series_steps
from jax_ema._files.reading.views import adapter_settings, report
from jax_ema._files.storage import addresses

app = typer.Typer(
    help="Inspect, convert, merge and choose averaged weights, in PyTorch or Orbax checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"jax-ema {jax_ema.__version__}")
        raise typer.Exit


@app.callback()
def _take_common_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


@app.command()
@with_flag_groups
def inspect(
    reading: Reading,
    path: Source,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what a checkpoint or a run's folder holds, from indexes and a few values."""
    try:
        whole = reading.read(path)
    except CheckpointError:
        if (run := run_summary.make(path, reading, None)) is None:
            raise
        whole = None
    else:  # A run's folder may be a checkpoint too: its latest Orbax step, or a final model.
        run = run_summary.make(path, reading, whole)
    found = _report(path, whole, reading) if whole else {}
    if run:
        latest = run["checkpoints"][-1]
        last = _report(latest, reading.read(latest), reading)
        found = (found or last) | {"run": run | {"path": addresses.show(path), "last": last}}
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        (run_summary.show if run else display.report)(found)


def _report(path: str, ckpt: jax_ema.Checkpoint, reading: Reading) -> dict[str, Any]:
    found = report.make(ckpt)
    return found | {"next": _suggest_convert(path, found, reading)}


def _suggest_convert(path: str, found: dict[str, Any], reading: Reading) -> str:
    """The command that takes the average out, or else the first model."""
    flags = []
    # What may be only a layer is listed beside the whole model, and is not suggested.
    has_average = all(copy["name"] is not None for copy in found["copies"])
    if has_average and found["default"] is None:
        flags += ["--name", found["names"][0]]
    if found["is_tentative"]:
        flags += ["--weights", "ema"]
    models = [part["location"] for part in found["parts"] if part["role"] == "weights"]
    if len(models) > 1 and not has_average:
        reading = dataclasses.replace(reading, at=models[0])
    if found["needs_like"] and not reading.like:
        reading = dataclasses.replace(reading, like="names.txt")
    output = "ema.safetensors" if has_average else "weights.safetensors"
    return display.command("convert", path, output, *reading.spell(), *flags)


@app.command()
@with_flag_groups
def convert(
    reading: Reading,
    src: Source,
    dst: Target,
    weights: Copy = None,
    name: Name = None,
    dtype: Dtype = None,
    layout: Layout = table.DEFAULT,
    model: Annotated[
        str | None,
        typer.Option(
            help="package.module:function, which returns the Flax model or (model, rules)."
        ),
    ] = None,
    buffers: Buffers = None,
    decay: Annotated[
        float | None, typer.Option(min=0, max=1, help="For layouts that store one.")
    ] = None,
    force: Force = False,
    param_names: ParamNames = None,
    base: Base = None,
    adapter_config: AdapterConfig = None,
    count: Annotated[
        int | None, typer.Option(min=0, help="The average's updates, for layouts that store them.")
    ] = None,
) -> None:
    """Take the average out of a checkpoint, under clean names."""
    ckpt, entry = reading.read(src), table.get(layout)
    taken = inputs.take_for_layout(ckpt, entry, weights, name, buffers)
    copies = taken
    if model:
        copies = inputs.convert_all(taken, model, destinations.find_framework(dst, layout))
    with display.progress("Converting", *copies) as (first, *rest):
        borrowed = jax_ema.write(
            dst,
            [first, *rest] if entry.is_folder else first,
            online=rest[0] if rest and not entry.is_folder else None,
            layout=layout,
            dtype=dtype,
            settings={} if decay is None else {"decay": decay},
            param_names=read_names(param_names) if param_names else None,
            count=count,
            overwrite=force,
            base=base,
            adapter_config=adapter_config,
        )
    display.account(src, ckpt.parts, taken)
    display.framework(first.framework or ckpt.framework, is_converted=bool(model))
    display.written(first, dst, base, borrowed)


@app.command()
@with_flag_groups
def diff(
    reading: Reading,
    a: Source,
    b: Annotated[str | None, typer.Argument(help="Omit it to compare A's two copies.")] = None,
    weights: Copy = None,
    name: Name = None,
    buffers: Buffers = None,
) -> None:
    """Show how far apart two checkpoints are, tensor by tensor."""
    sides = [(a, weights), (b, weights)] if b else [(a, "ema"), (a, "online")]
    taken = [inputs.take(reading.read(path), role, name, buffers) for path, role in sides]
    for letter, (path, _), side in zip("AB", sides, taken, strict=True):
        display.say(f"{letter}: {ROLES[side.role]} of {addresses.show(path)}")
    with display.progress("Comparing", *taken) as (left, right):
        distances = jax_ema.diff(left, right)
    display.distances(left, right, distances)


@app.command()
@with_flag_groups
def merge(
    reading: Reading,
    sources: Annotated[
        list[str],
        typer.Argument(help="Checkpoints of one model, or a run's folder with --last."),
    ],
    output: Annotated[str, typer.Option("--output", "-o", help=DESTINATION)],
    given_shares: Annotated[
        str | None,
        typer.Option("--shares", help="A weight for each, such as 1,1,2. Scaled to add up to 1."),
    ] = None,
    decay: Decay = None,
    cooldown: Annotated[
        shares.Cooldown | None,
        typer.Option(help="Merge the trained weights as if the learning rate had fallen so."),
    ] = None,
    weights: Copy = None,
    name: Name = None,
    buffers: Buffers = None,
    dtype: Dtype = None,
    force: Force = False,
    last: Annotated[
        int | None, typer.Option(min=1, help="Take this many from the end of a run's folder.")
    ] = None,
    layout: Layout = table.DEFAULT,
    base: Base = None,
    adapter_config: AdapterConfig = None,
    max_gap: Annotated[
        float,
        typer.Option(
            min=0, help="For LoRAs without --base: the largest error to accept, as a share."
        ),
    ] = sums.MAX_GAP,
) -> None:
    """Average several checkpoints: equally, by given shares, by a decay, or as a cooldown."""
    parts = shares.choose(given_shares, decay, cooldown, last or len(sources))
    opened = inputs.read_merged(sources, last, reading)
    if given_shares is None and last is None:
        opened = series_steps.sort_by_step(opened)
    sources = [path for path, _ in opened]
    if cooldown and not weights and any(series.has_average(ckpt) for _, ckpt in opened):
        weights = "online"
    taken = [inputs.take(ckpt, weights, name, buffers) for _, ckpt in opened]
    taken = [adapter_settings.add_given(one, adapter_config) for one in taken]
    inputs.require_one_copy(opened, taken)
    display.columns(
        [
            (f"{number}", f"{part:.6g}", f"{ROLES[one.role]} of {addresses.show(path)}")
            for number, (part, one, path) in enumerate(zip(parts, taken, sources, strict=True), 1)
        ]
    )
    is_folded = base is not None and layout != "peft"
    add_up = sums.merge_for_base if is_folded else jax_ema.merge
    merged = add_up(taken, parts, max_gap=max_gap)
    Destination(output, dtype, force, layout, base).write("Merging", merged)


app.command()(run_commands.posthoc)
app.command()(run_commands.sweep)
