"""Models whose structure or names could lose or misplace a weight."""

import jax
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from torch import nn
from torch_support import as_torch, assert_equal, scramble
from transformers.models.codegen.modeling_codegen import CodeGenAttention, CodeGenConfig

import jax_ema
from jax_ema import CheckpointError, checkpoint, pytorch

X = np.random.default_rng(0).normal(size=(2, 3, 16)).astype("f4")


class Body(nnx.Module, pytree=False):
    def __init__(self, rngs, parent=None):
        self.layers = [nnx.Linear(2, 2, rngs=rngs)]
        self.extra = {"norm": nnx.LayerNorm(2, rngs=rngs)}
        self.parent = parent


class Net(nnx.Module):
    def __init__(self, rngs):
        self.body, self.head = Body(rngs), nnx.Linear(2, 2, rngs=rngs)


class Looped(nnx.Module, pytree=False):
    def __init__(self, rngs):
        self.body, self.head = Body(rngs, self), nnx.Linear(2, 2, rngs=rngs)


@pytest.mark.parametrize("cls", [Net, Looped])
def test_a_module_that_is_no_pytree(tmp_path, cls):
    body = {
        "layers": nn.ModuleList([nn.Linear(2, 2)]),
        "extra": nn.ModuleDict({"norm": nn.LayerNorm(2)}),
    }
    theirs = scramble(nn.ModuleDict({"body": nn.ModuleDict(body), "head": nn.Linear(2, 2)}))
    ours = pytorch.to_flax(theirs.state_dict(), cls(nnx.Rngs(0)))
    np.testing.assert_array_equal(
        ours.body.layers[0].kernel[...].T, body["layers"][0].weight.detach()
    )
    assert_equal(pytorch.from_flax(ours), theirs)

    optimizer = nnx.Optimizer(ours, optax.chain(optax.sgd(0.0), jax_ema.ema()), wrt=nnx.Param)
    optimizer.update(ours, nnx.state(ours, nnx.Param))
    checkpoint.save(tmp_path / "run", {"model": ours, "optimizer": optimizer})
    assert_equal(pytorch.from_flax(jax_ema.ema_model(optimizer, ours)), theirs)
    assert_equal(pytorch.from_flax(checkpoint.load_ema(tmp_path / "run", cls(nnx.Rngs(1)))), theirs)


def attention(heads=4, **options):
    return nnx.MultiHeadAttention(heads, 16, decode=False, rngs=nnx.Rngs(0), **options)


def test_codegens_order_is_asked_for_and_the_rule_in_the_error_is_right():
    theirs = CodeGenAttention(CodeGenConfig(n_embd=16, n_head=4, rotary_dim=2), 0)
    with pytest.raises(CheckpointError, match="find_rules") as refusal:
        pytorch.to_flax(theirs.state_dict(), attention(use_bias=False))
    rules = [eval(str(refusal.value).partition("CodeGen: ")[2].splitlines()[0])]
    ours = pytorch.to_flax(theirs.state_dict(), attention(use_bias=False), rules=rules)
    parts = theirs.qkv_proj(torch.tensor(X)).reshape(2, 3, 4, 3, 4).detach().unbind(3)
    for layer, expected in zip((ours.query, ours.value, ours.key), parts, strict=True):
        np.testing.assert_allclose(layer(X), expected, atol=1e-5)
    assert_equal(pytorch.from_flax(ours, rules=rules, like=theirs.state_dict()), theirs)


class Packed(nn.Module):
    """`order` has the axes of its packed outputs: p for the part, h the head and d the rest."""

    def __init__(self, name, order, is_conv):
        super().__init__()
        self.name, self.order, self.is_conv = name, order, is_conv
        self.add_module(name, nn.Conv1d(16, 48, 1) if is_conv else nn.Linear(16, 48))
        self.proj = nn.Linear(16, 16)

    def forward(self, x):
        layer, sizes = self.get_submodule(self.name), {"p": 3, "h": 2, "d": 8}
        packed = layer(x.mT).mT if self.is_conv else layer(x)
        packed = packed.unflatten(-1, [sizes[axis] for axis in self.order])
        q, k, v = packed.permute(
            2 + self.order.index("p"), 0, 2 + self.order.index("h"), 1, 2 + self.order.index("d")
        )
        return self.proj(
            nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        )


@pytest.mark.usual_cases("qkv-hdp-True-16", "qkv_proj-phd-False-1")
@pytest.mark.parametrize(
    ("name", "order", "is_conv", "turns"),
    [
        ("qkv", "hdp", True, 16),
        ("qkv", "hpd", True, 2),
        ("qkv", "phd", True, 1),
        ("qkv_proj", "phd", False, 1),
        ("qkv_proj", "hpd", False, 2),
    ],
)
def test_an_order_that_the_name_does_not_tell_is_given_or_found(name, order, is_conv, turns):
    theirs = scramble(Packed(name, order, is_conv))
    with pytest.raises(CheckpointError, match="does not tell"):
        pytorch.to_flax(theirs.state_dict(), attention(2))
    given = [pytorch.split(name, ["query", "key", "value"], heads=turns)]
    for rules in (given, pytorch.find_rules(theirs, attention(2), torch.tensor(X))):
        ours = pytorch.to_flax(theirs.state_dict(), attention(2), rules=rules)
        np.testing.assert_allclose(ours(X), theirs(torch.tensor(X)).detach(), atol=1e-3)


