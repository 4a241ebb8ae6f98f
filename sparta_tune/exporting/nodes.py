"""Adding nodes to an ONNX graph."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor

Value = Any
_RUN = 16


class Nodes:
    """`nodes.Add(x, 1.0)` adds a node and gives its output. Any input that is no value becomes a constant."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph

    def __getattr__(self, kind: str) -> Callable[..., Value]:
        return functools.partial(self._standard, kind)

    def _standard(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        return self.add(kind, inputs, attributes).outputs[0]

    def add(self, kind: str, inputs: Any, attributes: dict[str, Any], **others: Any) -> Any:
        values = [one if one is None or isinstance(one, ir.Value) else self._constant(one) for one in inputs]
        return ir.node(kind, values, attributes, graph=self.graph, **others)

    def without_repeats(self, content: bytearray) -> Value:
        """A vector of these bytes, which an engine puts together as it loads the file.

        A weight that is packed for several kernels has the same short runs in each, in other orders.
        """
        whole = np.frombuffer(content, np.uint8)
        runs, places = np.unique(whole.view(f"V{_RUN}"), return_inverse=True)
        if runs.nbytes + 4 * len(places) > 0.9 * len(whole):
            return self._constant(whole)
        return self.Reshape(self.Gather(runs.view(np.uint8).reshape(-1, _RUN), places.astype(np.int32)), [-1])

    def _constant(self, given: Any) -> Value:
        """Equal ones are stored once."""
        if isinstance(given, Tensor):
            given = given.detach().float() if given.is_floating_point() else given
        array = np.asarray(given.clone().numpy() if isinstance(given, Tensor) else given, order="C")
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
        digest.update(array.data)
        if (name := f"constant_{digest.hexdigest()[:16]}") not in self.graph.initializers:
            tensor = ir.tensor(array, name=name)
            self.graph.register_initializer(ir.val(name, tensor.dtype, tensor.shape, const_value=tensor))
        return self.graph.initializers[name]
