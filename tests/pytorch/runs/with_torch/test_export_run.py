"""Ten steps in PyTorch, ten in JAX and ten back in PyTorch equal thirty in PyTorch."""

import argparse
import contextlib
import copy
import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch
from ema_pytorch import EMA
from flax import nnx
from lion_pytorch import Lion
from test_resume import LinenNet, NnxNet, TorchNet, X, nnx_step
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_support import assert_equal, scramble

import jax_ema
from jax_ema import CheckpointError, EmaWarning, pytorch
from jax_ema._files.reading.views import report

RATE = optax.cosine_decay_schedule(0.01, 40)
AVERAGE = jax_ema.ema(jax_ema.presets.averaged_model(0.9))


def matrices(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


DECAY = optax.add_decayed_weights(0.1, matrices)


class Script:
    """A training script, with clipping, two groups and a schedule."""

    def __init__(self, make=optim.AdamW, schedule=None, model=None):
        self.model = TorchNet() if model is None else model
        named = [(k, p) for k, p in self.model.named_parameters() if p.requires_grad]
        groups = [
            {"params": [x for x in named if (x[1].ndim > 1) == big], "weight_decay": 0.1 * big}
            for big in (True, False)
        ]
        made = make([group for group in groups if group["params"]], lr=0.01)
        self.optimizers = made if isinstance(made, list) else [made]
        schedule = schedule or functools.partial(schedulers.CosineAnnealingLR, T_max=40)
        self.schedules = [schedule(optimizer) for optimizer in self.optimizers]
        self.ema = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        self.parts = {"model": self.model, "ema": self.ema}
        for n, (optimizer, own) in enumerate(zip(self.optimizers, self.schedules, strict=True)):
            self.parts |= {f"opt{n}": optimizer, f"schedule{n}": own}
        self.step = 0

    def train(self, steps):
        for _ in range(steps):
            self.model.zero_grad()
            ((self.model(torch.tensor(X)) - 1) ** 2).mean().backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            for part in (*self.optimizers, *self.schedules):
                part.step()
            self.ema.update_parameters(self.model)
            self.step += 1
        return self

    def save(self, path, more=None, **options):
        state = {name: part.state_dict() for name, part in self.parts.items()}
        torch.save(state | {"step": self.step} | (more or {}), path, **options)
        return path

    def load(self, path):
        state = torch.load(path, weights_only=False)
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        self.step = state["step"]
        return self


def assert_close(found, expected, atol=2e-5):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=atol, rtol=0)


def chain(*links):
    return optax.chain(optax.clip_by_global_norm(0.5), *links, AVERAGE)


def cross(tmp_path, make, tx, like=None, steps=10, **options):
    first = make().train(10).save(tmp_path / "first.pt")
    model, optimizer = pytorch.resume(first, tx, like or NnxNet(), **options)
    for _ in range(steps):
        nnx_step(model, optimizer)
    options = {key: value for key, value in options.items() if key not in ("wrt", "changed")}
    options |= {"like": first, "overwrite": True}
    assert pytorch.export_run(tmp_path / "back.pt", model, optimizer, **options) == []
    return make().load(tmp_path / "back.pt")


def assert_same_run(found, expected):
    assert found.step == expected.step
    assert_close(found.model, expected.model)
    assert_close(found.ema, expected.ema)


SAME_RULE = {
    "Adam": (optim.Adam, [DECAY, optax.adam(RATE)]),
    "AdamW": (optim.AdamW, [optax.adamw(RATE, weight_decay=0.1, mask=matrices)]),
    "Adamax": (optim.Adamax, [DECAY, optax.adamax(RATE)]),
    "SGD": (optim.SGD, [DECAY, optax.sgd(RATE)]),
    "Nesterov": (
        functools.partial(optim.SGD, momentum=0.9, nesterov=True),
        [DECAY, optax.sgd(RATE, 0.9, True)],
    ),
    "RMSprop": (optim.RMSprop, [DECAY, optax.rmsprop(RATE, 0.99, eps_in_sqrt=False)]),
    "centred RMSprop": (
        functools.partial(optim.RMSprop, momentum=0.5, centered=True),
        [
            DECAY,
            optax.scale_by_stddev(0.99, eps_in_sqrt=False),
            optax.trace(0.5),
            optax.scale_by_learning_rate(RATE),
        ],
    ),
    "Adagrad": (optim.Adagrad, [DECAY, optax.adagrad(RATE, 0.0, 1e-20)]),
    "Lion": (Lion, [optax.lion(RATE, weight_decay=0.1, mask=matrices)]),
}


