"""Each layer kind, held against PyTorch by its forward output, in both directions."""

import copy

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
from flax import nnx
from torch import nn
from torch_support import as_torch, scramble
from transformers.pytorch_utils import Conv1D

from jax_ema import CheckpointError, pytorch

KEY = jax.random.key(0)


def data(*shape):
    return np.random.default_rng(1).normal(size=shape).astype("f4")


def agree(make_torch, run_torch, like, run_flax, rules=(), export_like=False):
    """Imports scrambled weights, then exports into another model. All three must agree."""
    torch.manual_seed(0)
    source, target = scramble(make_torch()).eval(), scramble(make_torch()).eval()
    expected = run_torch(source).detach().numpy()
    model = pytorch.to_flax(source.state_dict(), like, rules=rules)
    np.testing.assert_allclose(run_flax(model), expected, 1e-5, 1e-5)
    exported = pytorch.from_flax(
        model, rules=rules, like=target.state_dict() if export_like else None
    )
    target.load_state_dict(as_torch(exported), strict=True)
    np.testing.assert_allclose(run_torch(target).detach(), expected, 1e-5, 1e-5)


def abstract(cls, *args, **kwargs):
    return nnx.eval_shape(lambda: cls(*args, **kwargs, rngs=nnx.Rngs(0)))


def conv_case(rank, groups=1):
    size, options = (3, 2, 2)[:rank], {"padding": "VALID", "feature_group_count": groups}
    return (
        lambda: getattr(nn, f"Conv{rank}d")(4, 4, size, groups=groups),
        (2, 4, *(5, 4, 3)[:rank]),
        lambda: abstract(nnx.Conv, 4, 4, size, **options),
        lambda: linen.Conv(4, size, **options),
        lambda: eqx.nn.Conv(rank, 4, 4, size, groups=groups, key=KEY),
    )


def transposed_case(rank, out, transpose_kernel):
    size = (3, 2, 2)[:rank]
    options = {"strides": (2,) * rank, "padding": "VALID", "transpose_kernel": transpose_kernel}
    return (
        lambda: getattr(nn, f"ConvTranspose{rank}d")(4, out, size, stride=2),
        (2, 4, *(3, 2, 2)[:rank]),
        lambda: abstract(nnx.ConvTranspose, 4, out, size, **options),
        lambda: linen.ConvTranspose(out, size, **options),
        lambda: eqx.nn.ConvTranspose(rank, 4, out, size, stride=2, key=KEY),
    )


EPS = {"epsilon": 1e-5}
# PyTorch, the input's shape with channels second, NNX, Linen, Equinox.
LAYERS = {
    "linear": (
        lambda: nn.Linear(4, 4),
        (2, 4),
        lambda: abstract(nnx.Linear, 4, 4),
        lambda: linen.Dense(4),
        lambda: eqx.nn.Linear(4, 4, key=KEY),
    ),
    **{f"conv{rank}d": conv_case(rank) for rank in (1, 2, 3)},
    "grouped": conv_case(2, groups=2),
    "transposed1d": transposed_case(1, 4, False),
    "transposed2d": transposed_case(2, 4, False),
    "transposed2d-kernel": transposed_case(2, 4, True),
    "transposed3d-wide": transposed_case(3, 6, False),
    "transposed-grouped": (
        lambda: nn.ConvTranspose2d(4, 6, (3, 2), groups=2),
        (2, 4, 3, 3),
        None,
        None,
        lambda: eqx.nn.ConvTranspose2d(4, 6, (3, 2), groups=2, key=KEY),
    ),
    "batch": (
        lambda: nn.BatchNorm2d(4),
        (2, 4, 3, 3),
        lambda: abstract(nnx.BatchNorm, 4, use_running_average=True),
        lambda: linen.BatchNorm(use_running_average=True),
        None,
    ),
    "layer": (
        lambda: nn.LayerNorm(4),
        (2, 4),
        lambda: abstract(nnx.LayerNorm, 4, **EPS),
        lambda: linen.LayerNorm(**EPS),
        lambda: eqx.nn.LayerNorm(4),
    ),
    "group": (
        lambda: nn.GroupNorm(2, 4),
        (2, 4, 3, 3),
        lambda: abstract(nnx.GroupNorm, 4, 2, **EPS),
        lambda: linen.GroupNorm(2, **EPS),
        lambda: eqx.nn.GroupNorm(2, 4),
    ),
    "instance": (
        lambda: nn.InstanceNorm2d(4, affine=True),
        (2, 4, 3, 3),
        lambda: abstract(nnx.InstanceNorm, 4, **EPS),
        lambda: linen.InstanceNorm(**EPS),
        lambda: eqx.nn.GroupNorm(4, 4),
    ),
    "instance-running": (
        lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        (2, 4, 3, 3),
        lambda: abstract(nnx.BatchNorm, 4, use_running_average=True),
        None,
        None,
    ),
    "rms": (
        lambda: nn.RMSNorm(4, 1e-5),
        (2, 4),
        lambda: abstract(nnx.RMSNorm, 4, **EPS),
        lambda: linen.RMSNorm(**EPS),
        lambda: eqx.nn.RMSNorm(4, use_bias=False),
    ),
    "prelu": (nn.PReLU, (2, 4), nnx.PReLU, linen.PReLU, eqx.nn.PReLU),
}
CASES = [
    pytest.param(case[0], case[1], framework, make, id=f"{name}-{framework}")
    for name, case in LAYERS.items()
    for framework, make in zip(("nnx", "linen", "equinox"), case[2:], strict=True)
    if make
]


