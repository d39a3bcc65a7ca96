"""The search for the best weights of a PyTorch run, against float64 and PyTorch's own tools."""

import copy
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import reference
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import jax_ema
from jax_ema import CheckpointError, posthoc, schedules

GOAL = np.random.default_rng(7).normal(scale=3, size=1500)
STEPS = 1600
X = torch.tensor(np.random.default_rng(8).normal(size=(256, 6)), dtype=torch.float32)


@pytest.fixture(autouse=True)
def in_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    torch.manual_seed(0)


def save_circling(path, noise=0.2, decay=0.99, gap=100):
    """The weights jitter around `GOAL + path(t)`, for t from 0 to 1. Returns them at each step."""
    history = np.random.default_rng(0).normal(scale=noise, size=(STEPS + 1, len(GOAL)))
    history += GOAL + path(np.linspace(0, 1, STEPS + 1))[:, None]
    average = history[0]
    for step in range(1, STEPS + 1):
        average = average + (1 - (decay or 0)) * (history[step] - average)
        copies = {"model": history[step]} | ({"ema": average} if decay else {})
        if step % gap == 0:
            saved = {k: {"fc.weight": torch.tensor(w).float()} for k, w in copies.items()}
            torch.save(saved | {"step": step}, f"run/step_{step}.pt")
    return history


def miss(values):
    return float(np.mean((np.asarray(values) - GOAL) ** 2))


def loss(state):
    return miss(state["fc.weight"])


def settle(t):
    return np.exp(-10 * t)


@pytest.mark.parametrize("decay", [None, 0.99])
def test_a_run_that_still_improves_keeps_its_last_weights_and_says_so(decay):
    history = save_circling(lambda t: 3 - 2 * t, noise=1e-3, decay=decay)
    result = posthoc.sweep(posthoc.read("run", decay=decay), loss)
    np.testing.assert_array_equal(result.weights()["fc.weight"], np.float32(history[-1]))
    assert result.winner.label == "trained weights at 1600"
    assert "edge: no shorter average" in str(result)


@pytest.mark.parametrize(("decay", "gap"), [(None, 100), (0.99, 100), (0.999, 20)])
def test_a_run_that_passed_its_best_is_averaged_up_to_there(decay, gap):
    history, calls = save_circling(lambda t: t - 0.35, decay=decay, gap=gap), []
    result = posthoc.sweep(posthoc.read("run", decay=decay), lambda w: calls.append(1) or loss(w))
    assert len(calls) == len(result.candidates) <= 24
    assert loss(result.weights()) == result.winner.loss < min(map(miss, history[::gap])) / 2
    assert result.winner.count < STEPS and "no earlier end" not in str(result)
    assert ("edge" in str(result)) == (decay is None)  # That run's edge has the next test.


def test_the_widest_average_is_an_edge_even_if_a_decay_was_longer():
    """The best is the plain mean up to step 1120, whose sigma_rel is 0.289."""
    save_circling(lambda t: t - 0.35, decay=None)
    result = posthoc.sweep("run", loss)
    assert result.winner.label == "sigma_rel 0.28 at 1100" and "edge: no wider" in str(result)


def test_the_decay_is_near_the_best_that_could_have_been_tracked():
    history = save_circling(settle)
    tracked = {d: miss(reference(history, d)) for d in 1 - np.geomspace(5e-4, 0.05, 13)}
    best = min(tracked, key=tracked.get)
    result = posthoc.sweep(posthoc.read("run", decay=0.99), loss)
    assert 0.5 < (1 - result.decay) / (1 - best) < 2
    assert result.winner.loss < 1.1 * tracked[best] and "edge" not in str(result)
    assert [one.loss for one in result.candidates[:2]] == pytest.approx(
        [miss(history[-1]), miss(reference(history, 0.99))], rel=1e-3
    )


