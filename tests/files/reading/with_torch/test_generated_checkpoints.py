"""A seeded property: no change of form changes the answer in silence."""

import contextlib
import random
import signal
import warnings

import pytest
import torch
from small_run import EARLIER, OPT, STRANGER, E, P, count_tensors, renamed, save_folder
from torch_support import assert_equal, raw

import jax_ema
from jax_ema import CheckpointError

TRAINED = ["model", "state_dict", "net", "G", "student", "online", "current"]
FILE_NAMES = ["last.ckpt", "run-EMA.ckpt", "ema.pt", "ema_0.99_000030.pt", "noema.pth", "0.30.pt"]
SLOWER = {name: torch.lerp(E[name], EARLIER[name], 0.5) for name in E}
MOMENTS = {name: OPT["state"][i]["exp_avg"] for i, name in enumerate(P)}
DECOYS = {
    "best": EARLIER,
    "ref_model": EARLIER,
    "critic": STRANGER,
    "grad_ema": MOMENTS,
    "opt": OPT,
}
SECOND_AVERAGES = {
    "ema_slow": SLOWER,
    "swa": renamed(SLOWER, "module.{n}") | {"n_averaged": torch.tensor(3)},
    "model_avg": SLOWER,
}


def wrap(weights, rng):
    return renamed(weights, rng.choice(["", "module.", "_orig_mod."]) + "{n}")


def generate(rng):
    """Files around the known copies, and what in them a reader could fairly miss."""
    trained = rng.choice(TRAINED)
    average = rng.choice(
        ["ema", f"{trained}_ema", "emaModel", "EMA", "avg", "shadow", "target", "x"]
    )
    forms = [wrap(E, rng), wrap(E, rng), renamed(E, "{f}"), renamed(E, "{u}"), list(E.values())]
    held = forms[0] if average == "x" else rng.choice(forms)
    if rng.random() < 0.4:
        held = {"decay": 0.9, "num_updates": 30, rng.choice(["params", "state", "weights"]): held}
    parts = {trained: wrap(P, rng), average: held}
    parts = shuffle(parts | {k: v for k, v in DECOYS.items() if rng.random() < 0.5}, rng)
    if rng.random() < 0.3:
        return {f"{key}.pt": part for key, part in parts.items()}
    for key in rng.sample(["state", "trainer", "modules"], rng.randrange(3)):
        parts = {key: parts, "epoch": 3}
    return {"last.ckpt": parts}


def generate_ordinary(rng):
    """What most scripts save: both copies whole, under plain keys."""
    trained = rng.choice(TRAINED)
    average = rng.choice(["ema", f"{trained}_ema", f"ema_{trained}", "EMA", "ema_state_dict"])
    held = wrap(E, rng)
    if rng.random() < 0.4:
        held = {"decay": 0.9, "num_updates": 30, rng.choice(["shadow", "state"]): held}
    return {trained: wrap(P, rng), average: held}


def shuffle(tree, rng):
    return dict(rng.sample(list(tree.items()), len(tree)))


def flatten(tree, joint, prefix=""):
    flat = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, joint, f"{prefix}{key}{joint}")
        elif isinstance(value, torch.Tensor):
            flat[f"{prefix}{key}"] = value.clone()
    return flat


