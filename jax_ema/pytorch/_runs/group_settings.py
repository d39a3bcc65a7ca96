"""The settings of an optimizer's group that we understand. Any other is refused."""

from collections.abc import Iterator

from jax_ema._files.optimizers.optimizer_states import Group

_COMPARED_WITH_TX = {
    *("lr", "betas", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "momentum"),
    *("dampening", "nesterov", "alpha", "centered", "lr_decay", "maximize"),
    *("use_muon", "ns_steps", "ns_coefficients", "adjust_lr_fn"),
}
_WITHOUT_EFFECT = {
    # How the update is computed, and how the state began.
    *("foreach", "fused", "capturable", "differentiable", "initial_accumulator_value"),
    # What schedulers and scripts keep here. The rate in `lr` has these in it already.
    *("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr", "lr_scale"),
    *("max_lr_snapshot", "lr_mult", "lr_multiplier", "wd_mult", "wd_multiplier", "WD_exclude"),
    *("lr_ratio", "weight_decay_multiplier", "base_lr", "default_config"),
    # Labels.
    *("name", "names", "group_name", "param_group_name", "step", "layer_id", "is_last_layer"),
}
_ON_IN_OPTAX = ("correct_bias", "bias_correction")
_UNMARKED = (
    "The file's optimizer keeps Adam's moments, but it is not torch.optim's. It is taken for Adam, "
    "though timm's RAdam, for one, saves the very same keys."
)


def list_warnings(group: Group) -> Iterator[str]:
    """What no file could settle."""
    if group.kind == "Adam" and group.settings.keys().isdisjoint({"amsgrad", *_ON_IN_OPTAX}):
        yield _UNMARKED


def list_unknown(group: Group) -> list[str]:
    """The settings that are on, and that no Optax counterpart takes over."""
    return [key for key, value in group.settings.items() if _is_unknown(key, value)]


def _is_unknown(key: str, value: object) -> bool:
    if key in _ON_IN_OPTAX:
        return not value
    return bool(value) and key not in _COMPARED_WITH_TX and key not in _WITHOUT_EFFECT
