"""The tie between a language model's embedding and its output head, which an adapter may cut.

`save_pretrained` stores a tied head under no name, and `from_pretrained` ties it again unless the
configuration says not to.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jax_ema._base.errors import CheckpointError
from jax_ema._base.weights import overlays, ties
from jax_ema._base.weights.adapters import PEFT_PREFIX
from jax_ema._base.weights.tensors import Tensor
from jax_ema._base.weights.weights import Weights

_HEAD = "lm_head.weight"
# In transformers, a decoder whose embedding has one of these names calls its head `lm_head`.
_BESIDE_LM_HEAD = re.compile(
    r"(model\.embed_tokens|(transformer\.)?(wte|word_embeddings|tokens_embed)"
    r"|backbone\.embeddings)\.weight"
)
_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|wte|word_embeddings?|tokens?_embed|tok_embeddings|embed_in|shared"
    r"|backbone\.embeddings)\.weight"
)
_ANY_HEAD = re.compile(r"((.*\.)?(lm_head|embed_out|output_projection|decoder)|proj_out)\.weight")
_DECODER = re.compile(r"\w+(ForCausalLM|LMHeadModel)")
_HEADLESS = re.compile(r"\w+((?<!Head)(?<!Heads)Model|Classification|Answering|WithProjection)")


def overlay(base: Weights, weights: Weights, config: Mapping[str, Any]) -> tuple[Weights, bool]:
    """The weights over the base, and whether that has untied the head."""
    embedding = _find_tied_embedding(base.tensors, config)
    if embedding is None:
        merged = overlays.overlay(base, weights)
        return merged, _has_cut_a_tie(base.tensors, merged.tensors)
    head = _name_head(embedding, base.tensors, weights.tensors)
    with_head = {head: base.tensors[embedding], **base.tensors}
    if not with_head[head].equals(with_head[embedding]):
        return overlays.overlay(base, weights), False

    merged = overlays.overlay(dataclasses.replace(base, tensors=with_head), weights)
    is_untied = not merged.tensors[embedding].equals(merged.tensors[head])
    if is_untied and not _can_untie(embedding, config):
        raise CheckpointError(
            f"The base ties {embedding} to its output head, and the run trained them apart. That "
            f"can be stored only for decoders with an lm_head, and {_list_classes(config)} is not "
            "known to be one. Publish the adapter by itself, with the peft layout."
        )
    names = [*base, head] if is_untied else list(base)
    return dataclasses.replace(merged, tensors={k: merged.tensors[k] for k in names}), is_untied


def _list_classes(config: Mapping[str, Any]) -> list[str]:
    classes = config.get("architectures")
    return [str(name) for name in classes] if isinstance(classes, list) else []


def _find_tied_embedding(base: Mapping[str, Tensor], config: Mapping[str, Any]) -> str | None:
    """transformers 4 leaves `tie_word_embeddings` out of the file where it is true."""
    if "model_type" not in config or config.get("tie_word_embeddings") is False:
        return None
    is_headless = any(map(_HEADLESS.fullmatch, _list_classes(config)))
    if is_headless and not config.get("is_encoder_decoder"):
        return None
    found = sorted(filter(_EMBEDDING.fullmatch, base), key=lambda name: -base[name].size)
    return next(iter(found), None)


def _name_head(embedding: str, base: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> str:
    if _BESIDE_LM_HEAD.fullmatch(embedding):
        return _HEAD
    shaped = (k for k, t in {**weights, **base}.items() if t.shape == base[embedding].shape)
    return next(filter(_ANY_HEAD.fullmatch, shaped), _HEAD).removeprefix(PEFT_PREFIX)


def _can_untie(embedding: str, config: Mapping[str, Any]) -> bool:
    is_decoder = any(map(_DECODER.fullmatch, _list_classes(config)))
    is_plain = not config.get("is_encoder_decoder") and "text_config" not in config
    return is_decoder and is_plain and bool(_BESIDE_LM_HEAD.fullmatch(embedding))


def _has_cut_a_tie(base: Mapping[str, Tensor], merged: Mapping[str, Tensor]) -> bool:
    groups = ties.by_storage(base)
    return not all(merged[first].equals(merged[twin]) for first, *twins in groups for twin in twins)
