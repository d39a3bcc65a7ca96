"""Real PyTorch models and comparisons for the tests that need torch."""

import contextlib
import importlib.metadata
import importlib.util

import numpy as np
import pytest
import torch
from torch import nn


class Model(nn.Module):
    """Has a frozen parameter, buffers, and square and same-shaped weights."""

    def __init__(self, seed=0, width=4):
        super().__init__()
        torch.manual_seed(seed)
        self.pos_embed = nn.Parameter(torch.randn(3, width), requires_grad=False)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 2)
        scramble(self)

    def forward(self, x):
        x = torch.tanh(self.blocks[0](x + self.pos_embed[0]))
        return self.head(self.norm(torch.tanh(self.blocks[1](x))))


def scramble(model):
    """Gives every float a value of its own, so that no mix-up can hide."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5) if name.endswith("var") else tensor.normal_(0, 0.5)
    return model


def raw(tensor):
    if isinstance(tensor, np.ndarray):
        return str(tensor.dtype), tensor.shape, tensor.tobytes()
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    data = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat).view(torch.uint8).numpy().tobytes()
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data


def assert_equal(found, expected):
    """The same names, dtypes, shapes and bits."""
    expected = expected.state_dict() if isinstance(expected, nn.Module) else expected
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert raw(found[name]) == raw(tensor), name


def prefixed(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def as_torch(state_dict):
    return {name: torch.from_numpy(np.array(array)) for name, array in state_dict.items()}


@contextlib.contextmanager
def process_group(folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def timm_ema():
    """timm's package wants torchvision, but this one file of it needs only torch."""
    try:
        path = importlib.metadata.distribution("timm").locate_file("timm/utils/model_ema.py")
    except importlib.metadata.PackageNotFoundError:
        pytest.fail("timm is an oracle of this test. Install it with `pip install --no-deps timm`.")
    spec = importlib.util.spec_from_file_location("timm_model_ema", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ModelEmaV3
