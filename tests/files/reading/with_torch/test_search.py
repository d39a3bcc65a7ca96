"""Averages under names that no layout explains, decoys, and the account of every tensor."""

import argparse
import ast
import copy
import json
import re
import shlex
import warnings

import pytest
import pytorch_lightning as lightning
import torch
from pytorch_lightning.callbacks import EMAWeightAveraging
from small_run import (
    EARLIER,
    OPT,
    STRANGER,
    E,
    P,
    count_tensors,
    module,
    network,
    renamed,
    save_folder,
    with_slot,
)
from torch import nn
from torch_support import assert_equal

import jax_ema
from jax_ema import CheckpointError, EmaWarning


@pytest.fixture
def read(tmp_path):
    def save_and_read(tree, **options):
        torch.save(tree, tmp_path / "file.pt")
        ckpt = jax_ema.read(tmp_path / "file.pt", **options)
        assert sum(part.tensors for part in ckpt.parts) == count_tensors(tree)
        return ckpt

    return save_and_read


# The file, and the prefix of the names that come out.
FOUND = {
    "deep and flat": (module(renamed(P, "gen.net.{n}"), renamed(E, "gen.net_ema.{n}")), ""),
    "inside its model": (module(P, renamed(E, "ema_model.{n}")), ""),
    "under a holder": (module(renamed(P, "net.{n}"), renamed(E, "ema.shadow.{n}")), ""),
    "other prefixes": ({"model": renamed(P, "a.b.{n}"), "ema": renamed(E, "c.{n}")}, "a.b."),
    "underscores": (module(P, renamed(E, "ema_{u}")), ""),
    "a suffix": (module(P, renamed(E, "{n}_ema")), ""),
    "slashes": ({"model": P, "ema": renamed(E, "{s}")}, ""),
    "no dots": ({"net": renamed(P, "module.{n}"), "ema": {"d": renamed(E, "{f}")}}, ""),
    "numbered": (module(renamed(P, "net.{n}"), renamed(E, "ema.p{i}")), "net."),
    "numbered among": (module(P, renamed(E, "ema_param_{i}")), ""),
    "a list apart": ({"student": P, "ema_params": list(E.values())}, ""),
    "with its backup": ({"model": P, "ema": {"shadow": E, "backup": P}}, ""),
    "with its model": ({"ema": {"model": P, "ema_model": E}}, ""),
    "model_avg": ({"model": P, "model_avg": E, "best": EARLIER}, ""),
    "swa": ({"state_dict": P, "swa_state_dict": E}, ""),
    "in the optimizer": ({"model": P, "opt": with_slot("param_ema", E)}, ""),
    "twice": ({"model": P, "ema": E, "hooks": {"EmaHook": copy.deepcopy(E)}}, ""),
    "far down": ({"a": {"b": {"c": {"d": {"e": {"net": P, "ema": E}}}}}}, ""),
}


@pytest.mark.parametrize("case", FOUND)
def test_an_average_is_found_by_its_name(read, case):
    tree, prefix = FOUND[case]
    ckpt = read({"opt": OPT} | tree)
    assert (ckpt.names, ckpt.step) == (("ema",), 30)
    assert_equal(ckpt.ema(), renamed(E, prefix + "{n}"))
    assert_equal(ckpt.weights(), renamed(E, prefix + "{n}"))
    assert_equal(ckpt.online(), renamed(P, prefix + "{n}"))


@pytest.mark.parametrize(
    ("tree", "usual"),
    [
        ({"model": P, "second": E}, P),
        ({"model": E, "raw": P}, E),
        ({"model": P, "teacher": E, "best": EARLIER}, P),
    ],
)
def test_a_copy_found_by_values_comes_with_a_warning(read, tree, usual):
    ckpt = read(tree | {"opt": OPT})
    with pytest.warns(EmaWarning, match="snapshot|older copy"):
        assert_equal(ckpt.ema(), E)
    with pytest.warns(EmaWarning, match="probably"):
        assert_equal(ckpt.weights(), usual)
    with warnings.catch_warnings(action="ignore"):
        assert_equal(ckpt.online(), P)


