"""Small runs in each framework, drawn from a seed, with their true average in float64."""

import dataclasses
import pickle
import random

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from support import reference

import jax_ema
from jax_ema import checkpoint, presets, schedules

# Each rule, with its decay on call t by arithmetic.
RULES = {
    "constant": (0.9, lambda t: 0.9),
    "warm-up": (schedules.warmup(0.99), lambda t: (t + 1) / (t + 10)),
    "skipping": (presets.mmengine(0.2, 3), lambda t: 1 if t % 3 else 0.8 * (t > 0)),
}
GAP, SAVES = 6, 3


class Plain:
    """A framework: how it makes a model, which part of that is trained, and its kind of run."""

    def make_model(self, seed):
        rng = np.random.default_rng(seed)
        shapes = {"first": (8, 8), "second": (8, 4)}
        return {
            name: {"kernel": jnp.asarray(rng.normal(size=s), "f4"), "bias": jnp.zeros(s[1])}
            for name, s in shapes.items()
        }

    def get_weights(self, model):
        return model

    def start(self, model, tx):
        return {"params": model, "opt_state": tx.init(self.get_weights(model))}

    def get_model(self, run):
        return run["params"]

    def update(self, run, tx, grads):
        updates, opt_state = tx.update(grads, run["opt_state"], self.get_weights(run["params"]))
        return {"params": eqx.apply_updates(run["params"], updates), "opt_state": opt_state}

    def make_storable(self, tree):
        """For stock Orbax and pickle."""
        return tree


class Equinox(Plain):
    def make_model(self, seed):
        return eqx.nn.MLP(8, 4, 8, 1, key=jax.random.key(seed))

    def get_weights(self, model):
        return eqx.filter(model, eqx.is_array)

    make_storable = get_weights


class StateWithStatistics(TrainState):
    batch_stats: dict


class Linen(Plain):
    def make_model(self, seed):
        module = nn.Sequential([nn.Dense(8), nn.BatchNorm(True), nn.Dense(4)])
        return module.init(jax.random.key(seed), jnp.ones((1, 8)))

    def get_weights(self, model):
        return model["params"]

    def start(self, model, tx):
        return StateWithStatistics.create(apply_fn=None, tx=tx, **model)

    def get_model(self, run):
        return {"params": run.params, "batch_stats": run.batch_stats}

    def update(self, run, tx, grads):
        statistics = jax.tree.map(lambda x: x + 0.125, run.batch_stats)
        return run.apply_gradients(grads=grads, batch_stats=statistics)

    def make_storable(self, tree):
        return tree | {"state": tree["state"].replace(tx=None)}


class Nnx(Plain):
    def make_model(self, seed):
        rngs = nnx.Rngs(seed)
        layers = nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        return nnx.Sequential(*layers, nnx.Linear(8, 4, rngs=rngs))

    def get_weights(self, model):
        return nnx.state(model, nnx.Param)

    def start(self, model, tx):
        return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}

    def get_model(self, run):
        return run["model"]

    def update(self, run, tx, grads):
        run["model"].layers[1].mean[...] += 0.125
        run["optimizer"].update(run["model"], grads)
        return run

    def make_storable(self, tree):
        def is_object(node):
            return isinstance(node, nnx.Pytree)

        return jax.tree.map(nnx.state, tree, is_leaf=is_object)


FRAMEWORKS = {"plain": Plain(), "equinox": Equinox(), "linen": Linen(), "nnx": Nnx()}


def list_arrays(tree):
    """In float64, by dotted names without the levels that differ between forms of one model."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if hasattr(leaf, "shape"):
            keys = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
            own = (key for key in keys if key not in ("params", "batch_stats", "value"))
            found[".".join(own)] = np.float64(leaf)
    return found


def mask_biases(weights):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, weights)


@dataclasses.dataclass(frozen=True)
class Case:
    framework: str
    storage: str
    rule: str
    is_masked: bool
    micro_steps: int
    other: str | None  # The key of another network with the same shapes.
    oddity: str | None

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        return cls(
            list(FRAMEWORKS)[seed % 4],
            ["save", "manager", "pickle"][seed % 3],
            rng.choice(list(RULES)),
            rng.random() < 0.6,
            rng.choice([1, 2]),
            rng.choice([None, "reference", "teacher", "rival"]),
            rng.choice([None, None, None, None, "misplaced", "frozen", "never called"]),
        )

    def make_tx(self, has_link=True):
        decay = RULES[self.rule][0]
        if self.oddity == "frozen":
            decay = optax.join_schedules([lambda t: 0.9, lambda t: 1.5, lambda t: 0.9], [2, 3])
        link = jax_ema.ema(decay, mask=mask_biases if self.is_masked else None)
        links = [optax.adam(0.01), link] if has_link else [optax.adam(0.01)]
        tx = optax.chain(*(reversed(links) if self.oddity == "misplaced" else links))
        if self.micro_steps == 1:
            return tx
        return optax.MultiSteps(tx, self.micro_steps).gradient_transformation()

    def start(self, tx, seed):
        """A reference has the run's first weights, a teacher is near them, and a rival is not."""
        framework = FRAMEWORKS[self.framework]
        tree = {"state": framework.start(framework.make_model(seed), tx)}
        if self.other:
            tree[self.other] = framework.make_model(seed + (self.other == "rival"))
        if self.other == "teacher":
            tree[self.other] = shift(tree[self.other], 0.001)
        return tree


def shift(tree, by):
    return jax.tree.map(lambda leaf: leaf + by if eqx.is_array(leaf) else leaf, tree)


def store(case, folder, count, tree):
    storable = FRAMEWORKS[case.framework].make_storable(tree)
    if case.storage == "save":
        checkpoint.save(folder / str(count), tree)
    elif case.storage == "manager":
        with ocp.CheckpointManager(folder) as manager:
            manager.save(count, args=ocp.args.StandardSave(storable))
    else:
        folder.mkdir(exist_ok=True)
        (folder / f"{count}.pkl").write_bytes(pickle.dumps(jax.device_get(storable)))


def train(case, folder):
    """Stores the run now and then. Gives its last tree, its count and its true average."""
    framework, tx, rng = FRAMEWORKS[case.framework], case.make_tx(), np.random.default_rng(0)
    tree = case.start(tx, 0)
    if case.oddity == "never called":  # The weights were loaded after `init`.
        tree["state"] = load_other_weights(framework, tree["state"])
        store(case, folder, 0, tree)
        return tree, 0, list_arrays(framework.get_model(tree["state"]))

    jit = nnx.jit if case.framework == "nnx" else eqx.filter_jit
    step = jit(lambda run, grads: framework.update(run, tx, grads))
    history = [list_arrays(framework.get_model(tree["state"]))]
    weights = framework.get_weights(framework.get_model(tree["state"]))
    for count in range(1, GAP * SAVES + 1):
        for _ in range(case.micro_steps):
            grads = jax.tree.map(lambda w: np.float32(rng.normal(size=w.shape)), weights)
            tree["state"] = step(tree["state"], grads)
        history.append(list_arrays(framework.get_model(tree["state"])))
        if count % GAP == 0:
            store(case, folder, count, tree)
    averaged = [
        name for name, w in list_arrays(weights).items() if w.ndim > 1 or not case.is_masked
    ]
    true = {k: reference([one[k] for one in history], RULES[case.rule][1]) for k in averaged}
    return tree, count, history[-1] | true


def load_other_weights(framework, run):
    loaded = shift(framework.get_model(run), 0.5)
    if isinstance(run, TrainState):
        return run.replace(**loaded)
    return run | {"model" if "model" in run else "params": loaded}
