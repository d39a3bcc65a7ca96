"""Files whose plain reading is wrong. Each gives the right weights, or is refused with a remedy."""

import argparse
import copy
import warnings
from collections import OrderedDict
from pathlib import Path

import numpy as np
import peft
import pytest
import pytorch_lightning as lightning
import safetensors.torch
import torch
from small_run import OPT, STRANGER, E, P, network, renamed
from torch import nn
from torch_support import assert_equal

import jax_ema
from jax_ema import CheckpointError, EmaWarning

X = torch.randn(16, 5, generator=torch.Generator().manual_seed(0))


def train(model, optimizer, after_step=lambda: None):
    for _ in range(30):
        optimizer.zero_grad()
        (model(X) - X[:, :3].sin()).square().mean().backward()
        optimizer.step()
        after_step()


def train_with_average(model, optimizer=None):
    """It averages the parameters, and leaves the buffers as they began."""
    average = copy.deepcopy(model.state_dict())
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 3e-3)

    def update():
        for name, parameter in model.named_parameters():
            average[name].lerp_(parameter.detach(), 0.1)

    train(model, optimizer, update)
    return average, optimizer


def layers(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 12), *middle, nn.Tanh(), nn.Linear(12, 3))


def test_lightnings_swa_is_no_average_before_it_starts(cli):
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = layers()

        def training_step(self, x):
            return self.net(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 3e-3)

    swa = lightning.callbacks.StochasticWeightAveraging(3e-3, swa_epoch_start=3, device=None)
    saver = lightning.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer("cpu", max_epochs=5, callbacks=[swa, saver], **quiet)
        trainer.fit(Task(), torch.utils.data.DataLoader(X, 4))
    early, late = (torch.load(f"epoch={n}.ckpt", weights_only=False) for n in (1, 4))
    assert_equal(jax_ema.read("epoch=1.ckpt").weights(), early["state_dict"])
    with pytest.raises(CheckpointError, match="count is 0"):
        jax_ema.read("epoch=1.ckpt").ema()
    state, ckpt = late["callbacks"]["StochasticWeightAveraging"], jax_ema.read("epoch=4.ckpt")
    assert (ckpt.layout, ckpt.count()) == ("lightning-swa", state["n_averaged"])
    assert_equal(ckpt.ema(), state["average_model_state"])
    assert "--weights online" in cli("merge . --last 4 -o out.pt", 1)
    cli("merge . --last 4 -o out.pt --weights online")


def test_an_idle_average_under_the_usual_key_gives_way_to_the_trained_weights(read):
    unset = {"averaging_state": {"n_averaged": torch.tensor(0)}}
    assert_equal(read({"state_dict": STRANGER, "current_model_state": P} | unset).weights(), P)


def test_an_idle_average_does_not_hide_a_live_one(read):
    swa = torch.optim.swa_utils.AveragedModel(network(0)).state_dict()
    ckpt = read({"model": P, "swa": swa, "shadow": E, "opt": OPT})
    assert ckpt.names == ("shadow",)
    assert_equal(ckpt.weights(), E)
    assert_equal(ckpt.weights("swa"), P)


def test_an_average_of_nothing_but_buffers_is_none(read):
    model = layers(nn.BatchNorm1d(12))
    state = {f"module.{k}": t + 1 for k, t in model.named_buffers()} | {
        "n_averaged": torch.tensor(5)
    }
    ckpt = read({"model": model.state_dict(), "ema": state})
    with pytest.raises(CheckpointError, match="covers no weight"):
        ckpt.ema()


def test_a_narrow_average_that_cannot_leave_one_has_still_acted(read):
    average = {k: (torch.ones_like(t) if k.endswith("1.weight") else t) for k, t in E.items()}
    narrow = {name: tensor.bfloat16() for name, tensor in average.items()}
    with pytest.warns(EmaWarning, match="too coarse"):
        assert_equal(read({"model": P, "ema": narrow, "opt": OPT}).weights(), narrow)


def test_an_average_from_another_start_is_refused(read):
    stranger = {k: STRANGER[k] if t.ndim > 1 else t for k, t in E.items()}
    tree = {"model": P, "ema": stranger, "opt": OPT}
    with pytest.raises(CheckpointError, match="another initialisation"):
        read(tree).weights()
    assert_equal(read(tree).online(), P)
    assert_equal(read(tree, layout={"ema": "ema", "online": "model"}).ema(), stranger)


def test_statistics_that_were_never_updated(read):
    model = layers(nn.BatchNorm1d(12))
    average, _ = train_with_average(model)
    expected = average | dict(model.named_buffers())
    assert_equal(read({"model": model.state_dict(), "ema": average}).weights(), expected)
    with pytest.raises(CheckpointError, match='buffers="stored"'):
        read({"params_ema": average}).weights()
    assert_equal(read({"params_ema": average}).weights(buffers="stored"), average)


