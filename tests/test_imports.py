"""Imports point one way."""

import ast
from pathlib import Path

import pytest

import jax_ema

PACKAGE = Path(jax_ema.__file__).parent
BASE = {"_errors", "_weights", "_storage"}
PUBLIC = {"", "checkpoint", "posthoc", "presets", "pytorch", "schedules"}
MAY_IMPORT = {
    "_weights": {"_errors"},
    "_storage": {"_errors"},
    "_core": {"_errors"},
    "_formats": BASE,
    "_orbax": BASE | {"_core"},
    "_layouts": BASE | {"_formats", "_orbax"},
    "_layers": {"_errors", "_weights", "_core"},
    "_porting": BASE | {"_core", "_formats", "_layouts", "_layers", "_orbax"},
    "_comparing": {"_errors", "_weights", "_core"},
    "_finding": {"_errors", "_weights", "_core", "_layers", "_comparing", "_porting"},
    "posthoc": BASE | PUBLIC | {"_core", "_orbax"},
    "_cli": PUBLIC | {"_errors"},
}
WITHOUT_JAX = ("_weights", "_storage", "_formats", "_layouts", "_cli")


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
