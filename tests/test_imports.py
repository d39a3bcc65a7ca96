"""Imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import jax_ema

PACKAGE = Path(jax_ema.__file__).parent
BASE = {"_errors", "_weights", "_storage"}
PUBLIC = {"", "checkpoint", "posthoc", "presets", "pytorch", "schedules"}
INDEX = BASE | {"_formats", "_index"}
READ = INDEX | {"_optimizers", "_layouts", "_read"}
MAY_IMPORT = {
    "_weights": {"_errors"},
    "_storage": {"_errors"},
    "_core": {"_errors", "_chains"},
    "_formats": BASE,
    "_index": INDEX,
    "_optimizers": INDEX,
    "_layouts": INDEX | {"_optimizers", "_chains"},
    "_read": READ,
    "_orbax": BASE | {"_core", "_formats"},
    "_write": READ | {"_orbax"},
    "_convert": {"_errors", "_weights", "_core", "_index"},
    "_runs": READ | {"_core", "_convert", "_orbax", "presets"},
    "_compare": {"_errors", "_weights", "_core"},
    "_find_rules": {"_errors", "_weights", "_core", "_convert", "_compare"},
    "posthoc": READ | PUBLIC | {"_core", "_orbax", "_convert", "_runs"},
    "_cli": PUBLIC | {"_errors", "_layouts", "_storage", "_read", "_weights"},
}
WITHOUT_JAX = sorted((READ | {"_write", "_cli"}) - {"_errors"})


def imports(layer):
    """Every dotted name that the layer imports, inside functions too."""
    for file in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(name):
    first = [*name.split("."), ""][1]
    return first if (PACKAGE / first).is_dir() or (PACKAGE / f"{first}.py").exists() else ""


def test_every_folder_is_a_layer():
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == set(MAY_IMPORT)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    ours = {layer_of(name) for name in imports(layer) if name.split(".")[0] == "jax_ema"}
    assert ours - {layer} <= MAY_IMPORT[layer]


@pytest.mark.parametrize("layer", WITHOUT_JAX)
def test_files_need_no_framework(layer):
    assert not {name.split(".")[0] for name in imports(layer)} & {"jax", "flax", "orbax", "torch"}


def test_an_average_needs_no_private_module_of_jaxlib():
    code = (
        "import sys, jax, optax; sys.modules['jaxlib.xla_client'] = None\n"
        "del sys.modules['jaxlib'].xla_client\n"
        "import jax_ema; tx = jax_ema.ema(0.5); w = {'w': jax.numpy.zeros(2)}\n"
        "_, state = jax.jit(tx.update)({'w': jax.numpy.ones(2)}, tx.init(w), w)\n"
        "assert jax_ema.ema_params(state)['w'].tolist() == [0.5, 0.5]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
