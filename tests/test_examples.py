"""The examples that need no download."""

import re
import runpy
import sys
from pathlib import Path

import jax
import pytest


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def output_of(name):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return output_of


def losses(output):
    return [float(value) for value in re.findall(r"loss\D*([\d.]+)$", output, re.MULTILINE)]


def test_quickstart(run, tmp_path):
    trained, averaged, read_back = losses(run("quickstart.py"))
    assert read_back == averaged < trained
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ema.pt", "halfway"]


def test_sharded_linen(run):
    output = run("sharded_linen.py")
    trained, averaged = losses(output)
    assert f"float32, in {jax.device_count()} shards" in output
    assert averaged < trained


def test_data_parallel(run):
    output = run("data_parallel.py")
    trained, averaged = losses(output)
    assert f"keeps {1 / jax.device_count():.1%} of the average" in output
    assert averaged < trained


def test_teacher(run):
    first, *_, last = losses(run("teacher.py"))
    assert last < first / 4


def test_posthoc_sweep(run, tmp_path):
    output = run("posthoc_sweep.py")
    marks = (r"trained weights at 6000 +(\S+)", r"stored average ema at 6000 +(\S+)", r"of (\S+)\.")
    last, stored, winner = (float(re.search(mark, output)[1]) for mark in marks)
    assert winner < 0.95 * stored < last
    assert (tmp_path / "sweep.png").stat().st_size > 10_000


def test_finetune(run):
    output = run("finetune.py")
    tuned, not_pretrained = losses(output)
    assert tuned < 0.8 * not_pretrained
    assert re.search(rf"count 30  decay 0.97  distance 0.\d+  initial_share {0.97**30:.4g}", output)