def take(path):
    """What `weights()` gives, or None if it refuses; and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            return jax_ema.read(path).weights(), [str(warning.message) for warning in caught]
        except CheckpointError:
            return None, []


def is_the_average(weights):
    return sorted(weights) == sorted(E) and all(raw(weights[k]) == raw(E[k]) for k in E)


def test_generated_checkpoints_give_the_average_or_say_why_not(tmp_path):
    right = 0
    for seed in range(150):
        files = generate(random.Random(seed))
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                ckpt = jax_ema.read(save_folder(tmp_path / str(seed), files))
                assert sum(part.tensors for part in ckpt.parts) == count_tensors(files), seed
                found = ckpt.weights()
            except CheckpointError as error:
                assert "--ema-at" in str(error), seed
                continue
            if found.role == "ema" or not caught:
                assert is_the_average(found), seed
            if ckpt.names:
                assert_equal(ckpt.ema(), E)
                assert_equal(ckpt.online(), P)
                right += 1
    assert right > 125


HARMLESS_CHANGES = {
    "none": lambda tree, rng: {"last.ckpt": tree},
    "renamed": lambda tree, rng: {rng.choice(FILE_NAMES): tree},
    "moved": lambda tree, rng: {f"{rng.choice(['ema', 'unet', 'checkpoint-30'])}/run.pt": tree},
    "reordered": lambda tree, rng: {
        "last.ckpt": shuffle({key: shuffle(part, rng) for key, part in tree.items()}, rng)
    },
    "safetensors": lambda tree, rng: {"last.safetensors": flatten(tree, rng.choice("./"))},
    "flat": lambda tree, rng: {"last.pt": flatten(tree, ".")},
    "with decoys": lambda tree, rng: {
        "last.ckpt": shuffle(tree | dict(rng.sample(list(DECOYS.items()), 3)), rng)
    },
}


@pytest.mark.parametrize("change", HARMLESS_CHANGES)
def test_an_ordinary_file_gives_its_average_with_no_warning(tmp_path, change):
    needless = []
    for seed in range(25):
        rng = random.Random(seed)
        files = HARMLESS_CHANGES[change](generate_ordinary(rng), rng)
        found, said = take(save_folder(tmp_path / str(seed), files) / next(iter(files)))
        assert found and is_the_average(found), seed
        needless += said
    assert needless == []


@pytest.mark.parametrize("key", SECOND_AVERAGES)
def test_a_second_average_is_listed_and_never_chosen_in_silence(tmp_path, key):
    for seed in range(25):
        rng = random.Random(seed)
        tree = shuffle(generate_ordinary(rng) | {key: SECOND_AVERAGES[key]}, rng)
        file = save_folder(tmp_path, {f"{seed}.pt": tree}) / f"{seed}.pt"
        found, said = take(file)
        assert len(jax_ema.read(file).names) == 2, seed
        assert found is None or (is_the_average(found) and key in "".join(said)), seed


def make_odd_names(rng):
    parts = ["", "", "a", "0", "layers[0]", "['w']", "weight", "é", " ", "/", "b/c", "*"]
    names = (".".join(rng.choices(parts, k=rng.randint(1, 4))) for _ in range(100))
    start = rng.choice(["", "", ".", ".net."])
    return list(dict.fromkeys(start + name for name in names if name))[: len(P)]


@contextlib.contextmanager
def at_most(seconds):
    """Of this process's own time, so that a busy machine does not count."""

    def stop(*args):
        pytest.fail("It hangs.")

    old = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, old)


@pytest.mark.parametrize("change", ["none", "safetensors", "with decoys"])
def test_names_with_empty_parts_keep_their_spelling(tmp_path, change):
    for seed in range(80):
        rng = random.Random(seed)
        names = make_odd_names(rng)
        trained, average = (dict(zip(names, copy.values(), strict=True)) for copy in (P, E))
        files = HARMLESS_CHANGES[change]({"model": trained, "ema": average}, rng)
        folder = save_folder(tmp_path / str(seed), files)
        with at_most(20):
            ckpt = jax_ema.read(folder / next(iter(files)))
            assert_equal(ckpt.ema(), average)
            assert_equal(ckpt.online(), trained)
            assert sum(part.tensors for part in ckpt.parts) == count_tensors(files), seed
            is_fit_for_orbax = not any(name.endswith("/") for name in names)
            target = folder / (
                "out" + rng.choice([".pt", ".safetensors", ""] if is_fit_for_orbax else [".pt"])
            )
            jax_ema.write(target, ckpt.ema())
            assert_equal(jax_ema.read(target).ema(), average)


@pytest.mark.parametrize("key", ["ema.", ".ema", "run..ema", "..", "."])
def test_a_copy_under_a_key_with_an_empty_part(tmp_path, key):
    torch.save({"model": P, key: E}, tmp_path / "run.pt")
    with at_most(20):
        found, _ = take(tmp_path / "run.pt")
    assert is_the_average(found) if "ema" in key else found is None or len(found) == len(P)


def test_a_tensor_without_a_name_is_not_dropped_in_silence(tmp_path):
    torch.save({"ema": E | {"": torch.ones(3)}}, tmp_path / "run.pt")
    with pytest.raises(CheckpointError, match="its key is empty"):
        jax_ema.read(tmp_path / "run.pt").ema()


def test_vectors_under_equinoxs_names_are_not_taken_for_fsdps_pieces(tmp_path):
    trained = {".layers[0].weight": torch.arange(4.0), ".layers[0].bias": torch.arange(5.0)}
    average = {name: tensor + 0.001 for name, tensor in trained.items()}
    torch.save({"model": trained, "ema": average}, tmp_path / "run.pt")
    assert_equal(jax_ema.read(tmp_path / "run.pt").ema(), average)


@pytest.mark.parametrize("layer", [".linear", "net..linear", "module..linear"])
@pytest.mark.parametrize("size", [0, 4])
def test_fsdps_pieces_are_refused_where_a_cut_prefix_left_a_dot(tmp_path, layer, size):
    trained = {f"{layer}.weight": torch.ones(4, 4), f"{layer}.bias": torch.ones(4)}
    pieces = {f"{layer}.weight": torch.ones(size), f"{layer}.bias": torch.ones(4)}
    torch.save({"ema": pieces} | ({"model": trained} if size else {}), tmp_path / "run.pt")
    with pytest.raises(CheckpointError, match="one rank's flat pieces"):
        jax_ema.read(tmp_path / "run.pt").ema()
