"""One of several workers: loads PyTorch files into a split model, and notes what it has read."""

import json
import os
import re
from pathlib import Path

import hosts
import jax
import numpy as np
import optax
from flax import nnx

import jax_ema
from jax_ema import pytorch

WIDTH = 432
SPECS = {"first axis": jax.P("d"), "second axis": jax.P(None, "d"), "replicated": jax.P()}


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(3 * WIDTH, WIDTH, rngs=rngs)
        self.dense = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(12, WIDTH, decode=False, rngs=rngs)


def describe(mesh, spec):
    def place(leaf):
        sharding = jax.NamedSharding(mesh, spec if leaf.ndim > 1 and leaf.size > WIDTH else jax.P())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    graph, state = nnx.split(nnx.eval_shape(Net))
    return nnx.merge(graph, jax.tree.map(place, state))


def count_bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


def measure(load, file):
    load()  # Imports are reads too.
    before = count_bytes_read()
    return load(), (count_bytes_read() - before) / os.path.getsize(file)


def find_error(load):
    try:
        load()
    except jax_ema.CheckpointError as error:
        return str(error)


if __name__ == "__main__":
    os.chdir(*hosts.join())
    mesh, rank, notes, found = jax.sharding.Mesh(jax.devices(), "d"), jax.process_index(), {}, {}
    for name, spec in SPECS.items():
        model, notes[name] = measure(
            lambda spec=spec: pytorch.to_flax(
                jax_ema.read("model.safetensors").weights(), describe(mesh, spec)
            ),
            "model.safetensors",
        )
        assert model.dense.kernel.sharding == jax.NamedSharding(mesh, spec)
        found[name] = pytorch.from_flax(model)

    explicit = jax.make_mesh((jax.device_count(),), ("d",), (jax.sharding.AxisType.Explicit,))
    tx = optax.chain(optax.adam(1e-3), jax_ema.ema(0.9))
    with jax.set_mesh(explicit):
        like = describe(explicit, jax.P("d"))
        (model, optimizer), notes["resume"] = measure(
            lambda: pytorch.resume("run.pt", tx, like), "run.pt"
        )
        found["ema"] = pytorch.from_flax(jax_ema.ema_model(optimizer, model))
    pytorch.export_run(f"back{rank}.pt", model, optimizer, like="run.pt")
    nnx.update(model, nnx.to_pure_dict(optimizer.opt_state[0][0].mu))
    found["exp_avg"] = pytorch.from_flax(model)

    like = describe(mesh, jax.P("d"))
    notes["damaged"] = find_error(
        lambda: pytorch.to_flax(jax_ema.read("damaged.pt").weights(), like)
    )
    weights = jax_ema.read(f"copy{rank}.safetensors").weights()
    if rank == 1:
        os.remove("copy1.safetensors")
    notes["gone"] = find_error(lambda: pytorch.to_flax(weights, like))
    Path(f"{rank}.json").write_text(json.dumps(notes))
    np.savez(str(rank), **{f"{k}/{name}": x for k, own in found.items() for name, x in own.items()})
