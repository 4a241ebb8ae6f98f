"""The patches for linear layers and convolutions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.nn import functional

from sparta_tune.masks import Mask
from sparta_tune.model.layers.patch import Patch, is_unchanged
from sparta_tune.model.layers.written_out import is_written_out
from sparta_tune.nn.bitmap import BitmapLinear
from sparta_tune.nn.conv import convolve, has_own_convolution, window_of
from sparta_tune.nn.foreign import is_conv1d
from sparta_tune.nn.linear import is_linear_class, weight_and_bias
from sparta_tune.runtime import library
from sparta_tune.runtime.conv import Conv2d, convolution
from sparta_tune.runtime.layer import Layer
from sparta_tune.runtime.linear import Linear
from sparta_tune.torch_internals import may_autocast

_LINEAR = functional.linear


class LinearPatch(Patch):
    """For nn.Linear and Hugging Face's Conv1D."""

    @staticmethod
    def stands_for(owner: type) -> bool:
        return is_linear_class(owner) or (issubclass(owner, nn.Linear) and is_written_out(owner.forward))

    @staticmethod
    def weights(module: nn.Module) -> Sequence[str]:
        is_linear = isinstance(module, nn.Linear) and not isinstance(module, BitmapLinear)
        return ["weight"] if is_linear or is_conv1d(module) else []

    def build(self, attribute: str, mask: Mask, imposed: bool, name: str) -> Sequence[Layer]:
        return [Linear.on_dense(mask, imposed=imposed, transposed=is_conv1d(self.module), name=name)]

    def forward(self, input: Any = None, *, x: Any = None) -> Any:
        """Conv1D calls its argument `x`."""
        module, x = self.module, x if input is None else input
        own = type(module).forward  # Written out, it adds its bias in another dtype under autocast.
        is_known = is_unchanged(own) or (is_written_out(own) and not may_autocast())
        if not (self.is_on and is_known and functional.linear is _LINEAR):
            return type(module).forward(self.as_masked(), x)
        if "parametrizations" in module._modules and is_grad_enabled():
            self.follow_tools()
        weight, bias = weight_and_bias(module)
        return self.operators["weight"][0].call(x, weight, bias, module.training)


class ConvPatch(Patch):
    @staticmethod
    def weights(module: nn.Module) -> Sequence[str]:
        return ["weight"] if isinstance(module, nn.Conv1d | nn.Conv2d) else []

    @staticmethod
    def stands_for(owner: type) -> bool:
        return owner in (nn.Conv1d, nn.Conv2d)

    @staticmethod
    def obstacle(module: Any) -> str:
        return f"{type(module).__name__} has its own _conv_forward" if has_own_convolution(module) else ""

    def build(self, attribute: str, mask: Mask, imposed: bool, name: str) -> Sequence[Layer]:
        return [convolution(mask, window_of(self.module, mask.shape), imposed=imposed, name=name)]

    def forward(self, input: Tensor) -> Any:
        module = self.module
        if not (
            self.is_on and is_unchanged(type(module).forward) and is_unchanged(type(module)._conv_forward)
        ):
            return type(module).forward(self.as_masked(), input)
        if "parametrizations" in module._modules and is_grad_enabled():
            self.follow_tools()
        operator: Conv2d = self.operators["weight"][0]
        weight, bias = weight_and_bias(module)
        if not (is_grad_enabled() or library.is_capturing()) and operator.is_bypassable(weight):
            return module._conv_forward(input, weight, bias)
        return convolve(module, operator, input, weight, bias)
