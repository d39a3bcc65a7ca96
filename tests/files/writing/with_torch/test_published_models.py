"""A published model, loaded by the real library, gives the outputs of the live one."""

import copy
import json
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from hub_models import adapt, assert_same_output, gpt2, llama
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

import jax_ema
from jax_ema import CheckpointError, EmaWarning, pytorch
from jax_ema._files.writing import word_ties

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

# Each model's embedding, an oblong layer and a square one.
LAYERS = {llama: ("embed_tokens", "up_proj", "q_proj"), gpt2: ("wte", "c_fc", "attn.c_proj")}
OPTIONS = {
    "oblong and square": lambda embed, oblong, square: {"target_modules": [oblong, square]},
    "square": lambda embed, oblong, square: {"target_modules": [square]},
    "square and head": lambda embed, oblong, square: {"target_modules": [square, "lm_head"]},
    "embedding": lambda embed, oblong, square: {"target_modules": [embed, square]},
    "both ends": lambda embed, oblong, square: {"target_modules": [embed, "lm_head"]},
    "both ends, tied": lambda embed, *_: {"target_modules": [embed], "ensure_weight_tying": True},
    "saved embedding": lambda embed, *_: {"modules_to_save": [embed]},
    "saved head": lambda *_: {"modules_to_save": ["lm_head"]},
    "saved both": lambda embed, *_: {"modules_to_save": [embed, "lm_head"]},
    "saved, tied": lambda embed, *_: {"modules_to_save": [embed], "ensure_weight_tying": True},
    "scales": lambda embed, oblong, square: {
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {oblong: 3},
        "alpha_pattern": {square: 11},
        "bias": "all",
    },
}


@pytest.fixture(autouse=True)
def seeded_and_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def save_base(model, form):
    """As a folder of today, or as transformers 4 left one: a tie under both names, and no flag."""
    model.save_pretrained("base")
    if form == ".pt":
        Path("base/model.safetensors").unlink()
        torch.save(model.state_dict(), "base/pytorch_model.bin")
        config = json.loads(Path("base/config.json").read_text())
        if config["model_type"] == "gpt2" and config["tie_word_embeddings"]:
            del config["tie_word_embeddings"]
        Path("base/config.json").write_text(json.dumps(config))


@pytest.mark.usual_cases(
    *(f"gpt2-tied-.pt-{option}" for option in OPTIONS),
    *(f"llama-tied-folder-{option}" for option in OPTIONS),
    "gpt2-untied-folder-both ends",
    "llama-untied-.pt-saved both",
)
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("form", ["folder", ".pt"])
@pytest.mark.parametrize("is_tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("make", LAYERS)
def test_an_adapter_over_its_base(make, is_tied, form, option):
    save_base(make(tie_word_embeddings=is_tied), form)
    options = {"target_modules": [LAYERS[make][1]]} | OPTIONS[option](*LAYERS[make])
    live = adapt(load("base"), **options)
    live.save_pretrained("adapter")
    torch.save({"ema": live.state_dict()}, "run.pt")
    for source in ("adapter", "run.pt"):
        weights = jax_ema.read(source).weights()
        settings = {"adapter_config": "adapter/adapter_config.json", "overwrite": True}
        jax_ema.write("whole", weights, layout="pretrained", base="base", **settings)
        assert_same_output(load("whole"), live)
        jax_ema.write("again", weights, layout="peft", **settings)
        assert_same_output(peft.PeftModel.from_pretrained(load("base"), "again"), live)


@pytest.mark.parametrize("start", [False, "gaussian", "orthogonal", "mica", "nora"])
def test_an_initialisation_that_keeps_the_base(start):
    llama().save_pretrained("base")
    live = adapt(load("base"), target_modules=["up_proj"], init_lora_weights=start)
    live.save_pretrained("adapter")
    jax_ema.write("whole", jax_ema.read("adapter").weights(), layout="pretrained", base="base")
    assert_same_output(load("whole"), live)


def test_a_tie_that_holds_is_stored_once_and_a_cut_one_is_said():
    llama(tie_word_embeddings=True).save_pretrained("base")
    trained = {"model.embed_tokens.weight": torch.randn(11, 8)}
    pytorch.write("whole", ema=trained, layout="pretrained", base="base")
    assert "lm_head.weight" not in safetensors.torch.load_file("whole/model.safetensors")
    assert torch.equal(load("whole").lm_head.weight, trained["model.embed_tokens.weight"])

    adapt(
        load("base"), target_modules=["q_proj"], modules_to_save=["embed_tokens"]
    ).save_pretrained("a")
    with pytest.warns(EmaWarning, match="tie_word_embeddings=False"):
        assert "lm_head.weight" in pytorch.merge_adapter("base", "a")


def test_a_tie_that_no_configuration_can_cut_is_refused():
    sizes = {"d_model": 8, "d_ff": 12, "d_kv": 4, "num_layers": 1, "num_heads": 2}
    base = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=11, **sizes))
    base.save_pretrained("base")
    for options in (
        {"target_modules": ["lm_head"]},
        {"target_modules": ["q"], "modules_to_save": ["shared"]},
    ):
        adapt(copy.deepcopy(base), **options).save_pretrained("adapter")
        with pytest.raises(CheckpointError, match=r"ties shared.weight.*peft layout"):
            pytorch.merge_adapter("base", "adapter")


