"""`find_rules` on mixtures of experts, which ports keep stacked."""

import jax
import jax.numpy as jnp
import ports
import pytest
import torch
import transformers
from flax import nnx
from rule_checks import abstract, check, data
from torch import nn

E, D = 6, 32


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Mixture(nnx.Module):
    """Each style computes every expert's output for every token."""

    def __init__(self, style, width, rngs):
        self.style, self.pick = style, nnx.Linear(D, E, use_bias=False, rngs=rngs)
        shapes = {"w_gate": (D, width), "w_up": (D, width), "w_down": (width, D)}
        if style == "fused":
            shapes = {"w_in": (D, 2 * width), "w_down": (width, D)}
        for name, shape in shapes.items():
            layer = lambda rngs, shape=shape: nnx.Linear(*shape, use_bias=False, rngs=rngs)  # noqa: E731
            stack = (
                ports.repeat(layer, E, rngs)
                if style == "vmap"
                else nnx.Param(jnp.zeros((E, *shape)))
            )
            setattr(self, name, stack)

    def run_experts(self, x):
        if self.style == "vmap":
            run = nnx.vmap(lambda gate, up, down: down(up(x) * jax.nn.silu(gate(x))))
            return run(self.w_gate, self.w_up, self.w_down)
        if self.style == "loop":
            gates = (jax.nn.silu(x @ self.w_gate[e]) * (x @ self.w_up[e]) for e in range(E))
            return jnp.stack([hidden @ self.w_down[e] for e, hidden in enumerate(gates)])
        if self.style == "einsum":
            up, gate = (jnp.einsum("btd,edf->ebtf", x, w[...]) for w in (self.w_up, self.w_gate))
        else:
            gate, up = jnp.split(jnp.einsum("btd,edf->ebtf", x, self.w_in[...]), 2, -1)
        return jnp.einsum("ebtf,efd->ebtd", jax.nn.silu(gate) * up, self.w_down[...])

    def __call__(self, x):
        shares, chosen = jax.lax.top_k(jax.nn.softmax(self.pick(x)), 2)
        share = (jax.nn.one_hot(chosen, E) * shares[..., None]).sum(-2)
        return jnp.einsum("ebtd,bte->btd", self.run_experts(x), share)


class Tower(nnx.Module):
    def __init__(self, style, width, is_scanned, rngs):
        def block(rngs):
            return nnx.Sequential(nnx.RMSNorm(D, rngs=rngs), Mixture(style, width, rngs))

        self.blocks = (
            ports.repeat(block, 3, rngs) if is_scanned else nnx.List(map(block, [rngs] * 3))
        )

    def __call__(self, x):
        if not isinstance(self.blocks, nnx.List):
            return nnx.scan(lambda x, block: (x + block(x), None))(x, self.blocks)[0]
        for block in self.blocks:
            x = x + block(x)
        return x


class Listed(nn.Module):
    """As transformers 4 has them. With few tokens, some experts get none."""

    def __init__(self, width):
        super().__init__()
        self.gate = nn.Linear(D, E, bias=False)
        sizes = {"w1": (D, width), "w2": (width, D), "w3": (D, width)}
        self.experts = nn.ModuleList(
            nn.ModuleDict({k: nn.Linear(*size, bias=False) for k, size in sizes.items()})
            for _ in range(E)
        )

    def forward(self, x):
        rows = x.flatten(0, 1)
        shares, chosen = self.gate(rows).softmax(-1).topk(2)
        out = torch.zeros_like(rows)
        for index, one in enumerate(self.experts):
            at, slots = torch.where(chosen == index)
            y = one.w2(nn.functional.silu(one.w1(rows[at])) * one.w3(rows[at]))
            out.index_add_(0, at, y * shares[at, slots, None])
        return out.view_as(x)


def from_transformers(width):
    config = transformers.Qwen3MoeConfig(
        hidden_size=D, moe_intermediate_size=width, num_experts=E, num_experts_per_tok=2
    )
    block = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(config)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.02)
    return block


class Original(nn.Module):
    def __init__(self, make, width):
        super().__init__()
        parts = ({"norm": nn.RMSNorm(D, 1e-6), "mlp": make(width)} for _ in range(3))
        self.layers = nn.ModuleList(map(nn.ModuleDict, parts))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer.mlp(layer.norm(x))
        return x


@pytest.mark.usual_cases(
    "einsum-12-Listed",
    "einsum-32-from_transformers",
    "fused-16-from_transformers",
    "loop-12-Listed",
    "vmap-12-from_transformers",
)
@pytest.mark.parametrize("make", [from_transformers, Listed])
@pytest.mark.parametrize(
    ("style", "width"), [("einsum", 12), ("einsum", D), ("fused", 16), ("loop", 12), ("vmap", 12)]
)
def test_experts(make, style, width):
    check(Original(make, width), abstract(Tower, style, width, False), data(1, 3, D), most=12)


def test_experts_in_scanned_blocks():
    check(
        Original(from_transformers, 12), abstract(Tower, "einsum", 12, True), data(2, 5, D), most=9
    )
