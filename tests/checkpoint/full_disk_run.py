"""One of two workers. The disk of one is full at the second save, and it notes its error."""

import os
import resource
import signal
from pathlib import Path

import hosts
import jax
import numpy as np

import jax_ema
from jax_ema import checkpoint, posthoc

if __name__ == "__main__":
    folder, full, saver = hosts.join()
    values = np.random.default_rng(0).normal(size=(256, 256)).astype("f4")
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
    params = {"w": jax.make_array_from_callback(values.shape, split, values.__getitem__)}
    tx = jax_ema.ema(0.5)
    state, snapshots = tx.init(params), posthoc.Snapshots(folder, 0.5)

    def save(step):
        if saver == "save":
            return checkpoint.save(f"{folder}/{step}", state)
        with snapshots:
            snapshots.save(state)

    state = jax.jit(tx.update)(params, state, params)[1]
    save(1)
    if jax.process_index() == int(full):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, -1))
    state = jax.jit(tx.update)(params, state, params)[1]
    try:
        save(2)
    except jax_ema.CheckpointError as error:
        Path(folder).with_name(f"error-{jax.process_index()}").write_text(str(error))
        os._exit(7)  # The other is still waiting in Orbax.
