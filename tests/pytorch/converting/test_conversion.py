"""Names, errors and placement in `to_flax` and `from_flax`. Forward outputs are in with_torch."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import Net, mesh_of

import jax_ema
from jax_ema import CheckpointError, pytorch


def arrays(**shapes):
    rng = np.random.default_rng(0)
    return {k.replace("__", "."): rng.normal(size=s).astype("f4") for k, s in shapes.items()}


def dense(*shape):
    return {"kernel": jnp.zeros(shape)}


def test_a_mismatch_lists_everything_with_shapes_and_the_likely_rename():
    state_dict = arrays(fc__weight=(2, 3), body__weight=(5, 5), extra=(7,))
    with pytest.raises(CheckpointError) as error:
        pytorch.to_flax(state_dict, {"head": dense(3, 2), "body": dense(4, 4)})
    for line in (
        "head.weight float32[2, 3]  (nearest: fc.weight)",
        "extra float32[7]",
        "body.weight: [5, 5] in the state dict, [4, 4] for the model",
        "rename('fc', 'head')",
    ):
        assert line in str(error.value)


def test_renames_apply_at_once_with_placeholders_in_both_directions():
    state_dict = arrays(h__0__a__weight=(2, 2), h__0__b__weight=(2, 2), h__0__ln__gamma=(2,))
    like = {"blocks_0": {"a": dense(2, 2), "b": dense(2, 2), "norm": {"scale": jnp.zeros(2)}}}
    pairs = [("h.{i}", "blocks.{i}"), ("a", "b"), ("b", "a"), ("ln.gamma", "norm.scale")]
    rules = [pytorch.rename(*pair) for pair in pairs]
    found = pytorch.to_flax(state_dict, like, rules=rules)
    np.testing.assert_array_equal(found["blocks_0"]["b"]["kernel"], state_dict["h.0.a.weight"].T)
    np.testing.assert_equal(pytorch.from_flax(found, rules=rules), state_dict)


def test_a_new_head_on_a_sub_model_is_explicit():
    state_dict = arrays(unet__body__weight=(3, 3), unet__head__weight=(9, 3), vae__w=(1,))
    like = {"body": dense(3, 3), "head": dense(3, 2)}
    with pytest.raises(CheckpointError, match="head"):
        pytorch.to_flax(state_dict, like, rules=[pytorch.within("unet")])
    rules = [pytorch.within("unet"), pytorch.ignore("head")]
    found = pytorch.to_flax(state_dict, like, rules=rules)
    np.testing.assert_array_equal(found["body"]["kernel"], state_dict["unet.body.weight"].T)
    np.testing.assert_array_equal(found["head"]["kernel"], np.zeros((3, 2)))
    np.testing.assert_equal(pytorch.from_flax(found, like=state_dict, rules=rules), state_dict)
    with pytest.warns(jax_ema.EmaWarning, match="stay abstract"):
        pytorch.to_flax(state_dict, jax.eval_shape(lambda: like), rules=rules)


def test_like_lends_names_order_dtypes_and_extra_entries():
    like = {"module.z": np.array(7), "module.fc.weight": np.zeros((2, 3), "f2")}
    found = pytorch.from_flax({"fc": {"kernel": jnp.ones((3, 2))}}, like=like)
    assert [(k, v.dtype, v.sum()) for k, v in found.items()] == [
        ("module.z", np.int64, 7),
        ("module.fc.weight", np.float16, 6),
    ]


def test_a_square_linen_kernel_is_not_guessed():
    variables = linen.ConvTranspose(2, (3,)).init(jax.random.key(0), jnp.ones((1, 4, 2)))
    with pytest.raises(CheckpointError, match="linen_rules"):
        pytorch.to_flax(arrays(weight=(2, 2, 3), bias=(2,)), variables)


def test_mistaken_rules_are_errors():
    state_dict, like = arrays(a__weight=(2, 2)), {"a": dense(2, 2), "b": dense(2, 2)}
    with pytest.raises(CheckpointError, match="matches no layer"):
        pytorch.to_flax(state_dict, like, rules=[pytorch.kind("c_atn", "gpt2_conv1d")])
    with pytest.raises(CheckpointError, match="Several Flax leaves"):
        pytorch.from_flax(like, rules=[pytorch.rename("a", "b")])
    with pytest.raises(ValueError, match="conv_transpose"):
        pytorch.kind("a", "deconv")
    with pytest.raises(ValueError, match="placeholders"):
        pytorch.rename("h.{i}", "blocks")
    with pytest.raises(TypeError, match=r"module\.init"):
        pytorch.to_flax(state_dict, linen.Dense(2))


@pytest.mark.parametrize(("value", "dtype"), [(1e6, "float16"), (2**40, "int32"), (0.5, "int32")])
def test_a_value_that_does_not_fit_the_model_is_refused(value, dtype):
    with pytest.raises(CheckpointError, match="do not fit"):
        pytorch.to_flax({"w": np.array([value])}, {"w": jnp.zeros(1, dtype)})


@pytest.mark.usefixtures("on_cpu")
def test_tensors_go_to_an_abstract_sharded_target():
    sharding = jax.NamedSharding(mesh_of(8), jax.P(None, "x"))
    like = {"fc": {"kernel": jax.ShapeDtypeStruct((3, 16), jnp.bfloat16, sharding=sharding)}}
    weight = np.arange(48.0).reshape(16, 3)
    kernel = pytorch.to_flax({"fc.weight": weight}, like)["fc"]["kernel"]
    assert (kernel.sharding, kernel.dtype) == (sharding, jnp.bfloat16)
    np.testing.assert_array_equal(kernel, weight.T)


def test_an_abstract_model_with_dropout_is_ready_to_run():
    model = pytorch.to_flax(pytorch.from_flax(Net()), nnx.eval_shape(Net))
    assert nnx.jit(Net.__call__)(model, jnp.ones((3, 4))).shape == (3, 2)


def test_the_result_shares_no_memory_with_its_source():
    buffer = np.zeros(1024 + 16, "f4")
    source = buffer[-buffer.ctypes.data % 64 // 4 :][:1024]  # Aligned, so JAX could adopt it.
    found = pytorch.to_flax({"w": source}, {"w": jnp.ones(1024)})
    source[:] = 1
    assert not found["w"].any()


def test_a_mismatch_of_many_blocks_fits_a_screen():
    names = [f"h.{i}.{layer}.weight" for i in range(40) for layer in "abcdefghijkl"]
    like = {f"b_{i}": {f"x{layer}": dense(4, 4) for layer in "abcdefghijkl"} for i in range(40)}
    with pytest.raises(CheckpointError, match="find_rules") as error:
        pytorch.to_flax(dict.fromkeys(names, np.ones((4, 4))), like)
    text = str(error.value)
    assert len(text.splitlines()) < 25 and "h.{i}.a.weight float64[4, 4]  (40 times)" in text
    assert "rename(" not in text and "nearest" not in text


def test_lora_factors_are_never_suggested_crosswise():
    state_dict = arrays(lora_A__weight=(2, 4), lora_B__weight=(4, 2))
    with pytest.raises(CheckpointError, match=r"lora\(scale\)") as error:
        pytorch.to_flax(
            {f"fc.{k}": v for k, v in state_dict.items()},
            nnx.Dict(fc=nnx.LoRA(4, 2, 4, rngs=nnx.Rngs(0))),
        )
    assert "rename(" not in str(error.value)


@pytest.mark.parametrize("shape", [(3, 3), (2, 3)])
def test_a_link_with_one_direction_refuses_the_other(shape):
    state_dict, like = arrays(weight=shape), dense(*shape[::-1])
    imports = [pytorch.kind("*", [pytorch.Link("weight", "kernel", lambda w: w.T)])]
    model = pytorch.to_flax(state_dict, like, rules=imports)
    np.testing.assert_array_equal(model["kernel"], state_dict["weight"].T)
    for options in ({}, {"like": state_dict}):
        with pytest.raises(CheckpointError, match="to_torch="):
            pytorch.from_flax(model, rules=imports, **options)
    exports = [pytorch.kind("*", [pytorch.Link("weight", "kernel", to_torch=lambda k: k.T)])]
    np.testing.assert_equal(pytorch.from_flax(model, rules=exports), state_dict)
    with pytest.raises(CheckpointError, match="to_flax="):
        pytorch.to_flax(state_dict, like, rules=exports)


def test_a_link_that_only_casts_is_its_own_inverse():
    rules = [pytorch.kind("*", [pytorch.Link("weight", "kernel", lambda w: w.astype("f4"))])]
    assert pytorch.from_flax(dense(2, 3), rules=rules)["weight"].shape == (2, 3)


def test_a_link_from_several_tensors():
    state_dict = arrays(a=(2, 1), b=(1, 3))
    rules = [pytorch.kind("*", [pytorch.Link(("a", "b"), "kernel", np.matmul)])]
    model = pytorch.to_flax(state_dict, dense(2, 3), rules=rules)
    np.testing.assert_allclose(model["kernel"], state_dict["a"] @ state_dict["b"])
    with pytest.raises(CheckpointError, match="to_torch="):
        pytorch.from_flax(model, rules=rules)


def test_a_lone_placeholder_is_a_layers_own_name():
    rules, model = [pytorch.rename("mlp.{x}_proj", "{x}")], {"up": dense(2, 3)}
    assert list(pytorch.from_flax(model, rules=rules)) == ["mlp.up_proj.weight"]
    nested = {"block": model}
    like = arrays(block__mlp__up_proj__weight=(3, 2))
    assert list(pytorch.from_flax(nested, like=like, rules=rules)) == list(like)
    with pytest.raises(CheckpointError, match="several segments"):
        pytorch.from_flax(nested, rules=rules)


@pytest.mark.parametrize("rule", [pytorch.rename("fc", "fx"), pytorch.ignore("fx")])
def test_a_rule_for_names_that_matches_nothing_warns(rule):
    with pytest.warns(jax_ema.EmaWarning, match="(?s)match nothing.*fx"):
        pytorch.to_flax(arrays(fc__weight=(2, 3)), {"fc": dense(3, 2)}, rules=[rule])


@pytest.mark.parametrize(
    "rule",
    [
        pytorch.zeros("fx"),
        pytorch.reorder("fx", "a b -> b a", a=2, b=1),
        pytorch.rearrange("fx.kernel", "a b -> b a"),
        pytorch.fuse(["a", "b"], "fx"),
        pytorch.split("fc", ["fx", "fy"]),
        pytorch.stack("fc.{i}", "fx"),
        pytorch.lora(2, "fx"),
    ],
)
def test_a_rule_that_changes_values_must_match(rule):
    with pytest.raises(CheckpointError, match="fx"):
        pytorch.to_flax(arrays(fc__weight=(2, 3)), {"fc": dense(3, 2)}, rules=[rule])


@pytest.mark.parametrize("name", ["fc.bias", "head.weight", "cls_token", "pos_embed", "gamma"])
def test_from_flax_takes_no_parameter_from_like(name):
    model, like = {"fc": {"kernel": np.ones((3, 2), "f4")}}, arrays(fc__weight=(2, 3))
    like |= {name: np.full(2, 7, "f4"), "rope.inv_freq": np.full(2, 5, "f4"), "ids": np.arange(2)}
    with pytest.raises(CheckpointError, match=rf"(?s)ignore.*only in like:\s+{name} \S+$"):
        pytorch.from_flax(model, like=like)
    found = pytorch.from_flax(model, like=like, rules=[pytorch.ignore(name)])
    assert [found[k].sum() for k in ("fc.weight", name, "rope.inv_freq", "ids")] == [6, 14, 10, 1]


def test_axes_of_size_one_need_no_rule():
    state_dict = arrays(token=(1, 1, 4), fc__weight=(2, 3, 1, 1))
    model = pytorch.to_flax(state_dict, {"token": jnp.zeros(4), "fc": dense(3, 2)})
    np.testing.assert_array_equal(model["fc"]["kernel"], state_dict["fc.weight"][..., 0, 0].T)
    np.testing.assert_equal(pytorch.from_flax(model, like=state_dict), state_dict)


def test_a_bias_that_pytorch_lacks_is_not_dropped_silently():
    rules, like = [pytorch.zeros("bias")], {**dense(3, 2), "bias": jnp.ones(2)}
    model = pytorch.to_flax(arrays(weight=(2, 3)), like, rules=rules)
    assert not model["bias"].any() and list(pytorch.from_flax(model, rules=rules)) == ["weight"]
    with pytest.raises(CheckpointError, match="drop=True"):
        pytorch.from_flax(like, rules=rules)
    assert list(pytorch.from_flax(like, rules=[pytorch.zeros("bias", drop=True)])) == ["weight"]


def test_mistaken_formulas_are_errors():
    for formula in ("a b", "a b -> a", "a a -> a a", "(a b -> a b"):
        with pytest.raises(ValueError, match="once on either side"):
            pytorch.rearrange("w", formula)
    with pytest.raises(CheckpointError, match="sizes of all but one"):
        pytorch.from_flax({"w": jnp.zeros(6)}, rules=[pytorch.rearrange("w", "a b -> (a b)")])
