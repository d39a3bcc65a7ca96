"""Small models of diffusers, transformers and PEFT."""

import diffusers
import peft
import torch
import transformers
from torch import nn

TOKENS = torch.tensor([[1, 5, 2, 7]])


def unet():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return diffusers.UNet2DModel(
        8, block_out_channels=[4], norm_num_groups=2, attention_head_dim=4, **blocks
    )


def gpt2(**settings):
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 8}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=11, **sizes, **settings)
    ).eval()


def llama(**settings):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=11, num_hidden_layers=2, **sizes, **settings)
    return transformers.LlamaForCausalLM(config).eval()


def output(model):
    with torch.no_grad():
        if isinstance(model, diffusers.UNet2DModel):
            return model.eval()(torch.linspace(0, 1, 192).reshape(1, 3, 8, 8), 3).sample
        return model.eval()(TOKENS).logits


def assert_same_output(found, expected):
    torch.testing.assert_close(output(found), output(expected), rtol=1e-4, atol=1e-4)


def adapt(model, **options):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=5, **options))
    for parameter in filter(lambda p: p.requires_grad, adapted.parameters()):
        nn.init.normal_(parameter, 0, 0.3)
    return adapted
