"""Says where a port parts from its PyTorch model, and why."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jax_ema.pytorch._compare import (
    activation_matching,
    input_order,
    layer_settings,
    torch_watching,
    usual_mistakes,
)
from jax_ema.pytorch._compare.activation_matching import Catalogue, Match
from jax_ema.pytorch._compare.comparison import Comparison, Row
from jax_ema.pytorch._compare.layer_settings import Cause
from jax_ema.pytorch._compare.port_tracing import Trace
from jax_ema.pytorch._compare.programs import MOVES, Program
from jax_ema.pytorch._compare.torch_recording import Event, Recorder

_TRIALS = 80  # Each runs the PyTorch model as far as the fault.


@dataclasses.dataclass(frozen=True)
class Observations:
    """`matches` has the port's nearest value for each of the `events`."""

    model: Any
    weights: Mapping[str, Any]
    inputs: Any
    trace: Trace
    events: list[Event]
    catalogue: Catalogue
    matches: list[Match]

    @property
    def program(self) -> Program:
        return self.trace.program

    def agrees_under(self, weights: Mapping[str, Any], number: int) -> bool:
        """Whether the port has an event once PyTorch has these weights."""
        recorder, tolerance = Recorder(only=number), self.matches[number].tolerance
        torch_watching.watch(self.model, self.inputs, recorder, weights)
        return any(self.catalogue.find(e, tolerance).agrees for e in recorder.events[number:])

    def list_agreeing(self, number: int) -> list[int]:
        """The events that this one was made from, and that the port has too."""
        ancestors = self.events[number].ancestors
        return [n for n in range(number) if ancestors >> n & 1 and self.matches[n].agrees]

    def find_start(self, number: int) -> int:
        """The port's last operation that is known to be right on the way to an event."""
        source = self.events[number].source
        if source is not None and self.matches[source].agrees:
            return self.matches[source].at
        return max((self.matches[n].at for n in self.list_agreeing(number)), default=-1)


def locate(verdict: Comparison, observed: Observations) -> Comparison:
    """The verdict, with the first module where the two part and the likely cause."""
    result = _locate_first(verdict, observed)
    if result.ok:
        return result
    others = layer_settings.list_differences(observed.program, observed.events)
    notes = [note for note in others if note.text != result.cause or len(note.modules) > 1]
    lines = [note.show() for note in notes]
    return dataclasses.replace(
        result,
        _notes=(*(["Settings that differ:", *lines] if lines else []), *result._notes),
        _is_proved=result._is_proved or bool(others),
    )


def _locate_first(verdict: Comparison, observed: Observations) -> Comparison:
    first = (
        None if verdict.ok else activation_matching.find_first(observed.events, observed.matches)
    )
    if proof := _prove_setting(observed, first, verdict.ok):
        return _report(verdict, observed, *proof)
    if first is not None:
        return _report(verdict, observed, first, _explain(observed, first))
    if verdict.ok:
        return verdict
    text = "Every layer agrees, so the outputs differ in order, shape or a last step."
    last = next((event.module for event in reversed(observed.events) if event.module), "")
    line = _find_line(observed.program, [len(observed.program.operations) - 1])
    return dataclasses.replace(verdict, first=last, cause=text, line=line)


def _prove_setting(
    observed: Observations, first: int | None, is_ok: bool
) -> tuple[int, Cause] | None:
    """The earliest event, up to `first`, whose layer provably has another setting in the port."""
    for number, event in enumerate(observed.events[: None if first is None else first + 1]):
        if not event.settings:
            continue
        start, match = observed.find_start(number), observed.matches[number]
        if not is_ok and match.at <= start:  # A new batch norm changes nothing.
            cause = layer_settings.find_batch_statistics(observed.program, event, start)
        else:
            cause = layer_settings.prove(observed.program, event, match, start)
        if cause:
            return number, cause
    return None


def _report(
    verdict: Comparison, observed: Observations, first: int, cause: Cause | None
) -> Comparison:
    event = observed.events[first]
    if cause and cause.at is not None:
        suspects: Iterable[int] = [cause.at]
    else:
        suspects = _list_suspects(observed, first, observed.find_start(first))
    return dataclasses.replace(
        verdict,
        ok=False,
        first=(cause and cause.module) or event.module or event.reader or "",
        line=_find_line(observed.program, suspects),
        cause=cause.text if cause else None,
        _rows=tuple(_tabulate(observed, first, cause.reordered if cause else None)),
        _is_proved=cause is not None and not cause.is_about_weights,
    )


def _explain(observed: Observations, first: int) -> Cause | None:
    event = observed.events[first]
    before = [observed.events[n] for n in observed.list_agreeing(first)]
    if cause := layer_settings.suspect(observed.program, event, observed.find_start(first), before):
        return cause
    if observed.weights:  # Trials change the model's own weights, and here others stand in.
        return None
    found = usual_mistakes.list_trials(observed.model, event.module, observed.events[: first + 8])
    trials = itertools.islice(found, _TRIALS)
    return _find_reordered_input(observed, first) or next(
        (
            Cause(text, is_about_weights=all(name.endswith(("weight", "bias")) for name in weights))
            for text, weights in trials
            if observed.agrees_under(weights, first)
        ),
        None,
    )


def _find_reordered_input(observed: Observations, first: int) -> Cause | None:
    """It is the cause if PyTorch agrees once its layer takes the inputs in the port's order."""
    event = observed.events[first]
    layer, source = observed.model.get_submodule(event.module), event.source
    weight: Any = dict(layer.named_parameters(recurse=False)).get("weight")
    if source is None or weight is None or not observed.matches[source].agrees:
        return None
    recorder = Recorder(only=source)
    torch_watching.watch(observed.model, observed.inputs, recorder)
    axis, own_axis = (1 if weight.ndim > 2 else -1), int(type(layer).__name__ != "Conv1D")
    if weight.ndim < 2 or recorder.value.shape[axis] != weight.shape[own_axis]:
        return None
    limit, name = observed.matches[source].tolerance, f"{event.module}.weight".lstrip(".")
    for order in input_order.list_orders(recorder.value, axis, observed.trace, limit):
        moved = weight.movedim(own_axis, 0)[order].movedim(0, own_axis)
        if observed.agrees_under({name: moved}, first):
            text = input_order.describe(order, event.module or "the model")
            return Cause(text, observed.matches[source].at, is_about_weights=True, reordered=source)
    return None


def _list_suspects(observed: Observations, first: int, start: int) -> Iterable[int]:
    """The operation that comes near or, failing that, those that take the last right value."""
    if observed.matches[first].is_near:
        return [observed.matches[first].at]
    program = observed.program
    while True:
        made = program.arguments if start < 0 else program.operations[start].outputs
        users = sorted(at for value in made for at in program.users[value])
        if not users or program.operations[users[0]].name not in MOVES:
            return users or [start]
        start = users[0]


def _find_line(program: Program, places: Iterable[int]) -> str | None:
    lines = (program.operations[at].find_line() for at in places if at >= 0)
    return next(filter(None, lines), None)


def _tabulate(observed: Observations, first: int, reordered: int | None) -> Iterator[Row]:
    for number in range(max(first - 4, 0), min(first + 3, len(observed.events))):
        event, match = observed.events[number], observed.matches[number]
        label = f"input of {event.reader}" if event.reader else event.module or "(model)"
        verdict = "agrees" if match.agrees else "differs" if number > first else "not formed"
        special = {first: "<- parts here", reordered: "in another order"}
        yield Row(label, match.distance, special.get(number, verdict))