def one_ranks_pieces(weights, start, stop):
    """What FSDP's `use_orig_params` leaves in each parameter: its part of one flat buffer."""
    ends = np.cumsum([0, *(tensor.numel() for tensor in weights.values())])
    return {
        name: tensor.flatten()[max(start - end, 0) : max(stop - end, 0)].clone()
        for (name, tensor), end in zip(weights.items(), ends, strict=False)
    }


@pytest.mark.parametrize("layout", [None, {"ema": "ema"}, {"ema": "ema", "online": "model"}])
@pytest.mark.parametrize("pieces", ["first rank", "last rank", "half of each"])
def test_one_ranks_flat_pieces_are_refused(read, layout, pieces):
    halves = {
        k: t.flatten()[: t.numel() // 2].clone() for k, t in E.items() if k.endswith("weight")
    }
    flat = {"first rank": one_ranks_pieces(E, 0, 250), "last rank": one_ranks_pieces(E, 250, 500)}
    with pytest.raises(CheckpointError, match="one rank's flat pieces"):
        read({"model": P, "ema": flat.get(pieces, halves)}, layout=layout).weights()


def test_norms_alone_are_no_flat_pieces(read):
    norms = {name: tensor for name, tensor in E.items() if ".1." in name[7:]}
    assert_equal(read({"ema": norms}).ema(), norms)
    assert_equal(read({"model": P, "ema": norms}).ema(), P | norms)


@pytest.mark.parametrize("has_index", [True, False])
def test_one_shard_opens_the_whole_model(cli, has_index):
    jax_ema.write("model.safetensors", P, shard_bytes=700)
    first, *_, final = sorted(Path().glob("model-*"))
    if not has_index:
        Path("model.safetensors.index.json").unlink()
    assert_equal(jax_ema.read(final).weights(), P)
    first.unlink()
    with pytest.raises(CheckpointError, match=f"{first}.* missing"):
        jax_ema.read(final)


@pytest.mark.parametrize(
    ("source", "damaged"),
    [("run", "custom_checkpoint_0.pkl"), ("run", "swa_model.pt"), ("run/a.ckpt", "a-EMA.ckpt")],
)
def test_a_damaged_file_may_be_the_average(cli, source, damaged):
    Path("run").mkdir()
    safetensors.torch.save_file(P, "run/model.safetensors")
    if source != "run":
        torch.save({"state_dict": P}, source)
    Path("run", damaged).write_bytes(b"PK\3\4 cut")
    assert "--weights online" in cli(f"convert {source} out.pt", 1)
    cli(f"convert {source} out.pt --weights online")
    assert_equal(jax_ema.read("out.pt").online(), P)


@pytest.mark.parametrize("name", ["checkpoint_best_ema.pth", "39_ema_0.999.pt"])
def test_an_optimizer_does_not_make_a_named_average_the_trained_weights(read, name):
    ckpt = read({"model": E, "optimizer": OPT}, name)
    with pytest.warns(EmaWarning, match="only the name"):
        assert_equal(ckpt.ema(), E)
    with pytest.raises(CheckpointError, match="no trained weights"):
        ckpt.online()


@pytest.mark.parametrize(
    ("config", "name", "is_exchanged"),
    [
        ("custom_hooks = [dict(type='ExpMomentumEMAHook', priority=49)]", "epoch_2.pth", True),
        ("custom_hooks = [\n  dict(\n type='EMAHook',\n priority='HIGH')]", "latest.pth", True),
        (None, "epoch_2.pth", True),
        ("custom_hooks = [dict(type='EMAHook', momentum=0.01)]", "epoch_2.pth", False),
        ("custom_hooks = [dict(type='EMAHook', momentum=0.01)]", "best_mAP_epoch_2.pth", True),
        ("runner = dict(type='IterBasedRunner', max_iters=30)", "latest.pth", False),
        ("checkpoint_config = dict(by_epoch=False, interval=30)", "latest.pth", False),
        ("lr_config = dict(by_epoch=False)\ncheckpoint_config = dict(interval=1)", "a.pth", True),
    ],
)
def test_mmcvs_configuration_shows_whether_it_exchanged_the_copies(
    read, config, name, is_exchanged
):
    usual, buffers = (E, P) if is_exchanged else (P, E)
    meta = {"mmcv_version": "1.7.0", "config": config}
    tree = {"meta": meta, "state_dict": usual | renamed(buffers, "ema_{u}")}
    ckpt = read(tree, name)
    assert_equal(ckpt.ema(), E)
    assert_equal(ckpt.online(), P)
    assert_equal(read(tree, name, exchanged=not is_exchanged).ema(), P)


@pytest.mark.parametrize("has_names", [False, True])
@pytest.mark.parametrize("matrices_first", [False, True])
def test_an_average_in_an_optimizer_with_two_groups(read, has_names, matrices_first):
    model = layers(nn.LayerNorm(12), nn.Linear(12, 12).requires_grad_(False), nn.Linear(12, 12))
    pairs = sorted(model.named_parameters(), key=lambda pair: pair[1].ndim, reverse=matrices_first)
    groups = [[p if has_names else p[1] for p in pairs if p[1].ndim == n] for n in (1, 2)]
    groups = groups[::-1] if matrices_first else groups
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], 3e-3)
    average, _ = train_with_average(model, optimizer)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            optimizer.state[parameter]["param_ema"] = average[name]
    found = read({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    assert_equal(found.ema(), average)


@pytest.mark.parametrize("name", ["ema", "ema_adapter", "shadow"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_second_adapter_is_one_average(read, name, is_nested):
    def make_config():
        return peft.LoraConfig(r=2, target_modules=["0", "1"], modules_to_save=["3"])

    model = peft.get_peft_model(layers(nn.Linear(12, 12)), make_config())
    model.add_adapter(name, make_config())
    model.set_adapter("default")
    live = {k: p for k, p in model.named_parameters() if ".default." in k}
    slow = {k: model.get_parameter(k.replace(".default.", f".{name}.")).data for k in live}
    [slow[k].copy_(p.data) for k, p in live.items()]
    optimizer = torch.optim.Adam(live.values(), 3e-3)
    train(model, optimizer, lambda: [slow[k].lerp_(p.data, 0.1) for k, p in live.items()])
    state = model.state_dict()
    ckpt = read({"model": state, "opt": optimizer.state_dict()} if is_nested else state)
    trained = {k: tensor for k, tensor in state.items() if f".{name}." not in k}
    assert ckpt.names == ("ema",)
    assert_equal(ckpt.online(), trained)
    assert_equal(ckpt.ema(), trained | slow)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("form", ["ema", "beside", "inside"])
def test_a_whole_average_with_spectral_norm_folded_in(read, norm, bias, form):
    def make(wrap):
        torch.manual_seed(0)
        first, second = (wrap(nn.Linear(*sizes, bias)) for sizes in ((5, 12), (12, 3)))
        return nn.Sequential(OrderedDict(first=first, act=nn.Tanh(), second=second))

    model, average = make(norm), make(lambda layer: layer).state_dict()
    shares = iter([1] + [0.1] * 29)

    def update():
        share = next(shares)
        for name, tensor in average.items():
            layer, leaf = name.split(".")
            tensor.lerp_(getattr(model.get_submodule(layer), leaf).detach(), share)

    train(model, torch.optim.Adam(model.parameters(), 3e-3), update)
    state = model.state_dict()
    inside = renamed(state, "module.module.{n}") | renamed(average, "module.averaged_model.{n}")
    trees = {
        "ema": {"model": state, "ema": average},
        "beside": {"net": state, "averaged_model": average},
        "inside": {"net_G": inside},
    }
    assert_equal(read(trees[form]).weights(), average)
    assert_equal(read(trees[form]).online(), state)


def test_each_average_gets_its_own_decay_from_the_arguments(read, cli):
    args = argparse.Namespace(ema_decay1=0.9, ema_decay2=0.95, lr_decay=0.5)
    slower = {name: (tensor + P[name]) / 2 for name, tensor in E.items()}
    ckpt = read({"model": P, "model_ema1": E, "model_ema2": slower, "args": args})
    assert list(ckpt.settings.values()) == [{"ema_decay": 0.9}, {"ema_decay": 0.95}]
    read({"model": P, "ema_model": E, "opt": OPT, "cfg": {"train": {"ema": {"decay": 0.993}}}})
    assert "jax_ema.ema(0.993)" in cli("inspect file.pt")
    cli("convert file.pt out.pt --layout torch-ema")
    assert torch.load("out.pt")["decay"] == 0.993


def test_the_step_serves_as_the_count_that_a_layout_needs(read, cli):
    read({"model": P, "ema": E, "opt": OPT, "num_steps": 1000})
    cli("convert file.pt out.pt --layout averaged-model --weights ema")
    assert torch.load("out.pt")["n_averaged"] == 30


def test_a_list_is_written_from_what_shows_its_order(cli):
    model = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 2)})
    options = {"layout": "diffusers", "count": 1, "overwrite": True}
    with pytest.raises(CheckpointError, match="only alphabetical"):
        jax_ema.write("out.pt", ema=dict(model.state_dict()), **options)
    jax_ema.write("out.pt", ema=model.state_dict(), **options)
    shadows = torch.load("out.pt")["shadow_params"]
    assert_equal(dict(enumerate(shadows)), dict(enumerate(model.parameters())))
    twins = {"up.weight": torch.randn(4, 4)}
    twins["down.weight"] = twins["up.weight"].clone()
    with pytest.raises(CheckpointError, match=r"down\.weight equals up\.weight"):
        jax_ema.write("out.pt", ema=twins, **options)


def test_nemos_two_files_must_be_from_one_step(read):
    read({"state_dict": E, "global_step": 20}, "run-EMA.ckpt")
    assert_equal(read({"state_dict": P, "global_step": 20}, "run.ckpt").ema(), E)
    with pytest.raises(CheckpointError, match="different steps"):
        read({"state_dict": P, "global_step": 30}, "run.ckpt").weights()
