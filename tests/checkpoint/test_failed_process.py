"""A process that cannot write says so, where the others cannot answer."""

from pathlib import Path

import hosts
import pytest

from jax_ema import checkpoint


@pytest.mark.usual_cases("0-save", "1-Snapshots")
@pytest.mark.parametrize("saver", ["save", "Snapshots"])
@pytest.mark.parametrize("full", [0, 1])
def test_it_raises_with_the_cause_and_the_last_checkpoint_stays(tmp_path, full, saver):
    script, folder = Path(__file__).with_name("full_disk_run.py"), tmp_path / "run"
    with hosts.start(script, folder, full, saver) as workers:
        assert workers[full].wait(240) == 7  # Orbax's barrier gives up only after 20 minutes.
    assert "File too large" in (tmp_path / f"error-{full}").read_text()
    assert not (folder / "2").exists()
    assert checkpoint.load_ema(folder)["w"].shape == (256, 256)
