import gc
import weakref

import jax.numpy as jnp
import pytest

from jax_ema import CheckpointError, checkpoint
from jax_ema._base import collector


def test_a_call_leaves_the_collector_as_it_was_even_if_it_fails(tmp_path):
    before = gc.get_threshold(), gc.isenabled()
    checkpoint.save(tmp_path / "run", {"w": jnp.ones(2)})
    with pytest.raises(CheckpointError):
        checkpoint.restore(tmp_path / "run", {"other": jnp.ones(2)})
    assert (gc.get_threshold(), gc.isenabled()) == before


def test_calls_that_overlap_as_in_two_threads_leave_it_as_it_was():
    before = gc.get_threshold()
    first, second = collector.young_only(), collector.young_only()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == before


def test_short_lived_garbage_is_freed_during_a_call():
    class Node:
        pass

    with collector.young_only():
        node = Node()
        node.itself, gone = node, weakref.ref(node)
        del node
        survivors = [[] for _ in range(100_000)]
        assert survivors and gone() is None
