"""`strip_prefixes`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_ema import CheckpointError, pytorch

REAL = ["module.proj.weight", "proj.weight", "gate.module.bias", "attn_module.weight", "module"]
ANYWHERE = [
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "_fpw_module",
    "_forward_module",
]


def stripped(names, **options):
    return list(pytorch.strip_prefixes(dict.fromkeys(names), **options))


@given(
    outer=st.lists(st.sampled_from([*ANYWHERE, "module", "_module"]), max_size=4),
    inner=st.lists(st.sampled_from(ANYWHERE), max_size=2),
    like=st.sampled_from([None, REAL]),
)
def test_any_stack_of_wrappers_goes_and_real_children_stay(outer, inner, like):
    parts = [name.split(".") for name in REAL]
    wrapped = [".".join([*outer, *p[:-1], *inner, p[-1]]) for p in parts]
    assert stripped(wrapped, like=like) == REAL


@pytest.mark.parametrize(
    ("names", "like", "expected"),
    [
        (["module.a", "module.b"], None, ["a", "b"]),
        (["module.module.a"], ["module.a"], ["module.a"]),
        (["net.module.a", "b"], ["net.a", "b"], ["net.a", "b"]),
        (["net._module.a", "b"], None, ["net.a", "b"]),
        (["net._module.a", "net.b"], None, ["net._module.a", "net.b"]),
        (["n_averaged", "module.a"], None, ["n_averaged", "a"]),
    ],
)
def test_doubtful_segments(names, like, expected):
    assert stripped(names, like=like) == expected


def test_peft_and_parametrised_weights_keep_their_names():
    names = ["base_model.model.q.base_layer.weight", "base_model.model.q.lora_A.default.weight"]
    names += ["head.original_module.weight", "fc.parametrizations.weight.original", "fc.weight_g"]
    assert stripped(names) == names


def test_two_names_that_would_collapse_raise():
    with pytest.raises(CheckpointError, match=r"_orig_mod\.a and a -> a"):
        stripped(["_orig_mod.a", "a"])
