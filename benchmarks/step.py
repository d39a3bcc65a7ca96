"""The cost of an average in a training step, beside its peers, on whatever backend JAX has.

Usage: python benchmarks/step.py [step] [alone] [large] [compile] [accelerator]

`accelerator` needs about 40 GB on the card, and runs only if it is named.
"""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from measure import interleaved, machine, table

import jax_ema

CALLS = 10  # In each timing, so that rules which act on every tenth call pay their share.
Case = Callable[[], object]


def weights(blocks: int = 12) -> dict[str, jax.Array]:
    """A transformer's shapes: 12 blocks have 37.8M parameters in 96 leaves."""
    shapes = [(512, 1536), (512, 512), (512, 2048), (2048, 512), (1536,), (512,), (2048,), (512,)]
    keys = iter(jax.random.split(jax.random.key(0), blocks * len(shapes)))
    return {
        f"{block}_{i}": jax.random.normal(next(keys), shape)
        for block in range(blocks)
        for i, shape in enumerate(shapes)
    }


def accelerator_weights() -> dict[str, jax.Array]:
    """595M parameters in 140 leaves."""
    shapes = [(1536, 4608), (1536, 1536), (1536, 6608), (6608, 1536), (4608,), (1536,), (1536,)]
    keys = iter(jax.random.split(jax.random.key(0), 140))
    return {
        f"{i}_{j}": jax.random.normal(next(keys), s)
        for i in range(20)
        for j, s in enumerate(shapes)
    }


