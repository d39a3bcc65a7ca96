"""Finds each weight's name in a base model, which another program may have spelled."""

import re
from collections.abc import Collection, Iterator

from jax_ema._base.errors import CheckpointError

# diffusers renames these as it loads its older checkpoints.
_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_KOHYA_PREFIXES = {
    "unet": ("lora_unet",),
    "text_encoder": ("lora_te", "lora_te1"),
    "text_encoder_2": ("lora_te2",),
}
_KOHYA = re.compile(r"(lora_(unet|te\d?|transformer)|lycoris)_")
_KOHYA_SDXL = re.compile(r"lora_unet_(input|middle|output)_block")
_MOST_FIRST_SEGMENTS = 16


def find_homes(names: Collection[str], base: Collection[str]) -> dict[str, str]:
    """Each name's spelling in the base. Either side may have a first segment more.

    A model with a head calls its body `bert` or `transformer`, and a pipeline its model `unet`.
    """
    spellings = {other: name for name in base for other in _list_other_spellings(name)}
    spellings |= {name: name for name in base}
    unshifted = _match(names, spellings, "", "")
    options = [unshifted]
    options += [_match(names, spellings, first, "") for first in _list_first_segments(names)]
    options += [_match(names, spellings, "", first) for first in _list_first_segments(base)]
    best = max(options, key=lambda option: len(set(option.values())))
    if best is not unshifted:
        _require_no_rival(best, options)
    return best if len(set(best.values())) == len(best) else unshifted


def _list_other_spellings(name: str) -> Iterator[str]:
    layer, _, leaf = name.rpartition(".")
    first, _, inner = layer.partition(".")
    fused = [f"{prefix}_{inner}" for prefix in _KOHYA_PREFIXES.get(first, (first,))]
    for spelling in (*fused, "lora_unet_" + layer.removeprefix("model.diffusion_model.")):
        yield f"{spelling.replace('.', '_')}.{leaf}"
    block, _, last = layer.rpartition(".")
    yield f"{block}.{_OLD_ATTENTION.get(last, last)}.{leaf}"


def _list_first_segments(names: Collection[str]) -> list[str]:
    return sorted({name.partition(".")[0] + "." for name in names})[:_MOST_FIRST_SEGMENTS]


def _match(
    names: Collection[str], spellings: dict[str, str], drop: str, add: str
) -> dict[str, str]:
    homes = {k: spellings.get(add + k.removeprefix(drop)) or spellings.get(k) for k in names}
    return {name: home for name, home in homes.items() if home}


def _require_no_rival(best: dict[str, str], options: list[dict[str, str]]) -> None:
    if any(len(option) == len(best) and option != best for option in options):
        raise CheckpointError(
            "These weights fit several parts of the base. Put the part's name before each of "
            "theirs, or pass that part as the base."
        )


def is_kohyas(name: str) -> bool:
    """kohya writes underscores for a name's dots, so only the base can give them back."""
    return bool(_KOHYA.match(name))


def explain_strays(strays: Collection[str], may_be_renamed: bool) -> str:
    """The likely cause of names that the base lacks, and the remedy."""
    if any(map(_KOHYA_SDXL.match, strays)):
        return (
            "kohya names SDXL's layers as the original checkpoint does (input_blocks), and "
            "diffusers otherwise (down_blocks). Let diffusers fold it in: load_lora_weights, "
            "fuse_lora, unload_lora_weights and save_pretrained."
        )
    remedy = "Pass the model that the run started from, saved with any new head or added tokens."
    if may_be_renamed:
        remedy += (
            "\nIf it is that model, its names on disk may not be those in memory: transformers 5 "
            "renames some as it loads them. Then load it, call save_pretrained(folder, "
            "save_original_format=False), and pass that folder."
        )
    return remedy