def test_a_momentum_encoder_inside_one_state_dict(read):
    ckpt = read(module(renamed(P, "encoder_q.{n}"), renamed(E, "encoder_k.{n}")) | {"opt": OPT})
    with pytest.warns(EmaWarning, match="trails"):
        assert_equal(ckpt.ema(), E)


@pytest.mark.parametrize(
    ("key", "decoy"),
    [("best_state", EARLIER), ("ref_model", EARLIER), ("other", STRANGER), ("teacher", STRANGER)],
)
def test_a_decoy_is_no_average_and_is_shown(read, cli, key, decoy):
    ckpt = read({"model": P, key: decoy, "opt": OPT})
    assert ckpt.names == ()
    assert_equal(ckpt.weights(), P)
    assert not {part.role for part in ckpt.parts} & {"ema", "online"}
    assert re.search(f"Left behind.*{key}", cli("convert file.pt out.pt"))
    assert jax_ema.read("out.pt").weights().role == "weights"


def follow(message, read, cli, tree):
    """Takes both forms of the advice in a message."""
    layout, flags = re.search(r"layout=(\{.*?\}) \((.*?)\)", message).groups()
    with warnings.catch_warnings(action="ignore"):
        found = read(tree, layout=ast.literal_eval(layout)).ema()
    cli(f"convert file.pt out.pt {shlex.join(shlex.split(flags))}")
    assert_equal(jax_ema.read("out.pt").ema(), {k: found[k] for k in found})
    return found


@pytest.mark.parametrize("first", ["model", "one"])
def test_near_copies_that_nothing_tells_apart(read, cli, first):
    tree = {first: P, "two": E}
    with pytest.raises(CheckpointError, match=f"{first}/\\* and two/\\*") as error:
        read(tree).ema()
    with pytest.raises((EmaWarning, CheckpointError), match="two/"):
        read(tree).weights()
    assert_equal(follow(str(error.value), read, cli, tree), E)


def test_names_that_the_values_contradict_are_refused(read, cli):
    tree = {"model": E, "ema": P, "opt": OPT}
    for call in ("ema", "online", "weights"):
        with pytest.raises(CheckpointError, match="exchanged=True"):
            getattr(read(tree), call)()
    for exchanged, (average, trained) in {True: (E, P), False: (P, E)}.items():
        ckpt = read(tree, exchanged=exchanged)
        assert_equal(ckpt.ema(), average)
        assert_equal(ckpt.online(), trained)
    cli("convert file.pt out.pt --exchanged")
    assert_equal(jax_ema.read("out.pt").ema(), E)


def test_buffers_that_were_swapped_in_for_the_save_need_the_callers_word(read):
    tree = module(E, renamed(P, "ema_{u}")) | {"opt": OPT}
    with pytest.raises(CheckpointError, match="exchanged=True"):
        read(tree).ema()
    assert_equal(read(tree, exchanged=True).ema(), E)
    assert_equal(read(tree, exchanged=True).online(), P)


def test_a_second_copy_keeps_its_name(read):
    assert_equal(read({"model": P, "ema_a": E, "ema_b": E}).ema("ema_b"), E)
    assert read({"model": P, "ema_a": E, "ema_b": EARLIER}).names == ("ema_a", "ema_b")


@pytest.mark.parametrize(("stored", "count"), [(9.85, None), (10.0, None), (40, 40)])
def test_a_count_is_a_number_of_updates(read, stored, count):
    assert read({"model": P, "ema": {"state": E, "count": stored}}).count() == count


def test_an_averaged_model_that_never_updated(read):
    state = torch.optim.swa_utils.AveragedModel(network(0)).state_dict()
    for call in (read(state).ema, read(state).weights):
        with pytest.raises(CheckpointError, match=r"count is 0.*'ema': 'module\.\*'"):
            call()
    assert_equal(read(state, layout={"ema": "module.*"}).ema(), network(0))


def test_torchvision_reports_the_decay_that_it_used(read):
    sizes = {"batch_size": 128, "epochs": 600, "world_size": 8}
    args = argparse.Namespace(model_ema_decay=0.99998, model_ema_steps=32, **sizes)
    average = renamed(E, "module.{n}") | {"n_averaged": torch.tensor(3)}
    decay = read({"model": P, "model_ema": average, "args": args}).settings["decay"]
    assert decay == pytest.approx(1 - 2e-5 * 8 * 128 * 32 / 600)


