"""Healthy inputs that a guess could trip over. benchmarks/healthy.py tries many more."""

import copy
import json
import re

import jax
import jax.numpy as jnp
import optax
import pytest
import safetensors.torch
import torch
from healthy_inputs import faulty, names, torch_runs, training, trials
from small_run import EARLIER, OPT, E, P, module, network, renamed, save_folder
from torch import nn
from torch_ema import ExponentialMovingAverage
from torch_support import assert_equal

import jax_ema
from jax_ema import CheckpointError, EmaWarning, pytorch


def judge_all(found, folder):
    verdicts = {}
    for number, trial in enumerate(found):
        (folder / str(number)).mkdir()
        verdicts[number, trial.name] = trials.judge(trial, folder / str(number))
    assert verdicts
    return verdicts


def test_names_that_provoke_are_read_rightly(tmp_path):
    """Only a near copy that is also named as its twin's average or teacher draws a warning."""
    verdicts = judge_all(names.list_trials(), tmp_path)
    doubted = {name: one for (_, name), one in verdicts.items() if one.outcome != "right"}
    assert {name: one for name, one in doubted.items() if one.outcome != "warned"} == {}
    pairs = {name.partition(" from one start")[0] for name in doubted}
    assert pairs <= {f"{twin} and {other}" for twin, other in names.NAMED_PAIRS}


@pytest.mark.parametrize(
    "setup",
    [
        ("small new head", "SGD", "cosine"),
        ("batch norm", "SGD", "warm restarts"),
        ("quantiser with embed_avg", "AdamW", "warm restarts"),
        ("a frozen tower", "AdamW", "constant"),
        ("two towers", "AdamW", "constant"),
    ],
    ids=", ".join,
)
def test_a_really_trained_run_is_read_as_files_and_as_a_run(tmp_path, setup):
    verdicts = judge_all((trial for _, trial in torch_runs.list_trials(setup)), tmp_path)
    assert {name: one for name, one in verdicts.items() if one.outcome != "right"} == {}


def test_an_optimizer_shows_that_a_tower_called_avg_is_trained(read):
    moment = training.train("a tower called avg", "AdamW", "constant")[-1]
    assert read({"model": moment.trained, "opt": moment.optimizer}).names == ()
    with pytest.warns(EmaWarning, match="probably"):
        assert_equal(read(moment.trained).weights(), moment.trained)


def test_the_faults_of_a_whole_models_run_are_still_caught(tmp_path):
    found = faulty.list_trials(("whole model", "AdamW", "constant"))
    catchable = (trial for fault, trial in found if fault != "An average that started at zero")
    verdicts = judge_all(catchable, tmp_path)
    assert [name for name, one in verdicts.items() if one.outcome == "wrong"] == []


def test_the_runs_decay_rescales_nothing(read):
    moment = training.train("small new head", "SGD", "cosine")[0]
    tree = {"model": moment.trained, "ema": moment.averages[0.9999], "opt": moment.optimizer}
    assert_equal(read(tree, decay=0.9999).ema(), moment.averages[0.9999])


def test_a_weak_word_outside_a_named_pair_is_only_probable(read, cli):
    ckpt = read({"generator": P, "avg": E, "model": {"weight": torch.ones(3, 3)}})
    with pytest.warns(EmaWarning, match="probably avg"):
        assert list(ckpt.weights()) == ["weight"]
    assert_equal(ckpt.ema(), E)
    assert re.search("avg/. may be an average.*--weights ema", cli("inspect file.pt"))
    assert_equal(read({"generator": P, "generator_avg": E}).weights(), E)


def test_a_tower_that_may_be_an_average_is_listed_and_stays_in_its_model(read, cli):
    state = (
        renamed(P, "student.{n}") | renamed(E, "teacher.{n}") | {"head.weight": torch.ones(2, 3)}
    )
    ckpt = read({"model": state, "opt": OPT})
    with pytest.warns(EmaWarning, match="probably"):
        assert_equal(ckpt.online(), state)
    assert_equal(ckpt.online("ema"), P)
    with pytest.warns(EmaWarning, match="older copy"):
        assert_equal(ckpt.ema(), E)
    report = json.loads(cli("inspect file.pt --json"))
    assert "(--weights ema) takes it" in "".join(report["warnings"])
    assert "teacher.* (ema)" not in cli(report["next"].removeprefix("jax-ema"))
    assert_equal(jax_ema.read("weights.safetensors").weights(), state)
    cli("merge file.pt file.pt -o merged.pt")
    assert_equal(jax_ema.read("merged.pt").weights(), state)


