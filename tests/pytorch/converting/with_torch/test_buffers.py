"""`from_flax` takes buffers from `like`, and never a parameter."""

import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch_support import as_torch, assert_equal

from jax_ema import CheckpointError, pytorch

NAMES = ["log_std", "scale_shift_table", "pos_encoding", "tril", "betas", "mask", "class_weight"]


def port():
    return nnx.Linear(3, 2, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: torch.compile(m, backend="eager")])
@pytest.mark.parametrize("name", NAMES)
def test_a_module_lends_its_buffers(name, wrap):
    module = nn.Linear(3, 2)
    module.register_buffer(name, torch.rand(4))
    module.register_buffer("unsaved", torch.rand(4), persistent=False)
    with pytest.raises(CheckpointError, match=rf"(?s)the PyTorch module.*ignore.*{name}"):
        pytorch.from_flax(port(), like=wrap(module).state_dict())
    found, lent = pytorch.from_flax(port(), like=wrap(module)), getattr(module, name).clone()
    assert list(found) == list(wrap(module).state_dict())
    wrap(module).load_state_dict(as_torch(found), strict=True)
    np.testing.assert_array_equal(module.weight.detach(), port().kernel[...].T)
    assert torch.equal(getattr(module, name), lent)


@pytest.mark.parametrize("name", NAMES)
def test_a_state_dict_lends_no_parameter(name):
    module = nn.Linear(3, 2)
    module.register_parameter(name, nn.Parameter(torch.rand(4)))
    with pytest.raises(CheckpointError, match=name):
        pytorch.from_flax(port(), like=module.state_dict())


@pytest.mark.parametrize(
    ("name", "value"),
    [("log_std", torch.rand(4)), ("inv_freq", torch.rand(4)), ("codes", torch.ones(4).char())],
)
def test_a_module_lends_no_parameter_of_any_name_or_type(name, value):
    module = nn.Linear(3, 2)
    module.register_parameter(name, nn.Parameter(value, requires_grad=False))
    for like in (module, module.state_dict(keep_vars=True)):
        with pytest.raises(CheckpointError, match=name):
            pytorch.from_flax(port(), like=like)
    found = pytorch.from_flax(port(), like=module, rules=[pytorch.ignore(name)])
    assert_equal({name: found[name]}, {name: value})


def test_a_module_without_values_lends_its_names_and_ties():
    with torch.device("meta"):
        module = nn.Linear(3, 2, dtype=torch.bfloat16)
    module.twin = module.weight
    found = pytorch.from_flax(port(), like=module)
    assert list(found) == ["weight", "bias", "twin"] and found["twin"] is found["weight"]
    assert found["weight"].dtype.name == "bfloat16"


def test_only_a_causal_mask_is_a_buffer_called_bias():
    like = nn.Linear(3, 2).state_dict()
    mask = {"attn.bias": torch.ones(1, 1, 4, 4).tril()}
    assert pytorch.from_flax(port(), like=like | mask)["attn.bias"].sum() == 10
    with pytest.raises(CheckpointError, match=r"norm\.bias"):
        pytorch.from_flax(port(), like=like | {"norm.bias": torch.ones(1, 4, 1, 1)})
