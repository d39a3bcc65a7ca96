import importlib.util
import os
import shlex
import sys

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
if "cpu" not in os.environ.get("JAX_PLATFORMS", "cpu") and os.environ["JAX_PLATFORMS"]:
    os.environ["JAX_PLATFORMS"] += ",cpu"
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")  # A GPU defaults to TF32.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share it.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's threads spin while workers use the cores.

import pytest
from hypothesis import settings

from jax_ema import _cli

pytest_plugins = ["quick_runs"]
settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# A missing torch is an error, except in the run that proves the package works without it.
WITHOUT_TORCH = os.environ.get("JAX_EMA_TEST_WITHOUT_TORCH") == "1"
collect_ignore_glob = ["*with_torch"] if WITHOUT_TORCH else []
collect_ignore = ["trainers"]  # They need an environment of their own, and run only when named.


def pytest_sessionstart():
    if WITHOUT_TORCH and importlib.util.find_spec("torch"):
        raise pytest.UsageError("JAX_EMA_TEST_WITHOUT_TORCH is set, but torch is installed.")


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a `jax-ema` command in the test's folder, checks its status and gives its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["jax-ema", *shlex.split(line)])
        sys.modules.pop("my_model", None)
        with pytest.raises(SystemExit) as stop:
            _cli.main()
        output = "".join(capsys.readouterr())
        assert stop.value.code == status, output
        return output

    return run


@pytest.fixture
def on_cpu():
    """For tests that compare one device with several, bit for bit."""
    import jax

    with jax.default_device(jax.devices("cpu")[0]):
        yield
