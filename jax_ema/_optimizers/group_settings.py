"""The settings of an optimizer's group that we understand. Any other is named to the user."""

from collections.abc import Iterator

from jax_ema._optimizers.optimizer_states import Group

_COMPARED_WITH_TX = {
    *("lr", "betas", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "momentum"),
    *("dampening", "nesterov", "alpha", "centered", "lr_decay"),
    *("use_muon", "ns_steps", "ns_coefficients", "adjust_lr_fn"),
}
_WITHOUT_EFFECT = {
    # How the update is computed, and how the state began.
    *("foreach", "fused", "capturable", "differentiable", "initial_accumulator_value"),
    # What schedulers and scripts keep here. The rate in `lr` has these in it already.
    *("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr", "lr_scale"),
    *("max_lr_snapshot", "name", "group_name", "step"),
}
_ON_IN_OPTAX = ("correct_bias", "bias_correction")
_UNMARKED = (
    "The file's optimizer keeps Adam's moments, but it is not torch.optim's. It is taken for Adam, "
    "though timm's RAdam, for one, saves the very same keys."
)
_MAXIMIZE = (
    "maximize=True, so PyTorch climbed its gradients, and Optax descends. Negate the loss, or "
    "start the chain with optax.scale(-1)."
)


def list_untranslated(group: Group) -> Iterator[str]:
    """A sentence for each setting that no Optax counterpart takes over."""
    if group.kind == "Adam" and group.settings.keys().isdisjoint({"amsgrad", *_ON_IN_OPTAX}):
        yield _UNMARKED
    for key, value in group.settings.items():
        if key == "maximize" and value:
            yield f"The file's optimizer has {_MAXIMIZE}"
        elif _is_unknown(key, value):
            yield (
                f"The file's {group.kind} has {key}={value!r}, which is not known here. If it "
                "changes the update, tx must do the same."
            )


def _is_unknown(key: str, value: object) -> bool:
    if key in _ON_IN_OPTAX:
        return not value
    return bool(value) and key not in _COMPARED_WITH_TX and key not in _WITHOUT_EFFECT
