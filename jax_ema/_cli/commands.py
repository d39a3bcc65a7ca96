"""The commands and their arguments."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import jax_ema
from jax_ema import pytorch
from jax_ema._cli import display, inputs
from jax_ema._cli.display import ROLES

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
    typer.Option(help="Which copy. By default the average, or else the only weights."),
]
Name = Annotated[str | None, typer.Option(help="Which average, where there are several.")]
At = Annotated[str | None, typer.Option(help="Read only this subtree, such as state/params.")]
Like = Annotated[
    str | None,
    typer.Option(
        help="The model's own names: a checkpoint of it, or a .txt with one on each line."
    ),
]
ParamNames = Annotated[
    str | None,
    typer.Option(help="For a layout that is a list: a .txt of the parameters' names, in order."),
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
    """Show what a checkpoint holds, from its index and a few of its values."""
    found = inputs.read(path, at, like, ema_at, online_at).report()
    flags = {"--at": at, "--like": like, "--ema-at": ema_at, "--online-at": online_at}
    if len(found["names"]) > 1:
        flags["--name"] = found["names"][0]
    if found["is_tentative"]:
        flags["--weights"] = "ema"
    models = [part["location"] for part in found["parts"] if part["role"] == "weights"]
    if len(models) > 1 and not found["names"]:
        flags["--at"] = models[0]
    if found["needs_like"] and not like:
        flags["--like"] = "names.txt"
    output = "weights.safetensors" if found["copies"][0]["role"] != "ema" else "ema.safetensors"
    words = [word for flag, value in flags.items() if value for word in (flag, value)]
    found["next"] = display.command("convert", path, output, *words)
    print(json.dumps(found, indent=2)) if as_json else display.report(found)


@app.command()
def convert(
    src: Source,
    dst: Target,
    weights: Copy = None,
    name: Name = None,
    at: At = None,
    dtype: Dtype = None,
    layout: Annotated[
        str, typer.Option(help=f"For the output: {', '.join(pytorch.LAYOUTS)}.")
    ] = "plain",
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
    param_names: ParamNames = None,
    base: Annotated[
        str | None,
        typer.Option(
            help="The model that the run started from. It supplies what the source lacks."
        ),
    ] = None,
    adapter_config: Annotated[
        str | None, typer.Option(help="A LoRA's adapter_config.json, if it is not beside it.")
    ] = None,
) -> None:
    """Take the average out of a checkpoint, under clean names."""
    ckpt = inputs.read(src, at, like, ema_at, online_at)
    is_folder = layout in ("pretrained", "peft")
    names = ckpt.names if layout == "pretrained" and name is None and ckpt.names[1:] else [name]
    copies = [inputs.take(ckpt, weights, one, buffers) for one in names]
    holds_both = layout != "plain" and not is_folder and weights is None
    if holds_both and copies[0].role == "ema" and ckpt.has("online", name):
        copies.append(ckpt.online(name))
    if model:
        flax, rules = inputs.build_model(model)
        to: Any = "pytorch" if is_folder or Path(dst).suffix[1:].isalpha() else "jax"
        try:
            copies = [jax_ema.convert(copy, flax, to=to, rules=rules) for copy in copies]
        except TypeError as error:
            raise jax_ema.CheckpointError(f"--model {model} gave no model. {error}") from error
    with display.progress("Converting", *copies) as (first, *rest):
        jax_ema.write(
            dst,
            [first, *rest] if is_folder else first,
            online=rest[0] if rest and not is_folder else None,
            layout=layout,
            dtype=dtype,
            settings={} if decay is None else {"decay": decay},
            param_names=inputs.read_names(param_names) if param_names else None,
            overwrite=force,
            base=base,
            adapter_config=adapter_config,
        )
    display.say(f"Took {' and '.join(ROLES[copy.role] for copy in copies)} from {src}.")
    display.left_behind(ckpt.parts, [copy.role for copy in copies], len(ckpt.names) > len(names))
    owner = display.FRAMEWORKS[first.framework or ckpt.framework]
    if model:
        display.say(f"Names and axes are now those of {owner}.")
    else:
        display.say(f"Names and axes stay as they are ({owner}'s); --model converts them.")
    display.say(f"Wrote {len(first)} tensors to {dst}" + (f", over {base}." if base else "."))


@app.command()
def diff(
    a: Source,
    b: Annotated[str | None, typer.Argument(help="Omit it to compare A's two copies.")] = None,
    weights: Copy = None,
    name: Name = None,
    at: At = None,
    like: Like = None,
) -> None:
    """Show how far apart two checkpoints are, tensor by tensor."""
    sides = [(a, weights), (b, weights)] if b else [(a, "ema"), (a, "online")]
    taken = [inputs.take(inputs.read(path, at, like), role, name) for path, role in sides]
    for letter, (path, _), side in zip("AB", sides, taken, strict=True):
        display.say(f"{letter}: {ROLES[side.role]} of {path}")
    with display.progress("Comparing", *taken) as (left, right):
        distances = jax_ema.diff(left, right)
    display.distances(left, right, distances)


@app.command()
def merge(
    sources: Annotated[list[str], typer.Argument(help="Checkpoints of one model, oldest first.")],
    output: Annotated[str, typer.Option("--output", "-o", help=_DST)],
    shares: Annotated[
        str | None, typer.Option(help="A weight for each, such as 1,1,2. Scaled to add up to 1.")
    ] = None,
    decay: Decay = None,
    weights: Copy = None,
    name: Name = None,
    at: At = None,
    dtype: Dtype = None,
    force: Force = False,
) -> None:
    """Average several checkpoints: equally, by given shares, or by a decay."""
    parts = inputs.parse_shares(shares, decay, len(sources))
    taken = [inputs.take(inputs.read(path, at), weights, name) for path in sources]
    display.columns(
        [
            (f"{number}", f"{part:.6g}", f"{ROLES[one.role]} of {path}")
            for number, (part, one, path) in enumerate(zip(parts, taken, sources, strict=True), 1)
        ]
    )
    _write("Merging", output, jax_ema.merge(taken, parts), dtype, force)


@app.command()
def posthoc(
    folder: Annotated[str, typer.Argument(help="Snapshots of jax_ema, ema-pytorch or EDM2.")],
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
    from jax_ema import posthoc, schedules

    target: Any = decay if sigma_rel is None else schedules.power(sigma_rel=sigma_rel)
    run = posthoc.read(
        folder,
        sigma_rels=stored_sigma_rel or None,
        update_every=update_every,
        batch_size=batch_size,
    )
    average, fit = posthoc.weights(run, target, count=count), posthoc.fit(run, target, count=count)
    _write("Reading snapshots", dst, average, dtype, force)
    display.say(
        f"Made {target!r} at count {average.count} from {len(run.averages)} stored averages."
    )
    display.say(f"Fit error: {fit.error:.2%} of that average's distance from the trained weights.")


def _write(title: str, path: str, weights: jax_ema.Weights, dtype: str | None, force: bool) -> None:
    with display.progress(title, weights) as (watched,):
        jax_ema.write(path, watched, dtype=dtype, overwrite=force)
    display.say(f"Wrote {len(weights)} tensors to {path}.")
