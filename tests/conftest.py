import importlib.util
import os

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# A missing torch is an error, except in the run that proves the package works without it.
WITHOUT_TORCH = os.environ.get("JAX_EMA_TEST_WITHOUT_TORCH") == "1"
collect_ignore = ["with_torch"] if WITHOUT_TORCH else []


def pytest_sessionstart():
    if WITHOUT_TORCH and importlib.util.find_spec("torch"):
        raise pytest.UsageError("JAX_EMA_TEST_WITHOUT_TORCH is set, but torch is installed.")
