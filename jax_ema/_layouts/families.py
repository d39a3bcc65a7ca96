"""The table of families. The first that recognises a file reads it, so the specific come first."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax_ema._errors import CheckpointError
from jax_ema._layouts import (
    builders,
    finders,
    jax_trees,
    matching,
    optimizers,
    parameters,
    search,
    unnamed,
)
from jax_ema._layouts.copies import Copies, Found, place
from jax_ema._layouts.finders import fixed, marked, with_settings
from jax_ema._layouts.tree import Tree, join
from jax_ema._weights.weights import Weights


@dataclasses.dataclass(frozen=True)
class Family:
    """`preset` names the rule in `jax_ema.presets`; `build` makes the family an export layout.

    For a layout that loses the average's names, `lists` chooses them from the two copies.
    """

    find: finders.Finder
    preset: str | None = None
    build: Callable[[builders.Export], Any] | None = None
    lists: Callable[[Weights, Weights | None], list[str]] | None = None


_lightning = fixed(
    "state_dict",
    "current_model_state",
    marks=("averaging_state",),
    count="averaging_state.n_averaged",
)
_timm = with_settings(
    fixed("state_dict_ema", "state_dict"), "args", "model_ema_decay", "model_ema_warmup"
)


def _generic(tree: Tree) -> Found:
    found = search.by_word(tree) or search.by_weak_word(tree) or unnamed.by_values(tree)
    with contextlib.suppress(CheckpointError):
        if not found and not tree.is_jax and optimizers.locations(tree):
            return search.in_slots(tree, unnamed.usual_weights(tree))
    return found


FAMILIES = {
    # These keep the average under the ordinary model key.
    "lightning": Family(_lightning, "averaged_model", builders.lightning),
    "mmengine": Family(finders.mmengine, "mmengine"),
    "composer": Family(finders.composer),
    "nemo": Family(finders.nemo),
    "diffusers-folder": Family(finders.diffusers_folder, "diffusers"),
    # These hold the state dict of an EMA class, at any location.
    "dalle2-decoder": Family(finders.dalle2_decoder, "ema_pytorch"),
    "dalle2-prior": Family(marked(finders.ema_pytorch, "ema.initted", "ema_model"), "ema_pytorch"),
    "ema-pytorch": Family(finders.ema_pytorch, "ema_pytorch", builders.ema_pytorch),
    "torchvision": Family(finders.torchvision, "averaged_model"),
    "averaged-model": Family(finders.averaged_model, "averaged_model", builders.averaged_model),
    "diffusers": Family(finders.diffusers, "diffusers", builders.diffusers, parameters.in_order),
    "torch-ema": Family(finders.torch_ema, "torch_ema", builders.torch_ema, parameters.in_order),
    "lit-ema": Family(finders.lit_ema, "lit_ema", builders.lit_ema, builders.lit_ema_names),
    # These are known by their keys or their file's name.
    "ultralytics": Family(finders.ultralytics, "ultralytics"),
    "timm": Family(_timm, "timm", builders.timm),
    "basicsr": Family(fixed("params_ema", "params")),
    "fairseq": Family(finders.fairseq),
    "stylegan3": Family(fixed("G_ema", "G", marks=("training_set_kwargs",)), "stylegan3"),
    "edm2-state": Family(finders.edm2_state),
    "edm2": Family(finders.edm2_snapshot),
    "edm": Family(fixed("ema", marks=("loss_fn", "dataset_kwargs")), "edm"),
    "guided-diffusion": Family(finders.guided_diffusion),
    "accelerate": Family(finders.accelerate),
    "dit": Family(finders.dit, build=builders.dit),
    "generic": Family(_generic),
    "plain": Family(unnamed.only_weights, build=builders.plain),
}
JAX_FAMILIES = {
    "training state": Family(jax_trees.own_averages),
    "openpi": Family(jax_trees.openpi),
    "generic": Family(_generic),
    "weights": Family(unnamed.only_weights),
}
_GENERAL = ("dit", "generic", "plain", "weights")


def recognise(tree: Tree, layout: str | Mapping[str, str] | None) -> tuple[str, Found]:
    """The file's family, and its copies by name."""
    if isinstance(layout, Mapping):
        return "custom", {"": _named_by_caller(tree, layout)}
    families = JAX_FAMILIES if tree.is_jax else FAMILIES
    if layout is not None and layout not in families:
        raise ValueError(f"layout must be one of {list(families)} or a dict, not {layout!r}.")
    for name in families if layout is None else [layout]:
        found = families[name].find(tree)
        if not found and name not in _GENERAL:  # A family knows its file, and not a folder of them.
            inside = {key: families[name].find(member) for key, member in tree.members.items()}
            found = {
                join(key, k): copies for key, own in inside.items() for k, copies in own.items()
            }
        if found:
            return name, found
    raise search.undecided(tree, f"it does not have the {layout!r} layout")


def _named_by_caller(tree: Tree, locations: Mapping[str, str]) -> Copies:
    if not locations or not set(locations) <= {"ema", "online"}:
        raise ValueError(f'A layout of your own has the keys "ema" and "online", not {locations}.')
    at = {role: tree.resolve(location) for role, location in locations.items()}
    trained = place(tree, at["online"]) if "online" in at else None
    if "ema" not in at:
        return Copies(online=trained)
    copies = search.average_at(tree, at["ema"]).but(online=trained)
    if trained and copies.ema and copies.naming == "model":
        copies = matching.with_model(search.levels(tree, at["ema"]), trained) or copies
    return search.keep_real_parameters(copies).but(reason="The caller said so.")
