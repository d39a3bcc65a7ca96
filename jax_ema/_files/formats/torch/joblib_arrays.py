"""joblib's files are pickles in which each array's bytes follow its description, outside of it."""

import math
import pickle
from collections.abc import Callable
from typing import Any, ClassVar

from jax_ema._base.weights import dtypes
from jax_ema._files.formats.torch import objects
from jax_ema._files.formats.torch.unpickling import Global, Instance, Machine
from jax_ema._files.storage import limits


class JoblibMachine(Machine):
    """Also reads any other pickle."""

    def _build_and_take_data(self) -> None:
        self._build()
        wrapper = self.stack[-1]
        if not isinstance(wrapper, Instance) or wrapper.name != "NumpyArrayWrapper":
            return
        kind, shape = wrapper.state["dtype"], wrapper.state["shape"]
        if (dtype := dtypes.BY_NAME.get(objects.name_dtype(kind))) is None:
            raise limits.Unsupported("joblib stored an array in it that is not of numbers")
        limits.require(all(type(size) is int for size in shape), "its pickle is damaged")
        if wrapper.state.get("numpy_array_alignment_bytes") is not None:
            self.read(self.read(1)[0])  # The padding, after its own length.
        data = self.span.part(self.stream.tell(), math.prod(shape) * dtype.itemsize)
        self.stream.seek(data.size, 1)
        # In place, since the pickle may refer to it again.
        wrapper.maker = Global("numpy", "_frombuffer")
        wrapper.args = data, kind, shape, wrapper.state["order"]

    dispatch: ClassVar[dict[int, Callable[[Any], Any]]] = Machine.dispatch | {
        pickle.BUILD[0]: _build_and_take_data
    }
