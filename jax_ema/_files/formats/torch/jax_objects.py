"""The pickled objects of JAX, Optax and Flax, in the form in which Orbax would store them."""

from typing import Any

from jax_ema._base.state_fields import IS_AVERAGER, StateFields
from jax_ema._files.formats.torch.unpickling import Instance

PACKAGES = ("jax", "flax", "optax", "haiku", "jax_ema")
# The stock pickler stores a named tuple without the names of its fields.
FIELDS = {
    "ScaleByAdamState": ("count", "mu", "nu"),
    "TraceState": ("trace",),
    "EmaState": ("count", "ema"),
    "ScheduleFreeState": ("b1", "weight_sum", "step_count", "max_lr", "base_optimizer_state", "z"),
    "MultiStepsState": ("mini_step", "gradient_step", "inner_opt_state", "acc_grads", "skip_state"),
    "LookaheadState": ("fast_state", "steps_since_sync"),
    "MechanicState": ("base_optimizer_state", "count", "r", "m", "v", "s", "x0"),
    "GaLoreState": ("count", "base_optimizer_state", "projector"),
    "SAMState": ("steps_since_sync", "opt_state", "adv_state", "cache"),
    "PartitionState": ("inner_states",),
    "MaskedState": ("inner_state",),
    "SnapshotState": ("measurement",),
    "MonitorState": ("measurements", "measure_states"),
    "WeightEmaState": StateFields._fields,
}


def name_arguments(node: Instance) -> Any:
    """What an object of one of those packages holds, if it was made from arguments."""
    if node.name == "_unpickle":  # A state of ours whose class is made at run time.
        _, values, *is_averager = node.args
        fields = dict(zip(StateFields._fields, values, strict=False))
        return fields | ({IS_AVERAGER: None} if any(is_averager) else {})
    if node.name in FIELDS:
        return dict(zip(FIELDS[node.name], node.args, strict=False))
    if node.name.endswith("State"):
        return {"inner_state": node.args}
    return node.args[0]  # An array, or a frozen dict.


def unwrap(class_name: str, attributes: dict[Any, Any]) -> Any:
    """What a random key, or an NNX Variable or `State`, holds. None for any other object."""
    if "_raw_value" in attributes and "_var_metadata" in attributes:
        return {"value": attributes["_raw_value"]}
    if class_name == "flax.nnx.statelib.State":
        return attributes.get("_mapping")
    return attributes.get("_base_array") if class_name.startswith("jax.") else None


def is_nnx_object(attributes: dict[Any, Any]) -> bool:
    """Whether they are those of a module or an optimizer, which has its settings among them."""
    return "_pytree__state" in attributes
