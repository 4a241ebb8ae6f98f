"""A linear layer's geometry and gradients. `layer.py` has its call."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.nn.functional import linear

from sparta_tune.backends.cpu import recycling_empty
from sparta_tune.masks import Mask
from sparta_tune.ops import Params
from sparta_tune.runtime.autograd import Tensors
from sparta_tune.runtime.dispatch import Kernel, Slot
from sparta_tune.runtime.layer import Layer
from sparta_tune.runtime.operator import Operator
from sparta_tune.runtime.tensors import PLAIN
from sparta_tune.runtime.weights import DenseWeight, Weight
from sparta_tune.torch_internals import nested_like, nested_rows, nested_sizes


class Linear(Layer[Weight]):
    """`x @ weight.T + bias`."""

    name = "linear"

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight, weight.op)
        self.outs, self.ins = weight.mask.shape
        self.weight_grad = Slot("weight_grad", weight.mask, "backward")
        self.register()

    @classmethod
    def on_dense(
        cls, mask: Mask, *, imposed: bool, name: str, transposed: bool = False, part: tuple[int, int] = (0, 1)
    ) -> "Linear":
        """For a parameter that holds every entry. `mask` is as its `part` is stored."""
        shape = mask.shape[0] * part[1], mask.shape[1]
        return cls(DenseWeight(mask.T if transposed else mask, shape, imposed, name, transposed, part))

    @functools.cached_property
    def input_grad(self) -> Slot:
        """Made on first use: inference has no need of the transposed mask."""
        return Slot("spmm", self.weight.mask.T, "backward")

    def start_from(self, old: Operator) -> None:
        if "input_grad" in vars(old):
            self.input_grad  # noqa: B018 (made now, to take the old one's winners)
        super().start_from(old)

    def takes(self, shape: torch.Size) -> bool:
        return len(shape) > 0 and shape[-1] == self.ins and 0 not in shape

    def sizes(self, x: Tensor, weight: Tensor) -> tuple[Params, int]:
        return self.weight.params, x.numel() // self.ins

    def launch(self, kernel: Kernel, packed: Any, params: Params, x: Tensor, bias: Tensor | None) -> Tensor:
        if kernel.any_rank or x.dim() == 2:
            y: Tensor = kernel.run(recycling_empty, packed, x.contiguous(), bias)
            return y
        y = kernel.run(recycling_empty, packed, x.reshape(-1, x.shape[-1]).contiguous(), bias)
        return y.view(*x.shape[:-1], -1)

    dense = staticmethod(linear)  # type: ignore[assignment]

    def without_kernel(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False
    ) -> Tensor:
        return self.weight.linear(weight, x, bias, transposed)

    def unusual(self, x: Any, weight: Any, bias: Any, training: bool) -> Tensor:
        nested = type(x) in PLAIN and x.is_nested and x.dim() == 3 and not is_grad_enabled()
        if nested and nested_sizes(x)[:, 1].eq(self.ins).all():
            return nested_like(x, self.call(nested_rows(x), weight, bias, training))
        return self.plain(x, weight, bias)

    def fake(self, *tensors: Any) -> Sequence[Tensor]:
        x = tensors[0]
        return (x.new_empty(*x.shape[:-1], self.outs),)

    def trains_sparse(self) -> bool:
        return self.weight_grad.active or ("input_grad" in self.__dict__ and self.input_grad.active)

    def rehearse_backward(self, tensors: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        x, weight = tensors[:2]
        if self.weight.mask.sparsity and self.weight.is_packed:
            for slot in (self.input_grad, *[self.weight_grad] * self.weight.masks_gradient(weight)):
                slot.select((), x.numel() // self.ins, x.dtype, x.device)

    def backward(self, grad: Tensor, tensors: Any, saved: Sequence[Tensor], needs: Sequence[bool]) -> Tensors:
        x, weight, _ = tensors
        rows = grad.reshape(-1, self.outs).contiguous()
        x_grad = self._input_gradient(rows, weight).view(x.shape) if needs[0] else None
        inputs = x.reshape(-1, self.ins).contiguous() if needs[1] else None
        weight_grad = None if inputs is None else self.weight.gradient(self.weight_grad, rows, inputs, weight)
        return [x_grad, weight_grad, rows.sum(0) if needs[2] else None]

    def _input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        if "input_grad" in vars(self):
            kernel = self.input_grad.select((), len(grad), grad.dtype, grad.device)
            if not kernel.is_dense and (packed := self.weight.packed(kernel, weight)) is not None:
                return self.launch(kernel, packed, (), grad, None)
        return self.without_kernel(grad, weight, None, transposed=True)
