"""Imports point one way, a name means one class, and each job loads only what it needs."""

import ast
import collections
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import jax_ema

PACKAGE = Path(jax_ema.__file__).parent
# In each folder, a part may import only the parts that are listed before it.
ORDERS = {
    "": "_base _trees _core schedules presets _files checkpoint pytorch posthoc _cli __main__",
    "_files": "storage formats index optimizers saved_run layouts reading writing",
    "_files/reading": "naming pairing proposals result checks decision views runs reading",
    "checkpoint": "_saving _filling _restoring _evaluating",
    "pytorch": "_converting _compare _runs _find_rules",
}
# What a part may not import, although the order would allow it.
BARRED = {
    "_base": "jax optax flax orbax",
    "_trees": "flax orbax",
    "_core": "flax orbax",
    "_files": "jax optax flax orbax jax_ema._trees jax_ema._core jax_ema.schedules jax_ema.presets",
    "_cli": "jax optax flax orbax jax_ema._trees jax_ema._core",
}
ORBAX_WRITER = PACKAGE / "_files/writing/orbax"  # It is imported when a folder is written.


def list_files(part):
    return [*(PACKAGE / part).rglob("*.py"), *PACKAGE.glob(f"{part}.py")]


def find_imports(files, barred):
    """Where the files import one of these modules or a name from it, inside functions too."""
    starts = tuple(f"{module}." for module in barred)
    return [
        f"{file.relative_to(PACKAGE)} imports {name}"
        for file in files
        for name in list_imported_names(file)
        if f"{name}.".startswith(starts)
    ]


def list_imported_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", ORDERS)
def test_every_part_has_its_place_in_the_order(folder):
    parts = {path.stem for path in (PACKAGE / folder).glob("*.py")} - {"__init__"}
    parts |= {path.parent.name for path in (PACKAGE / folder).glob("*/__init__.py")}
    assert parts == set(ORDERS[folder].split())


@pytest.mark.parametrize("folder", ORDERS)
def test_a_part_imports_only_those_before_it(folder):
    parts = [Path(folder, name) for name in ORDERS[folder].split()]
    modules = [".".join(["jax_ema", *part.parts]) for part in parts]
    for position, part in enumerate(parts):
        assert find_imports(list_files(part), modules[position + 1 :]) == []


@pytest.mark.parametrize("part", BARRED)
def test_a_part_imports_nothing_that_it_is_barred_from(part):
    files = [file for file in list_files(part) if file.parent != ORBAX_WRITER]
    assert files
    assert find_imports(files, BARRED[part].split()) == []


def test_no_two_classes_share_a_name():
    nodes = (n for file in PACKAGE.rglob("*.py") for n in ast.walk(ast.parse(file.read_text())))
    counts = collections.Counter(n.name.lstrip("_") for n in nodes if isinstance(n, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_import_statement_names_torch():
    assert find_imports(PACKAGE.rglob("*.py"), ["torch"]) == []


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "pytorch.write('w.pt', ema=pytorch.read('in').weights()); "
            "pytorch.read('w.pt').ema()['w']",
            "jax torch ml_dtypes",
        ),
        (
            "tx = jax_ema.ema(jax_ema.presets.timm()); jax_ema.ema_params(tx.init(1.0))",
            "flax orbax torch",
        ),
    ],
    ids=["files", "training"],
)
def test_each_job_loads_only_what_it_needs(tmp_path, code, absent):
    safetensors.numpy.save_file({"w": np.ones(2)}, tmp_path / "in")
    check = f"assert not set({absent.split()}) & set(sys.modules)"
    script = f"import sys, jax_ema; from jax_ema import pytorch; {code}; {check}"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_an_average_needs_no_private_module_of_jaxlib():
    code = (
        "import sys, jax, optax; sys.modules['jaxlib.xla_client'] = None\n"
        "del sys.modules['jaxlib'].xla_client\n"
        "import jax_ema; tx = jax_ema.ema(0.5); w = {'w': jax.numpy.zeros(2)}\n"
        "_, state = jax.jit(tx.update)({'w': jax.numpy.ones(2)}, tx.init(w), w)\n"
        "assert jax_ema.ema_params(state)['w'].tolist() == [0.5, 0.5]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
