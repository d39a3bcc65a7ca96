"""The table of layouts. All of them are asked; where two claim the same tensors, the first wins."""

from collections.abc import Sequence

from jax_ema._files.index.index import Index
from jax_ema._files.layouts import (
    builders,
    jax_finders,
    mmcv,
    own_states,
    parameter_lists,
    schedule_free,
    torch_finders,
)
from jax_ema._files.layouts.claims import Claim
from jax_ema._files.layouts.layout import Layout
from jax_ema._files.layouts.torch_finders import fixed, marked, with_settings

CUSTOM = "custom"  # The name of a layout that the caller gave as two locations.


def _is_dit(index: Index, claims: Sequence[Claim]) -> bool:
    if len(claims) != 1 or claims[0].copies.naming == "dot-free" or "ema" not in index.groups:
        return False
    return "model" in index.groups or len(index.groups[""]) == 1


LAYOUTS = {
    # These keep the average under the ordinary model key.
    "lightning": Layout(
        fixed(
            "state_dict",
            "current_model_state",
            marks=("averaging_state",),
            count="averaging_state.n_averaged",
        ),
        is_unset_at_zero=True,
        overwrites_trained=True,
        preset="averaged_model",
        counts="updates",
        build=builders.lightning,
        needs_count=True,
    ),
    "mmengine": Layout(
        torch_finders.mmengine, is_unset_at_zero=True, preset="mmengine", counts="steps"
    ),
    "mmcv": Layout(mmcv.find),
    "composer": Layout(torch_finders.composer),
    "nemo": Layout(torch_finders.nemo, overwrites_trained=True),
    "diffusers-folder": Layout(torch_finders.diffusers_folder, preset="diffusers"),
    "openpi": Layout(jax_finders.openpi, ("jax",)),
    # These hold the state of an EMA class, at any location.
    "training state": Layout(own_states.own_averages, ("jax",), is_ours=True),
    "dalle2-decoder": Layout(torch_finders.dalle2_decoder, preset="ema_pytorch"),
    "dalle2-prior": Layout(
        marked(torch_finders.ema_pytorch, "ema.initted", "ema_model"), preset="ema_pytorch"
    ),
    "ema-pytorch": Layout(
        torch_finders.ema_pytorch,
        preset="ema_pytorch",
        counts="steps",
        build=builders.ema_pytorch,
        needs_count=True,
    ),
    "pytorch-posthoc-ema": Layout(torch_finders.posthoc_ema),
    "torchvision": Layout(
        torch_finders.torchvision, is_unset_at_zero=True, preset="averaged_model", counts="strides"
    ),
    "averaged-model": Layout(
        torch_finders.averaged_model,
        is_unset_at_zero=True,
        may_be_plain_mean=True,
        preset="averaged_model",
        counts="updates",
        build=builders.averaged_model,
        needs_count=True,
    ),
    "lightning-swa": Layout(
        torch_finders.lightning_swa, is_unset_at_zero=True, may_be_plain_mean=True
    ),
    "diffusers": Layout(
        torch_finders.diffusers,
        preset="diffusers",
        counts="steps",
        build=builders.diffusers,
        needs_count=True,
        lists=parameter_lists.in_order,
    ),
    "torch-ema": Layout(
        torch_finders.torch_ema,
        preset="torch_ema",
        counts="steps",
        build=builders.torch_ema,
        lists=parameter_lists.in_order,
    ),
    "lit-ema": Layout(
        torch_finders.lit_ema,
        preset="lit_ema",
        counts="steps",
        build=builders.lit_ema,
        lists=builders.lit_ema_names,
    ),
    # These are known by their keys or their file's name.
    "ultralytics": Layout(torch_finders.ultralytics, preset="ultralytics", counts="steps"),
    "timm": Layout(
        with_settings(
            fixed("state_dict_ema", "state_dict"), "args", "model_ema_decay", "model_ema_warmup"
        ),
        preset="timm",
        build=builders.timm,
    ),
    "basicsr": Layout(fixed("params_ema", "params")),
    "fairseq": Layout(torch_finders.fairseq),
    "stylegan3": Layout(fixed("G_ema", "G", marks=("training_set_kwargs",)), preset="stylegan3"),
    "edm2-state": Layout(torch_finders.edm2_state),
    "edm2": Layout(torch_finders.edm2_snapshot),
    "edm": Layout(fixed("ema", marks=("loss_fn", "dataset_kwargs")), preset="edm"),
    "guided-diffusion": Layout(torch_finders.guided_diffusion),
    "accelerate": Layout(torch_finders.accelerate),
    # These keep the average in the optimizer.
    "keras": Layout(jax_finders.keras, ("jax",), overwrites_trained=True, counts="steps"),
    "schedule-free": Layout(schedule_free.find, ("pytorch", "jax"), counts="steps"),
    # These are general: they name what words and values have found.
    "dit": Layout(fixed("ema", "model"), describes=_is_dit, build=builders.dit, sole_key="model"),
    "generic": Layout(trees=("pytorch", "jax"), describes=lambda index, claims: bool(claims)),
    "plain": Layout(
        torch_finders.whole_file,
        describes=lambda index, claims: not claims,
        build=builders.plain,
        sole_key="",
        holds="one",
    ),
    "weights": Layout(
        torch_finders.whole_file,
        ("jax",),
        describes=lambda index, claims: not claims,
        sole_key="",
    ),
    # These are only written.
    "pretrained": Layout(trees=(), holds="components", is_folder=True),
    "peft": Layout(trees=(), holds="one", is_folder=True),
}
WRITABLE = tuple(name for name, layout in LAYOUTS.items() if layout.build or layout.is_folder)
DEFAULT = "plain"  # What `write` uses unless it is told otherwise.
ORBAX = "weights"  # What an Orbax folder from `write` has.


def get(name: str | None) -> Layout:
    """The entry with this name, or one that says nothing."""
    return LAYOUTS.get(name or "", Layout())


def list_readable(index: Index) -> dict[str, Layout]:
    """The layouts that a checkpoint of this framework can have."""
    tree = "jax" if index.is_jax else "pytorch"
    return {name: layout for name, layout in LAYOUTS.items() if tree in layout.trees}


def name_general_layout(index: Index, claims: Sequence[Claim]) -> str:
    """The name for a checkpoint whose averages, if any, are no particular project's."""
    readable = list_readable(index).items()
    return next(
        name for name, entry in readable if entry.describes and entry.describes(index, claims)
    )
