"""`to_torch`, against what PyTorch itself saved and loads."""

import numpy as np
import pytest
import torch
from hub_models import llama
from torch import nn

import jax_ema
from jax_ema import CheckpointError, pytorch

TYPES = (
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float64,
    torch.complex64,
    torch.bool,
    torch.int8,
)


def test_every_type_shape_and_tie_comes_back(tmp_path):
    shapes = [(), (0, 3), (1,), (4, 3)]
    saved = {f"{t}{s}.weight"[6:]: (3 * torch.randn(s)).to(t) for t in TYPES for s in shapes}
    saved["turned.weight"] = saved["tied.weight"] = torch.randn(3, 4).T
    torch.save(saved, tmp_path / "w.pt")
    found = pytorch.to_torch(jax_ema.read(tmp_path / "w.pt").weights())
    torch.testing.assert_close(found, saved, rtol=0, atol=0)
    assert found["tied.weight"] is found["turned.weight"]


def test_a_published_model_loads_strictly_without_its_stored_tie(tmp_path):
    make = lambda: type(llama())(llama().config.__class__(**config)).bfloat16()  # noqa: E731
    config = llama().config.to_dict() | {"tie_word_embeddings": True}
    (source := make()).save_pretrained(tmp_path)
    weights = jax_ema.read(tmp_path).weights()
    assert "lm_head.weight" not in weights
    for like in (make(), make().state_dict()):
        (target := make()).load_state_dict(pytorch.to_torch(weights, like))
        torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


class Noted(nn.Linear):
    def get_extra_state(self):
        return {"note": "kept"}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_wrappers_and_extra_state_come_from_like():
    target = nn.DataParallel(torch.compile(Noted(2, 1), backend="eager"), [])
    weights = {"weight": np.array([[1.0, 2.0]], "f4"), "bias": np.broadcast_to(np.float32(3), 1)}
    target.load_state_dict(pytorch.to_torch(weights, like=target))
    assert target.module._orig_mod(torch.ones(2)).item() == 6


def test_a_layers_version_reaches_its_loader(tmp_path):
    make = lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 3)))  # noqa: E731
    torch.save((source := make()).state_dict(), tmp_path / "w.pt")
    (target := make()).load_state_dict(pytorch.to_torch(jax_ema.read(tmp_path / "w.pt").weights()))
    torch.testing.assert_close(target.state_dict(), source.state_dict())


def test_a_tie_that_would_lose_a_weight_is_refused():
    untied, tied = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    tied[1].weight = tied[0].weight
    with pytest.raises(CheckpointError, match=r"(?s)ties weights that differ.*1\.weight"):
        pytorch.to_torch(untied.state_dict(), like=tied)