def test_timms_qkv_needs_no_rule():
    theirs = scramble(Packed("qkv", "phd", False))
    ours = pytorch.to_flax(theirs.state_dict(), attention(2))
    np.testing.assert_allclose(ours(X), theirs(torch.tensor(X)).detach(), atol=1e-3)


@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_zeros_under_weight_norm(dim, dtype):
    theirs = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2, dtype=dtype), dim=dim)
    ours = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    for kernel in ([[0, 0], [0, 2]], [[0, 0], [0, 0]], [[1e-9, 0], [0, 2]]):
        ours.kernel[...] = np.float32(kernel)
        theirs.load_state_dict(as_torch(pytorch.from_flax(ours, like=theirs.state_dict())))
        np.testing.assert_allclose(theirs.weight.detach().T, kernel, atol=1e-3)


def test_an_exported_rnn_loads_into_pytorchs_whole_layer():
    module = linen.RNN(linen.GRUCell(2))
    variables, rules = module.init(jax.random.key(0), X), pytorch.linen_rules(module, X)
    model = nnx.RNN(nnx.OptimizedLSTMCell(16, 2, rngs=nnx.Rngs(0)))
    for cls, exported, expected in (
        (nn.LSTM, pytorch.from_flax(model), model(X)),
        (nn.GRU, pytorch.from_flax(variables, rules=rules), module.apply(variables, X)),
    ):
        theirs = cls(16, 2, batch_first=True)
        theirs.load_state_dict(as_torch(exported))
        np.testing.assert_allclose(theirs(torch.tensor(X))[0].detach(), expected, atol=1e-5)


@pytest.mark.usual_cases("4-1")
@pytest.mark.parametrize(("inputs", "outputs"), [(4, 1), (1, 4), (6, 4)])
def test_compare_names_a_transposed_convolution_that_is_not_flipped(inputs, outputs):
    theirs = nn.ModuleDict({"up": nn.ConvTranspose2d(inputs, outputs, 3, stride=2)})
    theirs.forward = lambda x: theirs.up(x)
    layer = nnx.ConvTranspose(inputs, outputs, (3, 3), (2, 2), padding="VALID", rngs=nnx.Rngs(0))
    ours = pytorch.to_flax(theirs.up.state_dict(), layer)
    ours.kernel[...] = ours.kernel[...][::-1, ::-1]
    x = torch.randn(1, inputs, 5, 5)
    result = pytorch.compare(theirs, ours, x, flax_inputs=(x.movedim(1, -1).numpy(),))
    assert (result.ok, result.first) == (False, "up") and "up is mirrored" in str(result)


def test_a_layer_that_linen_named_as_transposed_is_not_exported_as_a_plain_one():
    class Decoder(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.ConvTranspose(1, (3,))(x)

    variables = Decoder().init(jax.random.key(0), X)
    with pytest.raises(CheckpointError, match="linen_rules"):
        pytorch.from_flax(variables)
    exported = pytorch.from_flax(variables, rules=pytorch.linen_rules(Decoder(), X))
    assert exported["ConvTranspose_0.weight"].shape == nn.ConvTranspose1d(16, 1, 3).weight.shape


def test_an_export_keeps_the_versions_in_the_file_that_it_is_like(tmp_path):
    theirs, ours = nn.BatchNorm1d(2).state_dict(), nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    torch.save(theirs, tmp_path / "in.pt")
    jax_ema.write(
        tmp_path / "out.pt",
        pytorch.from_flax(ours, like=jax_ema.read(tmp_path / "in.pt").weights()),
    )
    assert torch.load(tmp_path / "out.pt", weights_only=True)._metadata == theirs._metadata


class Sharded(nn.Module):
    """Packs q, v and k in four shards, as CodeGen does."""

    def __init__(self):
        super().__init__()
        self.qkv_proj, self.out_proj = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        parts = self.qkv_proj(x).unflatten(-1, (4, 3, 4)).unbind(3)
        q, v, k = (part.flatten(2).unflatten(-1, (8, 2)).transpose(1, 2) for part in parts)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


def test_find_rules_finds_shards_that_are_not_heads():
    theirs = scramble(Sharded())
    rules = pytorch.find_rules(theirs, attention(8), torch.tensor(X))
    ours = pytorch.to_flax(theirs.state_dict(), attention(8), rules=rules)
    np.testing.assert_allclose(ours(X), theirs(torch.tensor(X)).detach(), atol=1e-3)
