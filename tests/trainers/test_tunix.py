"""A tiny Qwen3 goes from Hugging Face through Tunix and back, as its average."""

from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from pages import run_section
from tunix.models.qwen3 import model as qwen3
from tunix.sft import peft_trainer

import jax_ema

TOKENS = np.random.default_rng(0).integers(0, 64, (16, 8, 6))
POSITIONS = np.broadcast_to(np.arange(6), (8, 6))
MASK = np.broadcast_to(np.tri(6, dtype=bool), (8, 6, 6))


@pytest.fixture(params=["tied, in one file", "untied, in shards"])
def page(request, my_data, monkeypatch):
    """The names of the first section, and the weights that each run had after each call."""
    is_tied = request.param.startswith("tied")
    sizes = {"vocab_size": 64, "head_dim": 8}
    torch.manual_seed(0)
    base = transformers.Qwen3Config(
        **sizes,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},  # Tunix knows no other.
        tie_word_embeddings=is_tied,
    )
    shards = {} if is_tied else {"max_shard_size": 20_000}
    transformers.Qwen3ForCausalLM(base).save_pretrained("base", **shards)
    my_data.config = qwen3.ModelConfig(
        **sizes,
        embed_dim=32,
        hidden_dim=48,
        num_layers=2,
        num_heads=4,
        num_kv_heads=2,
        rope_theta=base.rope_parameters["rope_theta"],
        norm_eps=base.rms_norm_eps,
        use_tied_embedding=is_tied,
    )
    shared = {"input_mask": np.ones((8, 6), bool), "positions": POSITIONS, "attention_mask": MASK}
    my_data.batches = [{"input_tokens": tokens} | shared for tokens in TOKENS]
    history = []

    def note_weights(trainer, inputs):
        history.append(get_weights(trainer.model, trainer.optimizer.wrt))
        return inputs

    monkeypatch.setattr(peft_trainer.PeftTrainer, "_prepare_inputs", note_weights)
    return run_section("trainers.md", "Tunix"), history


def get_weights(model, kind):
    return jax.tree.map(lambda w: np.array(w, "f8"), nnx.to_pure_dict(nnx.state(model, kind)))


def assert_is_the_average(names, history):
    """`history` has the weights before each of the 16 calls, of which every second is a step."""
    trainer = names["trainer"]
    kind = trainer.optimizer.wrt
    expected, *later = [*history[-16::2], get_weights(trainer.model, kind)]
    for weights in later:
        expected = jax.tree.map(lambda e, w: 0.9 * e + 0.1 * w, expected, weights)
    for model in (names["averaged"], jax_ema.ema_model(trainer.optimizer, trainer.model)):
        found = get_weights(model, kind)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 3e-6), found, expected)


def assert_publishes_the_average(names, folder):
    with names["mesh"]:
        averaged, trained = (
            model(TOKENS[0], POSITIONS, None, MASK)[0]
            for model in (names["averaged"], names["trainer"].model)
        )
    published = transformers.AutoModelForCausalLM.from_pretrained(folder)
    found = published(torch.tensor(TOKENS[0])).logits.detach()
    np.testing.assert_allclose(found, averaged, rtol=0, atol=1e-4)
    assert np.abs(trained - averaged).max() > 0.1


def test_fine_tuned_whole_and_with_a_lora(page, cli):
    names, history = page
    assert_is_the_average(names, history)
    assert_publishes_the_average(names, "my-qwen3")
    for base in ("", "--base base"):
        assert "--model" in cli(f"convert whole_run unconverted --layout pretrained {base}", 1)
    assert not Path("unconverted").exists()

    run_section("trainers.md", "Tunix with a qwix LoRA", names)
    assert_is_the_average(names, history)
    assert_publishes_the_average(names, "my-qwen3-lora")
