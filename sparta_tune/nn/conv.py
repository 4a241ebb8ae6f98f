"""A 2-D convolution with a mask on its weight."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from sparta_tune.masks import Mask
from sparta_tune.nn.linear import chosen_mask, shared_weight, weight_and_bias
from sparta_tune.ops.conv import Axis, Window
from sparta_tune.runtime.conv import Conv2d

_SETTINGS = (
    "in_channels",
    "out_channels",
    "kernel_size",
    "stride",
    "padding",
    "dilation",
    "groups",
    "padding_mode",
    "_reversed_padding_repeated_twice",
)


def window_of(conv: Any, weight_shape: Sequence[int]) -> Window:
    """The window that an operator for `conv` applies. It pads evenly and with zeros."""
    return _geometry(conv, weight_shape)[0]


def convolve(conv: Any, operator: Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv`'s call. Its settings may have changed since the operator was made, as in a dilated backbone."""
    window, uneven = _geometry(conv, weight.shape)
    if conv.padding_mode != "zeros":
        x = functional.pad(x, conv._reversed_padding_repeated_twice, conv.padding_mode)
    elif uneven:
        x = functional.pad(x, uneven)
    if window != operator.window:
        return window.convolve(x, operator.weight.operand(weight), bias)
    return operator.call(x, weight, bias)


def has_own_convolution(conv: Any) -> bool:
    return type(conv)._conv_forward is not nn.Conv2d._conv_forward or "_conv_forward" in vars(conv)


def _geometry(conv: Any, weight_shape: Sequence[int]) -> tuple[Window, tuple[int, ...]]:
    """From what torch's own call reads: the weight's shape, and never `kernel_size`."""
    padding = conv.padding if conv.padding_mode == "zeros" and conv.padding != "valid" else 0
    taps = int(weight_shape[-2]), int(weight_shape[-1])  # under torch.jit.trace, sizes are tensors
    settings = taps, _pair(conv.stride), _pair(padding), _pair(conv.dilation), conv.groups
    return _make_geometry(*settings) if is_compiling() else _kept_geometry(*settings)


def _make_geometry(
    taps: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> tuple[Window, tuple[int, ...]]:
    """The window, and the zeros to add first where "same" needs more on one side than on the other."""
    uneven: tuple[int, ...] = ()
    if padding == "same":
        if stride != (1, 1):
            raise ValueError(f"padding='same' needs a stride of 1, not {stride}")
        tall, wide = dilation[0] * (taps[0] - 1), dilation[1] * (taps[1] - 1)
        padding = tall // 2, wide // 2
        uneven = (0, wide % 2, 0, tall % 2) if tall % 2 or wide % 2 else ()
    down, across = map(Axis, taps, stride, padding, dilation)
    return Window(down, across, groups), uneven


_kept_geometry = functools.lru_cache(maxsize=1024)(_make_geometry)


def _pair(setting: Any) -> Any:
    if isinstance(setting, (tuple, list)):
        return int(setting[0]), int(setting[-1])
    return setting if isinstance(setting, str) else (int(setting),) * 2


class SparseConv2d(nn.Module):
    """`conv` under a mask of its weight's shape, sharing its parameters. True means keep.

    With no mask, the weight's zeros are the mask.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    operator: Conv2d

    def __init__(self, conv: nn.Conv2d, *, weight_mask: Any = None) -> None:
        super().__init__()
        if not isinstance(conv, nn.Conv2d):
            raise TypeError(f"SparseConv2d takes an nn.Conv2d, not {type(conv).__name__}")
        if type(conv).forward is not nn.Conv2d.forward or has_own_convolution(conv):
            raise TypeError(
                f"SparseConv2d computes a plain convolution, but {type(conv).__name__} has its own"
            )
        vars(self).update({name: getattr(conv, name) for name in _SETTINGS})
        self.weight, self._pruned = shared_weight(conv, "SparseConv2d")
        self.register_parameter("bias", conv.bias)  # type: ignore[arg-type]
        self.set_mask(self._pruned if weight_mask is None else weight_mask)
        self.train(conv.training)

    @property
    def mask(self) -> Mask:
        return self.operator.weight.stored_mask

    def set_mask(self, mask: Any) -> None:
        """Replace the mask. The next call is right at once, and the next `tune` starts from the old winners.

        None stands for the weight's zeros.
        """
        found = chosen_mask(mask, self.weight, self._pruned)
        window = window_of(self, found.shape)
        operator = Conv2d(found, window, imposed=mask is not None, name="a SparseConv2d")
        if "operator" in vars(self):
            operator.start_from(self.operator)
        self.operator = operator
        operator.weight.is_readable_as_is(self.weight)  # a later non-zero outside is then known to be new

    @property
    def is_reconfigured(self) -> bool:
        """Whether a setting, such as the stride, has changed since the mask was set."""
        return self.operator.window != window_of(self, self.operator.weight.shape)

    def forward(self, input: Tensor) -> Tensor:
        return convolve(self, self.operator, input, *weight_and_bias(self))

    def extra_repr(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in _SETTINGS[:-1])
        return f"{settings}, bias={self.bias is not None}, {self.operator.weight.mask.sparsity:.1%} sparse"