@pytest.mark.parametrize(("make_torch", "shape", "framework", "make"), CASES)
def test_layer(make_torch, shape, framework, make):
    x, layer = data(*shape), make()
    last, like, rules = np.moveaxis(x, 1, -1), layer, ()
    if framework == "linen":
        like, rules = jax.eval_shape(layer.init, KEY, last), pytorch.linen_rules(layer, last)
    run = {
        "nnx": lambda model: np.moveaxis(model(last), -1, 1),
        "linen": lambda variables: np.moveaxis(layer.apply(variables, last), -1, 1),
        "equinox": lambda model: jax.vmap(model)(x),
    }
    agree(make_torch, lambda m: m(torch.tensor(x)), like, run[framework], rules)


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_equinox_batch_norm_with_its_state(mode):
    x = data(2, 4, 3)
    like = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode=mode, inference=True)

    def run(pair):
        return jax.vmap(lambda one: pair[0](one, pair[1])[0])(x)

    agree(lambda: nn.BatchNorm1d(4), lambda m: m(torch.tensor(x)), like, run)


def test_embedding():
    ids, module = np.array([3, 0, 1]), linen.Embed(4, 4)
    for like, run in [
        (abstract(nnx.Embed, 4, 4), lambda m: m(ids)),
        (module.init(KEY, ids), lambda v: module.apply(v, ids)),
        (eqx.nn.Embedding(4, 4, key=KEY), lambda m: jax.vmap(m)(ids)),
    ]:
        agree(lambda: nn.Embedding(4, 4), lambda m: m(torch.tensor(ids)), like, run)


class SeparateAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(4, 4) for _ in range(4))

    def forward(self, *inputs):
        layers = self.q_proj, self.k_proj, self.v_proj
        heads = (
            f(x).unflatten(-1, (2, 2)).transpose(0, 1) for f, x in zip(layers, inputs, strict=True)
        )
        return (
            self.o_proj(
                nn.functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1)
            ),
        )


@pytest.mark.parametrize("form", ["packed", "other widths", "separate"])
def test_attention(form):
    width = 6 if form == "other widths" else 4
    q, k, module = data(3, 4), data(5, width), linen.MultiHeadDotProductAttention(2)
    biases = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}

    def make_torch():
        if form == "separate":
            return SeparateAttention()
        return nn.MultiheadAttention(4, 2, kdim=width, vdim=width)

    for like, run in [
        (
            abstract(nnx.MultiHeadAttention, 2, 4, in_kv_features=width, decode=False),
            lambda m: m(q, k, -k),
        ),
        (module.init(KEY, q, k, k), lambda v: module.apply(v, q, k, -k)),
        (eqx.nn.MultiheadAttention(2, 4, width, width, **biases, key=KEY), lambda m: m(q, k, -k)),
    ]:
        inputs = tuple(map(torch.tensor, (q, k, -k)))
        agree(make_torch, lambda m, i=inputs: m(*i)[0], like, run, export_like=form == "separate")


