"""The command line."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, serialization
from safetensors.numpy import load_file
from support import Net, assert_close, assert_same, nnx_step, train, weights

import jax_ema
from jax_ema import checkpoint, posthoc, pytorch

EMA = {"_orig_mod.w": np.array([[3.0, 4.0]], "f4"), "_orig_mod.n": np.array(2)}
ONLINE = {"_orig_mod.w": np.array([[3.0, 3.0]], "f4"), "_orig_mod.n": np.array(2)}


@pytest.fixture
def cli(cli):
    pytorch.write("run.pt", ema=EMA, online=ONLINE, layout="ema-pytorch", count=7)
    return cli


def test_inspect_shows_the_file_and_a_next_command_that_works(cli):
    text = cli("inspect run.pt")
    for fact in (
        "ema-pytorch",
        "ema_model.*",
        "online_model.*",
        "count 7",
        "1 int64",
        "_orig_mod",
        "presets.ema_pytorch",
    ):
        assert fact in text
    report = json.loads(cli("inspect run.pt --json"))
    assert "the average" in cli(report["next"].removeprefix("jax-ema"))
    np.testing.assert_equal(load_file("ema.safetensors"), {"w": [[3, 4]], "n": 2})


def test_inspect_reads_no_weights(cli, tmp_path):
    path = tmp_path / "run.pt"
    path.write_bytes(path.read_bytes().replace(EMA["_orig_mod.w"].tobytes(), bytes(8)))
    cli("inspect run.pt")
    assert "checksum" in cli("convert run.pt out.pt", 1)


def test_convert_options(cli):
    assert "trained" in cli("convert run.pt out.safetensors --weights online --dtype float16")
    assert_same(load_file("out.safetensors")["w"], np.array([[3, 3]], "f2"))
    assert "--force" in cli("convert run.pt out.safetensors", 1)
    cli("convert run.pt out.safetensors --force --layout timm")
    assert load_file("out.safetensors")["state_dict_ema.w"].tolist() == [[3, 4]]
    assert load_file("out.safetensors")["state_dict.w"].tolist() == [[3, 3]]


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("convert absent.pt out.pt", 1, "absent.pt"),
        ("convert run.pt out.pt --name x", 1, "['ema']"),
        ("convert run.pt out --model absent:make", 1, "package.module:function"),
        ("convert run.pt out.npz", 2, ".safetensors"),
        ("convert run.pt out.pt --dtype int8", 2, "bfloat16"),
        ("convert run.pt out.pt --layout x", 2, "timm"),
        ("convert run.pt", 2, "Missing"),
        ("merge run.pt run.pt -o out.pt --shares 1", 2, "2 numbers"),
        ("posthoc . out.pt", 2, "--sigma-rel"),
    ],
)
def test_mistakes_get_a_message_and_no_traceback(cli, tmp_path, line, status, text):
    assert text in cli(line, status)
    assert [path.name for path in tmp_path.iterdir()] == ["run.pt"]


def test_names_from_a_file_stay_text(cli):
    name = "[red]a\x1b[2J\nb\u202e"
    pytorch.write("odd.pt", ema={name: np.ones(1)})
    for output in (cli("diff odd.pt run.pt"), cli("merge odd.pt run.pt -o out.pt", 1)):
        assert r"[red]a\x1b[2J\nb\u202e" in output
        assert "\x1b" not in output


def test_diff(cli):
    lines = cli("diff run.pt").splitlines()
    assert lines[3].split()[-2:] == ["1", "0.2"]
    assert lines[-1] == "1 identical, 1 different, 0 unmatched."


@pytest.mark.parametrize(
    ("flags", "expected"), [("", 7 / 3), ("--shares 1,1,2", 2.75), ("--decay 0.75", 1.9375)]
)
def test_merge(cli, flags, expected):
    for i, value in enumerate((1, 2, 4)):
        pytorch.write(f"{i}.pt", weights={"w": np.float32([value, np.inf]), "n": np.array(i)})
    cli(f"merge 0.pt 1.pt 2.pt -o out.safetensors {flags}")
    assert_same(
        load_file("out.safetensors"), {"w": np.float32([expected, np.inf]), "n": np.array(2)}
    )


def save_msgpack(path, tree):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(serialization.msgpack_serialize(tree))


def export(path, tree):
    checkpoint.save("source", tree, overwrite=True)
    jax_ema.write(path, jax_ema.read("source").weights())


@pytest.mark.parametrize(
    ("save", "make_tree", "name"),
    [
        (checkpoint.save, lambda w: {"params": {"w": w}}, "w"),
        (checkpoint.save, lambda w: {"params": {"w": w}, "step": np.array(int(w[0]))}, "w"),
        (checkpoint.save, lambda w: {"params": {"params": {"w": w}}}, "params.w"),
        (checkpoint.save, lambda w: {"w": w}, "w"),
        (save_msgpack, lambda w: {"params": {"w": w}}, "w"),
        (export, lambda w: {"params": {"w": w}}, "params.w"),
    ],
    ids=["params", "with a step", "variables at params", "bare", "msgpack", "an export"],
)
def test_merge_gives_the_same_names_for_a_run_and_for_its_steps(cli, save, make_tree, name):
    for step in (1, 2):
        save(f"run/{step}", make_tree(np.full(3, step, "f4")))
    cli("merge run --last 2 -o last.safetensors")
    cli("merge run/1 run/2 -o named.safetensors")
    for output in ("last.safetensors", "named.safetensors"):
        assert_same(load_file(output), {name: np.full(3, 1.5, "f4")})


def test_a_checkpoint_merges_with_an_export_of_its_run(cli):
    for step in (1, 2):
        checkpoint.save(f"run/{step}", {"params": {"w": np.full(3, step, "f4")}})
    cli("convert run/1 first.safetensors")
    cli("merge first.safetensors run/2 -o both.safetensors")
    assert_same(load_file("both.safetensors"), {"params.w": np.full(3, 1.5, "f4")})


def test_orbax_as_source_and_destination(cli):
    tx = optax.chain(optax.adam(0.1), jax_ema.ema(0.5, mask={"dense": True, "scale": False}))
    for steps in (1, 2):
        params, state = train(tx, weights(), steps)
        checkpoint.save(f"steps/{steps}", {"params": params, "opt_state": state})
    expected = jax_ema.ema_params(state, params)
    assert all(
        fact in cli("inspect steps")
        for fact in ("count 2", "opt_state/1/weight_ema/ema", "at params")
    )
    assert "stay as they are" in cli("convert steps out.safetensors")
    assert_same(load_file("out.safetensors")["dense.kernel"], expected["dense"]["kernel"])
    assert "3 identical" in cli("diff steps out.safetensors")
    cli("merge steps out.safetensors -o both.safetensors")
    assert_same(load_file("both.safetensors"), load_file("out.safetensors"))
    cli("convert steps alone")
    assert_same(checkpoint.load_ema("alone"), expected)
    cli("convert steps trained --weights online")
    assert_same(checkpoint.restore("trained", params), params)
    assert "Omit --weights" in cli("convert trained out.pt --weights ema", 1)
    cli("merge steps/1 steps/2 -o mean --weights online")
    assert_close(
        checkpoint.load_ema("mean")["scale"],
        (params["scale"] + train(tx, weights(), 1)[0]["scale"]) / 2,
    )
    cli("convert run.pt flat")
    assert checkpoint.load_ema("flat")["w"].tolist() == [[3, 4]]


def test_convert_with_an_nnx_model_in_both_directions(cli):
    model = Net()
    optimizer = nnx.Optimizer(model, optax.chain(optax.adam(0.1), jax_ema.ema(0.5)), wrt=nnx.Param)
    nnx_step(model, optimizer)
    checkpoint.save("run", {"model": nnx.state(model), "optimizer": nnx.state(optimizer)})
    averaged = jax_ema.ema_model(optimizer, model)
    cli("convert run out.safetensors --model support:Net")
    assert_same(load_file("out.safetensors")["layers.0.weight"], averaged.layers[0].kernel[...].T)
    assert_same(load_file("out.safetensors")["norm.running_var"], model.norm.var[...])
    cli("convert out.safetensors back --model support:Net")
    wanted = nnx.Any(nnx.Param, nnx.BatchStat)
    assert_same(nnx.state(checkpoint.restore("back", Net(1)), wanted), nnx.state(averaged, wanted))


def linen_model():
    variables = linen.BatchNorm(True).init(jax.random.key(0), jnp.ones((1, 2)))
    return variables, [pytorch.rename("gamma", "scale")]


def test_a_linen_model_gets_its_statistics_from_the_checkpoint_or_is_refused(cli):
    variables = jax.tree.map(lambda x: x + 2, linen_model()[0])
    state = {"params": variables["params"], "opt_state": jax_ema.ema().init(variables["params"])}
    checkpoint.save("without", state)
    assert "batch_stats.var" in cli("convert without out.pt --model test_cli:linen_model", 1)
    checkpoint.save("with", state | variables)
    cli("convert with out.safetensors --model test_cli:linen_model")
    assert [load_file("out.safetensors")[name][0] for name in ("gamma", "running_var")] == [3, 3]


def test_posthoc(cli):
    average = jax_ema.averager(decays := posthoc.profiles())
    state = average.init({"a": {"w": jnp.zeros(1)}})
    with posthoc.Snapshots("snapshots", decays) as snapshots:
        for value in (4.0, 8.0):
            snapshots.save(state := average.update({"a": {"w": jnp.array([value])}}, state))
    assert "Fit error" in cli("posthoc snapshots out.safetensors --sigma-rel 0.2887")
    assert_close(load_file("out.safetensors")["a.w"], 6)
    cli("posthoc snapshots out --decay 0")
    assert_close(checkpoint.load_ema("out")["a"]["w"], 8)


def test_a_terminal_gets_a_progress_bar(cli):
    assert "Converting" not in cli("convert run.pt quiet.pt")
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "jax_ema", "convert", "run.pt", "out.pt"]
    subprocess.run(command, stderr=terminal, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"Converting" in os.read(screen, 4096)
    for descriptor in (screen, terminal):
        os.close(descriptor)


def test_an_error_of_our_own_keeps_its_traceback(cli, monkeypatch):
    monkeypatch.setattr(jax_ema, "diff", lambda a, b: np.ones(2) + np.ones(3))
    with pytest.raises(ValueError, match="broadcast"):
        cli("diff run.pt")


@pytest.mark.parametrize("command", ["inspect", "convert", "diff", "merge", "posthoc", "sweep"])
def test_every_command_takes_the_same_flags_for_its_source(cli, command):
    text = cli(f"{command} --help")
    flags = (
        "step",
        "at",
        "like",
        "ema-at",
        "online-at",
        "stored-decay",
        "exchanged",
        "unreplicate",
    )
    assert [flag for flag in flags if f"--{flag}" not in text] == []


def test_a_step_is_chosen_in_every_command(cli):
    for step in (10, 20, 30):
        checkpoint.save(f"run/{step}", {"params": {"w": np.full(3, step, "f4")}})
    cli(json.loads(cli("inspect run --step 20 --json"))["next"].removeprefix("jax-ema"))
    assert "1 identical" in cli("diff weights.safetensors run/20")
    assert "1 identical" in cli("diff run run/20 --step 20")
    cli("merge run --last 2 --step 20 -o mean.safetensors")
    cli("posthoc run last.safetensors --decay 0 --step 20")
    assert [load_file(f"{name}.safetensors")["w"][0] for name in ("mean", "last")] == [15, 20]


def save_step(name, value, **more):
    save_msgpack(name, {"params": {"w": np.full(3, value, "f4")}} | more)


@pytest.mark.parametrize("is_stored", [True, False])
def test_merge_puts_checkpoints_in_the_order_of_their_steps(cli, is_stored):
    stems = "cab" if is_stored else ("step_8000", "step_9000", "step_10000")
    names = {n: f"{stem}.msgpack" for n, stem in zip((8000, 9000, 10000), stems, strict=True)}
    for step, name in names.items():
        save_step(name, step, **({"step": step} if is_stored else {}))
    cli(f"merge {' '.join(sorted(names.values()))} --decay 0.5 -o out.safetensors")
    assert load_file("out.safetensors")["w"][0] == 8000 / 4 + 9000 / 4 + 10000 / 2


def test_merge_goes_by_stored_steps_where_a_later_stage_numbers_its_files_anew(cli):
    save_step("first/step_9000.msgpack", 9000, step=9000)
    save_step("second/step_1000.msgpack", 10000, step=10000)
    cli("merge first/step_9000.msgpack second/step_1000.msgpack --decay 0.75 -o out.safetensors")
    assert load_file("out.safetensors")["w"][0] == 9000 * 0.75 + 10000 * 0.25


def test_stored_steps_outrank_bare_numbers(cli):
    for rank, step in enumerate((300, 100, 200)):
        save_step(f"top/best{rank}.msgpack", step, step=step)
    cli("merge top --last 2 -o out.safetensors")
    assert load_file("out.safetensors")["w"][0] == 250


def test_a_damaged_checkpoint_among_the_last_is_not_passed_over(cli):
    for step in (1, 2, 3, 4):
        save_step(f"run/step{step}.msgpack", step)
    os.truncate("run/step2.msgpack", 20)
    assert "one of the last 3" in cli("merge run --last 3 -o out.safetensors", 1)
    cli("merge run --last 2 -o out.safetensors")
    assert load_file("out.safetensors")["w"][0] == 3.5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_of_names_as_editors_save_it(cli, encoding):
    jax_ema.write("two.pt", ema={"größe": np.ones(1), "a": np.zeros(2)})
    Path("names.txt").write_bytes("größe\r\na \r\n\r\n".encode(encoding))
    cli("convert two.pt list.safetensors --layout diffusers --count 1 --param-names names.txt")
    assert load_file("list.safetensors")["shadow_params.0"].tolist() == [1]


def test_diff_calls_nothing_equal_that_it_cannot_compare():
    a, b = {"x": np.ones(2), "y": np.ones(2)}, {"y": np.ones(3), "z": np.ones(2)}
    assert jax_ema.diff(a, b) == dict.fromkeys("xyz", (np.inf, np.inf))


def test_a_closed_pipe_is_quiet(tmp_path):
    jax_ema.write(tmp_path / "a.safetensors", {"w": np.ones(2, "f4")})
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "jax_ema", "inspect", tmp_path / "a.safetensors"]
    for unbuffered in ("", "1"):
        environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
        done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment)
        assert (done.returncode, done.stderr) == (1, b"")
    os.close(writer)
