"""The memory of `resume`, `export_run` and `compare`, as whole processes.

Usage: python benchmarks/porting.py [run] [compare]

`compare` downloads HuggingFaceTB/SmolLM2-135M-Instruct.
"""

import sys
import tempfile
from pathlib import Path

from measure import machine, processes, table

MAKE_RUN = """
import copy, torch
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(24)))
adam = torch.optim.Adam(model.named_parameters())
model(torch.ones(2048)).sum().backward()
adam.step()
state = {"model": model, "ema": copy.deepcopy(model), "optimizer": adam}
torch.save({name: part.state_dict() for name, part in state.items()}, FOLDER + "/run.pt")
"""
IMPORTS = """
import jax, jax_ema, optax
from flax import nnx
from jax_ema.pytorch import export_run, resume
tx = optax.chain(optax.adam(1e-3), jax_ema.ema())
like = nnx.eval_shape(
    lambda: nnx.Sequential(*(nnx.Linear(2048, 2048, rngs=nnx.Rngs(0)) for _ in range(24)))
)
"""
RESUME = 'model, optimizer = resume(FOLDER + "/run.pt", tx, like)\n'
EXPORT = """
export_run(FOLDER + "/back.pt", model, optimizer, like=FOLDER + "/run.pt", overwrite=True)
"""
RETURNED = 4 * 24 * 2049 * 2048 * 4 / 2**20  # The weights, two moments and the average.

MODELS = """
import faults, jax, ports, torch
from flax import nnx
from jax_ema import pytorch
original, tokens = faults.PUBLISHED["Llama"]().eval(), torch.randint(49_000, (1, 128))
like = nnx.eval_shape(lambda: ports.Llama(original.config, nnx.Rngs(0)))
"""
LOAD = """
exec(open(FOLDER + "/rules.py").read())
model = pytorch.to_flax(original.state_dict(), like, rules=rules)
"""
FIND = 'open(FOLDER + "/rules.py", "w").write(str(pytorch.find_rules(original, like, tokens)))'
FORWARD = """
with torch.no_grad():
    expected = original(tokens)
nnx.jit(ports.Llama.__call__)(model, tokens.numpy()).block_until_ready()
"""


def run_all(folder: str, scripts: dict[str, str], rounds: int) -> dict[str, tuple[float, float]]:
    start = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); FOLDER = {folder!r}\n"
    return processes({name: start + script for name, script in scripts.items()}, rounds)


def run(folder: str) -> None:
    run_all(folder, {"make": MAKE_RUN}, 1)
    scripts = {"imports": IMPORTS, "`resume`": IMPORTS + RESUME}
    found = run_all(folder, scripts | {"then `export_run`": IMPORTS + RESUME + EXPORT}, 2)
    seconds, floor = found.pop("imports")
    rows = [
        (k, s - seconds, round(m - floor), (m - floor) / RETURNED) for k, (s, m) in found.items()
    ]
    table(["A 403 MB model", "Added seconds", "Added MiB", "Against what is returned"], rows)


def compare(folder: str) -> None:
    scripts = {
        "imports": MODELS.split("original,")[0],
        "`find_rules`": MODELS + FIND,
        "Both forward passes": MODELS + LOAD + FORWARD,
        "`compare`": MODELS + LOAD + "assert pytorch.compare(original, model, tokens).ok",
    }
    found = run_all(folder, scripts, 1)
    seconds, floor = found.pop("imports")
    both = found["Both forward passes"][1] - floor
    rows = [(k, s - seconds, round(m - floor), (m - floor) / both) for k, (s, m) in found.items()]
    table(["SmolLM2-135M, 128 tokens", "Added seconds", "Added MiB", "Against both passes"], rows)


if __name__ == "__main__":
    machine()
    for case in sys.argv[1:] or ("run", "compare"):
        with tempfile.TemporaryDirectory() as scratch:
            {"run": run, "compare": compare}[case](scratch)
