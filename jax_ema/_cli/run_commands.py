"""The commands that make averages from a run's folder."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import Annotated, Any

import typer

import jax_ema
from jax_ema import Weights
from jax_ema._base.frameworks import is_torch
from jax_ema._base.weights import order
from jax_ema._base.weights.weights import as_weights
from jax_ema._cli import destinations, display, inputs
from jax_ema._cli.destinations import Destination
from jax_ema._cli.options import DESTINATION, Base, Decay, Dtype, Force, Layout, Target
from jax_ema._cli.sources import Reading, RunReading, with_flag_groups
from jax_ema._files.layouts import table
from jax_ema._files.storage.atomic_write import refuse_to_replace

RunFolder = Annotated[
    str, typer.Argument(help="A run's checkpoints, or snapshots of jax_ema, PostHocEMA or EDM2.")
]
Count = Annotated[
    int | None, typer.Option(min=1, help="Where the average ends. By default at the last save.")
]
MaxError = Annotated[
    float, typer.Option(min=0, help="The largest expected error to accept, as a share.")
]


@with_flag_groups
def posthoc(
    reading: Reading,
    run_reading: RunReading,
    folder: RunFolder,
    dst: Target,
    sigma_rel: Annotated[float | None, typer.Option(help="The width of a power profile.")] = None,
    decay: Decay = None,
    count: Count = None,
    dtype: Dtype = None,
    force: Force = False,
    layout: Layout = table.DEFAULT,
    base: Base = None,
    max_error: MaxError = 0.25,
) -> None:
    """Make any average from a run's checkpoints or snapshots."""
    if (sigma_rel is None) == (decay is None):
        raise typer.BadParameter("Pass either --sigma-rel or --decay.")
    target: Any = decay if sigma_rel is None else jax_ema.schedules.power(sigma_rel=sigma_rel)
    run = run_reading.read(folder, reading)
    average = jax_ema.posthoc.weights(run, target, count=count, max_error=max_error)
    fit = jax_ema.posthoc.fit(run, target, count=count)
    Destination(dst, dtype, force, layout, base).write("Reading snapshots", average)
    used = (fit.coefficients != 0).sum()
    display.say(f"Made {target!r} at count {average.count} from {used} stored averages.")
    display.say(f"Fit error: {fit.error:.2%} of that average's distance from the trained weights.")


def _function_flag(text: str) -> Any:
    return typer.Option(metavar="MODULE:FUNCTION", help=text, show_default=False)


@with_flag_groups
def sweep(
    reading: Reading,
    run_reading: RunReading,
    folder: RunFolder,
    evaluate: Annotated[
        str, _function_flag("From a state dict, or the model of --model, to a loss.")
    ],
    model: Annotated[
        str | None, _function_flag("Returns the PyTorch or Flax model, or (model, rules).")
    ] = None,
    batches: Annotated[
        str | None, _function_flag("Returns training data, for a PyTorch model's batch norm.")
    ] = None,
    keep_statistics: Annotated[
        bool, typer.Option("--keep-statistics", help="Score with the stored batch statistics.")
    ] = False,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help=f"For the winner. {DESTINATION}")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="An image of the losses.")] = None,
    max_evaluations: Annotated[
        int, typer.Option(min=1, help="The most calls of the function.")
    ] = 24,
    count: Annotated[int | None, typer.Option(min=1, help="The latest end to try.")] = None,
    dtype: Dtype = None,
    force: Force = False,
    layout: Layout = table.DEFAULT,
    base: Base = None,
    max_error: Annotated[
        float, typer.Option(min=0, help="The largest fit error of the decay that it advises.")
    ] = 0.25,
) -> None:
    """Find the weights of a run that have the lowest loss, and write them."""
    from jax_ema.posthoc import _reconstructing

    if plot:
        _check_plot(plot, force)
    score = inputs.load_function("--evaluate", evaluate)
    user = _UserModel(*inputs.build_model(model)) if model else _UserModel(None, ())
    training_data = _load_batches(batches, keep_statistics, user.model)
    run = run_reading.read(folder, reading)
    last, name = run.averages[-1]
    stored = jax_ema.posthoc.weights(run, name, count=last)
    destination = Destination(output, dtype, force, layout, base) if output else None
    if destination:
        destination.check(user.convert_for(destination, dataclasses.replace(stored, role="ema")))
    result = jax_ema.posthoc.sweep(
        run,
        lambda weights: score(user.wrap(weights, stored)),
        like=None if user.rules else user.model,
        count=count,
        batches=training_data,
        max_error=max_error,
        max_evaluations=max_evaluations,
        progress=True,
    )
    for line in str(result).split("\n"):
        display.say(line)
    if destination:
        won = result.winner
        winner = _reconstructing.build_lazily(run, won._fit, won._point.target, won.count)
        winner = _take_statistics(winner, result.weights()) if batches else winner
        destination.write("Writing the winner", user.convert_for(destination, winner))
    if plot:
        plot.parent.mkdir(parents=True, exist_ok=True)
        result.plot(plot)
        display.say(f"Drew {plot}.")


def _load_batches(function: str | None, keep_statistics: bool, model: Any) -> Any:
    """The `batches` of `posthoc.sweep`."""
    if function is None:
        return False if keep_statistics else None
    if keep_statistics or not is_torch(model, "Module"):
        raise typer.BadParameter(
            "--batches goes with a PyTorch module as --model, and not with --keep-statistics. For "
            "a Flax model, pass batches= to posthoc.sweep in Python."
        )
    return inputs.load_function("--batches", function)()


def _check_plot(path: Path, force: bool) -> None:
    from jax_ema.posthoc import _plotting

    if path.exists() and not force:
        raise refuse_to_replace(path)
    try:
        formats = _plotting.make_figure().canvas.get_supported_filetypes()
    except ImportError as error:
        raise typer.BadParameter(str(error)) from error
    if path.suffix[1:].lower() not in formats:
        raise typer.BadParameter("--plot takes an image's name, such as sweep.png or sweep.pdf.")


@dataclasses.dataclass(frozen=True)
class _UserModel:
    """What `--model` gave, if it was given."""

    model: Any
    rules: Any

    def wrap(self, candidate: Any, stored: Weights) -> Any:
        """A candidate as the user's function gets it. `stored` are any weights of the run."""
        if self.rules:
            return jax_ema.pytorch.to_flax(candidate, self.model, rules=self.rules)
        if self.model is None and stored.framework != "jax" and importlib.util.find_spec("torch"):
            return jax_ema.pytorch.to_torch(candidate)
        return candidate

    def convert_for(self, destination: Destination, weights: Weights) -> Weights:
        """A Flax model converts the weights, where `convert --model` would."""
        to = destinations.find_framework(destination.path, destination.layout)
        is_flax = self.model is not None and not is_torch(self.model, "Module")
        if not is_flax or (weights.framework or "pytorch") == to:
            return weights
        return jax_ema.convert(weights, self.model, to=to, rules=self.rules)


def _take_statistics(weights: Weights, module: Any) -> Weights:
    state = {name: value for name, value in module.state_dict().items() if order.is_statistic(name)}
    renewed = jax_ema.pytorch.strip_prefixes(as_weights(state).tensors, like=weights)
    return dataclasses.replace(weights, tensors={**weights.tensors, **renewed})
