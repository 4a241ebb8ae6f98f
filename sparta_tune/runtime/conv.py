"""A convolution's geometry. `layer.py` has its call, and its gradients come from plain torch."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparta_tune.masks import Mask
from sparta_tune.ops import Params
from sparta_tune.ops.conv import Window
from sparta_tune.runtime.autograd import Tensors
from sparta_tune.runtime.dispatch import Kernel
from sparta_tune.runtime.layer import Layer
from sparta_tune.runtime.tensors import PLAIN
from sparta_tune.runtime.weights import DenseWeight
from sparta_tune.torch_internals import memory_format


class Conv2d(Layer[DenseWeight]):
    """`mask` has the weight's shape. It is held flattened, which takes far less memory."""

    name = "conv2d"

    def __init__(self, mask: Mask, window: Window, *, imposed: bool, name: str) -> None:
        flat = mask.reshape((mask.shape[0], mask.shape[1] * window.taps))
        super().__init__(DenseWeight(flat, mask.shape, imposed, name), "conv2d")
        self.window = window
        self.register()

    def settings(self) -> tuple[Any, ...]:
        return *super().settings(), self.window

    def takes(self, shape: torch.Size) -> bool:
        channels = self.weight.shape[1] * self.window.groups
        return len(shape) == 4 and shape[1] == channels and 0 not in shape and min(self._outputs(shape)) > 0

    def _outputs(self, shape: torch.Size) -> tuple[int, int]:
        return self.window.down.outputs(shape[2]), self.window.across.outputs(shape[3])

    def sizes(self, x: Tensor, weight: Tensor) -> tuple[Params, int]:
        return _params(self.window, x.shape[2], x.shape[3], _channels_last(x, weight)), x.shape[0]

    def launch(self, kernel: Kernel, packed: Any, params: Params, x: Tensor, bias: Tensor | None) -> Tensor:
        # No recycling: a CNN runs faster when its other layers can have the memory between convolutions.
        if ("channels_last", True) in params:
            y: Tensor = kernel.run(torch.empty, packed, x.permute(0, 2, 3, 1).contiguous(), bias)
            return y.permute(0, 3, 1, 2)
        y = kernel.run(torch.empty, packed, x.contiguous(), bias)
        return y

    def dense(self, x: Any, operand: Tensor, bias: Any) -> Tensor:
        return self.window.convolve(x, operand, bias)

    def without_kernel(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = self.dense(x, self.weight.current(weight).to(x.dtype), bias)
        return y.contiguous(memory_format=_format(_channels_last(x, weight)))

    def unusual(self, x: Any, weight: Any, bias: Any, training: bool) -> Tensor:
        ordinary = type(x) in PLAIN and not x.is_nested and x.layout is torch.strided
        if ordinary and x.dim() == len(self.weight.shape) - 1:
            return self.call(x[None], weight, bias, training)[0]
        return self.plain(x, weight, bias)

    def fake(self, *tensors: Any) -> Sequence[Tensor]:
        x, weight = tensors[:2]
        layout = _format(torch.channels_last in (memory_format(x), memory_format(weight)))
        shape = (x.shape[0], self.weight.shape[0], *self._outputs(x.shape))
        return (torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout),)

    def rehearse_backward(self, tensors: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        """It has no slot."""

    def backward(self, grad: Tensor, tensors: Any, saved: Sequence[Tensor], needs: Sequence[bool]) -> Tensors:
        x, weight, _ = tensors
        operand, window = self.weight.current(weight).to(x.dtype), self.window
        axes = operand.dim() - 2
        grads = torch.ops.aten.convolution_backward(
            grad,
            x,
            operand,
            self.weight.shape[:1],
            *(option[-axes:] for option in window.options),
            False,
            [0] * axes,
            window.groups,
            list(needs),
        )
        x_grad, weight_grad, bias_grad = (g if need else None for g, need in zip(grads, needs, strict=True))
        if weight_grad is not None:
            weight_grad = weight_grad.to(weight.dtype)
            if (frozen := self.weight.frozen(weight)) is not None:
                weight_grad.masked_fill_(frozen, 0)
            self.weight.expect_step(weight)
        return [x_grad, weight_grad, bias_grad]


class Conv1d(Conv2d):
    """To the kernels, its input is an image of one row."""

    name = "conv1d"

    def takes(self, shape: torch.Size) -> bool:
        return len(shape) == 3 and super().takes(torch.Size((shape[0], shape[1], 1, shape[2])))

    def sizes(self, x: Tensor, weight: Tensor) -> tuple[Params, int]:
        return _params(self.window, 1, x.shape[2], False), x.shape[0]

    def launch(self, kernel: Kernel, packed: Any, params: Params, x: Tensor, bias: Tensor | None) -> Tensor:
        y = super().launch(kernel, packed, params, x.unsqueeze(2), bias)
        return y.squeeze_(2)  # not a view, which autograd would not let the caller change

    def without_kernel(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.dense(x, self.weight.current(weight).to(x.dtype), bias).contiguous()

    def fake(self, *tensors: Any) -> Sequence[Tensor]:
        x = tensors[0]
        return (x.new_empty((x.shape[0], self.weight.shape[0], self.window.across.outputs(x.shape[2]))),)


def convolution(mask: Mask, window: Window, *, imposed: bool, name: str) -> Conv2d:
    """The operator for a weight of the mask's shape."""
    return (Conv1d if mask.ndim == 3 else Conv2d)(mask, window, imposed=imposed, name=name)


_params = functools.lru_cache(maxsize=1024)(Window.params)


def _channels_last(x: Tensor, weight: Tensor) -> bool:
    return _is_channels_last(x.shape, x.stride()) or _is_channels_last(weight.shape, weight.stride())


@functools.lru_cache(maxsize=1024)
def _is_channels_last(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    return memory_format(torch.empty_strided(shape, strides, device="meta")) is torch.channels_last


def _format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format
