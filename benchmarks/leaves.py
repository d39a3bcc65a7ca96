"""The cost of many small leaves and of one large leaf, beside PyTorch's and Orbax's own loaders.

Usage: python benchmarks/leaves.py [resume] [load_ema] [large]
"""

import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx
from measure import interleaved, machine, processes, table
from orbax.checkpoint import v1 as ocp

import jax_ema
from jax_ema import checkpoint, pytorch

LAYERS, WIDTH = 500, 64  # A kernel and a bias each.
TX = optax.chain(optax.adamw(1e-3, weight_decay=0.01), jax_ema.ema(0.999))
LARGE = """
import jax, jax.numpy as jnp
from orbax.checkpoint import v1 as ocp
from jax_ema import checkpoint
device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
like = {{"w": jax.ShapeDtypeStruct((2**14, 2**14), "float32", sharding={sharding})}}
jax.block_until_ready({call})
"""


class Net(nnx.Module):
    def __init__(self) -> None:
        self.layers = nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)) for _ in range(LAYERS)])


def compare(title: str, cases: Mapping[str, Callable[[], Any]]) -> None:
    waiting = {
        name: lambda case=case: jax.block_until_ready(case()) for name, case in cases.items()
    }
    seconds = interleaved(waiting, 5)
    first = next(iter(seconds.values()))
    table([title, "Seconds", "Against the first"], [(k, s, s / first) for k, s in seconds.items()])


def save_torch_run(path: Path) -> None:
    import torch

    layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
    model = torch.nn.ModuleDict({"layers": layers})
    optimizer = torch.optim.AdamW(model.named_parameters())
    average = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    torch.save({"model": model.state_dict(), "ema": average, "opt": optimizer.state_dict()}, path)


def resume(folder: Path) -> None:
    import torch

    def load_plainly() -> Any:
        run = torch.load(folder / "run.pt")
        return jax.tree.map(
            lambda t: jax.device_put(t.numpy()), [run["model"], run["ema"], run["opt"]["state"]]
        )

    warnings.simplefilter("error", jax_ema.EmaWarning)
    save_torch_run(folder / "run.pt")
    like = nnx.eval_shape(Net)
    cases = {
        "torch.load, device_put": load_plainly,
        "resume": lambda: pytorch.resume(folder / "run.pt", TX, like),
    }
    compare("An AdamW run of 1,000 leaves", cases)


def load_ema(folder: Path) -> None:
    params = nnx.to_pure_dict(nnx.state(Net()))
    params = {f"layer_{number}": layer for number, layer in params["layers"].items()}
    run = {"params": params, "opt_state": TX.init(params)}
    checkpoint.save(folder / "run", run)
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), run)
    cases = {
        "Orbax, the whole run": lambda: ocp.load(folder / "run", like),
        "load_ema": lambda: checkpoint.load_ema(folder / "run"),
        "load_ema with like": lambda: checkpoint.load_ema(folder / "run", like["params"]),
    }
    compare("An AdamW run of 1,000 leaves", cases)


def large(folder: Path) -> None:
    checkpoint.save(folder / "run", {"w": jax.random.normal(jax.random.key(0), (2**14, 2**14))})
    calls = {
        "Orbax": (f"ocp.load('{folder}/run', like)", "device"),
        "restore": (f"checkpoint.restore('{folder}/run', like)", "device"),
        "restore, `like` without a sharding": (f"checkpoint.restore('{folder}/run', like)", None),
    }
    found = processes({k: LARGE.format(call=call, sharding=s) for k, (call, s) in calls.items()})
    rows = [(name, s, round(peak), peak / found["Orbax"][1]) for name, (s, peak) in found.items()]
    table(["One leaf of 1 GiB", "Seconds", "Peak MiB", "Peak against the first"], rows)


if __name__ == "__main__":
    machine()
    parts = {"resume": resume, "load_ema": load_ema, "large": large}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
