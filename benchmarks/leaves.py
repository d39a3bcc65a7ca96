"""The cost of many small leaves and of one large leaf, beside PyTorch's and Orbax's own loaders.

Usage: python benchmarks/leaves.py [resume] [restore] [growth] [load_ema] [large]
"""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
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
    def __init__(self, count: int = LAYERS) -> None:
        self.layers = nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)) for _ in range(count)])


def compare(title: str, cases: Mapping[str, Callable[[], Any]]) -> None:
    waiting = {
        name: lambda case=case: jax.block_until_ready(case()) for name, case in cases.items()
    }
    show(title, interleaved(waiting, 5))


def show(title: str, seconds: Mapping[str, float]) -> None:
    first = next(iter(seconds.values()))
    table([title, "Seconds", "Against the first"], [(k, s, s / first) for k, s in seconds.items()])


def save_torch_run(path: Path, count: int = LAYERS) -> None:
    import torch

    layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(count))
    model = torch.nn.ModuleDict({"layers": layers})
    optimizer = torch.optim.AdamW(model.named_parameters())
    average = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    torch.save({"model": model.state_dict(), "ema": average, "opt": optimizer.state_dict()}, path)


def load_plainly(path: str, like: Net) -> Any:
    import torch

    run = torch.load(path)
    tensors = [run["model"], run["ema"], run["opt"]["state"]]
    return jax.tree.map(lambda tensor: jax.device_put(tensor.numpy()), tensors)


LOADERS = {
    "torch.load, device_put": load_plainly,
    "resume": lambda path, like: pytorch.resume(path, TX, like),
}


def time_first_call(name: str, path: str) -> None:
    """In a new process, which has done its imports and has made the abstract model."""
    import torch  # noqa: F401

    warnings.simplefilter("error", jax_ema.EmaWarning)
    like, began = nnx.eval_shape(Net), time.perf_counter()
    jax.block_until_ready(LOADERS[name](path, like))
    print(time.perf_counter() - began)


def resume(folder: Path) -> None:
    def measure(name: str) -> float:
        script = f"import leaves; leaves.time_first_call({name!r}, '{folder}/run.pt')"
        command = [sys.executable, "-c", script]
        return float(subprocess.check_output(command, cwd=Path(__file__).parent))

    save_torch_run(folder / "run.pt")
    rounds = [{name: measure(name) for name in LOADERS} for _ in range(3)]
    seconds = {name: statistics.median(one[name] for one in rounds) for name in LOADERS}
    show("An AdamW run of 1,000 leaves, in a new process", seconds)


def make_run(count: int) -> dict[str, Any]:
    layer = nnx.to_pure_dict(nnx.state(nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0))))
    params = {f"layer_{n}": jax.tree.map(lambda x, n=n: x + n, layer) for n in range(count)}
    return {"params": params, "opt_state": TX.init(params)}


def describe(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


def restore(folder: Path) -> None:
    checkpoint.save(folder / "run", run := make_run(2 * LAYERS))
    like = describe(run)
    cases = {
        "Orbax": lambda: ocp.load(folder / "run", like),
        "restore": lambda: checkpoint.restore(folder / "run", like),
    }
    compare("2,000 weights with AdamW's state and an average", cases)


def list_jobs(folder: Path, count: int) -> dict[str, Callable[[], Any]]:
    folder.mkdir()
    run, file = make_run(count), folder / "run.pt"
    save_torch_run(file, count)
    pair = pytorch.resume(file, TX, nnx.eval_shape(lambda: Net(count)))
    return {
        "save": functools.partial(checkpoint.save, folder / "run", run, overwrite=True),
        "restore": functools.partial(checkpoint.restore, folder / "run", describe(run)),
        "export_run": lambda: pytorch.export_run(
            folder / "to.pt", *pair, like=file, overwrite=True
        ),
        "Orbax's save": functools.partial(ocp.save, folder / "plain", run, overwrite=True),
        "Orbax's restore": functools.partial(ocp.load, folder / "plain", describe(run)),
    }


def growth(folder: Path) -> None:
    small, large = (interleaved(list_jobs(folder / str(n), n), 3) for n in (100, 1000))
    rows = [(name, small[name], large[name], large[name] / small[name]) for name in small]
    table(["Work", "Seconds, 200 weights", "Seconds, 2,000 weights", "Ratio"], rows)


def load_ema(folder: Path) -> None:
    checkpoint.save(folder / "run", run := make_run(LAYERS))
    like = describe(run)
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
    parts = {part.__name__: part for part in (resume, restore, growth, load_ema, large)}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
