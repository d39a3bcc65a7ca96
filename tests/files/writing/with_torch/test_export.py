"""Each library's own loader takes our export, and its next update agrees with ours."""

import ema_pytorch
import jax.numpy as jnp
import numpy as np
import pytest
import pytorch_lightning as lightning
import safetensors.torch
import torch
import transformers
from diffusers.training_utils import EMAModel
from flax import nnx
from pytorch_lightning.callbacks import EMAWeightAveraging
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_ema import ExponentialMovingAverage
from torch_support import Model, assert_equal, timm_ema

import jax_ema
from jax_ema import presets, pytorch

COUNT = 120
NAMES = [name for name, _ in Model().named_parameters()]


def load_ema_pytorch(file, model):
    average = ema_pytorch.EMA(model, beta=0.99, include_online_model=False)
    average.load_state_dict(file, strict=True)
    average.update()
    return average.ema_model.parameters()


def load_diffusers(file, model):
    average = EMAModel(model.parameters())
    average.load_state_dict(file)
    average.step(model.parameters())
    return average.shadow_params


def load_torch_ema(file, model):
    average = ExponentialMovingAverage(model.parameters(), 0.5)
    average.load_state_dict(file)
    average.update()
    return average.shadow_params


def load_timm(file, model):
    average = timm_ema()(model, 0.99)
    average.module.load_state_dict(file["state_dict_ema"], strict=True)
    average.update(model, step=COUNT + 1)
    return average.module.parameters()


def load_averaged_model(file, model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    average.load_state_dict(file, strict=True)
    average.update_parameters(model)
    return average.parameters()


def assert_next_update(parameters, preset):
    ours, online = jax_ema.averager(preset), dict(Model(0).named_parameters())
    online = {name: tensor.detach().numpy() for name, tensor in online.items()}
    stored = {name: Model(1).state_dict()[name].numpy() for name in NAMES}
    expected = jax_ema.ema_params(
        ours.update(online, jax_ema.set_ema(ours.init(online), stored, count=COUNT))
    )
    assert not np.allclose(expected["head.bias"], stored["head.bias"])
    for name, found in list(zip(NAMES, parameters, strict=True))[1:]:  # The first is frozen.
        np.testing.assert_allclose(found.detach(), expected[name], atol=1e-6)


@pytest.mark.parametrize(
    ("layout", "load", "preset"),
    [
        ("ema-pytorch", load_ema_pytorch, presets.ema_pytorch(0.99)),
        ("diffusers", load_diffusers, presets.diffusers(0.9)),
        ("torch-ema", load_torch_ema, presets.torch_ema(0.9)),
        ("timm", load_timm, presets.timm(0.99)),
        ("averaged-model", load_averaged_model, presets.averaged_model(0.99)),
    ],
)
def test_the_library_carries_on(tmp_path, layout, load, preset):
    path = tmp_path / "w.pt"
    facts = {"count": COUNT, "settings": {"decay": 0.9}}
    names = dict(Model().named_parameters())  # Its pos_embed could be a buffer.
    pytorch.write(path, ema=Model(1).state_dict(), layout=layout, param_names=names, **facts)
    assert_next_update(load(torch.load(path, weights_only=True), Model(0)), preset)


class Lit(Model, lightning.LightningModule):
    def training_step(self, batch, index):
        return self.head.bias.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


@pytest.mark.filterwarnings("ignore")
def test_lightning_carries_on(tmp_path):
    copies = {"ema": Model(1).state_dict(), "online": Model(0).state_dict()}
    pytorch.write(tmp_path / "w.ckpt", **copies, layout="lightning", count=COUNT)
    callback, model = EMAWeightAveraging(decay=0.99), Lit(seed=2)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, callbacks=[callback], **quiet)
    trainer.fit(model, [torch.ones(1)], ckpt_path=tmp_path / "w.ckpt")
    assert_next_update(model.parameters(), presets.averaged_model(0.99))  # Training ends on it.

    trainer.save_checkpoint(tmp_path / "theirs.ckpt")
    ckpt = pytorch.read(tmp_path / "theirs.ckpt")
    assert (ckpt.layout, ckpt.count()) == ("lightning", COUNT + 1)
    assert_equal(ckpt.ema(), model)


def test_transformers_loads_our_shards(tmp_path):
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    model = transformers.GPT2Model(config)
    config.save_pretrained(tmp_path)
    pytorch.write(tmp_path / "model.safetensors", ema=model.state_dict(), shard_bytes=2000)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert_equal(transformers.GPT2Model.from_pretrained(tmp_path).state_dict(), model)


class FlaxModel(nnx.Module):
    def __init__(self, rngs):
        self.pos_embed = nnx.Param(rngs.normal((3, 4)))
        self.blocks = nnx.List(nnx.Linear(4, 4, rngs=rngs) for _ in range(2))
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.head = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        x = jnp.tanh(self.blocks[0](x + self.pos_embed[0]))
        return self.head(self.norm(jnp.tanh(self.blocks[1](x))))


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("w.pt", lambda path: torch.load(path, weights_only=True)),
        ("w.safetensors", safetensors.torch.load_file),
    ],
)
def test_a_flax_model_runs_alike_in_pytorch(tmp_path, name, load):
    model, x = FlaxModel(nnx.Rngs(0)), np.random.default_rng(0).normal(size=(8, 4)).astype("f4")
    model(x)  # Moves the batch statistics.
    model.eval()
    pytorch.write(tmp_path / name, ema=pytorch.from_flax(model))
    theirs = Model().eval()
    theirs.load_state_dict(load(tmp_path / name), strict=True)
    np.testing.assert_allclose(theirs(torch.tensor(x)).detach(), model(x), atol=1e-5, rtol=0)
