"""Files on which a reader could hand over the wrong copy, or miss the right one."""

import copy
import json
import re

import pytest
import safetensors.torch
import torch
from small_run import EARLIER, OPT, E, P, module, network, renamed, save_folder, with_slot
from torch import nn
from torch_support import assert_equal

import jax_ema
from jax_ema import CheckpointError, EmaWarning, pytorch


@pytest.fixture
def read(tmp_path):
    def save_and_read(tree, name="file.pt"):
        return jax_ema.read(save_folder(tmp_path, {name: tree}) / name)

    return save_and_read


@pytest.mark.parametrize(
    "name", ["vit-EMA.pth.tar", "v1-5-EMA.ckpt", "ema.pt", "ema_0.9_000030.pt"]
)
def test_a_files_name_does_not_outrank_its_keys(read, name):
    timm = {"state_dict": P, "state_dict_ema": E}
    assert_equal(read(timm, name).ema(), E)
    latent = module(renamed(P, "model.{n}"), renamed(E, "model_ema.{f}"))
    latent["state_dict"] |= {"model_ema.decay": torch.tensor(0.9)}
    latent["state_dict"] |= {"model_ema.num_updates": torch.tensor(30)}
    assert_equal(read(latent, name).ema(), renamed(E, "model.{n}"))


@pytest.mark.parametrize("order", [1, -1])
def test_an_averaged_model_beside_an_ema(read, order):
    mean = renamed(EARLIER, "module.{n}") | {"n_averaged": torch.tensor(4)}
    ckpt = read(dict([("model", P), ("swa", mean), ("ema", E)][::order]))
    assert sorted(ckpt.names) == ["ema", "swa"]
    assert_equal(ckpt.ema("swa"), EARLIER)
    with pytest.warns(EmaWarning, match="swa"):
        assert_equal(ckpt.ema(), E)


@pytest.mark.parametrize("key", ["grad_ema", "ema_grads", "emaFisher", "sq_grad_ema"])
def test_an_average_of_another_quantity_is_not_the_weights(read, key):
    moments = {name: OPT["state"][i]["exp_avg"] for i, name in enumerate(P)}
    ckpt = read({"model": P, key: moments})
    assert ckpt.names == ()
    assert_equal(ckpt.weights(), P)
    assert_equal(read({"model": P, key: moments, "ema": E}).ema(), E)


@pytest.mark.parametrize("row", [0, 777, 4999])
def test_averages_that_differ_in_one_row_are_two(read, row):
    table = torch.randn(5000, 16)
    first, second = {**E, "embed.weight": table}, {**E, "embed.weight": table.clone()}
    second["embed.weight"][row] += 0.01
    ckpt = read({"model": {**P, "embed.weight": table + 0.01}, "ema_a": first, "ema_b": second})
    assert_equal(ckpt.ema("ema_a"), first)
    assert_equal(ckpt.ema("ema_b"), second)
    with pytest.raises(CheckpointError, match="ema_b"):
        ckpt.ema()


def test_old_metadata_does_not_tie_what_has_been_untied(tmp_path):
    table, file = torch.randn(300, 8), tmp_path / "m.safetensors"
    pytorch.write(file, ema={"embed.weight": table, "head.weight": table})
    with safetensors.safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    untied = {"embed.weight": table, "head.weight": table.clone()}
    untied["head.weight"][123] = 0
    safetensors.torch.save_file(untied, file, metadata)
    assert_equal(jax_ema.read(file).ema(), untied)


@pytest.mark.parametrize("seed", range(4))
def test_a_fallen_learning_rate_exchanges_nothing(read, seed):
    model = network(seed)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-2)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [150], 1e-3)
    average = copy.deepcopy(model.state_dict())
    for _ in range(200):
        x = torch.randn(8, 5)
        optimizer.zero_grad()
        (model.head(model.blocks(model.stem_in(x))) - x[:, :3].sin()).square().mean().backward()
        optimizer.step()
        schedule.step()
        torch._foreach_lerp_(list(average.values()), list(model.state_dict().values()), 0.03)
    among = module(model.state_dict(), renamed(average, "ema_{u}"))
    for tree in (among, {"model": model.state_dict(), "ema": average}):
        assert_equal(read(tree | {"opt": optimizer.state_dict()}).ema(), average)


def test_an_average_that_never_acted_is_none(read):
    start = network(0).state_dict()
    counted = read({"model": P, "ema": {"state": start, "num_updates": 0}, "opt": OPT})
    assert counted.names == () and [part.role for part in counted.parts][:2] == ["other", "online"]
    assert_equal(counted.weights(), P)
    uncounted = read({"model": P, "ema": start}, "other.pt")
    with pytest.warns(EmaWarning, match="never updated"):
        assert_equal(uncounted.weights(), P)
    for ckpt in (counted, uncounted):
        with pytest.raises(CheckpointError, match="never updated"):
            ckpt.ema()
    assert_equal(read({"model": start, "ema": copy.deepcopy(start)}).ema(), start)