def test_lstm_cells():
    x, h, c = data(3, 4)
    cases = [(eqx.nn.LSTMCell(4, 4, key=KEY), lambda m: m(x, (h, c))[0])]
    for name in ("LSTMCell", "OptimizedLSTMCell"):
        module = getattr(linen, name)(4)
        cases.append((module.init(KEY, (c, h), x), lambda v, m=module: m.apply(v, (c, h), x)[1]))
        cases.append((abstract(getattr(nnx, name), 4, 4), lambda m: m((c, h), x)[1]))
    inputs = torch.tensor(x), (torch.tensor(h), torch.tensor(c))
    for like, run in cases:
        agree(lambda: nn.LSTMCell(4, 4), lambda m: m(*inputs)[0], like, run)


def test_an_lstm_module_fills_an_rnn():
    x, like = data(1, 5, 4), nnx.RNN(nnx.LSTMCell(4, 4, rngs=nnx.Rngs(0)))
    agree(
        lambda: nn.LSTM(4, 4, batch_first=True),
        lambda m: m(torch.tensor(x))[0],
        like,
        lambda m: m(x),
        export_like=True,
    )


def test_gru_cells():
    (x, h), module = data(2, 4), linen.GRUCell(4)
    cell = nnx.GRUCell(4, 4, rngs=nnx.Rngs(0))
    with pytest.raises(CheckpointError, match=r"dense_h = nnx\.Linear"):
        pytorch.to_flax(nn.GRUCell(4, 4).state_dict(), cell)
    back = nn.GRUCell(4, 4)
    back.load_state_dict(as_torch(pytorch.from_flax(cell)))
    np.testing.assert_allclose(
        back(torch.tensor(x), torch.tensor(h)).detach(), cell(h, x)[1], 1e-5, 1e-5
    )
    cell.dense_h = nnx.Linear(4, 12, rngs=nnx.Rngs(0))
    for like, run in [
        (cell, lambda m: m(h, x)[1]),
        (module.init(KEY, h, x), lambda v: module.apply(v, h, x)[1]),
        (eqx.nn.GRUCell(4, 4, key=KEY), lambda m: m(x, h)),
    ]:
        agree(lambda: nn.GRUCell(4, 4), lambda m: m(torch.tensor(x), torch.tensor(h)), like, run)


X = data(2, 4)


def on_x(model):
    return model(torch.tensor(X) if isinstance(model, nn.Module) else X)


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def test_sequential_indices_match_by_themselves():
    rngs, module = nnx.Rngs(0), linen.Sequential([linen.Dense(4), jnp.tanh, linen.Dense(4)])
    agree(
        mlp,
        on_x,
        nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), jnp.tanh, nnx.Linear(4, 4, rngs=rngs)),
        on_x,
    )
    agree(mlp, on_x, module.init(KEY, X), lambda v: module.apply(v, X))
    layers = [eqx.nn.Linear(4, 4, key=KEY), eqx.nn.Lambda(jnp.tanh), eqx.nn.Linear(4, 4, key=KEY)]
    agree(mlp, on_x, eqx.nn.Sequential(layers), lambda m: jax.vmap(m)(X))


class Tower(nn.Module):
    def __init__(self, layer=lambda: nn.Linear(4, 4)):
        super().__init__()
        self.blocks = nn.ModuleList(layer() for _ in range(3))
        self.scale = nn.Parameter(torch.ones(4))
        self.register_buffer("table", torch.ones(4, 4))

    def forward(self, x):
        for block in self.blocks:
            x = torch.tanh(block(x))
        return x * self.scale @ self.table


class LinenTower(linen.Module):
    scanned: bool = False

    @linen.compact
    def __call__(self, x):
        if self.scanned:
            scan = linen.scan(
                lambda dense, x, _: (jnp.tanh(dense(x)), None),
                variable_axes={"params": 1},
                split_rngs={"params": True},
                length=3,
            )
            x = scan(linen.Dense(4, name="stack"), x, None)[0]
        for index in range(0 if self.scanned else 3):
            x = jnp.tanh(linen.Dense(4, name=f"blocks_{index}")(x))
        table = self.variable("buffers", "table", jnp.ones, (4, 4)).value
        return (
            x
            * self.param("scale", linen.with_partitioning(linen.initializers.ones, (None,)), (4,))
            @ table
        )