@pytest.mark.parametrize("name", SAME_RULE)
def test_a_run_crosses_both_ways(tmp_path, name):
    make = functools.partial(Script, SAME_RULE[name][0])
    assert_same_run(cross(tmp_path, make, chain(*SAME_RULE[name][1])).train(10), make().train(30))


def muon_and_adamw(groups, lr):
    return [optim.Muon(groups[:1], lr), optim.AdamW(groups[1:], lr)]


MUON = {True: optax.contrib.muon(RATE, weight_decay=0.1), False: optax.adam(RATE)}
OTHER_RULE = {
    "AMSGrad": (functools.partial(optim.Adam, amsgrad=True), [DECAY, optax.amsgrad(RATE)]),
    "Muon": (muon_and_adamw, [optax.partition(MUON, matrices)]),
    "RMSprop with momentum": (
        functools.partial(optim.RMSprop, momentum=0.5),
        [DECAY, optax.rmsprop(RATE, 0.99, eps_in_sqrt=False, momentum=0.5)],
    ),
}


@pytest.mark.parametrize("name", OTHER_RULE)
def test_under_another_rule_the_state_comes_back_exactly(tmp_path, name):
    make, tx = functools.partial(Script, OTHER_RULE[name][0]), chain(*OTHER_RULE[name][1])
    changed = ["optimizer"] if name == "AMSGrad" else []
    warns = pytest.warns(EmaWarning, match=f"{name} differs in Optax")
    with contextlib.nullcontext([]) if changed else warns as caught:
        back, first = cross(tmp_path, make, tx, steps=0, changed=changed), make().train(10)
        moved = cross(tmp_path, make, tx, steps=1, changed=changed)
    assert not any("in tx" in str(warning.message) for warning in caught)
    for key, part in first.parts.items():
        ours, theirs = back.parts[key].state_dict(), part.state_dict()
        if "schedule" not in key:
            torch.testing.assert_close(
                ours.get("state", ours), theirs.get("state", theirs), rtol=0, atol=0
            )
    assert_close(moved.model, first.train(1).model, atol=6e-3)  # A step moves a weight by 1e-2.
    for ours, theirs in zip(moved.optimizers, first.optimizers, strict=True):
        for a, b in zip(ours.state.values(), theirs.state.values(), strict=True):
            for key in a.keys() - {"max_exp_avg_sq"}:
                torch.testing.assert_close(
                    a[key], b[key], rtol=0.06, atol=0.1 * b[key].abs().max().item()
                )


