"""The commands and their arguments."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import jax_ema
from jax_ema._base.weights import sums
from jax_ema._cli import display, inputs
from jax_ema._cli.display import ROLES
from jax_ema._cli.sources import Reading, read_names, with_reading_flags
from jax_ema._files.layouts import table
from jax_ema._files.reading.runs import series_steps
from jax_ema._files.reading.views import adapter_settings, report
from jax_ema._files.storage import addresses

app = typer.Typer(
    help="Inspect, convert, compare and merge averaged weights, in PyTorch or Orbax checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_DST = "A .safetensors or .pt file or, with no suffix, an Orbax folder."
Source = Annotated[
    str, typer.Argument(help="A PyTorch or JAX checkpoint: a file, a folder or a URL.")
]
Target = Annotated[str, typer.Argument(help=_DST)]
Copy = Annotated[
    Literal["ema", "online"] | None,
    typer.Option(help="Which copy. By default the average, or else the usual weights."),
]
Name = Annotated[str | None, typer.Option(help="Which average, where there are several.")]
Buffers = Annotated[
    Literal["stored", "online"] | None,
    typer.Option(help="Whose batch statistics. By default the average's, if it updated them."),
]
ParamNames = Annotated[
    str | None,
    typer.Option(help="For a layout that is a list: a .txt of the parameters' names, in order."),
]
Dtype = Annotated[str | None, typer.Option(help="Cast the floats, for example to bfloat16.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the destination.")]
Decay = Annotated[float | None, typer.Option(min=0, max=1, help="A constant decay.")]
Layout = Annotated[str, typer.Option(help=f"For the output: {', '.join(table.WRITABLE)}.")]
Base = Annotated[
    str | None,
    typer.Option(help="The model that the run started from. It supplies what the source lacks."),
]
AdapterConfig = Annotated[
    str | None, typer.Option(help="A LoRA's adapter_config.json, if it is not beside it.")
]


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
@with_reading_flags
def inspect(
    reading: Reading,
    path: Source,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what a checkpoint holds, from its index and a few of its values."""
    found = report.make(reading.read(path))
    found["next"] = _suggest_convert(path, found, reading)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        display.report(found)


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
@with_reading_flags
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
        is_orbax = not entry.is_folder and not Path(dst).suffix[1:].isalpha()
        copies = inputs.convert_all(taken, model, "jax" if is_orbax else "pytorch")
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
@with_reading_flags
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
@with_reading_flags
def merge(
    reading: Reading,
    sources: Annotated[
        list[str],
        typer.Argument(help="Checkpoints of one model, or a run's folder with --last."),
    ],
    output: Annotated[str, typer.Option("--output", "-o", help=_DST)],
    shares: Annotated[
        str | None, typer.Option(help="A weight for each, such as 1,1,2. Scaled to add up to 1.")
    ] = None,
    decay: Decay = None,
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
    """Average several checkpoints: equally, by given shares, or by a decay."""
    parts = inputs.parse_shares(shares, decay, last or len(sources))
    opened = inputs.read_merged(sources, last, reading)
    if shares is None and last is None:
        opened = series_steps.sort_by_step(opened)
    sources = [path for path, _ in opened]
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
    _write("Merging", output, merged, dtype, force, layout, base)


@app.command()
@with_reading_flags
def posthoc(
    reading: Reading,
    folder: Annotated[
        str,
        typer.Argument(help="A run's checkpoints, or snapshots of jax_ema, PostHocEMA or EDM2."),
    ],
    dst: Target,
    sigma_rel: Annotated[float | None, typer.Option(help="The width of a power profile.")] = None,
    decay: Decay = None,
    count: Annotated[
        int | None, typer.Option(min=1, help="By default the last snapshot's.")
    ] = None,
    stored_sigma_rel: Annotated[
        list[float] | None, typer.Option(help="For PostHocEMA: once for each stored average.")
    ] = None,
    update_every: Annotated[int | None, typer.Option(min=1, help="For PostHocEMA.")] = None,
    update_after_step: Annotated[
        int | None, typer.Option(min=0, help="For pytorch-posthoc-ema.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="For EDM2 with --decay.")] = None,
    dtype: Dtype = None,
    force: Force = False,
    name: Name = None,
    stored_step: Annotated[
        list[str] | None, typer.Option(help="NAME=STEP, once for each checkpoint, if they omit it.")
    ] = None,
    layout: Layout = table.DEFAULT,
    base: Base = None,
    max_error: Annotated[
        float, typer.Option(min=0, help="The largest expected error to accept, as a share.")
    ] = 0.25,
    check_values: Annotated[
        bool, typer.Option(help="Refuse a stored decay or a jump that the values speak against.")
    ] = True,
    buffers: Buffers = None,
    debias: Annotated[
        bool | None,
        typer.Option(help="Whether the stored average is optax.ema's, not yet debiased."),
    ] = None,
) -> None:
    """Make any average from a run's checkpoints or snapshots."""
    if (sigma_rel is None) == (decay is None):
        raise typer.BadParameter("Pass either --sigma-rel or --decay.")
    from jax_ema import posthoc, schedules

    target: Any = decay if sigma_rel is None else schedules.power(sigma_rel=sigma_rel)
    arguments = reading.list_arguments()
    if name is not None:
        arguments["decay"] = {name: reading.stored_decay}
    run = posthoc.read(
        folder,
        sigma_rels=stored_sigma_rel or None,
        update_every=update_every,
        update_after_step=update_after_step,
        batch_size=batch_size,
        steps=inputs.parse_steps(stored_step) if stored_step else None,
        check_values=check_values,
        buffers=buffers,
        debias=debias,
        **arguments,
    )
    average = posthoc.weights(run, target, count=count, max_error=max_error)
    fit = posthoc.fit(run, target, count=count)
    _write("Reading snapshots", dst, average, dtype, force, layout, base)
    used = (fit.coefficients != 0).sum()
    display.say(f"Made {target!r} at count {average.count} from {used} stored averages.")
    display.say(f"Fit error: {fit.error:.2%} of that average's distance from the trained weights.")


def _write(
    title: str,
    path: str,
    weights: jax_ema.Weights,
    dtype: str | None,
    force: bool,
    layout: str,
    base: str | None,
) -> None:
    with display.progress(title, weights) as (watched,):
        borrowed = jax_ema.write(
            path, watched, dtype=dtype, overwrite=force, layout=layout, base=base
        )
    display.written(weights, path, base, borrowed)