def test_one_child_of_a_module_can_be_taken_by_its_location(read):
    tree = module(renamed(P, "net.{n}"), renamed(E, "net_ema.{n}"), renamed(EARLIER, "vae.{n}"))
    assert_equal(read(tree).ema(), renamed(E, "net.{n}") | renamed(EARLIER, "vae.{n}"))
    layout = {"ema": "state_dict/net_ema.*", "online": "state_dict/net.*"}
    assert_equal(read(tree, layout=layout).ema(), E)


def test_moments_in_a_file_of_their_own_are_an_optimizers(tmp_path):
    moments = {f"state/{n}/{key}": t for n, slot in OPT["state"].items() for key, t in slot.items()}
    shadows = {"decay": 0.9, "optimization_step": 30, "shadow_params": list(E.values())}
    files = {"policy/model.safetensors": P, "policy_ema/model.safetensors": E}
    files |= {"training/moments.safetensors": moments, "training/ema_state.pt": shadows}
    ckpt = jax_ema.read(save_folder(tmp_path, files))
    assert_equal(ckpt.ema(), E)
    assert_equal(ckpt.online(), P)
    assert [part.tensors for part in ckpt.parts if part.role == "optimizer"] == [len(moments)]


@pytest.mark.parametrize(
    "layers", [("opt.m", "opt.v"), ("optimizer.state",), ("a.opt.state.gate", "b.opt.state.gate")]
)
def test_layers_that_are_named_like_an_optimizer_stay_in_the_model(read, layers):
    own = {f"{at}.{k}": v for at in layers for k, v in nn.Linear(8, 8).state_dict().items()}
    assert_equal(read(P | own).weights(), P | own)


@pytest.mark.parametrize("slots", [("opt.m", "opt.v"), ("optimizer.state.velocity",)])
@pytest.mark.parametrize("model", [P, nn.Linear(8, 8).state_dict()], ids=["layers", "one layer"])
def test_slots_under_unknown_words_are_known_by_the_weights_names(read, model, slots):
    moments = {f"{at}.{k}": torch.rand_like(v.float()) for at in slots for k, v in model.items()}
    assert_equal(read(dict(model) | moments).weights(), model)


def test_moments_without_their_settings_are_not_resumed_as_if_they_were_none(read):
    slots = {f"optimizer.state.exp_avg.{k}": OPT["state"][n]["exp_avg"] for n, k in enumerate(P)}
    ckpt, like = read(P | slots), {name: jnp.asarray(tensor) for name, tensor in P.items()}
    with pytest.raises(CheckpointError, match="optimizer=False"):
        pytorch.resume(ckpt, optax.adam(1e-3), like)
    assert_equal(
        jax.device_get(pytorch.resume(ckpt, optax.adam(1e-3), like, optimizer=False)[0]), P
    )


def test_a_module_with_an_averaged_child_resumes_whole_or_by_its_locations(read):
    frozen = {"vae.weight": torch.ones(7, 7)}
    tree = module(renamed(P, "net.{n}"), renamed(E, "net_ema.{n}"), frozen) | {"opt": OPT}
    layout = {"ema": "state_dict/net_ema.*", "online": "state_dict/net.*"}
    tx = optax.chain(optax.adamw(3e-3, weight_decay=0.01), jax_ema.ema(0.9))
    for named, form, rest in ((None, "net.{n}", frozen), (layout, "{n}", {})):
        like = {name: jnp.zeros(tensor.shape) for name, tensor in (renamed(P, form) | rest).items()}
        model, state = pytorch.resume(read(tree, layout=named), tx, like, changed="frozen")
        assert_equal(jax.device_get(model), renamed(P, form) | rest)
        assert_equal(jax.device_get(jax_ema.ema_params(state)), renamed(E, form) | rest)


def test_a_slots_word_may_lie_as_deep_as_a_name_can(read):
    state = P | {"a." * 398 + "exp_avg": torch.ones(2)}
    assert_equal(read(state).weights(), state)


def test_a_list_has_no_partner_whose_shapes_differ(read):
    shadows = {"decay": 0.9, "num_updates": 30, "shadow_params": list(E.values())}
    ckpt = read({"model": nn.Linear(7, 7).state_dict(), "policy": P, "ema": shadows})
    assert_equal(ckpt.ema(), E)
    assert_equal(ckpt.online(), P)


def save_during_validation():
    model = network(0)
    model.load_state_dict(E)
    average = ExponentialMovingAverage(model.parameters(), 0.9)
    model.load_state_dict(P)
    with average.average_parameters():
        return {"model": copy.deepcopy(model.state_dict()), "ema": average.state_dict()}


