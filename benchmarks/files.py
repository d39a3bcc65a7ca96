"""Time and memory of reading checkpoints, as whole processes, beside the usual scripts.

Usage: python benchmarks/files.py [extract] [tenfold] [keys] [index] [merge] [to_flax] [load_ema]
    [changes]

Files go to the temporary folder (TMPDIR); `tenfold` needs 50 GB there.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import interleaved, machine, processes, table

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


def make_experts(folder: Path) -> tuple[Path, Path]:
    """A mixture of experts, 90,000 small tensors in two copies, as safetensors and as `.pt`."""
    import safetensors.torch
    import torch

    names = [f"layers.{i // 750}.experts.{i % 750}.weight" for i in range(45_000)]
    run = {copy: {name: torch.ones(2, 2) for name in names} for copy in ("model", "ema")}
    torch.save(run, pickled := folder / "in.pt")
    flat = {f"{copy}.{name}": tensor for copy in run for name, tensor in run[copy].items()}
    safetensors.torch.save_file(flat, safe := folder / "in.safetensors")
    return safe, pickled


def index(folder: Path) -> None:
    import safetensors
    import torch

    import jax_ema

    safe, pickled = make_experts(folder)

    def list_shapes() -> object:
        with safetensors.safe_open(safe, "numpy") as file:
            return [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118

    peers = {safe: list_shapes, pickled: lambda: torch.load(pickled, mmap=True)}
    rows = []
    for path, peer in peers.items():
        cases = {"peer": peer, "ours": lambda path=path: list(jax_ema.read(path).ema())}
        found = interleaved(cases, 3)
        rows.append((path.suffix, found["ours"], found["peer"], found["ours"] / found["peer"]))
    table(["Open 90,000 keys and list the average", "Seconds", "The peer's", "Ratio"], rows)


MAKE_KEYS = """
import torch
model = {{f"module.b.{{i}}.w": torch.randn(16) for i in range({count})}}
torch.save({{"model": model, "ema": model}}, "{folder}/named.pt")
shadows = {{"decay": 0.5, "shadow_params": [t + 0.01 for t in model.values()]}}
torch.save({{"model": model, "ema": shadows}}, "{folder}/listed.pt")
"""


def keys(folder: Path) -> None:
    lines = {
        "convert": f"convert {folder}/named.pt {folder}/out.safetensors --force",
        "convert, a nameless list": f"convert {folder}/listed.pt {folder}/out.safetensors --force",
        "merge": f"merge {folder}/named.pt {folder}/named.pt -o {folder}/out.safetensors --force",
    }
    times = []
    for count in (10_000, 100_000):
        python(MAKE_KEYS.format(folder=folder, count=count))
        times.append(processes({name: CLI.format(line=line) for name, line in lines.items()}, 1))
    rows = [(k, times[0][k][0], times[1][k][0], times[1][k][0] / times[0][k][0]) for k in lines]
    table(["Seconds", "10,000 keys", "100,000 keys", "Ratio"], rows)


def merge(folder: Path) -> None:
    python(MAKE_PT.format(folder=folder, count=6))
    line = f"merge {f'{folder}/in.pt ' * 4} -o {folder}/out.safetensors --force"
    scripts = {"merge": CLI.format(line=line), "idle": CLI.format(line="--help") + "import numpy"}
    (_, peak), (_, idle) = processes(scripts, 1).values()
    table(
        ["Added MiB of a merge of four", "In largest tensors"], [(peak - idle, (peak - idle) / 32)]
    )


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
    (folder / "my_model.py").write_text(MODEL + "make = lambda: model")
    scripts["jax-ema convert --model"] = f"import os; os.chdir('{folder}')" + CLI.format(
        line="convert in.pt out --model my_model:make --force"
    )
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


# A language model's proportions: an embedding and a head, which are each a sixth of the weights.
CHANGED_RUN = """
import time, jax, jax.numpy as jnp, optax, jax_ema
from jax_ema import checkpoint
tx = optax.chain(optax.adamw(1e-4), jax_ema.ema())
def build(tokens=16384, classes=16384):
    shapes = dict.fromkeys(map(str, range(32)), (2048, 1024))
    shapes |= {{"embed": (tokens, 1024), "head": (1024, classes)}}
    params = {{name: jax.random.normal(jax.random.key(0), s) for name, s in shapes.items()}}
    params = jax.device_put(params, jax.devices()[0])
    return {{"params": params, "opt_state": tx.init(params)}}
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
like = jax.block_until_ready(build({sizes}))
open("/proc/self/clear_refs", "w").write("5")  # The peak starts again.
before, began = peak(), time.perf_counter()
jax.block_until_ready({call})
print(time.perf_counter() - began, peak() - before, file=open("{log}", "a"))
"""


def changes(folder: Path) -> None:
    # Moments that are all zeros would be read faster than real ones.
    moved = "like | {'opt_state': tx.update(like['params'], *reversed(like.values()))[1]}"
    save = f"checkpoint.save('{folder}/run', {moved})"
    python(CHANGED_RUN.format(sizes="", call=save, log=folder / "save"))
    cases = {
        "Unchanged": ("", ""),
        "A new head, with `fresh`": ("classes=16640", "fresh='head'"),
        "A larger vocabulary, with `resized`": ("16640, 16640", "resized=('embed', 'head')"),
        "`optimizer=False`": ("", "optimizer=False"),
    }
    scripts = {
        name: CHANGED_RUN.format(
            sizes=sizes,
            call=f"checkpoint.restore('{folder}/run', like, {arguments})",
            log=folder / name,
        )
        for name, (sizes, arguments) in cases.items()
    }
    processes(scripts, 5)
    found = {name: np.median(np.loadtxt(folder / name)[1:], axis=0) for name in cases}
    plain = found["Unchanged"]
    table(
        ["`restore` of 1.6 GB", "Seconds", "Against the first", "Added MiB", "Against the first"],
        [(name, s, s / plain[0], round(mib), mib / plain[1]) for name, (s, mib) in found.items()],
    )


if __name__ == "__main__":
    machine()
    parts = {
        "extract": extract,
        "tenfold": lambda folder: extract(folder, 240),
        "keys": keys,
        "index": index,
        "merge": merge,
        "to_flax": to_flax,
        "load_ema": load_ema,
        "changes": changes,
    }
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
