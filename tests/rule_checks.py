"""The judge of `find_rules`: PyTorch's output under scrambled weights."""

import copy
import functools

import jax
import numpy as np
import torch
from flax import nnx
from torch_support import assert_equal

from jax_ema import pytorch

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(0, 50, (2, 7))
gelu = functools.partial(jax.nn.gelu, approximate=False)


def data(*shape):
    return np.random.default_rng(1).normal(size=shape).astype("f4")


def check(original, port, *inputs, flax_inputs=None, forward=None, most=30, **options):
    """The rules come from new weights. Pasted, they must carry other weights there and back."""
    before = copy.deepcopy(original.eval().state_dict())
    found = pytorch.find_rules(
        original, port, *inputs, flax_inputs=flax_inputs, forward=forward, **options
    )
    assert_equal(original.state_dict(), before)
    print(found)
    pasted = {}
    exec(str(found), pasted)
    assert len(pasted["rules"]) <= most
    with torch.no_grad():
        for name, tensor in original.state_dict().items():
            if tensor.is_floating_point():
                tensor.add_(0.2 * (torch.rand if "var" in name else torch.randn)(tensor.shape))
    module, like = port if type(port) is tuple and not forward else (None, port)
    model = pytorch.to_flax(original.state_dict(), like, rules=pasted["rules"])
    run = module.apply if module else forward or (lambda model, *xs: model(*xs))
    expected = original(*(None if x is None else torch.tensor(x) for x in inputs))
    expected = (expected if isinstance(expected, torch.Tensor) else expected[0]).detach()
    np.testing.assert_allclose(run(model, *flax_inputs or inputs), expected, 2e-4, 2e-4)
    exported, state = pytorch.from_flax(model, rules=pasted["rules"]), original.state_dict()
    left_out = [name for name in state if name not in exported]
    assert not left_out or "ignore" in str(found)
    for name, array in exported.items():
        if "num_batches" not in name and ".bias_" not in name:
            np.testing.assert_allclose(array, state[name], 1e-6, 1e-6, strict=True, err_msg=name)
    return found


def abstract(cls, *args):
    return nnx.eval_shape(lambda: cls(*args, nnx.Rngs(0)))


def linen_pair(module, *inputs):
    return module, jax.eval_shape(module.init, KEY, *inputs)
