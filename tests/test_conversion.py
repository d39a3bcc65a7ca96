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