class StackedTower(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(
            jax.random.split(rngs(), 3)
        )
        self.scale, self.table = nnx.Param(jnp.ones(4)), nnx.Variable(jnp.ones((4, 4)))

    def __call__(self, x):
        x = nnx.scan(lambda x, block: jnp.tanh(block(x)), out_axes=nnx.Carry)(x, self.blocks)
        return x * self.scale @ self.table[...]


def test_linen_lists_bare_parameters_and_buffers_need_no_rules():
    agree(Tower, on_x, LinenTower().init(KEY, X), lambda v: LinenTower().apply(v, X))


def test_blocks_stacked_for_scan():
    agree(Tower, on_x, abstract(StackedTower), on_x, [pytorch.stack("blocks.{i}", "blocks")])
    module = LinenTower(scanned=True)
    rules = [*pytorch.linen_rules(module, X), pytorch.stack("blocks.{i}", "stack", axis=1)]
    agree(Tower, on_x, module.init(KEY, X), lambda v: module.apply(v, X), rules)
    with pytest.raises(CheckpointError, match=r"stack\("):
        pytorch.to_flax(Tower().state_dict(), abstract(StackedTower))


def test_gpt2_conv1d():
    rules = [pytorch.kind("blocks.{i}", "gpt2_conv1d")]
    like = LinenTower().init(KEY, X)
    agree(
        lambda: Tower(lambda: Conv1D(4, 4)), on_x, like, lambda v: LinenTower().apply(v, X), rules
    )


@pytest.mark.parametrize("conv1d", [False, True])
def test_a_fused_qkv_is_split(conv1d):
    widths = {"q": 4, "k": 2, "v": 2}
    like = nnx.Dict({name: nnx.Linear(4, n, rngs=nnx.Rngs(0)) for name, n in widths.items()})
    rules = [pytorch.split("qkv", list(widths))] + [pytorch.kind("qkv", "gpt2_conv1d")] * conv1d
    agree(
        lambda: nn.ModuleDict({"qkv": Conv1D(8, 4) if conv1d else nn.Linear(4, 8)}),
        lambda m: on_x(m["qkv"]),
        like,
        lambda m: np.hstack([m[name](X) for name in widths]),
        rules,
    )


def test_a_linear_layer_after_a_flatten():
    x, rngs = data(2, 3, 4, 5), nnx.Rngs(0)
    layers = nnx.Conv(3, 2, (2, 2), padding="VALID", rngs=rngs), lambda x: x.reshape(2, -1)
    agree(
        lambda: nn.Sequential(nn.Conv2d(3, 2, 2), nn.Flatten(), nn.Linear(24, 5)),
        lambda m: m(torch.tensor(x)),
        nnx.Sequential(*layers, nnx.Linear(24, 5, rngs=rngs)),
        lambda m: m(np.moveaxis(x, 1, -1)),
        [pytorch.flatten("2", (2, 3, 4))],
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normalise", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("dim", [0, 1, None])
def test_weight_norm_folds(normalise, dim):
    like = abstract(nnx.Linear, 4, 4)
    agree(lambda: normalise(nn.Linear(4, 4), dim=dim), on_x, like, on_x, export_like=True)


def tied():
    model = nn.ModuleDict({"embed": nn.Embedding(4, 4), "head": nn.Linear(4, 4, bias=False)})
    model["head"].weight = model["embed"].weight
    return model


def test_tied_weights():
    like, rules = nnx.Dict(embed=abstract(nnx.Embed, 4, 4)), [pytorch.tie("embed", "head")]
    agree(tied, lambda m: on_x(m["head"]), like, lambda m: m["embed"].attend(X), rules)
    untied = {"embed.weight": data(4, 4), "head.weight": -data(4, 4)}
    with pytest.raises(CheckpointError, match="differ"):
        pytorch.to_flax(untied, like, rules=rules)
    model = pytorch.to_flax({"head.weight": data(4, 4)}, like, rules=rules)
    exported = pytorch.from_flax(model, like=tied().state_dict())
    np.testing.assert_array_equal(exported["head.weight"], data(4, 4))


def test_a_shared_module_stays_shared():
    def make_torch():
        return nn.Sequential(layer := nn.Linear(4, 4), layer)

    like = nnx.Sequential(layer := nnx.Linear(4, 4, rngs=nnx.Rngs(0)), layer)
    agree(make_torch, on_x, like, on_x)
    model = pytorch.to_flax(make_torch().state_dict(), like)
    assert model.layers[0] is model.layers[1]
    with pytest.raises(CheckpointError, match="differ"):
        pytorch.to_flax(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).state_dict(), like)


def test_a_kind_of_your_own():
    class Offset(nnx.Module):
        def __init__(self):
            self.delta = nnx.Param(jnp.zeros((4, 4)))

    link = pytorch.Link("weight", "delta", lambda w: w.T - 1, lambda delta: delta.T + 1)
    rules = [pytorch.kind(Offset, [link])]
    agree(
        lambda: nn.Linear(4, 4, bias=False), on_x, Offset(), lambda m: X @ (m.delta[...] + 1), rules
    )


@pytest.mark.parametrize(
    ("formula", "shape"),
    [("bd,hdk->bhk", (2, 4, 2)), ("...d,dhk->...kh", (4, 2, 2)), ("bd,fd->bf", (4, 4))],
)
def test_einsum(formula, shape):
    out = np.einsum(formula, X, np.ones(shape)).shape[1:]
    like, module = abstract(nnx.Einsum, formula, shape, out), linen.Einsum(shape, formula)
    agree(lambda: nn.Linear(4, 4), on_x, like, lambda m: m(X).reshape(2, 4))
    rules = pytorch.linen_rules(module, X)
    run = lambda v: module.apply(v, X).reshape(2, 4)  # noqa: E731
    agree(lambda: nn.Linear(4, 4), on_x, module.init(KEY, X), run, rules)


def test_grouped_query_attention():
    def make_torch():
        return nn.ModuleDict({f"{c}_proj": nn.Linear(8, 4 if c in "kv" else 8) for c in "qkvo"})

    def run(m):
        heads = (
            m[f"{c}_proj"](torch.tensor(x)).unflatten(-1, (-1, 2)).transpose(1, 2) for c in "qkv"
        )
        mixed = nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True)
        return m["o_proj"](mixed.transpose(1, 2).flatten(2))

    x, like = data(1, 5, 8), abstract(nnx.MultiHeadAttention, 4, 8, num_kv_heads=2, decode=False)
    agree(make_torch, run, like, lambda m: m(x))