def test_a_stored_decay_that_is_not_round_can_be_the_best():
    goal = reference(save_circling(settle, decay=0.987), 0.987)
    run = posthoc.read("run", decay=0.987)
    result = posthoc.sweep(run, lambda w: np.abs(w["fc.weight"] - goal).sum())
    assert (result.winner.label, result.decay) == ("stored average ema at 1600", 0.987)


def test_a_poor_fit_may_win_and_is_never_advised():
    save_circling(settle, decay=None, gap=400)
    result = posthoc.sweep("run", loss)
    assert result.winner.error > 0.25 and result.winner.loss < result.candidates[0].loss
    assert (result.decay, result.best) == (None, None) and "no constant decay" in str(result)
    assert posthoc.sweep("run", loss, max_error=math.inf).decay > 0.99


def test_nan_never_wins_and_the_search_leaves_it_behind():
    save_circling(lambda t: t - 0.1)

    def diverges(state):
        return math.nan if np.mean(state["fc.weight"] - GOAL) > 0.1 else loss(state)

    run = posthoc.read("run", decay=0.99)
    result = posthoc.sweep(run, diverges)
    assert math.isnan(result.candidates[0].loss) and result.winner.loss < 0.005
    assert result.best is None
    result.plot("sweep.png")
    with pytest.raises(ValueError, match="every candidate is NaN"):
        posthoc.sweep(run, lambda state: math.nan)


@pytest.mark.parametrize("decay", [None, 0.99])
def test_a_run_whose_weights_became_nan_gives_what_came_before(decay):
    save_circling(lambda t: np.where(t < 0.7, settle(t), np.nan), decay=decay)
    result = posthoc.sweep(posthoc.read("run", decay=decay, step=1100), loss)
    assert result.winner.loss < 0.02
    result = posthoc.sweep(posthoc.read("run", decay=decay, check_values=False), loss)
    assert result.winner.loss < 0.02


@pytest.mark.parametrize("budget", [3, 5, 12, 40])
def test_the_budget_and_the_latest_end_are_kept(budget):
    save_circling(settle)
    run = posthoc.read("run", decay=0.99)
    result = posthoc.sweep(run, loss, count=1250, max_evaluations=budget)
    assert 3 <= len(result.candidates) <= budget
    assert max(one.count for one in result.candidates) == 1250
    made = posthoc.reconstruct(run, schedules.power(sigma_rel=result.best), count=1250, max_error=1)
    assert loss(made) == result.losses[result.best]


def test_one_checkpoint_gives_the_better_of_its_copies():
    history = save_circling(settle, gap=STEPS)
    result = posthoc.sweep(posthoc.read("run", decay=0.99), loss)
    assert result.winner.loss <= 1.001 * miss(reference(history, 0.99))