TABLE = {name: name.replace(".", "") for name in P}
FOUND = {
    "a field of each entry": {"params": {k: {"value": P[k], "ema": E[k]} for k in P}},
    "a field beside moments": {"model": P, "stats": {k: {"ema": E[k], "m": 0 * E[k]} for k in P}},
    "a list of one": {"model": P, "emas": [E]},
    "a table of names": {"model": P, "ema": {"shadow": renamed(E, "{f}"), "names": TABLE}},
    "a wrapper's list": {"model": P, "opt": {"opt": OPT, "ema": tuple(E.values()), "decay": 0.9}},
    "a wrapper's slot": {"model": P, "opt": {"inner": with_slot("ema", E)}},
}


@pytest.mark.parametrize("case", FOUND)
def test_an_average_in_an_unusual_place(read, case):
    ckpt = read(FOUND[case])
    assert_equal(ckpt.ema(), E)
    assert_equal(ckpt.online(), P)


def test_a_table_names_an_average_that_is_alone(read):
    assert_equal(read({"ema": {"shadow": renamed(E, "{f}"), "names": TABLE}}).ema(), E)


@pytest.mark.parametrize("key", ["schema", "remap", "emat_head", "demand"])
def test_a_word_that_only_contains_ema_is_none(read, key):
    assert read({"model": P, key: network(1).state_dict()}).names == ()


def test_a_list_of_averages(read):
    ckpt = read({"model": P, "ema": [E, EARLIER]})
    assert ckpt.names == ("0", "1")
    assert_equal(ckpt.ema("0"), E)
    assert_equal(ckpt.ema("1"), EARLIER)


def test_flat_keys_joined_by_slashes(read, tmp_path):
    flat = renamed(P, "params/{s}") | renamed(E, "ema_params/{s}")
    ckpt = read(flat, "flat.safetensors")
    assert_equal(ckpt.ema(), renamed(E, "{s}"))
    for part in ckpt.parts:
        taken = jax_ema.read(tmp_path / "flat.safetensors", at=part.location).weights()
        assert_equal(taken, renamed({"ema": E, "online": P}[part.role], "{s}"))


@pytest.mark.parametrize(
    "names", [("net_30.pt", "net_ema_30.pt"), ("30.pth", "30_ema.pth"), ("G-30.pt", "ema-G-30.pt")]
)
def test_files_of_one_step_that_differ_by_the_word(tmp_path, names):
    older = {name.replace("30", "20"): EARLIER for name in names}
    save_folder(tmp_path, dict(zip(names, (P, E), strict=True)) | older)
    for name in names:
        assert_equal(jax_ema.read(tmp_path / name).ema(), E)
        assert_equal(jax_ema.read(tmp_path / name).online(), P)
    assert_equal(jax_ema.read(tmp_path / names[0]).weights(), P)


def test_a_lone_file_in_a_folder_called_ema(read):
    with pytest.warns(EmaWarning, match="name"):
        assert_equal(read(E, "ema/model.safetensors").ema(), E)
    assert read(E, "ema/experiments/model.safetensors").names == ()


def test_averaged_statistics_join_the_averaged_weights(read):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model(torch.randn(9, 4))
    params, stats = dict(model.named_parameters()), dict(model.named_buffers())
    moved = {k: t.detach() * 1.01 if t.ndim else t for k, t in model.state_dict().items()}
    tree = {"params": params, "batch_stats": stats}
    tree |= {f"ema_{key}": {name: moved[name] for name in part} for key, part in tree.items()}
    ckpt = read(tree)
    assert len(ckpt.names) == 1
    assert_equal(ckpt.ema(), moved)


def test_convert_says_what_it_took_and_what_it_left(cli, tmp_path):
    save_folder(tmp_path, {"run.pt": {"model": P, "best": EARLIER, "opt": OPT}})
    said = cli("convert run.pt out.pt")
    left = re.search("Left behind.*", said)[0]
    assert "only weights" not in said and "best" in left and "model/" not in left
    assert json.loads(cli("inspect out.pt --json"))["parts"][0]["tensors"] == len(P)


def test_the_manuals_worked_example(read):
    moments = {name: OPT["state"][i]["exp_avg"] for i, name in enumerate(P)}
    tree = {"state_dict": P, "state_dict_ema": E, "grad_ema": moments, "model_avg": EARLIER}
    ckpt = read(tree | {"optimizer": OPT}, "run-EMA.ckpt")
    assert (ckpt.layout, len(ckpt.names)) == ("timm", 2)
    with pytest.warns(EmaWarning, match="model_avg"):
        assert_equal(ckpt.ema(), E)


@pytest.mark.parametrize(
    "held", [torch.cat([t.flatten() for t in E.values()]), {k: t.tolist() for k, t in E.items()}]
)
def test_an_average_in_an_unknown_form_is_named(read, held):
    with pytest.raises(CheckpointError, match="ema: its form is not understood"):
        read({"model": P, "ema": held}).weights()
    assert_equal(read({"model": P, "ema": held}).online(), P)
    assert_equal(read({"model": P, "ema": torch.ones(3), "loss_ema": 0.5}).weights(), P)


def test_tensorflows_suffix(read):
    flat = renamed(P, "{s}") | renamed(E, "{s}/ExponentialMovingAverage")
    assert_equal(read(flat).weights(), renamed(E, "{s}"))