@pytest.mark.parametrize("heads", [1, 2])
def test_several_layers_fuse_into_one(heads):
    widths = {"q": 4, "k": 2, "v": 2}
    agree(
        lambda: nn.ModuleDict(
            {name: nn.Linear(4, n, bias=name != "k") for name, n in widths.items()}
        ),
        lambda m: torch.cat([on_x(m[name]).view(2, heads, -1) for name in widths], 2).flatten(1),
        nnx.Dict(qkv=abstract(nnx.Linear, 4, 8)),
        lambda m: m["qkv"](X),
        [pytorch.fuse(list(widths), "qkv", sizes=[4, 2, 2], heads=heads), pytorch.zeros("k.bias")],
    )


def test_lora_to_and_from_peft(tmp_path):
    torch.manual_seed(0)
    base, rngs = mlp(), nnx.Rngs(0)
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["0", "2"], alpha_pattern={"2": 2})
    original = scramble(peft.get_peft_model(base, config)).eval()
    original.save_pretrained(tmp_path / "in")
    expected, live = on_x(original).detach(), copy.deepcopy(original.state_dict())
    wrapped = nnx.LoRA(4, 4, 4, base_module=nnx.Linear(4, 4, rngs=rngs), rngs=rngs)
    like = nnx.Sequential(nnx.LoRALinear(4, 4, lora_rank=4, rngs=rngs), jnp.tanh, wrapped)
    rules = [pytorch.lora(3), pytorch.lora(0.5, "2")]
    np.testing.assert_allclose(pytorch.to_flax(live, like, rules=rules)(X), expected, 1e-5, 1e-5)

    plain = original.unload()
    model = pytorch.to_flax(plain.state_dict(), like, rules=[*rules, pytorch.ignore("*lora_*")])
    model = pytorch.to_flax(pytorch.read(tmp_path / "in").weights(), model)  # It knows its scale.
    np.testing.assert_allclose(model(X), expected, 1e-5, 1e-5)

    exported = pytorch.from_flax(model, rules=[pytorch.lora(2)])
    pytorch.write(
        tmp_path / "out", weights=exported, layout="peft", adapter_config={"lora_alpha": 8}
    )
    loaded = peft.PeftModel.from_pretrained(plain, tmp_path / "out")
    np.testing.assert_allclose(on_x(loaded).detach(), expected, 1e-5, 1e-5)
