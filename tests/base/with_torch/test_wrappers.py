"""Names under the real wrappers."""

import copy
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch_support import Model, assert_equal, process_group

from jax_ema import pytorch


def compiled(model):
    return torch.compile(model, backend="eager")


def test_a_compiled_model_beside_an_average_that_is_not(tmp_path):
    online, average = compiled(Model(0)).state_dict(), Model(1).state_dict()
    assert "_orig_mod.pos_embed" in online
    torch.save({"model": online, "ema": average}, tmp_path / "f.pt")
    ckpt = pytorch.read(tmp_path / "f.pt")
    assert list(ckpt.ema()) == list(ckpt.online()) == list(average)
    assert_equal(ckpt.online(), Model(0))
    assert_equal(ckpt.ema(), average)


def test_convert_cleans_compiled_children_inside_ddp(tmp_path):
    def build(seed):
        return nn.ModuleDict({"dit": Model(seed), "encoder": nn.Linear(2, 2)})

    def wrapped(model):
        model = copy.deepcopy(model)
        model["dit"] = compiled(model["dit"])
        return DistributedDataParallel(model).state_dict()

    with process_group(tmp_path):
        tree = {"model": wrapped(build(0)), "ema": wrapped(build(1))}
    assert "module.dit._orig_mod.blocks.0.weight" in tree["ema"]
    torch.save(tree, tmp_path / "f.pt")
    command = [sys.executable, "-m", "jax_ema", "convert", "f.pt", "clean.safetensors"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_equal(safetensors.torch.load_file(tmp_path / "clean.safetensors"), build(1))


@pytest.mark.parametrize("wrapped_copy", ["model", "ema"])
def test_ddp_around_a_child_is_known_by_the_other_copy(tmp_path, wrapped_copy):
    model = nn.ModuleDict({"dit": Model(), "encoder": nn.Linear(2, 2)})
    clean = model.state_dict()
    model["dit"] = nn.DataParallel(model["dit"])
    torch.save({"model": clean, "ema": clean} | {wrapped_copy: model.state_dict()}, tmp_path / "f")
    assert_equal(pytorch.read(tmp_path / "f").ema(), clean)
    assert_equal(pytorch.read(tmp_path / "f").online(), clean)


def test_activation_checkpointing_reaches_an_average_through_named_parameters(tmp_path):
    model = Model()
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    average = {name: parameter + 1 for name, parameter in model.named_parameters()}
    assert "blocks.1._checkpoint_wrapped_module.bias" in average
    torch.save({"model": model.state_dict(), "ema": average}, tmp_path / "f")
    expected = {name: parameter + 1 for name, parameter in Model().named_parameters()}
    assert_equal(pytorch.read(tmp_path / "f").ema(), Model().state_dict() | expected)