@pytest.mark.parametrize("name", [*SAME_RULE, "AMSGrad", "Muon"])
def test_inspect_prints_a_chain_that_matches(cli, name):
    steady = functools.partial(schedulers.ExponentialLR, gamma=1)
    script = Script((SAME_RULE | OTHER_RULE)[name][0], steady).train(10)
    script.save("run.pt")
    scope = {"jax": jax, "optax": optax, "jax_ema": jax_ema}
    exec(source := cli("inspect run.pt").partition("pytorch.resume:")[2], scope)
    changed = ["optimizer"] if 'changed=("optimizer",)' in source else []
    assert bool(changed) == (name == "AMSGrad")
    tx = optax.chain(optax.clip_by_global_norm(0.5), scope["tx"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\w+ differs in Optax[^\n]*$")
        model, optimizer = pytorch.resume("run.pt", tx, NnxNet(), changed=changed)
    nnx_step(model, optimizer)
    expected = script.train(1).model.state_dict()
    for key, found in pytorch.from_flax(model).items():
        np.testing.assert_allclose(found, expected[key], 0, 1e-5 if name in SAME_RULE else 1e-2)


def test_the_printed_chain_holds_no_text_from_the_file(tmp_path):
    script = Script().train(1)
    script.optimizers[0].param_groups[0]["eps"] = "1); import os; ("
    assert report.make(pytorch.read(script.save(tmp_path / "run.pt")))["chain"] is None


SCHEDULERS = {
    "step": lambda o: schedulers.StepLR(o, 7, 0.5),
    "milestones": lambda o: schedulers.MultiStepLR(o, [5, 15, 15, 25], 0.5),
    "exponential": lambda o: schedulers.ExponentialLR(o, 0.9),
    "linear": lambda o: schedulers.LinearLR(o, 0.1, 1, 25),
    "constant": lambda o: schedulers.ConstantLR(o, 0.5, 15),
    "polynomial": lambda o: schedulers.PolynomialLR(o, 40, 2),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 6, 2, 1e-4),
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.01, 50),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, 0.1, 1, 15), schedulers.CosineAnnealingLR(o, 30)], [15]
    ),
    "chained": lambda o: schedulers.ChainedScheduler(
        [schedulers.LinearLR(o, 0.1, 1, 25), schedulers.ExponentialLR(o, 0.9)]
    ),
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: np.float64(1) / (1 + step)),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_moves_on(tmp_path, name):
    make = functools.partial(Script, optim.AdamW, SCHEDULERS[name])
    like = make().train(1).save(tmp_path / "like.pt")
    tx = chain(optax.adamw(lambda step: 0.01 / (1 + step)))
    changed = ("learning_rate", "weight_decay", "betas")  # Only the last has this rate.
    path = make().train(20).save(tmp_path / "run.pt")
    model, optimizer = pytorch.resume(path, tx, NnxNet(), changed=changed)
    pytorch.export_run(tmp_path / "back.pt", model, optimizer, like=like)
    assert_same_run(make().load(tmp_path / "back.pt").train(10), make().train(30))


def test_linen_and_what_cannot_be_moved_on(tmp_path):
    make = functools.partial(Script, optim.Adam, SCHEDULERS["lambda"])
    like, module = make().train(10).save(tmp_path / "like.pt", {"epoch": 2}), LinenNet()
    tx = chain(DECAY, optax.adam(lambda step: 0.01 / (1 + step)))
    variables, state = pytorch.resume(like, tx, module.init(jax.random.key(0), X))

    @jax.jit
    def step(params, state):
        loss = lambda p: ((module.apply(variables | {"params": p}, X) - 1) ** 2).mean()  # noqa: E731
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    for _ in range(10):
        variables["params"], state = step(variables["params"], state)
    with pytest.raises(CheckpointError, match=r"(?s)epoch: .*counters=.*schedule0: .*tx="):
        pytorch.export_run(tmp_path / "back.pt", variables, state, like=like)
    pytorch.export_run(
        like, variables, state, like=like, tx=tx, counters={"epoch": 4}, overwrite=True
    )
    assert torch.load(like, weights_only=False)["epoch"] == 4
    assert_same_run(make().load(like).train(10), make().train(30))


@dataclasses.dataclass
class Trap:
    note: str

    def __setstate__(self, state):
        BUILT.append(state)
        vars(self).update(state)


BUILT = []


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}]
)
def test_unknown_entries_are_carried_over_and_never_run(tmp_path, options):
    more = {
        "args": argparse.Namespace(rate=0.5, shape=(1, 2), tags={"a"}),
        "trap": Trap("x" * 70_000),
        "rng": (torch.get_rng_state(), np.random.RandomState(0).get_state()),
        "losses": list(range(20_000)),
        "best_model": copy.deepcopy(Script().train(10).model.state_dict()),
    }
    like = Script().train(10).save(tmp_path / "like.pt", more, **options)
    model, optimizer = pytorch.resume(like, chain(*SAME_RULE["AdamW"][1]), NnxNet())
    nnx_step(model, optimizer)
    BUILT.clear()
    carried = pytorch.export_run(tmp_path / "back.pt", model, optimizer, like=like)
    assert carried == list(more) and not BUILT
    back = torch.load(tmp_path / "back.pt", weights_only=False)
    assert all(back[key] == more[key] for key in ("args", "trap", "losses"))
    assert_equal(back["best_model"], more["best_model"])
    np.testing.assert_equal(back["rng"][1], more["rng"][1])
    assert_same_run(Script().load(tmp_path / "back.pt"), Script().train(11))


