"""Whether something changes the updates after the link, judged by the optimizer state's form.

A live state has its classes. One from a checkpoint is lists and dicts, with None for an empty
state. Both come here, so this imports neither JAX nor Optax.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax_ema._base.state_fields import AVERAGES, IS_AVERAGER

MISPLACED = (
    "jax_ema.ema is not the last thing that changes the updates, so it averaged weights that the "
    "model never had. Make it the last link of the outermost chain."
)
# NNX keeps no class of a state, so there only the key can say where an optimizer's begins.
OPTIMIZER_KEYS = ("opt_state", "opt_states")
# Where a wrapper keeps the state of a transformation whose updates it passes on, as `masked`,
# `partition`, `MultiSteps`, `apply_if_finite` and `inject_hyperparams` do.
_PASSING_FIELDS = frozenset({"inner_state", "inner_states", "inner_opt_state"})
# The same, where it changes the updates or resets the state: `mechanize`, `schedule_free` and
# `galore`; `lookahead`; and the adversary of `sam`.
_CHANGING_FIELDS = frozenset({"base_optimizer_state", "fast_state", "adv_state"})
_WRAPPER_FIELDS = _PASSING_FIELDS | _CHANGING_FIELDS
_WATCHING_FIELDS = frozenset({"measurement", "measurements"})  # `snapshot` and `monitor`.
_MOMENT_FIELDS = frozenset(
    {"mu", "nu", "trace", "m", "v", "sum_of_squares", "e_g", "step_sizes", "diff_params_memory"}
)
# A stored state of Optax's has one of these fields, or else exactly one of these sets of them.
_TELLING_FIELDS = _WRAPPER_FIELDS | _WATCHING_FIELDS | {AVERAGES, "count", "is_initial_step"}
_COUNTLESS_STATES = [
    frozenset(fields.split())
    for fields in (
        *("", "trace", "nu", "mu nu", "sum_of_squares", "e_g e_x", "m v n g t", "found_nan"),
        *("rng_key", "step_sizes prev_updates", "learning_rate value grad info"),
    )
]


def has_state_class(node: Any) -> bool:
    """Whether a live node is a state of Optax's or ours. `lookahead` has a class for weights."""
    library, name = type(node).__module__.partition(".")[0], type(node).__name__
    is_other = name in ("LookaheadParams", "MaskedNode")
    return isinstance(node, tuple) and library in ("optax", "jax_ema") and not is_other


def find_culprit(nodes: Sequence[Any], keys: Sequence[str]) -> int | None:
    """The depth of the chain or wrapper that acts after a link, or None if the link is last.

    Args:
        nodes: The way from a tree's root down to the link's state, with both ends.
        keys: The key that leads from each of those to the next.
    """
    if is_averager(nodes[-1]):
        return None
    form = _Form(has_classes=isinstance(nodes[-1], tuple))
    for depth, (node, key) in enumerate(zip(nodes, keys, strict=False)):
        if key in _CHANGING_FIELDS or form.is_followed(node, key):
            return depth
        if key == "opt_state" and _starts_nnx_chain(nodes[depth + 1], keys[depth + 1 :]):
            return depth + 1
    return None


def _starts_nnx_chain(chain: Any, keys: Sequence[str]) -> bool:
    """`nnx.state` drops empty states, so the optimizer may not show. It cannot come before 0."""
    return isinstance(chain, Mapping) and set(keys) == {"0"}


def is_averager(node: Any) -> bool:
    """The reader of pickles keeps the class's word as an entry."""
    return IS_AVERAGER in node if isinstance(node, Mapping) else getattr(node, IS_AVERAGER, False)


def _list_fields(node: Any) -> Mapping[str, Any]:
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        fields: Mapping[str, Any] = node._asdict()
        return fields
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return node if isinstance(node, Mapping) else {}


def _is_link(node: Any) -> bool:
    return AVERAGES in _list_fields(node)


def _list_wrapped(node: Any) -> list[Any]:
    wrapped = []
    for field, inner in _list_fields(node).items():
        if field in _WRAPPER_FIELDS:
            is_several = field == "inner_states" and isinstance(inner, Mapping)
            wrapped += list(inner.values()) if is_several else [inner]
    return wrapped


