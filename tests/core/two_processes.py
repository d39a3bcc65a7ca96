"""One of two workers: trains three steps, saves, resumes, and trains three more."""

import hosts
import jax
import numpy as np
import optax
from jax.experimental import multihost_utils
from support import mesh_of, repeat, spread, stepper, train, weights

import jax_ema
from jax_ema import checkpoint, posthoc

if __name__ == "__main__":
    (folder,) = hosts.join()
    assert (jax.local_device_count(), jax.device_count()) == (2, 4)
    tx = optax.chain(optax.adam(0.125), jax_ema.ema(0.75, dtype="bfloat16"))
    checkpoint.save(f"{folder}/run", train(tx, spread(weights(), mesh_of(4)), 3))

    params = spread(weights(seed=1), mesh_of(4))
    carry = checkpoint.restore(f"{folder}/run", (params, tx.init(params)))
    carry = repeat(stepper(tx), carry, 3)
    assert not carry[1][1].weight_ema["ema"]["scale"].is_fully_addressable
    checkpoint.save(f"{folder}/run", carry, overwrite=True)
    with posthoc.Snapshots(f"{folder}/snapshots", 0.75, dtype="bfloat16") as snapshots:
        snapshots.save(carry[1])

    grown = spread(weights(seed=1) | {"scale": np.full(24, 7, "f4")}, mesh_of(4))
    like = grown, tx.init(grown)
    changed = checkpoint.restore(f"{folder}/run", like, resized="scale", fresh="dense.bias")
    found, old = (multihost_utils.process_allgather(run, tiled=True) for run in (changed, carry))
    for take in (lambda run: run[0], lambda run: run[1][1].weight_ema["ema"]):
        assert take(found)["scale"].tolist() == [*take(old)["scale"].tolist(), *[7] * 16]
    assert jax_ema.ema_metrics(changed[1], changed[0])["count"] == 6

    tx = optax.chain(optax.adam(0.125), jax_ema.ema(0.75, dtype="bfloat16", shard_over="x"))
    params = jax.device_put(jax.device_get(weights()), jax.NamedSharding(mesh_of(4), jax.P()))
    checkpoint.save(f"{folder}/split", train(tx, jax.tree.map(jax.numpy.copy, params), 3))
    carry = checkpoint.restore(f"{folder}/split", (params, tx.init(params)))
    carry = repeat(stepper(tx), carry, 3)
    assert [s.data.size for s in carry[1][1].weight_ema["ema"]["scale"].addressable_shards] == [
        2,
        2,
    ]
    assert jax_ema.ema_params(carry[1])["scale"].is_fully_replicated
    checkpoint.save(f"{folder}/split", carry, overwrite=True)