@pytest.mark.parametrize("shares", [True, False])
def test_ema_pytorch_inside_torch_compile(tmp_path, shares):
    settings = {"beta": 0.9, "update_after_step": 3, "update_every": 2}

    class Compiled(Script):
        def __init__(self):
            super().__init__(model=torch.compile(TorchNet(), backend="eager"))
            self.ema = self.parts["ema"] = EMA(self.model, **settings)
            self.ema.update_parameters = lambda model: self.ema.update()

        def save(self, path):
            return super().save(
                path, {} if shares else {"model": copy.deepcopy(self.model.state_dict())}
            )

    average = jax_ema.ema(jax_ema.presets.ema_pytorch(**settings))
    tx = optax.chain(optax.clip_by_global_norm(0.5), *SAME_RULE["AdamW"][1], average)
    back = cross(tmp_path, Compiled, tx)
    state = torch.load(tmp_path / "back.pt")
    assert torch.equal(
        state["model"]["_orig_mod.a.bias"], state["ema"]["online_model._orig_mod.a.bias"]
    )
    assert_same_run(back.train(10), Compiled().train(30))


@pytest.mark.parametrize("layout", ["diffusers", "torch-ema"])
def test_an_average_that_is_a_list(tmp_path, layout):
    from diffusers.training_utils import EMAModel
    from torch_ema import ExponentialMovingAverage

    class Listed(Script):
        def __init__(self):
            super().__init__()
            cls = EMAModel if layout == "diffusers" else ExponentialMovingAverage
            own = self.parts["ema"] = cls(self.model.parameters(), decay=0.9)
            update = own.step if layout == "diffusers" else own.update
            self.ema.update_parameters = lambda model: update(model.parameters())

    preset = getattr(jax_ema.presets, layout.replace("-", "_"))(0.9)
    tx = optax.chain(optax.clip_by_global_norm(0.5), *SAME_RULE["AdamW"][1], jax_ema.ema(preset))
    found, expected = cross(tmp_path, Listed, tx).train(10), Listed().train(30)
    shadows = (run.parts["ema"].shadow_params for run in (found, expected))
    torch.testing.assert_close(*shadows, atol=2e-5, rtol=0)


@pytest.mark.parametrize("alpha", [2, 6])
def test_a_lora_run(tmp_path, alpha):
    def make():
        torch.manual_seed(0)
        base = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
        config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["0"])
        return Script(optim.AdamW, model=scramble(peft.get_peft_model(base, config)))

    def only(name):
        return lambda params: jax.tree.map_with_path(lambda path, _: name in str(path), params)

    rngs, scale = nnx.Rngs(0), alpha / 2
    like = nnx.Sequential(
        nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs), jnp.tanh, nnx.Linear(4, 2, rngs=rngs)
    )
    # lora_b holds the scale, so its gradient and its update need that factor to be PEFT's.
    scaled = optax.masked(optax.scale(scale), only("lora_b"))
    links = scaled, optax.add_decayed_weights(0.1), optax.scale_by_learning_rate(RATE)
    undo = optax.masked(optax.scale(1 / scale), only("lora_b"))
    tx = optax.chain(
        scaled, optax.clip_by_global_norm(0.5), undo, optax.scale_by_adam(), *links, AVERAGE
    )
    options = {"wrt": nnx.LoRAParam, "rules": [pytorch.lora(scale)]}
    assert_same_run(cross(tmp_path, make, tx, like, **options).train(10), make().train(30))
    if scale != 1:
        with pytest.raises(CheckpointError, match=r"learning rate.*lora_B"):
            pytorch.resume(
                tmp_path / "first.pt", chain(optax.adamw(RATE, weight_decay=0.1)), like, **options
            )