def test_keys_that_are_no_strings(read):
    ckpt = read({"model": P, "ema": E, ("loss", 3): {"w": torch.ones(2)}, 1: torch.ones(1), "1": P})
    assert [part.location for part in ckpt.parts[2:]] == ["loss.3/*", "1", "1#2/*"]


def test_a_lightning_save_after_fit_has_no_trained_weights(tmp_path):
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer("cpu", max_steps=5, callbacks=[EMAWeightAveraging()], **quiet)
    trainer.fit(task := Task(), torch.utils.data.DataLoader(torch.randn(8, 2)))
    trainer.save_checkpoint(tmp_path / "f")
    assert_equal(jax_ema.read(tmp_path / "f").ema(), task)
    with pytest.raises(CheckpointError, match="no trained weights"):
        jax_ema.read(tmp_path / "f").online()


@pytest.mark.parametrize(
    "keys", [[id(t) for t in E.values()], range(1, len(E) + 1)], ids=["id", "1"]
)
def test_an_average_under_numbers_that_are_no_positions_is_refused(keys, tmp_path):
    torch.save({"model": P, "ema": dict(zip(keys, E.values(), strict=True))}, tmp_path / "f")
    with pytest.raises(CheckpointError, match=r"do not go 0, 1, 2.* each parameter's name"):
        jax_ema.read(tmp_path / "f").ema()


SHADOWS = {"decay": 0.9, "optimization_step": 30, "shadow_params": list(E.values())}
FOLDERS = [
    {"model.safetensors": P, "model_ema.safetensors": E, "pytorch_model.bin": P},
    {"net_g.pth": P, "net_g_ema.pth": E, "net_d.pth": {"w": torch.ones(3, 3)}},
    {"unet/model.safetensors": P, "unet/ema/model.safetensors": E},
    {"model.safetensors": P, "ema.pt": E, "checkpoint-10/model.safetensors": EARLIER},
    {"model.safetensors": P, "custom_checkpoint_0.pkl": SHADOWS},
    {"last.ckpt": {"state_dict": E, "current_model_state": P, "averaging_state": {}}},
    {"model000030.pt": P, "ema_0.9_000030.pt": E},
]


@pytest.mark.parametrize("files", FOLDERS, ids=lambda files: "+".join(files))
def test_a_folder_is_one_checkpoint(tmp_path, files):
    ckpt = jax_ema.read(save_folder(tmp_path, files | {"optimizer.pt": OPT}))
    assert_equal(ckpt.ema(), E)
    assert_equal(ckpt.online(), P)


def test_what_a_folder_leaves_shut_is_named(tmp_path, cli):
    files = {"model.safetensors": P, "step_1.pt": E, "step_2.pt": E}
    save_folder(tmp_path / "run", files).joinpath("ema.pt").write_bytes(b"PK\3\4 cut")
    with pytest.raises(CheckpointError, match=r"(?s)--weights online.*ema\.pt"):
        jax_ema.read("run").weights()
    assert re.search("Left behind.*step_1.pt.*ema.pt", cli("convert run out.pt --weights online"))
    assert_equal(jax_ema.read("out.pt").online(), P)
    assert "ema.pt" in cli("inspect run/model.safetensors")


def test_a_folder_of_models_lists_them_and_the_next_command_works(tmp_path, cli):
    save_folder(tmp_path / "run", {"unet/model.safetensors": P, "vae/model.safetensors": STRANGER})
    report = json.loads(cli("inspect run --json"))
    assert [part["location"] for part in report["parts"]] == ["unet/*", "vae/*"]
    assert "--at" in cli("convert run out.pt", 1)
    cli(report["next"].removeprefix("jax-ema"))
    assert_equal(jax_ema.read("weights.safetensors").weights(), P)
    assert_equal(jax_ema.read("run", at="vae/model.safetensors").weights(), STRANGER)


def test_inspect_shows_the_optimizer_and_the_step(read, cli):
    read({"model": P, "ema": E, "opt": OPT})
    assert re.search(r"step +30\noptimizer +AdamW for 12 tensors: lr=0.003", cli("inspect file.pt"))
