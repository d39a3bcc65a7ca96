"""Gives each site its tensors, in the order in which the port uses them.

A matrix is confirmed when its product is PyTorch's, which also proves all that came before it.
Where none is, the search goes back over the choices that nothing has proved yet.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jax_ema.pytorch._compare import fingerprints, outputs
from jax_ema.pytorch._compare.port_tracing import Trace
from jax_ema.pytorch._compare.programs import Values
from jax_ema.pytorch._converting.axes import Formula
from jax_ema.pytorch._converting.rules import Reorder
from jax_ema.pytorch._find_rules import axis_formulas, flows
from jax_ema.pytorch._find_rules.choices import Chooser
from jax_ema.pytorch._find_rules.packings import Choice
from jax_ema.pytorch._find_rules.port_runner import Runner
from jax_ema.pytorch._find_rules.sites import Site

TRIES_AT_A_PLACE, TRIES = 400, 2000
_SPAN = 200  # The most sites that one repair goes back over.
_MOST_CHOICES = 60  # For one matrix.
_KEEP = Choice(())
Variation = Callable[[Site, Choice], Iterable[Choice]]


class Search:
    """After `run`: `chooser.made` has the result, and `idle` the matrices that had no effect."""

    def __init__(
        self, every: list[Site], chooser: Chooser, runner: Runner, trace: Trace, expected: Any
    ) -> None:
        self._sites, self._chooser, self._runner = every, chooser, runner
        self._trace, self._expected = trace, expected
        self._tolerance = max(1e-3, 16 * trace.program.find_precision())
        self._stops = [site.at for site in every] + [len(trace.program.operations)]
        self._open: dict[Site, Values] = {}  # The unproved sites, with the values before each.
        self._proofs: dict[Site, int] = collections.Counter()
        self._is_lost = False
        self.idle: list[Site] = []
        self.tries = 0

    def run(self, advance: Callable[[], object]) -> None:
        values = self._runner.run({}, 0, self._stops[0])
        for number, site in enumerate(self._sites):
            choice = self._confirm(site, values)
            if choice is None and not self._is_lost:
                values = self._repair(number, site.ancestors, values)
                choice = self._confirm(site, values)
            if site.product is not None:
                self._prove(site, number, choice)
            self._open[site] = values
            values = self._take(number, choice or self._guess(site, values), values)
            advance()
        if not self._is_lost and not self._passes(len(self._sites), values):
            self._repair(len(self._sites), self._sites, values)

    def _guess(self, site: Site, values: Values) -> Choice:
        return next(self._list(site, values), _KEEP)

    def _list(self, site: Site, values: Values) -> Iterator[Choice]:
        if site.product is None:
            return self._chooser.list_choices(site)
        return self._chooser.list_choices(site, self._take_operand(site, values))

    def _take_operand(self, site: Site, values: Values) -> np.ndarray:
        operand = self._chooser.flow.find_operand(site.product or 0)
        return fingerprints.take(self._runner.fetch(values, operand))

    def _confirm(self, site: Site, values: Values) -> Choice | None:
        choices = itertools.islice(self._list(site, values), 2 if self._is_lost else _MOST_CHOICES)
        found = next((choice for choice in choices if self._fits(site, choice, values)), None)
        return _KEEP if found is None and site.product is None else found

    def _fits(self, site: Site, choice: Choice, values: Values) -> bool:
        if site.product is None:
            return True
        known: list[Any] = [self._chooser.uses[name].energies for name in choice.names]
        if any(energies is None for energies in known):
            return False
        self._runner.assign(site, self._chooser.compute(site, choice))
        return self._has_energies(site, choice, values)

    def _has_energies(self, site: Site, choice: Choice, values: Values) -> bool:
        known: list[Any] = [self._chooser.uses[name].energies for name in choice.names]
        ours = np.sort(self._runner.measure_energies(values, site))
        # A port may slice a fused leaf before it multiplies, and may fold a scale in.
        for theirs in (np.sort(e) for e in (*choice.pack(known, 0), *known) if len(e) == len(ours)):
            if ours.any() and theirs.any():
                scale = theirs.sum() / ours.sum() if len(ours) > 3 else 1
                if (
                    np.abs(ours * scale - theirs) <= self._tolerance * (theirs + theirs.mean())
                ).all():
                    return True
        return False

    def _take(self, number: int, choice: Choice, values: Values) -> Values:
        site, made = self._sites[number], self._chooser.made
        made[site] = choice
        if site in self._open:
            self._open[site] = values
        self._runner.assign(site, self._chooser.compute(site, choice) if choice.names else None)
        return self._runner.run(values, *self._stops[number : number + 2])

    def _forget(self, number: int) -> None:
        while len(self._chooser.made) > number:
            self._chooser.made.popitem()

    def _prove(self, site: Site, number: int, choice: Choice | None) -> None:
        self._is_lost = choice is None
        chooser = self._chooser
        for other in [other for other in site.ancestors if other in self._open]:
            if choice is not None:
                is_new = other.product is not None and other.template not in chooser.precedents
                has_rival = is_new and len(chooser.siblings[chooser.find_source(other)]) > 1
                if has_rival and self._lacks_effect(other, number, choice):
                    self.idle.append(other)
                chooser.precedents[other.template] = chooser.made[other]
            chooser.precedents.setdefault(other.template, chooser.made[other])
            self._proofs[other] += 1
            if choice is None or self._proofs[other] >= self._count_needed_proofs(other):
                del self._open[other]

    def _count_needed_proofs(self, site: Site) -> int:
        """A modulation's many parts take effect one after another."""
        parts = 1 if site.product is None else flows.count_parts(self._chooser.flow, site.product)
        return parts if parts > 3 else 1

    def _lacks_effect(self, site: Site, number: int, choice: Choice) -> bool:
        """With a single token, for one, nothing tells queries from keys."""
        arrays = self._chooser.compute(site, self._chooser.made[site])
        self._runner.assign(site, [np.flip(array) * 2 for array in arrays])
        values = self._runner.run(self._open[site], site.at, self._stops[number])
        self._runner.assign(site, arrays)
        return self._has_energies(self._sites[number], choice, values)

    def _measure_gap(self, stop: int, values: Values) -> float:
        """How far what reaches site number `stop`, or the outputs, are from PyTorch's."""
        if stop < len(self._sites):
            operand = self._take_operand(self._sites[stop], values)
            taken = {name for choice in self._chooser.made.values() for name in choice.names}
            theirs = (
                f for k, use in self._chooser.uses.items() if k not in taken for f in use.operands
            )
            return min((float(fingerprints.distance(f, operand)) for f in theirs), default=math.inf)
        results = (self._runner.fetch(values, value) for value in self._trace.program.results)
        pairs = outputs.pair(self._expected, list(zip(self._trace.keys, results, strict=True)))
        return max((pair.error for pair in pairs), default=math.inf)

    def _passes(self, stop: int, values: Values) -> bool:
        if stop < len(self._sites):
            return self._confirm(self._sites[stop], values) is not None
        return self._measure_gap(stop, values) < 10 * self._tolerance

    def _repair(self, stop: int, before: list[Site], values: Values) -> Values:
        """The values at site number `stop`, under the first choices that pass or the closest."""
        near = set(self._sites[max(stop - _SPAN, 0) : stop])
        doubtful = [site for site in before if site in self._open and site in near]
        if not doubtful:
            return values
        start, first = self._sites.index(doubtful[0]), self._open[doubtful[0]]
        least, closest = self._measure_gap(stop, values), dict(self._chooser.made)
        ends = self._explore_variations(start, stop, doubtful)
        for end, changed in itertools.islice(ends, min(TRIES_AT_A_PLACE, TRIES - self.tries)):
            self.tries += 1
            if self._passes(stop, end):
                return end
            # Among hundreds of unusual choices, one comes a little closer by chance.
            if (gap := self._measure_gap(stop, end)) < least / (4 if changed else 1):
                least, closest = gap, dict(self._chooser.made)
        self._forget(start)
        for number in range(start, stop):
            first = self._take(number, closest[self._sites[number]], first)
        return first

    def _explore_variations(
        self, start: int, stop: int, doubtful: list[Site]
    ) -> Iterator[tuple[Values, int]]:
        """The values at `stop` under each variation, with the fewest sites that it changes."""
        first = self._open[doubtful[0]]
        for vary, changes in self._list_variations(doubtful):
            for end in self._explore(start, stop, first, doubtful, vary, changes):
                yield end, changes.start

    def _explore(
        self,
        number: int,
        stop: int,
        values: Values,
        doubtful: list[Site],
        vary: Variation,
        changes: range,
    ) -> Iterator[Values]:
        """Every way on to `stop` on which `vary` alters as many sites as `changes` allows."""
        if number == stop:
            if 0 in changes:
                yield values
            return
        site = self._sites[number]
        self._forget(number)
        plain = self._list_plain(site, values, site in doubtful)
        options = [(choice, 0) for choice in plain]
        if site in doubtful and changes.stop > 1:
            options += [(other, 1) for other in _list_varied(site, plain, vary)]
        for choice, cost in options:
            self._forget(number)
            after = self._take(number, choice, values)
            left = range(changes.start - cost, changes.stop - cost)
            yield from self._explore(number + 1, stop, after, doubtful, vary, left)

    def _list_plain(self, site: Site, values: Values, is_doubtful: bool) -> list[Choice]:
        """The site's choices that need no variation: for a doubtful matrix, all that fit."""
        if not is_doubtful or site.product is None:
            return [self._confirm(site, values) or self._guess(site, values)]
        listed = dict.fromkeys(itertools.islice(self._list(site, values), _MOST_CHOICES))
        return [choice for choice in listed if self._fits(site, choice, values)]

    def _list_variations(self, doubtful: list[Site]) -> Iterator[tuple[Variation, range]]:
        """First the matrices change places. Then each kind of difference is tried, alone."""
        made = dict(self._chooser.made)
        yield self._choose_another, range(1)
        yield self._choose_another, range(1, 2)
        yield _add_offset, range(1, 4)
        matrices = {s: made[s] for s in doubtful if s.product is not None and made[s].names}
        yield from self._list_reorderings(matrices)
        yield from self._list_shuffles(matrices)
        yield self._choose_another, range(2, 4)

    def _list_reorderings(self, matrices: dict[Site, Choice]) -> Iterator[tuple[Variation, range]]:
        """By the sizes into which the port divides each matrix's product."""
        head_counts: list[int] = []
        formulas: list[Formula] = []
        for site, choice in matrices.items():
            later = flows.list_later_sizes(self._chooser.flow, site.product or 0)
            if choice.sizes:
                head_counts += [*later, 4, min(choice.sizes)]  # CodeGen's shards, and EDM's rows.
            formulas += axis_formulas.list_output_orders(later, self._count_outputs(choice)[0])
        for heads in dict.fromkeys(head_counts):
            yield functools.partial(_interleave, heads), range(1, 2)
        for formula in dict.fromkeys(formulas):
            yield functools.partial(self._reorder, formula), range(1, 5)

    def _list_shuffles(self, matrices: dict[Site, Choice]) -> Iterator[tuple[Variation, range]]:
        """For the products that the port cuts into equal parts."""
        counts = {
            site: flows.count_parts(self._chooser.flow, site.product or 0) for site in matrices
        }

        def shuffle(formula: Formula, site: Site, choice: Choice) -> Iterable[Choice]:
            fits = counts.get(site) == formula.known_size and not choice.sizes
            return self._reorder(formula, site, choice) if fits else ()

        for count in sorted(set(counts.values())):
            for formula in axis_formulas.list_part_orders(count):
                yield functools.partial(shuffle, formula), range(1, 3)

    def _choose_another(self, site: Site, choice: Choice) -> list[Choice]:
        if site.product is not None:
            return []
        listed = itertools.islice(self._chooser.list_choices(site), 10 if site.experts else 5)
        others = dict.fromkeys(listed if site.experts else (*listed, _KEEP))
        return [other for other in others if other != choice]

    def _count_outputs(self, choice: Choice) -> list[int]:
        return [self._chooser.tensors[name].shape[choice.axis] for name in choice.names]

    def _reorder(self, formula: Formula, site: Site, choice: Choice) -> Iterator[Choice]:
        """Of several fused layers, the last may stay as it is, as values do in a rotation."""
        if choice.orders or choice.part is not None or not _may_reorder(site, formula):
            return
        order, counts = (Reorder("", formula, choice.axis),), self._count_outputs(choice)
        if any(count % formula.known_size for count in counts):
            return
        if len(counts) > 1:
            yield dataclasses.replace(choice, orders=(order,) * (len(counts) - 1) + ((),))
        yield dataclasses.replace(choice, orders=(order,) * len(counts))


def _may_reorder(site: Site, formula: Formula) -> bool:
    """A matrix may have any order. A vector, such as a head's norm, follows only a rotation."""
    return site.product is not None or (len(site.shape) == 1 and "half" in formula.text)


def _list_varied(site: Site, plain: list[Choice], vary: Variation) -> list[Choice]:
    if site.leader and plain[0].names:  # Its leader has settled it.
        return []
    return [other for choice in plain for other in vary(site, choice)]


def _add_offset(site: Site, choice: Choice) -> list[Choice]:
    is_scale = site.unit.link.flax == "scale" and not site.is_bare and bool(choice.names)
    is_open = is_scale and not choice.is_offset and not site.has_given_link
    return [dataclasses.replace(choice, is_offset=True)] if is_open else []


def _interleave(heads: int, site: Site, choice: Choice) -> list[Choice]:
    fits = bool(choice.sizes) and all(size % heads == 0 for size in choice.sizes)
    return [dataclasses.replace(choice, heads=heads)] if fits and choice.heads == 1 else []