@dataclasses.dataclass(frozen=True)
class _Form:
    has_classes: bool

    def is_followed(self, node: Any, key: str) -> bool:
        """Whether the node is a chain, in which this member's updates are changed further."""
        members = self._list_members(node)
        if key not in members or not all(map(self._may_be_state, members.values())):
            return False  # Such as a scan's carry, which has the weights too.
        states, position = list(members.values()), list(members).index(key)
        before, (own, *after) = states[:position], states[position:]
        is_wrapper = not _WRAPPER_FIELDS.isdisjoint(_list_fields(own))
        if not (_is_link(own) or is_wrapper or self._list_members(own)):
            return False  # The caller's own training state.
        changing = [member for member in after if not self._passes_updates(member)]
        return bool(changing) and not self._are_apart(before, own, changing)

    def _are_apart(self, before: list[Any], own: Any, after: list[Any]) -> bool:
        """Whether a tuple only holds a whole optimizer beside others, or the caller's states.

        Nobody chains two whole optimizers, so those are a pair, as a GAN has.
        """
        others = [member for member in after if not self._is_optimizer(member)]
        if others:
            others += [member for member in before if not self._is_optimizer(member)]
        return self._is_optimizer(own) and all(map(self._is_callers, others))

    def _list_members(self, node: Any) -> dict[str, Any]:
        """The states in a chain, by their keys. Any other node has none."""
        if type(node) is collections.OrderedDict:  # `named_chain`.
            return {str(key): member for key, member in node.items()}
        if type(node) is tuple or (type(node) is list and not self.has_classes):
            return {str(position): member for position, member in enumerate(node)}
        is_stored_dict = isinstance(node, Mapping) and not self.has_classes
        if is_stored_dict and all(str(key).isdecimal() for key in node):
            return {
                str(key): node[key] for key in sorted(node, key=lambda k: (len(str(k)), str(k)))
            }
        return {}

    def _may_be_state(self, node: Any) -> bool:
        """Whether it can be the state of a gradient transformation."""
        if members := self._list_members(node):
            return all(map(self._may_be_state, members.values()))
        if is_averager(node):
            return False
        if isinstance(node, tuple):
            return not node or has_state_class(node) or type(node).__name__.endswith("State")
        if fields := _list_fields(node):
            return not _TELLING_FIELDS.isdisjoint(fields) or frozenset(fields) in _COUNTLESS_STATES
        return not self.has_classes and (node is None or isinstance(node, list | Mapping))

    def _is_callers(self, node: Any) -> bool:
        """Whether a live node is the caller's own, as an environment's state is.

        A named tuple with no more than an optimizer's usual fields is a transformation's.
        """
        if not self.has_classes or has_state_class(node):
            return False
        if members := self._list_members(node):
            return all(map(self._is_callers, members.values()))
        fields = _list_fields(node).keys()
        is_usual = fields <= {"count", *_MOMENT_FIELDS} or not _WRAPPER_FIELDS.isdisjoint(fields)
        return not (isinstance(node, tuple) and is_usual)

    def _passes_updates(self, node: Any) -> bool:
        fields = _list_fields(node)
        if _is_link(node) or not _WATCHING_FIELDS.isdisjoint(fields):
            return True
        is_passing = fields.keys() <= {"inner_state", "inner_states"} or "hyperparams" in fields
        inner = _list_wrapped(node) if is_passing else []
        inner += self._list_members(node).values()
        return bool(inner) and all(map(self._passes_updates, inner))

    def _is_optimizer(self, node: Any) -> bool:
        """Whether it holds a whole optimizer: a chain with moments, or the two states of `sgd`."""
        members = list(self._list_members(node).values())
        if any(map(self._is_optimizer, members + _list_wrapped(node))):
            return True
        others = [member for member in members if not _is_link(member)]
        fields = {field for member in others for field in _list_fields(member)}
        is_sgd = len(members) == len(others) == 2 and fields <= {"count"}
        return is_sgd or (len(others) > 1 and not _MOMENT_FIELDS.isdisjoint(fields))