def size(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def looped(step: Callable[[Any, Any], Any], carry: Any, constant: Any) -> Case:
    def run() -> None:
        nonlocal carry
        for _ in range(CALLS):
            carry = step(carry, constant)
        jax.block_until_ready(carry)

    return run


class AdamW:
    """The optimizer's buffers and an average's. Cases share them, so none gets luckier memory."""

    def __init__(self, grads: Any) -> None:
        self.tx, self.grads = optax.adamw(1e-4), grads
        self.buffers = jax.tree.map(jnp.copy, grads), self.tx.init(grads)
        self.average = jax.tree.leaves(jax.tree.map(jnp.copy, grads))

    def timed(self, step: Callable[..., Any], extra: Any) -> tuple[Case, float]:
        """A donating step, and its temporary memory in models."""
        compiled = (
            jax.jit(step, donate_argnums=(0, 1)).lower(self.buffers, extra, self.grads).compile()
        )

        leaves, structure = jax.tree.flatten(extra)
        shared = [
            index
            for index, leaf in enumerate(leaves)
            if leaf.ndim and leaf.dtype == jnp.float32 and leaf.sharding.memory_kind == "device"
        ][: len(self.average)]
        own = {index: leaf for index, leaf in enumerate(leaves) if index not in shared}

        def run() -> None:
            held = own | dict(zip(shared, self.average, strict=False))
            state = structure.unflatten(held[index] for index in range(len(held)))
            for _ in range(CALLS):
                self.buffers, state = compiled(self.buffers, state, self.grads)
            own.update(enumerate(jax.tree.leaves(jax.block_until_ready((state, self.buffers))[0])))
            self.average = [own.pop(index) for index in shared] or self.average

        return run, compiled.memory_analysis().temp_size_in_bytes / size(self.grads)

    def chained(self, link: optax.GradientTransformation) -> tuple[Case, float]:
        def step(buffers: Any, extra: Any, grads: Any) -> Any:
            params, state = buffers
            updates, (state, extra) = optax.chain(self.tx, link).update(
                grads, (state, extra), params
            )
            return (optax.apply_updates(params, updates), state), extra

        return self.timed(step, link.init(self.grads))

    def followed_by(self, peer: Callable[[Any, Any], Any], average: Any) -> tuple[Case, float]:
        def step(buffers: Any, extra: Any, grads: Any) -> Any:
            updates, state = self.tx.update(grads, buffers[1], buffers[0])
            params = optax.apply_updates(buffers[0], updates)
            return (params, state), peer(params, extra)

        return self.timed(step, average)


def nnx_update(params: Any, average: nnx.EMA) -> nnx.EMA:
    average.update(jax.tree.map(nnx.Param, params))
    return average


def nnx_average(params: Any) -> nnx.EMA:
    return nnx.EMA(jax.tree.map(lambda p: nnx.Param(jnp.copy(p)), params), 0.9999)


def incremental(params: Any, average: Any) -> Any:
    return optax.incremental_update(params, average, 1e-4)


def torch_peers(params: dict[str, jax.Array]) -> dict[str, Case]:
    if not importlib.util.find_spec("torch"):
        print("PyTorch is not installed, so its libraries are left out.")
        return {}
    import torch
    from diffusers.training_utils import EMAModel
    from ema_pytorch import EMA

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        print("This PyTorch has no CUDA, so its libraries are left out.")
        return {}
    model = torch.nn.ParameterList(torch.randn(p.shape) for p in params.values()).to(device)
    online = [p.detach() for p in model]
    average = [p.clone() for p in online]
    lucid = EMA(model, update_every=1, update_after_step=0, use_foreach=True)
    hugging = EMAModel(list(model), foreach=True)

    def repeated(call: Case) -> Case:
        def run() -> None:
            for _ in range(CALLS):
                call()
            if device == "cuda":
                torch.cuda.synchronize()

        return run

    return {
        "torch._foreach_lerp_": repeated(lambda: torch._foreach_lerp_(average, online, 1e-4)),
        "ema-pytorch": repeated(lucid.update),
        "diffusers EMAModel": repeated(lambda: hugging.step(list(model))),
    }


def step_table(grads: Any, rounds: int = 21, only: int | None = None) -> None:
    adamw = AdamW(grads)
    links = {
        "ema": jax_ema.ema(),
        "decay 0.99999, which is dithered": jax_ema.ema(0.99999),
        "every=10": jax_ema.ema(every=10),
        "presets.ema_pytorch (skips 9 in 10)": jax_ema.ema(
            jax_ema.presets.ema_pytorch(update_after_step=0)
        ),
        "presets.diffusers": jax_ema.ema(jax_ema.presets.diffusers()),
        "two averages": jax_ema.ema(jax_ema.posthoc.profiles()),
        "bfloat16 storage": jax_ema.ema(dtype="bfloat16"),
        "compensated": jax_ema.ema(compensated=True),
        "offload": jax_ema.ema(offload=True),
        "offload, every=10": jax_ema.ema(offload=True, every=10),
    }
    steps = {"AdamW alone": adamw.chained(optax.identity())}
    for name, link in list(links.items())[:only]:
        steps[name] = adamw.chained(link)
    steps["optax.incremental_update"] = adamw.followed_by(incremental, grads)
    if only is None:
        steps["nnx.EMA"] = adamw.followed_by(nnx_update, nnx_average(grads))
    peers = torch_peers(grads) if only is None else {}
    seconds = interleaved({name: case for name, (case, _) in steps.items()} | peers, rounds)
    ms = {name: value * 1000 / CALLS for name, value in seconds.items()}
    base, peer = ms["AdamW alone"], ms["optax.incremental_update"]
    rows: list[tuple[object, ...]] = [
        (name, ms[name] / base, ms[name] / peer, ms[name] - base, f"{temporary:.2f}")
        for name, (_, temporary) in steps.items()
    ]
    rows += [(name, "", "", ms[name], "") for name in peers]
    print(f"\n{size(grads) / 4e6:.1f}M parameters; AdamW alone takes {base:.1f} ms")
    against = ["Against AdamW", "Against incremental_update"]
    table(["Step", *against, "Added ms", "Temporary memory, in models"], rows)


def alone_table() -> None:
    params = weights()

    def donating(update: Callable[[Any, Any], Any], state: Any) -> Case:
        return looped(jax.jit(lambda s, p: update(p, s), donate_argnums=0), state, params)

    def copy() -> Any:
        return jax.tree.map(jnp.copy, params)

    plain, half = jax_ema.averager(), jax_ema.averager(dtype="bfloat16")
    overwrite = jax.jit(
        lambda old, p: jax.tree.map(jnp.negative, p), donate_argnums=0, keep_unused=True
    )
    cases = {  # With the bytes that each must move, in models.
        "plain copy": (looped(overwrite, copy(), params), 2),
        "averager": (donating(plain.update, plain.init(params)), 3),
        "averager, bfloat16": (donating(half.update, half.init(params)), 2),
        "nnx.EMA": (donating(nnx_update, nnx_average(params)), 3),
        "optax.incremental_update": (donating(incremental, copy()), 3),
        "averager, eager": (looped(lambda s, p: plain.update(p, s), plain.init(params), params), 3),
        "optax.incremental_update, eager": (
            looped(lambda s, p: incremental(p, s), copy(), params),
            3,
        ),
    } | {name: (case, 3) for name, case in torch_peers(params).items()}
    seconds = interleaved({name: case for name, (case, _) in cases.items()}, 15)
    speed = {name: n * size(params) * CALLS / seconds[name] / 1e9 for name, (_, n) in cases.items()}
    table(
        ["Update alone", "ms", "GB/s", "Against a plain copy's GB/s"],
        [(n, seconds[n] * 1000 / CALLS, speed[n], speed[n] / speed["plain copy"]) for n in cases],
    )


def compile_case(leaves: int, link: Any, peer: Callable[[Any, Any], Any] | None = None) -> Case:
    params = {str(i): jnp.ones((8, 8 + i % 16)) for i in range(leaves)}
    tx = optax.chain(optax.adamw(1e-4), link)
    inputs = jax.eval_shape(lambda: (params, tx.init(params), params if peer else None, params))

    def run() -> None:
        def step(params: Any, state: Any, average: Any, grads: Any) -> Any:
            updates, state = tx.update(grads, state, params)
            params = optax.apply_updates(params, updates)
            return params, state, peer and peer(params, average)

        jax.clear_caches()
        jax.jit(step, donate_argnums=(0, 1, 2)).lower(*inputs).compile()

    return run


def compile_table(leaves: int, steps: dict[str, tuple[Any, ...]], rounds: int) -> None:
    seconds = interleaved(
        {name: compile_case(leaves, *step) for name, step in steps.items()}, rounds
    )
    rows = [(name, s, s / next(iter(seconds.values()))) for name, s in seconds.items()]
    table([f"Trace and compile {leaves:,} leaves", "Seconds", "Against the first"], rows)


def compile_tables() -> None:
    many = {
        "AdamW, optax.incremental_update": (optax.identity(), incremental),
        "AdamW alone": (optax.identity(),),
        "AdamW, ema": (jax_ema.ema(),),
        "AdamW, every=10": (jax_ema.ema(every=10),),
    }
    storages = {f"AdamW, {name}": (jax_ema.ema(dtype=name),) for name in ("float32", "bfloat16")}
    compile_table(300, storages, rounds=5)
    compile_table(2000, many, rounds=2)


if __name__ == "__main__":
    machine()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    parts = {
        "step": lambda: step_table(weights()),
        "alone": alone_table,
        "large": lambda: step_table(weights(120), rounds=5, only=1),
        "accelerator": lambda: step_table(accelerator_weights(), rounds=9),
        "compile": compile_tables,
    }
    for part in sys.argv[1:] or ("step", "alone", "large", "compile"):
        parts[part]()