def test_the_heads_name_is_the_one_that_transformers_ties():
    classes = (
        getattr(transformers, name) for name in set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    )
    ties = [
        tie for kind in classes for tie in (getattr(kind, "_tied_weights_keys", None) or {}).items()
    ]
    heads = [head for head, embedding in ties if word_ties._BESIDE_LM_HEAD.fullmatch(embedding)]
    assert len(heads) > 100 and set(heads) == {"lm_head.weight"}


def test_a_square_layer_of_unknown_class_is_refused():
    base = nn.Sequential(Conv1D(4, 4), Conv1D(6, 4), nn.Linear(6, 3))
    adapt(copy.deepcopy(base), target_modules=["0", "1", "2"]).save_pretrained("adapter")
    with pytest.raises(CheckpointError, match=r"0.weight is square"):
        pytorch.merge_adapter(base.state_dict(), "adapter")


BASE = {"fc.weight": torch.zeros(3, 2)}
FACTORS = {"fc.lora_A.weight": torch.ones(1, 2), "fc.lora_B.weight": torch.ones(3, 1)}


@pytest.mark.parametrize(
    ("setting", "extra", "named"),
    [
        ({"init_lora_weights": "OLoRA"}, {}, "OLoRA"),
        ({"init_lora_weights": "astra"}, {}, "astra"),
        ({"init_lora_weights": "next_year"}, {}, "next_year"),
        ({"kasa_config": {"beta": 1}}, {}, "KaSA"),
        ({}, {"fc.lora_diag": torch.ones(1)}, "lora_diag"),
        ({}, {"fc.gate": torch.ones(1)}, "fc.gate"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(setting, extra, named):
    config = {"lora_alpha": 1} | setting
    with pytest.raises(CheckpointError, match=named):
        pytorch.merge_adapter(BASE, FACTORS | extra, adapter_config=config)
    with pytest.raises(CheckpointError, match=named):
        pytorch.write("out", ema=FACTORS | extra, layout="peft", adapter_config=config)


def test_an_unknown_setting_is_refused_unless_it_is_off():
    config = {"lora_alpha": 1, "use_new": False, "new_config": None, "new_list": []}
    assert pytorch.merge_adapter(BASE, FACTORS, adapter_config=config)["fc.weight"].sum() == 6
    with pytest.raises(CheckpointError, match="use_new = True"):
        pytorch.merge_adapter(BASE, FACTORS, adapter_config=config | {"use_new": True})


def kohya(layer):
    own = {"lora_down.weight": torch.ones(1, 2), "lora_up.weight": torch.ones(3, 1)}
    return {f"lora_unet_{layer}.{k}": t for k, t in (own | {"alpha": torch.tensor(1.0)}).items()}


def test_kohyas_names_where_they_cannot_be_used():
    with pytest.raises(CheckpointError, match="kohya's names"):
        pytorch.write("out", ema=kohya("fc"), layout="peft")
    sdxl = kohya("input_blocks_4_1_proj_in")
    with pytest.raises(CheckpointError, match=r"SDXL.*fuse_lora"):
        pytorch.merge_adapter(
            {"down_blocks.1.attentions.0.proj_in.weight": BASE["fc.weight"]}, sdxl
        )
    name = "model.diffusion_model.input_blocks.4.1.proj_in.weight"
    assert pytorch.merge_adapter({name: BASE["fc.weight"]}, sdxl)[name].sum() == 6


def test_names_that_transformers_changes_on_loading():
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 12,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    kind = transformers.ViTForImageClassification
    kind(transformers.ViTConfig(image_size=4, patch_size=2, **sizes)).save_pretrained("base")
    live = adapt(kind.from_pretrained("base"), target_modules=["q_proj"]).eval()
    weights = {"ema": live.state_dict(), "layout": "pretrained"}
    config = live.peft_config["default"].to_dict()
    with pytest.raises(CheckpointError, match=r"transformers 5.*save_original_format=False"):
        pytorch.write("out", **weights, base="base", adapter_config=config)
    kind.from_pretrained("base").save_pretrained("renamed", save_original_format=False)
    pytorch.write("out", **weights, base="renamed", adapter_config=config)
    images = torch.randn(2, 3, 4, 4)
    torch.testing.assert_close(kind.from_pretrained("out")(images).logits, live(images).logits)


@pytest.mark.parametrize(
    ("stored", "given", "share", "loaded"),
    [
        (torch.bfloat16, torch.float32, 1, torch.float32),
        (torch.bfloat16, torch.float32, 7, torch.float32),
        (torch.float32, torch.bfloat16, 1, torch.bfloat16),
        (torch.bfloat16, torch.float16, 7, torch.float32),
    ],
)
def test_a_model_loads_in_a_type_that_holds_its_weights(stored, given, share, loaded):
    llama().to(stored).save_pretrained("base")
    average = dict(list(llama().to(given).state_dict().items())[::share])
    pytorch.write("out", ema=average, layout="pretrained", base="base")
    model = load("out")
    assert model.dtype == loaded
    assert all(torch.equal(model.state_dict()[k], t.to(loaded)) for k, t in average.items())


def test_nested_configurations_follow_the_weights():
    pytorch.write("base/model.safetensors", weights=BASE, dtype="bfloat16")
    inner = {"torch_dtype": "bfloat16", "audio_config": {"dtype": "bfloat16"}}
    Path("base/config.json").write_text(json.dumps({"dtype": "bfloat16", "text_config": inner}))
    pytorch.write("out", ema=BASE, layout="pretrained", base="base")
    assert Path("out/config.json").read_text().count("float32") == 3


def test_only_other_models_weights_are_copied_from_the_base():
    for name in ("model", "original/model", "2_Dense/model", "codec/model", "fp16/model"):
        pytorch.write(f"base/{name}.safetensors", weights=BASE)
    pytorch.write("base/consolidated.00.pth", weights=BASE)
    for folder, kind in (("", "main"), ("codec", "codec"), ("fp16", "main")):
        Path("base", folder, "config.json").write_text(json.dumps({"model_type": kind}))
    Path("base/modules.json").write_text(json.dumps([{"path": ""}, {"path": "2_Dense"}]))
    with pytest.warns(EmaWarning, match="fp16"):
        pytorch.write("out", ema=BASE, layout="pretrained", base="base")
    published = {
        str(p.parent) for p in Path("out").rglob("*") if p.suffix != ".json" and p.is_file()
    }
    assert published == {"out", "out/2_Dense", "out/codec"}
    assert not list(Path("out").rglob("*.pth"))


def test_older_weights_in_the_destination_are_named():
    llama().save_pretrained("base")
    llama().save_pretrained("out", variant="fp16")
    options = {"ema": llama().state_dict(), "layout": "pretrained", "base": "base"}
    Path("out/config.json").unlink(), Path("out/generation_config.json").unlink()
    with pytest.raises(CheckpointError, match="overwrite=True"):
        pytorch.write("out", **options)
    with pytest.warns(EmaWarning, match="model.fp16.safetensors"):
        pytorch.write("out", **options, overwrite=True)


def test_adapters_of_different_scales_are_not_merged():
    for alpha in (1, 4):
        jax_ema.write(f"{alpha}.safetensors", FACTORS, adapter_config={"lora_alpha": alpha})
    weak, strong = (jax_ema.read(f"{alpha}.safetensors").weights() for alpha in (1, 4))
    with pytest.raises(CheckpointError, match=r"(?s)different scales.*merge_adapter"):
        jax_ema.merge([weak, strong])
    folded = [
        pytorch.merge_adapter(BASE, one) for one in (jax_ema.merge([strong, FACTORS]), strong)
    ]
    assert folded[0]["fc.weight"].tolist() == folded[1]["fc.weight"].tolist()
