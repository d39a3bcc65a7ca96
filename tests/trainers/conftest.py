"""These run the page "In your trainer" against the real packages. `.ci/full` installs them."""

import os
import sys
import types

import pytest

os.environ |= {
    "KERAS_BACKEND": "jax",
    # No package may report to a host, or look for a cloud's metadata server.
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "NO_GCE_CHECK": "true",
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
}


@pytest.fixture
def my_data(tmp_path, monkeypatch):
    """The module from which the page takes the reader's own things, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "my_data", module := types.ModuleType("my_data"))
    return module
