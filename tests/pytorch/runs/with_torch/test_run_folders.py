"""Ten steps under a real trainer, ten in JAX and ten back equal thirty under that trainer."""

import os
from pathlib import Path

import accelerate
import diffusers
import optax
import pytest
import torch
import transformers
from diffusers.training_utils import EMAModel
from ranks import run_two
from test_resume import NnxNet, TorchNet, X, nnx_step
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import jax_ema
from jax_ema import CheckpointError, EmaWarning, presets, pytorch

NAMES = [name for name, _ in TorchNet().named_parameters()]
ADAMW = optax.adamw(optax.warmup_cosine_decay_schedule(0, 0.01, 5, 30), weight_decay=0.01)
RAMP = {"decay": 0.99, "use_ema_warmup": True, "power": 0.75}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Denoiser(diffusers.ModelMixin, diffusers.ConfigMixin):
    config_name = "config.json"
    forward = TorchNet.forward

    @diffusers.configuration_utils.register_to_config
    def __init__(self, width=4):
        super().__init__()
        net = TorchNet()
        self.pos, self.a, self.b, self.c = net.pos, net.a, net.b, net.c


def with_hooks(accelerator, model):
    """As diffusers' training scripts save, here in shards."""
    average = EMAModel(model.parameters(), model_cls=Denoiser, model_config=model.config, **RAMP)

    def save(models, weights, folder):
        average.save_pretrained(f"{folder}/unet_ema")
        model.save_pretrained(f"{folder}/unet", max_shard_size=100)
        weights.clear()

    def load(models, folder):
        average.load_state_dict(
            EMAModel.from_pretrained(f"{folder}/unet_ema", Denoiser).state_dict()
        )
        models.pop().load_state_dict(Denoiser.from_pretrained(f"{folder}/unet").state_dict())

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    return average, lambda: average.step(model.parameters())


def registered_list(accelerator, model):
    accelerator.register_for_checkpointing(average := EMAModel(model.parameters(), **RAMP))
    return average, lambda: average.step(model.parameters())


