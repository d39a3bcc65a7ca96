"""Healthy files whose layers, keys or names were chosen to provoke the reader."""

import copy
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import optax
import safetensors.torch
import torch
from flax import traverse_util
from torch import nn

from healthy_inputs import training
from healthy_inputs.trials import State, Trial, add_prefix, of_file, require_copies
from jax_ema import checkpoint

# The names of two layers. No such pair is an average, in a model that has other layers too.
NAMED_PAIRS = [
    *(("pool", f"pool_{word}") for word in ("avg", "average", "swa", "smoothed", "polyak")),
    *(("net", "shadow_net"), ("model", "shadow"), ("student", "teacher"), ("online", "target")),
]
_TWINS = [
    *NAMED_PAIRS,
    *(
        ("encoder", word)
        for word in ("schema_encoder", "cinema", "EMAIL_encoder", "Sema", "emanet")
    ),
    *(("branch_max", "branch_avg"), ("fast", "slow"), ("left", "right"), ("mean", "var")),
    *(("source_encoder", "target_encoder"), ("actor", "momentum")),
]
_LAYERS_CALLED_EMA = ["ema", "ema_attention", "encoder_ema", "EMABlock", "ema1"]
_FILE_NAMES = [
    *("epoch=5-loss_ema=0.10.ckpt", "ema_loss=0.31-step=600.ckpt", "val_acc_ema_0.93.pt"),
    *("resnet_with_ema.pth", "vit_ema_baseline_3.pt", "dice_ema_0.85.pt", "cinema.pt"),
    *("ema_decay=0.999-step=600.ckpt", "run-ema_false.pt", "noema.pt", "ema_run_3.pt"),
]


def list_trials() -> Iterator[Trial]:
    torch.manual_seed(0)
    moments = training.train("whole model", "AdamW", "constant")
    yield from _list_layers()
    yield from _list_vector_models()
    yield from _list_neighbours(moments[-1], moments[9].trained)
    yield from _list_modules(moments[-1])
    yield from _list_bare_optimizers(moments[-1])
    yield from _list_ensembles()
    yield from _list_trees()
    model, optimizer = moments[-1].trained, moments[-1].optimizer
    for name in _FILE_NAMES:
        yield of_file(
            name, {"model": model, "optimizer": optimizer}, name, weights=model, online=model
        )


def _of_one_model(name: str, state: State) -> Iterator[Trial]:
    yield of_file(f"{name}, alone", state, weights=state)
    yield of_file(f"{name}, under a key", {"state_dict": state, "epoch": 3}, weights=state)
    average = {key: tensor * 0.99 for key, tensor in state.items()}
    tree = {"model": state, "ema": average}
    yield of_file(f"{name}, with an average", tree, weights=average, online=state)


def _nudge(module: nn.Module) -> nn.Module:
    near = copy.deepcopy(module)
    for parameter in near.parameters():
        parameter.data += 0.003 * torch.randn_like(parameter)
    return near


def _list_layers() -> Iterator[Trial]:
    for first, second in _TWINS:
        tower = training.backbone()
        model = nn.ModuleDict({first: tower, second: _nudge(tower), "head": nn.Linear(32, 3)})
        yield from _of_one_model(f"{first} and {second} from one start", model.state_dict())
    for name in _LAYERS_CALLED_EMA:
        for kind, make in {
            "a block": training.backbone,
            "a new norm": lambda: nn.LayerNorm(48),
        }.items():
            model = nn.ModuleDict({"encoder": make(), name: make(), "head": nn.Linear(32, 3)})
            yield from _of_one_model(f"{kind} called {name}", model.state_dict())
    for word in ("avg", "ema", "shadow"):
        codebooks = nn.ModuleList(training.Codebook(word) for _ in range(8))
        yield from _of_one_model(f"only codebooks with embed_{word}", codebooks.state_dict())
        codec = nn.ModuleDict({"encoder": nn.Linear(8, 32), "quantizer": codebooks})
        yield from _of_one_model(f"a codec with embed_{word}", codec.state_dict())
    moments = {"exp_avg": torch.randn(48), "exp_avg_sq": torch.rand(48)}
    model = training.backbone().state_dict() | add_prefix("normaliser", moments)
    yield from _of_one_model("a layer with running moments", model)


def _list_vector_models() -> Iterator[Trial]:
    """An e3nn layer has its weights in one vector, which is empty if they come from outside."""
    state = {}
    for name, size in {"embed": 24, "product": 0, "mix": 36, "readout": 12}.items():
        layer = {"weight": torch.randn(size), "bias": torch.zeros(0), "output_mask": torch.ones(6)}
        state |= add_prefix(name, layer)
    yield from _of_one_model("e3nn", state)
    yield from _of_one_model("MACE", state | add_prefix("radial", nn.Linear(8, 8).state_dict()))
    splats = {"means": torch.randn(99, 3), "scales": torch.randn(99, 3), "opacity": torch.randn(99)}
    yield from _of_one_model("no layers", splats)