def test_memory_grows_with_neither_checkpoints_nor_evaluations():
    weights, peaks = torch.randn(2**20), []
    for step in range(1, 61):
        weights += 0.01 * torch.randn(2**20)
        torch.save({"model": {"fc.weight": weights}, "step": 10 * step}, f"run/step_{10 * step}.pt")
    for last, budget in ((250, 4), (600, 24)):
        run = posthoc.read("run", step=last)
        tracemalloc.start()
        posthoc.sweep(
            run,
            lambda w: -np.abs(w["fc.weight"][:999] - weights[:999].numpy()).sum(),
            max_evaluations=budget,
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + weights.nbytes


def test_progress_is_printed_when_it_is_asked_for(capsys):
    save_circling(settle, decay=None)
    posthoc.sweep("run", loss, max_evaluations=3)
    assert not capsys.readouterr().err
    posthoc.sweep("run", loss, max_evaluations=3, progress=True)
    assert "1 of at most 3: trained weights at 1600" in capsys.readouterr().err


def with_batch_norm():
    return nn.Sequential(nn.Linear(6, 12), nn.Dropout(0.1), nn.BatchNorm1d(12), nn.Linear(12, 6))


def train(model, save=lambda state, step: torch.save(state, f"run/step_{step}.pt")):
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for step in range(1, 81):
        x = torch.randn(8, 6).to(next(model.parameters()))
        optimizer.zero_grad()
        (model(x) - x.sin()).square().mean().backward()
        optimizer.step()
        if step % 10 == 0:
            save(model.state_dict(), step)
    return model


def error_of(model):
    return (model(X.to(next(model.parameters()))) - X.sin()).square().mean()


def test_a_module_is_copied_and_gets_the_statistics_of_update_bn():
    model = train(with_batch_norm())
    model[1].p = 0
    before = copy.deepcopy(model.state_dict())
    pairs = [(x, None) for x in X.split(32)]
    result = posthoc.sweep("run", error_of, like=model, batches=iter(pairs))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    expected = copy.deepcopy(winner := result.weights())
    torch.optim.swa_utils.update_bn(pairs, expected)
    torch.testing.assert_close(winner.state_dict(), expected.state_dict())
    assert model.training and not winner.training and winner[2].momentum == 0.1


def test_the_winner_is_made_again_exactly_from_shuffled_batches():
    model = train(with_batch_norm())
    loader = DataLoader([{"x": x} for x in X], 16, shuffle=True)
    state = torch.get_rng_state()
    result = posthoc.sweep(
        "run", error_of, like=model, batches=loader, forward=lambda m, b: m(b["x"])
    )
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    assert error_of(result.weights()).item() == result.winner.loss


def test_statistics_that_move_need_batches_and_frozen_ones_do_not():
    model = train(with_batch_norm())
    for like in (None, model, model.state_dict()):
        with pytest.raises(ValueError, match=r"batches=.*batches=False"):
            posthoc.sweep("run", lambda weights: 0, like=like)
    with pytest.raises(ValueError, match="batches is empty"):
        posthoc.sweep("run", error_of, like=model, batches=DataLoader(TensorDataset(X[:0])))
    kept = posthoc.sweep("run", error_of, like=model, batches=False, max_evaluations=2)
    assert kept.candidates[0].loss == error_of(model.eval()).item()
    result = posthoc.sweep("run", error_of, like=train(model.eval()))
    assert torch.equal(result.weights()[2].running_var, model[2].running_var)


def test_a_state_dict_as_like_gives_one_with_its_types():
    model = train(nn.Sequential(nn.Linear(6, 6)).bfloat16())

    def evaluate(state):
        assert {value.dtype for value in state.values()} == {torch.bfloat16}
        return (X @ state["0.weight"].float().T + state["0.bias"] - X.sin()).square().mean()

    result = posthoc.sweep("run", evaluate, like=model.state_dict())
    assert result.candidates[0].loss == evaluate(model.state_dict()).item()
    model.load_state_dict(result.weights())


def tied():
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    model[2].weight = model[0].weight
    return model


def save_without_tie(state, step):
    save_file({k: v for k, v in state.items() if k != "2.weight"}, f"run/step_{step}.safetensors")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["tied", "wrapped", "meta", "weight norm"])
def test_modules_of_other_kinds(kind):
    if kind == "weight norm":
        like = model = train(nn.Sequential(nn.utils.weight_norm(nn.Linear(6, 6))))
    else:
        model = train(tied(), save_without_tie)
        with torch.device("meta" if kind == "meta" else "cpu"):
            like = nn.DataParallel(tied(), []) if kind == "wrapped" else tied()
    result = posthoc.sweep("run", error_of, like=like, max_evaluations=6)
    assert result.candidates[0].loss == error_of(model).item()


def test_another_model_is_refused_with_the_names():
    train(tied(), save_without_tie)
    with pytest.raises(CheckpointError, match=r"(?s)do not fit.*only in like.*2\.weight"):
        posthoc.sweep(
            "run", error_of, like=nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
        )
    assert jax_ema.read("run/step_80.safetensors").weights().keys() == {
        "0.weight",
        "0.bias",
        "2.bias",
    }