def test_a_like_that_cannot_serve_is_refused_and_nothing_is_written(tmp_path):
    first = Script().train(1).save(tmp_path / "first.pt")
    model, optimizer = pytorch.resume(first, chain(*SAME_RULE["AdamW"][1]), NnxNet())
    pytorch.write(tmp_path / "w.safetensors", weights=pytorch.from_flax(model))
    for like, words in [
        (Script().save(tmp_path / "new.pt"), "after a step"),
        (Script(optim.Adamax).train(1).save(tmp_path / "other.pt"), "is Adamax"),
        (tmp_path / "w.safetensors", "from_flax and write"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            pytorch.export_run(tmp_path / "back.pt", model, optimizer, like=like)
    assert not list(tmp_path.glob("*back*"))


def test_several_averages_cross_by_name(tmp_path):
    script, states = Script().train(1), [scramble(TorchNet()).state_dict()]
    states.append({name: -tensor for name, tensor in states[0].items()})
    parts = {"net": script.model.state_dict(), "optimizer": script.optimizers[0].state_dict()}
    torch.save(parts | {"ema": {"stds": [0.05, 0.1], "emas": states}}, path := tmp_path / "run.pt")
    tx = optax.chain(*SAME_RULE["AdamW"][1], jax_ema.ema({"0": 1.0, "1": 0.5}))
    model, optimizer = pytorch.resume(path, tx, NnxNet(), name="0")
    nnx_step(model, optimizer)
    carried = pytorch.export_run(path, model, optimizer, like=path, name="0", overwrite=True)
    assert carried == ["ema.stds"]
    back = torch.load(path)
    frozen, moved = (average["a.bias"] for average in back["ema"]["emas"])
    torch.testing.assert_close(frozen, states[0]["a.bias"])
    torch.testing.assert_close(moved, (states[1]["a.bias"] + back["net"]["a.bias"]) / 2)


FILES = {
    "lit-ema": lambda model, ema: {
        "state_dict": {f"net.{name}": tensor for name, tensor in model.items()}
        | {f"model_ema.{k.replace('.', '')}": t for k, t in ema.items() if k != "pos"}
        | {"model_ema.decay": torch.tensor(0.9), "model_ema.num_updates": torch.tensor(10)}
    },
    "mmengine": lambda model, ema: {
        "state_dict": ema,
        "ema_state_dict": {"steps": torch.tensor(10)}
        | {f"module.{k}": t for k, t in model.items()},
    },
    "fairseq": lambda model, ema: {
        "model": model,
        "extra_state": {"ema": {k: t.half() for k, t in ema.items()}, "ema_fp32_params": ema},
        "optimizer_history": [{"num_updates": 10}],
    },
    "timm": lambda model, ema: {"state_dict": model, "state_dict_ema": ema},
    "dit": lambda model, ema: {"model": {f"module.{k}": t for k, t in model.items()}, "ema": ema},
}


@pytest.mark.parametrize("layout", FILES)
def test_a_layouts_file_equals_the_one_that_its_script_would_write(tmp_path, layout):
    def save(steps):
        script = Script().train(steps)
        state = FILES[layout](script.model.state_dict(), script.ema.module.state_dict())
        state = jax.tree.map(
            lambda x: x + steps - 10 if "int" in str(getattr(x, "dtype", type(x))) else x, state
        )
        torch.save(
            state | {"optimizer": script.optimizers[0].state_dict()}, tmp_path / f"{steps}.pt"
        )
        return tmp_path / f"{steps}.pt", state

    (like, _), (_, expected) = save(10), save(11)
    rules = [pytorch.within("net")] * (layout == "lit-ema")
    # A count in LitEma's file means a warm-up, which this script's average does not have.
    tx, changed = chain(*SAME_RULE["AdamW"][1]), ["decay"] if layout == "lit-ema" else []
    model, optimizer = pytorch.resume(like, tx, NnxNet(), rules=rules, changed=changed)
    nnx_step(model, optimizer)
    assert pytorch.export_run(like, model, optimizer, like=like, rules=rules, overwrite=True) == []
    assert pytorch.read(like).layout == layout
    torch.testing.assert_close({key: torch.load(like)[key] for key in expected}, expected)


def test_an_average_that_acts_on_every_second_step(tmp_path):
    """torchvision's script, whose effective decay here is 0.8."""

    def train(steps):
        script = Script()
        average = AveragedModel(script.model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
        for _ in range(steps // 2):
            average.update_parameters(script.train(2).model)
        sizes = dict.fromkeys(["batch_size", "epochs", "world_size"], 1)
        args = argparse.Namespace(model_ema_decay=0.9, model_ema_steps=2, **sizes)
        parts = {"model": script.model, "model_ema": average, "optimizer": script.optimizers[0]}
        return {name: part.state_dict() for name, part in parts.items()} | {"args": args}

    torch.save(train(2), path := tmp_path / "run.pt")
    link = eval(report.make(pytorch.read(path))["chain"].splitlines()[-2].strip(" ,"))
    tx = optax.chain(optax.clip_by_global_norm(0.5), *SAME_RULE["AdamW"][1], link)
    model, optimizer = pytorch.resume(path, tx, NnxNet())
    for _ in range(4):
        nnx_step(model, optimizer)
    assert pytorch.export_run(path, model, optimizer, like=path, overwrite=True) == ["args"]
    torch.testing.assert_close(
        torch.load(path, weights_only=False)["model_ema"], train(6)["model_ema"]
    )


def test_copies_that_are_one_tensor_in_like_cannot_come_apart(tmp_path):
    script = Script().train(1)
    weights, like = script.model.state_dict(), tmp_path / "like.pt"
    torch.save({"model": weights, "ema": weights, "opt": script.optimizers[0].state_dict()}, like)
    model, optimizer = pytorch.resume(like, chain(*SAME_RULE["AdamW"][1]), NnxNet())
    nnx_step(model, optimizer)
    before = like.read_bytes()
    with pytest.raises(CheckpointError, match=r"model.\S+ and ema.\S+ are one tensor"):
        pytorch.export_run(like, model, optimizer, like=like, overwrite=True)
    assert like.read_bytes() == before


@pytest.mark.parametrize(("size", "calls"), [(15, 10), (4, 10), (3, 2)])
def test_without_a_step_tx_shows_whether_a_scheduler_counts_steps(tmp_path, size, calls):
    """With two calls in ten steps, it counts epochs."""
    model, like = TorchNet(), tmp_path / "like.pt"
    sgd = optim.SGD(model.named_parameters(), 0.01, 0.9)
    schedule = schedulers.StepLR(sgd, size, 0.5)
    for step in range(1, 11):
        model(torch.tensor(X)).sum().mul(1e-3).backward()
        sgd.step()
        schedule.step() if step % (10 // calls) == 0 else None
    parts = {"model": model, "opt": sgd, "schedule": schedule}
    torch.save({name: part.state_dict() for name, part in parts.items()}, like)
    tx = optax.sgd(optax.exponential_decay(0.01, size * 10 // calls, 0.5, staircase=True), 0.9)
    model, optimizer = pytorch.resume(like, tx, NnxNet(), step=10)
    for _ in range(10):
        nnx_step(model, optimizer)
    if calls == 2:
        with pytest.raises(CheckpointError, match=r"counters=\{'schedule.last_epoch'"):
            pytorch.export_run(like, model, optimizer, like=like, overwrite=True)
    counters = {"schedule.last_epoch": 4} if calls == 2 else {}
    pytorch.export_run(like, model, optimizer, like=like, overwrite=True, counters=counters)
    back, expected = torch.load(like), 2 * calls
    assert back["schedule"]["last_epoch"] == expected
    assert back["opt"]["param_groups"][0]["lr"] == pytest.approx(0.01 * 0.5 ** (expected // size))


def test_a_link_that_is_not_last_is_not_exported(tmp_path):
    Script().train(2).save(tmp_path / "run.pt")
    model = NnxNet()
    optimizer = nnx.Optimizer(model, optax.chain(AVERAGE, optax.adamw(RATE)), wrt=nnx.Param)
    with pytest.raises(ValueError, match="last link"):
        pytorch.export_run(tmp_path / "new.pt", model, optimizer, like=tmp_path / "run.pt")
    assert not (tmp_path / "new.pt").exists()


@pytest.mark.filterwarnings("ignore::jax_ema.EmaWarning")
def test_a_new_link_is_exported_as_the_weights_that_were_loaded(tmp_path):
    Script().train(2).save(tmp_path / "run.pt")
    model = NnxNet()
    optimizer = nnx.Optimizer(model, optax.chain(optax.adamw(RATE), AVERAGE), wrt=nnx.Param)
    nnx.update(model, jax.tree.map(lambda w: w + 1, nnx.state(model, nnx.Param)))
    pytorch.export_run(tmp_path / "new.pt", model, optimizer, like=tmp_path / "run.pt")
    stored = torch.load(tmp_path / "new.pt")
    for name, _ in TorchNet().named_parameters():
        assert torch.equal(stored["ema"][f"module.{name}"], stored["model"][name])
