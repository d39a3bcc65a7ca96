"""Adapters are merged factor by factor only where that is near the mean of their changes."""

import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from hub_models import adapt, assert_same_output, llama

import jax_ema
from jax_ema import CheckpointError, posthoc, pytorch

# The names of the two factors, and how each is stored.
FORMS = {
    "peft": ("base_model.model.{}.lora_A.weight", "base_model.model.{}.lora_B.weight", np.copy),
    "kohya": ("lora_unet_{}.lora_down.weight", "lora_unet_{}.lora_up.weight", np.copy),
    "convolution": ("{}.lora_A.weight", "{}.lora_B.weight", lambda x: x[:, :, None, None]),
    "nnx": ("{}.lora.lora_a", "{}.lora.lora_b", np.transpose),
}


def factors(seed, count, spread):
    """For each source, each layer's `down` and `up`. Layer b is too small to gain by its rank."""
    rng = np.random.default_rng(seed)
    shapes = {"a": ((2, 30), (40, 2)), "b": ((2, 3), (4, 2))}
    start = {k: [rng.normal(size=shape) for shape in own] for k, own in shapes.items()}
    return [
        {k: [x + spread * rng.normal(size=x.shape) for x in own] for k, own in start.items()}
        for _ in range(count)
    ]


def named(layers, form):
    *names, store = FORMS[form]
    return {n.format(k): store(x) for k in layers for n, x in zip(names, layers[k], strict=True)}


def true_gap(sources, shares):
    def mean(values):
        return np.average(values, 0, shares)

    exact, found = [], []
    for k in sources[0]:
        exact.append(mean([one[k][1] @ one[k][0] for one in sources]).ravel())
        down, up = (mean([one[k][n] for one in sources]) for n in (0, 1))
        found.append((up @ down).ravel())
    exact, found = np.concatenate(exact), np.concatenate(found)
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(4))
def test_the_gap_is_exact(form, seed):
    sources, shares = factors(seed, 2 + seed, 1.0), np.arange(1, 3 + seed)
    gap, sets = true_gap(sources, shares), [named(one, form) for one in sources]
    with pytest.raises(CheckpointError, match=re.escape(f"{gap:.1%} off")) as caught:
        jax_ema.merge(sets, shares)
    assert ("--base" in str(caught.value)) == (form != "nnx")
    with pytest.raises(CheckpointError):
        jax_ema.merge(sets, shares, max_gap=gap * (1 - 1e-9))
    merged = jax_ema.merge(sets, shares, max_gap=gap * (1 + 1e-9))
    for name in merged:
        np.testing.assert_allclose(merged[name], np.average([s[name] for s in sets], 0, shares))


def test_the_limit_is_five_in_a_hundred():
    near, far = factors(0, 2, 0.25), factors(0, 2, 0.35)
    assert 0.03 < true_gap(near, None) < 0.05 < true_gap(far, None) < 0.08
    assert jax_ema.merge([named(one, "peft") for one in near])
    with pytest.raises(CheckpointError, match="off"):
        jax_ema.merge([named(one, "peft") for one in far])


def test_new_adapters_that_change_nothing_have_no_gap():
    sources = [{"a": [one["a"][0], 0 * one["a"][1]]} for one in factors(0, 2, 1.0)]
    merged = jax_ema.merge([named(one, "peft") for one in sources])
    assert not merged["base_model.model.a.lora_B.weight"].any()


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "embed_tokens"], "use_rslora": True},
        {"target_modules": ["q_proj"], "lora_bias": True, "modules_to_save": ["lm_head"]},
    ],
)
def test_the_advice_gives_the_mean_of_the_adapted_models(cli, options):
    torch.manual_seed(0)
    base, folded = llama(attention_bias=True), []
    base.save_pretrained("base")
    for name in "ab":
        adapted = adapt(copy.deepcopy(base), **options)
        adapted.save_pretrained(name, save_embedding_layers=False)
        folded.append(adapted.merge_and_unload().state_dict())
    base.load_state_dict({k: 0.25 * folded[0][k] + 0.75 * folded[1][k] for k in folded[0]})
    assert "Pass --base" in cli("merge a b --shares 1,3 -o out --layout pretrained", 1)
    cli("merge a b --shares 1,3 -o out --layout pretrained --base base")
    assert_same_output(transformers.LlamaForCausalLM.from_pretrained("out"), base)
    merged = jax_ema.merge([pytorch.merge_adapter("base", name) for name in "ab"], [1, 3])
    for name, tensor in base.state_dict().items():
        np.testing.assert_allclose(merged[name], tensor, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("scales", ["alphas", "given"])
def test_each_adapter_is_folded_at_its_own_scale(cli, scales):
    sources, alphas = factors(0, 2, 1.0), [2.0, 6.0] if scales == "alphas" else [6.0, 6.0]
    base = {"a.weight": np.zeros((40, 30)), "b.weight": np.ones((4, 3))}
    safetensors.numpy.save_file(base, "base.safetensors")
    for name, one, alpha in zip("xy", sources, alphas, strict=True):
        stored = {f"lora_unet_{k}.alpha": np.array(alpha) for k in one if scales == "alphas"}
        safetensors.numpy.save_file(named(one, "kohya") | stored, f"{name}.safetensors")
    line = "merge x.safetensors y.safetensors -o out.safetensors --base base.safetensors"
    if scales == "given":
        assert "--adapter-config" in cli(line, 1)
        Path("config.json").write_text(json.dumps({"lora_alpha": 6}))
        line += " --adapter-config config.json"
    cli(line)
    found = safetensors.numpy.load_file("out.safetensors")
    for k in "ab":
        changes = [a / 2 * one[k][1] @ one[k][0] for a, one in zip(alphas, sources, strict=True)]
        np.testing.assert_allclose(found[f"{k}.weight"], base[f"{k}.weight"] + np.mean(changes, 0))


def test_a_posthoc_average_of_factors_is_not_refused(tmp_path):
    """The factors grow from zero, so the mean of their products is far above that of the means."""
    names = ("fc.lora_A.weight", "fc.lora_B.weight")
    for step in range(1, 21):
        model = {name: torch.full((2, 2), float(step)) for name in names}
        torch.save({"model": model, "step": step}, tmp_path / f"{step}.pt")
    sources = [jax_ema.read(tmp_path / f"{step}.pt").weights() for step in range(1, 21)]
    shares = 0.85 ** np.arange(20)[::-1]
    with pytest.raises(CheckpointError, match="off"):
        jax_ema.merge(sources, shares)
    found = posthoc.weights(posthoc.read(tmp_path), 0.85)
    np.testing.assert_allclose(found[names[0]], np.average(1 + np.arange(20), 0, shares), rtol=0.05)