OVERWRITTEN = {
    "torch-ema": save_during_validation(),
    "a backup": {"model": E, "ema": {"shadow": copy.deepcopy(E), "backup": P}},
    "a copy beside a list": {"model": E, "ema": [t.clone() for t in E.values()], "raw": P},
}


@pytest.mark.parametrize("case", OVERWRITTEN)
def test_trained_weights_that_equal_the_average_are_doubted(read, case):
    assert_equal(read(OVERWRITTEN[case]).ema(), E)
    with pytest.raises(CheckpointError, match=r"(?s)may have copied.*exchanged=True.*differ"):
        read(OVERWRITTEN[case]).online()
    settled = read(OVERWRITTEN[case], exchanged=True)
    assert_equal(settled.ema(), E)
    assert_equal(settled.online(), P)
    assert_equal(read(OVERWRITTEN[case], exchanged=False).online(), E)


def test_a_list_that_is_read_alone_takes_its_names_from_like(read):
    ckpt = read(OVERWRITTEN["torch-ema"], at="ema/collected_params", like=list(P))
    assert_equal(ckpt.weights(), P)


@pytest.mark.parametrize("name", ["best_ema.pth", "ema-unet-30.pt", "resnet50_ema_last.pth.tar"])
def test_a_name_that_plainly_marks_the_average_counts_until_it_is_overruled(read, name):
    tree = {"model": P, "opt": OPT}
    with pytest.raises(CheckpointError, match=r"may have no trained.*'online': 'model/\*'"):
        read(tree, name).online()
    assert_equal(read(tree, name, layout={"online": "model/*"}).online(), P)


def test_an_average_of_a_constant_is_none(read):
    version = {"version": torch.tensor([2.0, 1.0])}
    tree = {"model": P | version, "ema": {"decay": 0.9, "params": copy.deepcopy(version)}}
    with pytest.raises(CheckpointError, match="covers no weight"):
        read(tree).ema()
    moved = {"version": version["version"] + 0.01}
    assert_equal(read(tree | {"ema": moved}).ema(), P | moved)


def test_a_prompt_under_the_usual_key_is_the_model_if_it_is_trained(read):
    prompt = nn.Parameter(torch.randn(12))
    optimizer = torch.optim.Adam([prompt])
    prompt.sum().backward()
    optimizer.step()
    tree = {"model": {"prompt": prompt.data}, "backbone": P, "opt": optimizer.state_dict()}
    assert_equal(read(tree).weights(), {"prompt": prompt.data})


def test_an_error_lists_the_near_copies(read):
    with pytest.raises(CheckpointError, match=r"near copies of model/\*:\s+best/\*"):
        read({"model": P, "best": EARLIER, "opt": OPT}).ema()
    with pytest.raises(CheckpointError, match=r"near copies of ema/\*:\s+one/\*\s+two/\*"):
        read({"one": P, "two": EARLIER, "ema": E, "opt": OPT}).online()


def test_empty_weights_are_given_at_the_callers_word(read):
    state = P | {"spare.weight": torch.zeros(0)}
    with pytest.raises(CheckpointError, match=r"may hold one rank's.*'online': 'model/\*'"):
        read({"model": state}).weights()
    assert_equal(read({"model": state}, layout={"online": "model/*"}).weights(), state)


def test_a_table_may_name_the_weights_from_further_out(read):
    table = {f"0.module.{name}": f"0module{name.replace('.', '')}" for name in P}
    average = {"ema_params": renamed(E, "0module{f}"), "names": table}
    ckpt = read({"stepper": {"step": {"module": renamed(P, "module.{n}")}}, "ema": average})
    assert_equal(ckpt.ema(), E)
    assert_equal(ckpt.online(), P)


def test_nemos_optimizer_has_the_average_whatever_the_file_is_called(read):
    wrapper = [{"opt": OPT, "ema": tuple(E.values()), "current_step": 30, "decay": 0.9}]
    stock = read({"state_dict": P, "optimizer_states": wrapper})
    assert (stock.layout, stock.count()) == ("nemo", 30)
    assert_equal(stock.ema(), E)
    assert_equal(stock.online(), P)
    renamed_twin = read({"state_dict": copy.deepcopy(E), "optimizer_states": wrapper}, "b.ckpt")
    assert_equal(renamed_twin.ema(), E)
    with pytest.raises(CheckpointError, match="no trained weights"):
        renamed_twin.online()


def test_a_flat_file_may_have_further_copies_of_its_model(tmp_path):
    flat = renamed(P, "model.{n}") | renamed(E, "ema.{n}") | renamed(EARLIER, "best.{n}")
    safetensors.torch.save_file(flat, tmp_path / "run.safetensors")
    assert_equal(jax_ema.read(tmp_path / "run.safetensors").weights(), E)