def registered_module(accelerator, model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    accelerator.register_for_checkpointing(average)
    return average, lambda: average.update_parameters(model)


RECIPES = {
    with_hooks: presets.diffusers(**RAMP),
    registered_list: presets.diffusers(**RAMP),
    registered_module: presets.averaged_model(0.9),
}


def accelerate_run(recipe, steps, load=None, save=None):
    accelerator, model = accelerate.Accelerator(cpu=True), Denoiser()
    average, update = recipe(accelerator, model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = diffusers.get_scheduler(
        "cosine", optimizer, num_warmup_steps=5, num_training_steps=30
    )
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    if load:
        accelerator.load_state(load)
    for _ in range(steps):
        optimizer.zero_grad()
        accelerator.backward(((model(torch.tensor(X)) - 1) ** 2).mean())
        optimizer.step()
        schedule.step()
        update()
    if save:
        accelerator.save_state(save)
    state = average.state_dict()
    return model.state_dict(), {
        k: v for k, v in state.items() if k in ("shadow_params", "optimization_step")
    } or state


def ten_steps_in_jax(source, target, tx, names=NAMES):
    model, optimizer = pytorch.resume(source, tx, NnxNet(), param_names=names)
    for _ in range(10):
        nnx_step(model, optimizer)
    options = {"like": source, "param_names": names, "overwrite": source == target}
    return pytorch.export_run(target, model, optimizer, **options)


@pytest.mark.parametrize("target", ["20", "10"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_accelerate(recipe, target):
    accelerate_run(recipe, 10, save="10")
    Path("10/notes.md").write_text("mine")
    carried = ten_steps_in_jax("10", target, optax.chain(ADAMW, jax_ema.ema(RECIPES[recipe])))
    assert "notes.md" in carried and Path(target, "notes.md").read_text() == "mine"
    assert sorted(os.listdir()) == sorted({"10", target})
    found, expected = accelerate_run(recipe, 10, load=target), accelerate_run(recipe, 30)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


def test_another_rule_for_the_average_is_refused():
    accelerate_run(with_hooks, 10, save="10")
    with pytest.raises(CheckpointError, match=r"next decay is 0\.83.* 0\.9999 in tx"):
        pytorch.resume("10", optax.chain(ADAMW, jax_ema.ema(0.9999)), NnxNet(), param_names=NAMES)


def test_a_folder_is_replaced_whole_or_not_at_all(monkeypatch):
    accelerate_run(with_hooks, 10, save="10")
    tx = optax.chain(ADAMW, jax_ema.ema(RECIPES[with_hooks]))
    model, optimizer = pytorch.resume("10", tx, NnxNet(), param_names=NAMES)
    nnx_step(model, optimizer)
    Path("mine").mkdir()
    Path("mine/eval.json").touch()
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    with pytest.raises(CheckpointError, match=r"eval\.json"):
        pytorch.export_run("mine", model, optimizer, like="10", param_names=NAMES)

    with pytest.raises(CheckpointError, match="overwrite=True"):
        pytorch.export_run("10", model, optimizer, like="10", param_names=NAMES)
    synced = []

    def fill_the_disk(descriptor):
        synced.append(descriptor)
        if len(synced) > 3:
            raise OSError(28, "No space left on device")

    def interrupt(source, target, real=os.rename):
        if str(source).endswith(".incoming"):
            raise KeyboardInterrupt
        real(source, target)

    def export():
        pytorch.export_run("10", model, optimizer, like="10", param_names=NAMES, overwrite=True)

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="No space"):
        patch.setattr(os, "fsync", fill_the_disk)
        export()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "rename", interrupt)
        export()
    assert {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()} == before
    os.rename("10", ".10.replaced")  # As a kill in the middle of the swap leaves it.
    assert jax_ema.read("10").step == 10
    export()
    assert jax_ema.read("10").step == 11 and sorted(os.listdir()) == ["10", "mine"]


class WithLoss(TorchNet):
    def forward(self, x, labels):
        return {"loss": ((super().forward(x) - labels) ** 2).mean()}


def trainer_run(folder, resume=None):
    settings = {"learning_rate": 0.01, "lr_scheduler_type": "cosine", "warmup_steps": 5}
    settings |= {"max_steps": 30, "save_steps": 10, "per_device_train_batch_size": len(X)}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "max_grad_norm": 0}
    data = [{"x": torch.tensor(x), "labels": torch.ones(2)} for x in X]
    arguments = transformers.TrainingArguments(folder, **settings, **quiet)
    trainer = transformers.Trainer(WithLoss(), arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.model.state_dict()


def test_the_transformers_trainer():
    expected = trainer_run("run")
    tx = optax.adam(optax.warmup_cosine_decay_schedule(0, 0.01, 5, 30))
    with pytest.warns(EmaWarning, match="Flax model's serves"):
        ten_steps_in_jax("run/checkpoint-10", "back/checkpoint-20", tx, names=None)
    torch.testing.assert_close(
        trainer_run("back", "back/checkpoint-20"), expected, atol=2e-5, rtol=0
    )


def fsdp_run(*arguments):
    run_two(Path(__file__).with_name("fsdp_run.py"), *arguments)


def test_a_distributed_checkpoint_on_two_processes():
    torch.save(torch.tensor(X), "x.pt")
    torch.save(TorchNet().state_dict(), "start.pt")
    fsdp_run("10", "10")
    tx = optax.chain(optax.adamw(0.01, weight_decay=0.01), jax_ema.ema(0.9))
    model, optimizer = pytorch.resume("10", tx, NnxNet())
    for _ in range(10):
        nnx_step(model, optimizer)
    assert pytorch.export_run("20", model, optimizer, like="10") == []
    fsdp_run("10", "back", "20")
    fsdp_run("30", "stayed")
    for folder in ("back", "stayed"):
        dcp_to_torch_save(folder, f"{folder}.pt")
    found, expected = torch.load("back.pt"), torch.load("stayed.pt")
    for key in ("model", "ema", "step"):
        torch.testing.assert_close(found[key], expected[key], atol=2e-5, rtol=0)
