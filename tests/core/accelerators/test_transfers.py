"""The order that a traced step forces on the transfers of an offloaded average.

It bounds how much of the average is on the device at once, for any compiler that respects
`optimization_barrier`. Nothing is compiled or run.
"""

from typing import NamedTuple

import jax
import pytest
from abstract_steps import OFFLOADED, make_abstract_mesh, make_step
from jax.extend.core import Var

import jax_ema

TILE = (16, 128)  # A TPU stores an array's last two axes in tiles of up to this size.


class Fetch(NamedTuple):
    nbytes: int
    after: frozenset[int]  # The earlier fetches whose results are back on the host by then.


def list_inner_programs(equation):
    return [value for value in jax.tree.leaves(equation.params) if hasattr(value, "eqns")]


def walk(program):
    for equation in program.eqns:
        yield equation
        for inner in list_inner_programs(equation):
            yield from walk(inner)


def is_on_host(variable):
    return getattr(variable.aval, "memory_space", None) == jax.memory.Space.Host


def count_fetched_bytes(equation):
    """What one pass through the equation brings from the host. A loop's passes take turns."""
    if equation.primitive.name == "device_put":
        pairs = zip(equation.invars, equation.outvars, strict=True)
        moved = [new.aval for old, new in pairs if is_on_host(old) and not is_on_host(new)]
        return sum(array.size * array.dtype.itemsize for array in moved)
    inner = [one for program in list_inner_programs(equation) for one in program.eqns]
    return sum(map(count_fetched_bytes, inner))


def list_fetches(program):
    """The fetches in the one branch that updates the average."""
    conds = [equation for equation in walk(program) if equation.primitive.name == "cond"]
    branches = [branch for cond in conds for branch in cond.params["branches"]]
    (updating,) = (branch for branch in branches if any(map(count_fetched_bytes, branch.eqns)))
    fetches, awaited = [], {}
    for equation in updating.eqns:
        inputs = [variable for variable in equation.invars if isinstance(variable, Var)]
        earlier = frozenset().union(*(awaited.get(variable, ()) for variable in inputs))
        if nbytes := count_fetched_bytes(equation):
            fetches.append(Fetch(nbytes, earlier))
            earlier |= {len(fetches) - 1}
        awaited |= dict.fromkeys(equation.outvars, earlier)
    return fetches


def count_bytes_beside(fetches, position):
    """One fetch, and all those that are neither before nor after it."""
    return sum(
        other.nbytes
        for at, other in enumerate(fetches)
        if at not in fetches[position].after and position not in other.after
    )


@pytest.fixture(scope="module", params=OFFLOADED, ids=str)
def traced(request):
    """A step's program, and the size of the whole model."""
    model, count, axis = request.param
    link, mesh = jax_ema.ema(offload=True, every=10), make_abstract_mesh("tpu", count)
    step = make_step(link, model, mesh, axis=axis, on_host=True)
    return step.trace().jaxpr, step.model_bytes * count


def test_little_of_the_average_can_be_in_flight(traced):
    program, model_bytes = traced
    fetches = list_fetches(program)
    most = max(count_bytes_beside(fetches, position) for position in range(len(fetches)))
    assert most / model_bytes <= 0.08


@pytest.mark.parametrize(
    "traced", [case for case in OFFLOADED if case[0] == "140 leaves"], ids=str, indirect=True
)
def test_a_group_may_come_in_while_the_one_before_goes_out(traced):
    fetches = list_fetches(traced[0])
    waits = list(dict.fromkeys(fetch.after for fetch in fetches))  # A group's fetches share theirs.
    starts = [[fetch.after for fetch in fetches].index(awaited) for awaited in waits]
    assert len(starts) > 40
    for start in starts[1:]:
        assert start - 1 not in fetches[start].after


@pytest.mark.parametrize(
    "traced", [case for case in OFFLOADED if case[0] != "140 leaves"], ids=str, indirect=True
)
def test_no_slice_cuts_a_tile(traced):
    slices = [one for one in walk(traced[0]) if one.primitive.name == "dynamic_slice"]
    from_host = [one for one in slices if is_on_host(one.invars[0])]
    assert from_host
    for equation in from_host:
        whole, part = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
        for length, width, tile in zip(whole[::-1], part[::-1], TILE[::-1], strict=False):
            assert width % tile in (0, length % tile), (whole, part)