def _list_neighbours(moment: training.Moment, earlier: State) -> Iterator[Trial]:
    model, average, optimizer = moment.trained, moment.averages[0.99], {"opt": moment.optimizer}
    beside = {
        "class prototypes": {"ema_prototypes": torch.randn(100, 32)},
        "a dict of prototypes": {"ema_prototypes": {"centres": torch.randn(100, 32)}},
        "a list of prototypes": {"prototypes_ema": list(torch.randn(100, 32))},
        "running statistics": {"ema_stats": {"mean": torch.randn(16), "std": torch.rand(16)}},
        "a codebook's state": {
            "quantiser": dict(training.Codebook("ema").state_dict())
            | {"cluster_size_ema": torch.ones(128)}
        },
        "class weights": {"weights": {"classes": torch.ones(10)}},
        "a confusion matrix": {"params": {"confusion": torch.rand(10, 10)}},
        "the best weights": {"best_model": earlier},
    }
    for name, more in beside.items():
        needs_usual_key = name in ("the best weights", "a codebook's state")
        for key in ["model"] if needs_usual_key else ["model", "classifier"]:
            tree = {key: model} | more | optimizer
            yield of_file(f"{name} beside {key}", tree, weights=model, online=model)
            tree = tree | {"ema": average}
            yield of_file(f"{name} beside {key} and ema", tree, weights=average, online=model)
    warming = {"model": model, "ema": copy.deepcopy(model), "ref_model": earlier} | optimizer
    yield of_file("an average that still copies", warming, weights=model, online=model)
    stale = {"model": model, "ema": {"shadow": average, "backup": earlier}} | optimizer
    yield of_file("an old backup", stale, weights=average, online=model)
    critic = {name: torch.randn(3, 3) for name in model}
    tree = {"model": critic, "generator": model, "ema": average}
    yield of_file("the same names in other shapes", tree, weights=average, online=model)


def _list_modules(moment: training.Moment) -> Iterator[Trial]:
    """A module that averages one child has other children too, and loses none."""
    model, average = moment.trained, moment.averages[0.99]
    vae = add_prefix("vae", training.backbone().state_dict()) | {"betas": torch.rand(50)}
    pairs = [
        ("net", "net_ema"),
        ("model", "ema"),
        ("model.module", "ema_model"),
        ("a.b", "a.b_ema"),
    ]
    for trained_key, key in pairs:
        state = add_prefix(trained_key, model) | add_prefix(key, average) | vae
        prefix = trained_key.removesuffix(".module")
        copies = {
            "weights": add_prefix(prefix, average) | vae,
            "online": add_prefix(prefix, model) | vae,
        }
        tree = {"state_dict": state, "optimizer_states": [moment.optimizer]}
        yield of_file(f"{key} among other children", tree, **copies)


def _list_bare_optimizers(moment: training.Moment) -> Iterator[Trial]:
    model, state = moment.trained, moment.optimizer["state"]
    forms = [
        "optimizer.state.{slot}.{name}",
        "optimizer.state.{name}.{slot}",
        "adam.{slot}.{name}",
        "{slot}.{name}",
        "optim.{number}.{slot}",
        "optimizer.state.{name}.unknown_{slot}",
    ]
    for form in forms:
        slots = {
            form.format(slot=slot, name=name, number=number): state[number][slot]
            for number, name in enumerate(moment.trainable)
            for slot in ("exp_avg", "exp_avg_sq")
        }
        yield Trial(f"moments as {form}", functools.partial(_read_flat, model | slots, model))


def _read_flat(tensors: dict[str, torch.Tensor], model: State, folder: Path) -> None:
    safetensors.torch.save_file(tensors, folder / "run.safetensors")
    require_copies(folder / "run.safetensors", {"weights": model, "online": model})


def _list_ensembles() -> Iterator[Trial]:
    """Each leaf has the members' axis first, as under `pmap`, and the trunk is the same in all."""
    rng = np.random.default_rng(0)
    trunk = {f"trunk.{n}.kernel": np.stack([rng.normal(size=(16, 16))] * 4) for n in range(40)}
    for form in ("{}.kernel", "head.{}"):
        heads = {form.format(key): rng.normal(size=(4, 16, 2)) for key in ("mean", "var")}
        yield Trial(
            f"an ensemble with {form.format('mean')}", functools.partial(_read_tree, trunk | heads)
        )


def _list_trees() -> Iterator[Trial]:
    """In JAX every layer is a dict of its own, as a whole model is in a PyTorch file."""
    rng = np.random.default_rng(0)

    def block(start: State | None = None) -> State:
        shapes = {"up.kernel": (16, 32), "up.bias": (32,), "down.kernel": (32, 16)}
        drawn = {name: rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}
        return drawn if start is None else {k: start[k] + 0.01 * x for k, x in drawn.items()}

    first, codes = block(), rng.normal(size=(64, 16)).astype("f4")
    models = {f"{a} and {b} from one start": {a: first, b: block(first)} for a, b in _TWINS}
    del models["model and shadow from one start"]  # At a tree's top, that is a run's own key.
    models |= {
        f"a block called {name}": {"encoder": first, name: block()} for name in _LAYERS_CALLED_EMA
    }
    codebook = {
        "embed": codes,
        "embed_ema": 1.01 * codes,
        "size": codes[0],
        "size_ema": 1.01 * codes[0],
    }
    models["a codebook"] = {"quantiser": codebook}
    for name, layers in models.items():
        leaves = {"head.kernel": codes[:16]}
        for key, layer in layers.items():
            leaves |= add_prefix(key, layer)
        yield Trial(f"{name}, as a tree", functools.partial(_read_tree, leaves))
        yield Trial(f"{name}, in a run", functools.partial(_read_run, leaves))


def _read_run(leaves: State, folder: Path) -> None:
    params = traverse_util.unflatten_dict(leaves, sep=".")
    checkpoint.save(folder / "run", {"params": params, "opt_state": optax.adam(1e-3).init(params)})
    require_copies(folder / "run", {"weights": leaves, "online": leaves})


def _read_tree(leaves: State, folder: Path) -> None:
    checkpoint.save(folder / "run", traverse_util.unflatten_dict(leaves, sep="."))
    require_copies(folder / "run", {"weights": leaves})
