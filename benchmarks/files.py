"""Time and memory of reading checkpoints, as whole processes, beside the usual scripts.

Usage: python benchmarks/files.py [extract] [tenfold] [keys] [to_flax] [load_ema]

Files go to the temporary folder (TMPDIR); `tenfold` needs 50 GB there.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from measure import machine, processes, table

# The average, the weights and two Adam moments, as views of a mapped file to spare memory.
MAKE_PT = """
import torch
size, count = 2048 * 4096, {count}
def copy():
    blocks = (torch.from_file("{folder}/block", size=size) for _ in range(count))
    return {{f"_orig_mod.layers.{{i}}.weight": b.view(2048, 4096) for i, b in enumerate(blocks)}}
torch.randn(size).numpy().tofile("{folder}/block")
run = {{"model": copy(), "ema": copy(), "opt": {{"m": copy(), "v": copy()}}}}
torch.save(run, "{folder}/in.pt")
"""
CLI = """
import sys
from jax_ema._cli import main
sys.argv = ["jax-ema", *"{line}".split()]
try:
    main()
except SystemExit as stop:
    assert not stop.code
"""
TORCH_SCRIPT = """
import torch, safetensors.torch
ema = torch.load("{folder}/in.pt", mmap=True)["ema"]
ema = {{name.removeprefix("_orig_mod."): tensor for name, tensor in ema.items()}}
safetensors.torch.save_file(ema, "{folder}/theirs.safetensors")
"""


def python(script: str) -> None:
    subprocess.run([sys.executable, "-c", script], check=True)


def compare(title: str, scripts: dict[str, str], rounds: int = 5) -> None:
    """The first script is the one to beat."""
    results = processes(scripts, rounds)
    base = next(iter(results.values()))[0]
    rows = [(name, s, s / base, round(peak)) for name, (s, peak) in results.items()]
    table([title, "Seconds", "Against the first", "Peak MiB"], rows)


def extract(folder: Path, count: int = 24) -> None:
    python(MAKE_PT.format(folder=folder, count=count))
    scripts = {
        "torch.load(mmap=True), save_file": TORCH_SCRIPT.format(folder=folder),
        "jax-ema convert": CLI.format(
            line=f"convert {folder}/in.pt {folder}/out.safetensors --force"
        ),
        "jax-ema inspect": CLI.format(line=f"inspect {folder}/in.pt"),
    }
    size = (folder / "in.pt").stat().st_size / 1e9
    if count > 100:  # PyTorch cannot map a file that is larger than the machine's memory.
        del scripts["torch.load(mmap=True), save_file"]
    compare(f"{size / 4:.1f} GB out of {size:.1f} GB", scripts, 5 if count < 100 else 1)


def keys(folder: Path) -> None:
    scripts = {}
    for count in (10_000, 100_000):
        python(
            f"import torch; d = {{f'module.b.{{i}}.w': torch.ones(2) for i in range({count})}}; "
            f"torch.save({{'model': d, 'ema': d}}, '{folder}/{count}.pt')"
        )
        line = f"convert {folder}/{count}.pt {folder}/out.safetensors --force"
        scripts[f"{count:,} keys in each of two copies"] = CLI.format(line=line)
    compare("jax-ema convert", scripts, 1)


MODEL = """
import jax, jax.numpy as jnp
from flax import nnx
layer = lambda: nnx.Linear(4096, 2048, use_bias=False, rngs=nnx.Rngs(0))
model = nnx.eval_shape(lambda: nnx.Sequential(*(layer() for _ in range(36))))
jnp.zeros(1).block_until_ready()
"""


def to_flax(folder: Path) -> None:
    weights = "{f'{i}.weight': torch.randn(2048, 4096) for i in range(36)}"
    python(f"import torch; torch.save({weights}, '{folder}/in.pt')")
    theirs = f"""
import torch
for name, tensor in torch.load("{folder}/in.pt").items():
    model.layers[int(name.split(".")[0])].kernel.set_value(jnp.asarray(tensor.numpy().T))
jax.block_until_ready(model)
"""
    ours = f"""
from jax_ema import pytorch
jax.block_until_ready(pytorch.to_flax(pytorch.read("{folder}/in.pt").weights(), model))
"""
    scripts = {"torch.load, transpose, jnp.asarray": MODEL + theirs, "to_flax": MODEL + ours}
    compare("1,152 MiB into NNX, in tensors of 32 MiB", scripts | {"imports alone": MODEL})


RUN = """
import time, jax, jax.numpy as jnp, optax, jax_ema
from jax_ema import checkpoint
from orbax.checkpoint import v1 as ocp
tx = optax.chain(optax.adamw(1e-4), jax_ema.ema())
def build():
    params = {{str(i): jax.random.normal(jax.random.key(i), (2048, 2048)) for i in range(32)}}
    return {{"params": params, "opt_state": tx.update(params, tx.init(params), params)[1]}}
here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
like = jax.tree.map(lambda leaf: leaf.update(sharding=here), jax.eval_shape(build))
began = time.perf_counter()
jax.block_until_ready({call})
print(time.perf_counter() - began, file=open("{log}", "a"))
"""


def load_ema(folder: Path) -> None:
    python(RUN.format(call=f"checkpoint.save('{folder}/run', build())", log=folder / "save"))
    calls = {
        "Orbax, the whole run": f"ocp.load('{folder}/run', like)",
        "checkpoint.restore": f"checkpoint.restore('{folder}/run', like)",
        "load_ema": f"checkpoint.load_ema('{folder}/run')",
        "load_ema with like": f"checkpoint.load_ema('{folder}/run', like['params'])",
        "idle": "None",
    }
    peaks = processes({n: RUN.format(call=call, log=folder / n) for n, call in calls.items()}, 5)
    idle = peaks.pop("idle")[1]
    found = {
        name: (sorted(map(float, (folder / name).read_text().split()[1:]))[2], peak - idle)
        for name, (_, peak) in peaks.items()
    }
    whole = found["Orbax, the whole run"]
    table(
        [
            "A 2.1 GB AdamW run",
            "Seconds in the call",
            "Against the first",
            "Added MiB",
            "Against the first",
        ],
        [(name, s, s / whole[0], round(mib), mib / whole[1]) for name, (s, mib) in found.items()],
    )


if __name__ == "__main__":
    machine()
    parts = {
        "extract": extract,
        "tenfold": lambda folder: extract(folder, 240),
        "keys": keys,
        "to_flax": to_flax,
        "load_ema": load_ema,
    }
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
