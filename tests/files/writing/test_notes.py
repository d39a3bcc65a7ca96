"""A safetensors header travels with its weights. The safetensors library reads the results."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import jax_ema

LASTING = {"ss_steps": "800", "ss_sd_model_hash": "ab12", "modelspec.title": "Caf\u00e9 \x1b[31m"}
LASTING |= {"log2_hashmap_size": "19"}
HASHES = {"sshs_model_hash": "1", "sshs_legacy_hash": "2", "modelspec.hash_sha256": "3", "md5": "4"}


def save(path, notes, names=("fc.weight", "fc.bias"), value=1):
    Path(path).parent.mkdir(exist_ok=True)
    save_file({name: np.full(2, value, "f4") for name in names}, path, notes)


def notes_of(path):
    with safe_open(path, "np") as file:
        return {key: text for key, text in file.metadata().items() if key != "jax_ema"}


@pytest.mark.parametrize("between", ["b.safetensors", "b.pt", "b"])
def test_notes_outlast_a_conversion_and_the_files_own_hashes_do_not(cli, between):
    save("a.safetensors", LASTING | HASHES | {"dtype": "float32"})
    cli(f"convert a.safetensors {between}")
    cli(f"convert {between} same.safetensors")
    cli(f"convert {between} half.safetensors --dtype float16")
    assert notes_of("same.safetensors") == LASTING | {"format": "pt", "dtype": "float32"}
    assert notes_of("half.safetensors") == LASTING | {"format": "pt"}


def test_a_merge_keeps_the_notes_on_which_all_agree(cli):
    save("a.safetensors", LASTING | {"only": "here"})
    save("b.safetensors", LASTING | {"ss_steps": "900"})
    for sources in ("a.safetensors b.safetensors", "b.safetensors a.safetensors"):
        cli(f"merge {sources} -o c.safetensors --force")
        assert notes_of("c.safetensors").keys() == {"format", *LASTING} - {"ss_steps"}


@pytest.mark.usefixtures("cli")
@pytest.mark.parametrize(("given", "written"), [("mlx", "mlx"), ("np", "pt")])
def test_each_shard_has_the_notes_and_a_format_that_changes_axes(given, written):
    save("a.safetensors", LASTING | {"format": given})
    jax_ema.write("b.safetensors", jax_ema.read("a.safetensors").weights(), shard_bytes=8)
    shards = list(Path().glob("b-*.safetensors"))
    assert [notes_of(shard) for shard in shards] == 2 * [LASTING | {"format": written}]


@pytest.mark.parametrize("output", ["out.safetensors", "out --layout pretrained"])
def test_convert_says_which_weights_came_from_the_base(cli, output):
    save("base/model.safetensors", {"config": "c", "step": "0"}, ["fc.weight", "attn.q", "attn.k"])
    Path("base/config.json").write_text("{}")
    save("tuned.safetensors", {"step": "9"}, ["fc.weight"], 2)
    said = cli(f"convert tuned.safetensors {output} --base base").split("came from the base:")
    assert said[0].endswith("\n2 of the weights ") and set(said[1].split()) == {"attn.q", "attn.k"}
    written = "out/model.safetensors" if "pretrained" in output else output
    assert notes_of(written) == {"format": "pt", "config": "c", "step": "9"}
    whole = cli(f"convert base {output} --base base --force")
    assert "0 of the weights came from the base." in whole


def test_many_weights_from_a_pipeline_are_summed_up(cli):
    Path("base").mkdir()
    components = {key: ["diffusers", "Model"] for key in ("unet", "vae")}
    Path("base/model_index.json").write_text(json.dumps(components))
    blocks = [f"blocks.{n}.{layer}.weight" for n in range(50) for layer in ("attn", "mlp")]
    for key, names in {"unet": blocks, "vae": ["conv.weight"]}.items():
        save(f"base/{key}/diffusion_pytorch_model.safetensors", {"part": key}, names)
        Path(f"base/{key}/config.json").write_text('{"_class_name": "Model"}')
    save("tuned.safetensors", None, [f"unet.{name}" for name in blocks if "mlp" in name], 2)
    said = cli("convert tuned.safetensors out --layout pretrained --base base")
    lines = ["51 of the weights came from the base:", "  unet.blocks.*.attn.weight  (50)"]
    assert said.splitlines()[-3:] == [*lines, "  vae.conv.weight  (1)"]
    assert notes_of("out/unet/diffusion_pytorch_model.safetensors")["part"] == "unet"


def test_write_returns_the_names_from_the_base(tmp_path):
    base, tuned = {"a": np.ones(2), "b": np.zeros(2)}, {"a": np.full(2, 2.0)}
    assert jax_ema.write(tmp_path / "f.pt", tuned, base=base) == ["b"]


def factors(component):
    return [f"{component}.q.lora_{letter}.weight" for letter in "AB"]


def ones(*names):
    return {name: np.ones((2, 2), "f4") for name in names}


def config_of(path):
    return json.loads(notes_of(path)["lora_adapter_metadata"])


def test_a_merge_keeps_the_settings_of_components_of_any_name(cli):
    for name, targets in {"a": ["q", "v"], "b": ["v", "q"]}.items():
        own = {"r": 2, "lora_alpha": 16, "target_modules": targets}
        config = {
            f"{part}.{k}": v for part in ("transformer", "connectors") for k, v in own.items()
        }
        tensors = ones(*factors("transformer"), *factors("connectors"))
        save_file(tensors, f"{name}.safetensors", {"lora_adapter_metadata": json.dumps(config)})
    cli("merge a.safetensors b.safetensors -o c.safetensors")
    assert config_of("c.safetensors") == config


def test_a_component_without_factors_gets_no_settings(tmp_path):
    tensors = ones(*factors("unet"), "text_encoder.embedding.weight")
    jax_ema.write(tmp_path / "a.safetensors", tensors, adapter_config={"lora_alpha": 4})
    config = config_of(tmp_path / "a.safetensors")
    assert config["unet.lora_alpha"] == 4 and all(key.startswith("unet.") for key in config)


def test_a_variant_needs_its_whole_configuration(tmp_path):
    path, tensors = (
        tmp_path / "a.safetensors",
        ones(*factors("unet"), "unet.q.lora_magnitude_vector"),
    )
    with pytest.raises(jax_ema.CheckpointError, match=r"DoRA.*whole adapter_config"):
        jax_ema.write(path, tensors, adapter_config={"lora_alpha": 4})
    whole = {"r": 2, "lora_alpha": 4, "target_modules": ["q"], "use_dora": True}
    jax_ema.write(path, tensors, adapter_config=whole)
    assert config_of(path) == {f"unet.{key}": value for key, value in whole.items()}


def test_a_mapping_is_asked_for_each_value_once(tmp_path):
    asked = []

    class Lazy(collections.UserDict):
        def __getitem__(self, name):
            asked.append(name)
            return super().__getitem__(name)

    jax_ema.write(tmp_path / "f.pt", Lazy(ones("a", "b")))
    assert asked == ["a", "b"]
