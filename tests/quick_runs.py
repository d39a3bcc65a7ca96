"""A pytest plugin that keeps the usual run short. CONTRIBUTING.md describes its markers."""

import gc
import importlib.metadata
import os
from pathlib import Path

import pytest

# XLA aborts on a flag that it does not know, so each entry has been tried on its own jaxlib.
_QUICK_FLAGS = {
    "0.10.2": "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
}
_MAPS, _MOST_MAPS = Path("/proc/self/maps"), 30_000
_compiles_quickly = pytest.StashKey[bool]()


def pytest_configure(config):
    """Most tests compile many tiny programs and run each once. A caller's XLA_FLAGS win."""
    flags = _QUICK_FLAGS.get(importlib.metadata.version("jaxlib"))
    is_quick = flags is not None and os.environ.setdefault("XLA_FLAGS", flags) == flags
    config.stash[_compiles_quickly] = is_quick


def pytest_runtest_setup(item):
    if item.config.stash[_compiles_quickly]:
        _switch_optimizer(is_off=item.get_closest_marker("optimized") is None)


def _switch_optimizer(is_off):
    import jax

    if jax.config.read("jax_disable_most_optimizations") != is_off:
        jax.config.update("jax_disable_most_optimizations", is_off)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(is_off))  # For child processes.
        jax.clear_caches()  # Their keys do not include this setting.


def pytest_runtest_teardown():
    """Compiled programs take memory maps, and XLA crashes once Linux's 65,530 are used up."""
    if _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > _MOST_MAPS:
        import jax

        jax.clear_caches()


def pytest_collection_finish():
    """The imported libraries live until the end, so the collector need not walk them again."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Marks as `slow_repeat` each case of a test that its `usual_cases` marker does not name."""
    cases = yield
    if isinstance(cases, list) and cases and (usual := cases[0].get_closest_marker("usual_cases")):
        ids = [case.callspec.id for case in cases]
        if not usual.args or not set(usual.args) <= set(ids):
            pytest.fail(f"usual_cases must name some of {ids}, not {usual.args}.", pytrace=False)
        for case in cases:
            if case.callspec.id not in usual.args:
                case.add_marker(pytest.mark.slow_repeat)
    return cases
