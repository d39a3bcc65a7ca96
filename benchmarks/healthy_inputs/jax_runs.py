"""A small model, really trained by every optimizer of Optax that needs only gradients."""

import functools
import inspect
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_ema
from healthy_inputs.trials import Trial, WrongResult, require_copies, require_same
from jax_ema import checkpoint

_INPUTS = np.random.default_rng(0).normal(size=(512, 16)).astype("f4")
_TARGETS = np.sin(2 * _INPUTS[:, :4]) + _INPUTS[:, 4:8] * _INPUTS[:, 8:12]
# These need more than a batch's gradient, keep an average of their own, or are only links.
_OTHER_KINDS = ("dpsgd", "lbfgs", "momo", "sophia", "schedule_free", "scale_by", "_")
_RATES = {"sgd": 0.03, "lars": 1.0, "adadelta": 1.0, "dadapt_adamw": 1.0, "prodigy": 1.0}
_NEEDED = {"noisy_sgd": {"key": 0}}


def list_optimizers() -> dict[str, optax.GradientTransformation]:
    """Each also with momentum, where that is off by default; and some chains of one's own."""
    found = {}
    for name, make in (vars(optax.contrib) | vars(optax)).items():
        options = inspect.signature(make).parameters if inspect.isfunction(make) else {}
        if "learning_rate" not in options or name.startswith(_OTHER_KINDS):
            continue
        make = functools.partial(
            make, learning_rate=_RATES.get(name, 1e-3), **_NEEDED.get(name, {})
        )
        found[name] = make()
        if "momentum" in options and not options["momentum"].default:
            found[f"{name} with momentum"] = make(momentum=0.9)
    late_momentum = optax.rmsprop(optax.cosine_decay_schedule(1e-3, 400), momentum=0.9)
    return found | {
        "rmsprop on a schedule": late_momentum,
        "centered rmsprop": optax.rmsprop(1e-3, momentum=0.9, centered=True),
        "lars before a clip": optax.chain(optax.lars(1.0), optax.clip(1.0)),
        "a flat chain": optax.chain(optax.scale(-0.03), optax.trace(0.9), optax.clip(1.0)),
        "injected rmsprop": optax.inject_hyperparams(optax.rmsprop)(1e-3, momentum=0.9),
    }


def _make_params() -> Any:
    rng, shapes = np.random.default_rng(0), {"a": (16, 32), "b": (32, 32), "c": (32, 4)}
    return {
        name: {
            "kernel": jnp.asarray(rng.normal(size=s) / s[0] ** 0.5, "f4"),
            "bias": jnp.zeros(s[1]),
        }
        for name, s in shapes.items()
    }


def _measure_loss(params: Any, step: jax.Array) -> jax.Array:
    rows = jax.random.randint(jax.random.key(step), (64,), 0, len(_INPUTS))
    x = jnp.asarray(_INPUTS)[rows]
    for name in "ab":
        x = jnp.tanh(x @ params[name]["kernel"] + params[name]["bias"])
    x = x @ params["c"]["kernel"] + params["c"]["bias"]
    return jnp.mean((x - jnp.asarray(_TARGETS)[rows]) ** 2)


def train(tx: optax.GradientTransformation, steps: int = 300) -> tuple[Any, Any, Any]:
    """The weights, the optimizer's state, and an average that Optax alone has kept."""

    def step(run: Any, number: jax.Array) -> tuple[Any, None]:
        params, state, average = run
        updates, state = tx.update(jax.grad(_measure_loss)(params, number), state, params)
        params = optax.apply_updates(params, updates)
        return (params, state, optax.incremental_update(params, average, 0.01)), None

    params = _make_params()
    return jax.lax.scan(step, (params, tx.init(params), params), jnp.arange(steps))[0]


def flatten(params: Any) -> dict[str, Any]:
    return {f"{layer}.{name}": x for layer, own in params.items() for name, x in own.items()}


def list_trials(name: str, tx: optax.GradientTransformation) -> Iterator[Trial]:
    run = train(tx)
    yield Trial(f"{name}: in Orbax", functools.partial(_read_named, run, checkpoint.save))
    yield Trial(f"{name}: pickled", functools.partial(_read_named, run, _save_pickle))
    yield Trial(f"{name}: under neutral keys", functools.partial(_read_unnamed, run))


def list_tuples() -> Iterator[Trial]:
    """Runs with the link, whose state is a plain tuple with something after the optimizer."""
    params, state, average = train(optax.chain(optax.adam(1e-3), jax_ema.ema(0.99)))
    environment = {"position": jnp.ones(3), "time": jnp.int32(7)}
    for name, rest in {
        "a step": 300,
        "an environment": environment,
        "a key": jax.random.key(0),
    }.items():
        yield Trial(
            f"a tuple with {name}", functools.partial(_read_tuple, (params, state, rest), average)
        )


def _save_pickle(path: Path, tree: Any) -> None:
    path.write_bytes(pickle.dumps(tree))


def _read_named(run: Any, save: Any, folder: Path) -> None:
    params, state, average = run
    save(folder / "run", {"params": params, "opt_state": state, "ema_params": average})
    require_copies(folder / "run", {"weights": flatten(average), "online": flatten(params)})


def _read_unnamed(run: Any, folder: Path) -> None:
    """The file need not say which copy is the average. It must never say the wrong one."""
    params, state, average = run
    checkpoint.save(folder / "run", {"net": params, "opt_state": state, "eval_net": average})
    ckpt = jax_ema.read(folder / "run")
    if ckpt.names:
        require_same(ckpt.online(), flatten(params), "online()")


def _read_tuple(tree: Any, average: Any, folder: Path) -> None:
    checkpoint.save(folder / "run", tree)
    found = flatten(checkpoint.load_ema(folder / "run"))
    for name, tracked in flatten(average).items():
        if not np.allclose(found[name], tracked, atol=1e-5):
            raise WrongResult(f"load_ema differs at {name}")
