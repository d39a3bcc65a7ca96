"""Says where a port parts from its PyTorch model, and why."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jax_ema._comparing import matching, settings, trials, watching
from jax_ema._comparing.matching import Catalogue, Match
from jax_ema._comparing.programs import MOVES, Program
from jax_ema._comparing.recording import Event, Recorder
from jax_ema._comparing.reports import Comparison, Row
from jax_ema._comparing.settings import Cause

_TRIALS = 80  # Each runs the PyTorch model as far as the fault.


@dataclasses.dataclass(frozen=True)
class Evidence:
    """`matches` has the port's nearest value for each of the `events`."""

    model: Any
    weights: Mapping[str, Any]
    inputs: Any
    program: Program
    events: list[Event]
    catalogue: Catalogue
    matches: list[Match]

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


def locate(verdict: Comparison, evidence: Evidence) -> Comparison:
    events, matches = evidence.events, evidence.matches
    first = None if verdict.ok else matching.find_first(events, matches)
    cause = None
    for number in range(len(events) if first is None else first + 1):
        if events[number].settings:
            start = evidence.find_start(number)
            cause = settings.prove(evidence.program, events[number], matches[number], start)
            if not verdict.ok and matches[number].at <= start:  # A new batch norm changes nothing.
                cause = settings.find_batch_statistics(evidence.program, events[number], start)
            if cause:
                first = number
                break
    if first is None:
        if verdict.ok:
            return verdict
        text = "Every layer agrees, so the outputs differ in order, shape or a last step."
        last = next((event.module for event in reversed(events) if event.module), "")
        line = _find_line(evidence.program, [len(evidence.program.operations) - 1])
        return dataclasses.replace(verdict, first=last, cause=text, line=line)
    cause = cause or _explain(evidence, first)
    event, start = events[first], evidence.find_start(first)
    places = (
        [cause.at] if cause and cause.at is not None else _list_suspects(evidence, first, start)
    )
    return dataclasses.replace(
        verdict,
        ok=False,
        first=(cause and cause.module) or event.module or event.reader or "",
        line=_find_line(evidence.program, places),
        cause=cause.text if cause else None,
        _rows=tuple(_tabulate(evidence, first)),
    )


def _explain(evidence: Evidence, first: int) -> Cause | None:
    event, tolerance = evidence.events[first], evidence.matches[first].tolerance
    before = [evidence.events[n] for n in evidence.list_agreeing(first)]
    if cause := settings.suspect(evidence.program, event, evidence.find_start(first), before):
        return cause
    # Trials change the model's own weights, so they say nothing where others stand in.
    found = trials.list_trials(evidence.model, event.module, evidence.events[: first + 8])
    for text, weights in itertools.islice(found, 0 if evidence.weights else _TRIALS):
        recorder = Recorder(only=first)
        watching.watch(evidence.model, evidence.inputs, recorder, weights)
        if any(evidence.catalogue.find(e, tolerance).agrees for e in recorder.events[first:]):
            return Cause(text)
    return None


def _list_suspects(evidence: Evidence, first: int, start: int) -> Iterable[int]:
    """The operation that comes near or, failing that, those that take the last right value."""
    if evidence.matches[first].is_near:
        return [evidence.matches[first].at]
    program = evidence.program
    while True:
        made = program.arguments if start < 0 else program.operations[start].outputs
        users = sorted(at for value in made for at in program.users[value])
        if not users or program.operations[users[0]].name not in MOVES:
            return users or [start]
        start = users[0]


def _find_line(program: Program, places: Iterable[int]) -> str | None:
    lines = (program.operations[at].find_line() for at in places if at >= 0)
    return next(filter(None, lines), None)


def _tabulate(evidence: Evidence, first: int) -> Iterator[Row]:
    for number in range(max(first - 4, 0), min(first + 3, len(evidence.events))):
        event, match = evidence.events[number], evidence.matches[number]
        label = f"input of {event.reader}" if event.reader else event.module or "(model)"
        verdict = "agrees" if match.agrees else "differs" if number > first else "not formed"
        yield Row(label, match.distance, "<- parts here" if number == first else verdict)
