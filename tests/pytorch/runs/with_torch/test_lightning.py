"""Lightning goes on from an exported run as if it had never left."""

import dataclasses
import logging

import optax
import pytest
import pytorch_lightning as lightning
import torch
from pytorch_lightning.callbacks import EMAWeightAveraging
from test_resume import NnxNet, TorchNet, X, nnx_step
from torch.optim import lr_scheduler

import jax_ema
from jax_ema import CheckpointError, presets, pytorch

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")
RULES = [pytorch.within("net")]
EPOCHS = 6


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.ERROR, "pytorch_lightning")


class Task(lightning.LightningModule):
    def __init__(self, interval):
        super().__init__()
        self.net, self.interval = TorchNet(), interval

    def training_step(self, batch):
        return ((self.net(batch) - 1) ** 2).mean()

    validation_step = training_step

    def configure_optimizers(self):
        adam = torch.optim.Adam(self.named_parameters(), 0.01, eps=1e-3)
        schedule = lr_scheduler.ExponentialLR(adam, 0.9)
        return [adam], [{"scheduler": schedule, "interval": self.interval}]


@dataclasses.dataclass
class Script:
    """It has five steps in an epoch, and saves in the callback that `hook` names."""

    hook: str = "on_train_batch_end"
    accumulate: int = 1
    stride: int = 1
    start: int = 0
    interval: str = "step"

    def fit(self, folder, checkpoint=None):
        def save(callback, trainer, *_):
            if not trainer.fit_loop._should_accumulate():
                trainer.save_checkpoint(f"{folder}/{trainer.global_step}.ckpt")

        average = EMAWeightAveraging(
            decay=0.9, update_every_n_steps=self.stride, update_starting_at_step=self.start
        )
        quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        trainer = lightning.Trainer(
            "cpu",
            max_epochs=EPOCHS,
            accumulate_grad_batches=self.accumulate,
            num_sanity_val_steps=0,
            callbacks=[average, type("Save", (lightning.Callback,), {self.hook: save})()],
            **dict.fromkeys(quiet, False),
        )
        train, held_out = (
            torch.utils.data.DataLoader([X] * n, None) for n in (5 * self.accumulate, 1)
        )
        trainer.fit(Task(self.interval), train, held_out, ckpt_path=checkpoint)
        assert (trainer.global_step, trainer.current_epoch) == (5 * EPOCHS, EPOCHS)
        return torch.load(f"{folder}/{5 * EPOCHS}.ckpt")

    def go_on_in_jax(self, then, now):
        rate = optax.exponential_decay(0.01, 1 if self.interval == "step" else 5, 0.9, 0, True)
        decay = presets.averaged_model(0.9 ** (1 / self.stride))
        link = jax_ema.ema(decay, every=self.stride, start=self.start)
        tx = optax.chain(optax.adam(rate, eps=1e-3), link)
        model, optimizer = pytorch.resume(f"stayed/{then}.ckpt", tx, NnxNet(), rules=RULES)
        for _ in range(now - then):
            nnx_step(model, optimizer)
        return lambda **options: pytorch.export_run(
            "back.ckpt", model, optimizer, like=f"stayed/{then}.ckpt", rules=RULES, **options
        )


def assert_same(found, expected):
    for key in ("state_dict", "current_model_state", "averaging_state", "global_step", "epoch"):
        torch.testing.assert_close(found[key], expected[key], atol=2e-5, rtol=0)
    assert found["callbacks"] == expected["callbacks"]


EPOCH_END = "on_train_epoch_end"
CASES = {
    "epoch to epoch": (Script(EPOCH_END), 10, 20),
    "within to within": (Script(), 7, 18),
    "in one epoch": (Script(), 6, 8),
    "within to the last batch": (Script(interval="epoch"), 7, 15),
    "the last batch to within": (Script(interval="epoch"), 5, 17),
    "epoch to within": (Script(EPOCH_END, accumulate=3, interval="epoch"), 5, 13),
    "validation to within": (Script("on_validation_end"), 10, 13),
    "accumulation": (Script(EPOCH_END, accumulate=2), 10, 20),
    "accumulation, within": (Script(accumulate=2), 8, 19),
    "stride": (Script(stride=3, accumulate=2), 8, 18),
    "stride, epoch to epoch": (Script(EPOCH_END, stride=2), 10, 15),
    "late start": (Script(start=6), 9, 18),
}


@pytest.mark.usual_cases("epoch to epoch", "within to the last batch", "epoch to within", "stride")
@pytest.mark.parametrize("case", CASES)
def test_lightning_ends_where_it_would_have(case):
    script, then, now = CASES[case]
    expected = script.fit("stayed")
    script.go_on_in_jax(then, now)()
    assert_same(script.fit("back", "back.ckpt"), expected)


def test_what_the_file_does_not_show_is_asked_for():
    script = Script(accumulate=2)
    expected, export = script.fit("stayed"), script.go_on_in_jax(2, 13)
    with pytest.raises(CheckpointError, match=r"batch_progress: .*steps_per_epoch="):
        export(counters={"epoch": 2})
    with pytest.raises(CheckpointError, match="epoch is now 2, and not 3"):
        export(counters={"epoch": 3}, steps_per_epoch=5)
    export(counters={"epoch": 2}, steps_per_epoch=5)
    found, real = (
        torch.load(file)["loops"]["fit_loop"] for file in ("back.ckpt", "stayed/13.ckpt")
    )
    assert {k: v for k, v in found.items() if "val_" not in k} == {
        k: v for k, v in real.items() if "val_" not in k
    }
    assert found["epoch_loop.batch_progress"]["is_last_batch"] is False
    assert_same(script.fit("back", "back.ckpt"), expected)


def test_a_link_without_the_callbacks_stride_is_refused():
    Script(stride=3).fit("stayed")
    with pytest.raises(CheckpointError, match=r"(?s)changed=\('decay',\).*every="):
        Script().go_on_in_jax(8, 9)
