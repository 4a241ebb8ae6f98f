"""Convolutions with a mask on their weight."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from sparta_tune.masks import Mask
from sparta_tune.nn.given_masks import SharingLayer, require_no_bypass
from sparta_tune.nn.linear import chosen_mask, shared_weight, weight_and_bias
from sparta_tune.ops.conv import Axis, Window
from sparta_tune.runtime.conv import Conv2d, convolution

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
    return operator.call(x, weight, bias, conv.training)


def has_own_convolution(conv: Any) -> bool:
    plain = nn.Conv1d if isinstance(conv, nn.Conv1d) else nn.Conv2d
    return type(conv)._conv_forward is not plain._conv_forward or "_conv_forward" in vars(conv)


def _geometry(conv: Any, weight_shape: Sequence[int]) -> tuple[Window, tuple[int, ...]]:
    """From what torch's own call reads: the weight's shape, and never `kernel_size`."""
    padding = conv.padding if conv.padding_mode == "zeros" else 0
    return geometry(weight_shape, conv.stride, padding, conv.dilation, conv.groups)


def geometry(
    weight_shape: Sequence[int], stride: Any, padding: Any, dilation: Any, groups: int
) -> tuple[Window, tuple[int, ...]]:
    """The window, and the zeros to add first where "same" needs more on one side than on the other."""
    taps, stride, dilation = _pair(weight_shape[2:]), _pair(stride), _pair(dilation)
    padding = _pair(0 if padding == "valid" else padding)
    if len(weight_shape) == 3:
        taps, stride, dilation = (1, taps[1]), (1, stride[1]), (1, dilation[1])
        padding = padding if padding == "same" else (0, padding[1])
    settings = taps, stride, padding, dilation, groups
    return _make_geometry(*settings) if is_compiling() else _kept_geometry(*settings)


def _make_geometry(
    taps: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> tuple[Window, tuple[int, ...]]:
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
        return int(setting[0]), int(setting[-1])  # under torch.jit.trace, sizes are tensors
    return setting if isinstance(setting, str) else (int(setting),) * 2


class SparseConv(SharingLayer):
    """`conv` under a mask of its weight's shape, sharing its parameters. True means keep.

    With no mask, the weight's zeros are the mask.
    """

    wraps: ClassVar[type[nn.Conv1d | nn.Conv2d]]
    operator: Conv2d

    def __init__(self, conv: nn.Conv1d | nn.Conv2d, *, weight_mask: Any = None) -> None:
        super().__init__()
        own, given = f"Sparse{self.wraps.__name__}", type(conv).__name__
        if not isinstance(conv, self.wraps):
            raise TypeError(f"{own} takes an nn.{self.wraps.__name__}, not {given}")
        if type(conv).forward is not self.wraps.forward or has_own_convolution(conv):
            raise TypeError(f"{own} computes a plain convolution, but {given} has its own")
        vars(self).update({name: getattr(conv, name) for name in _SETTINGS})
        self.weight, self._pruned = shared_weight(conv, own)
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
        operator = convolution(found, window, imposed=mask is not None, name=f"a Sparse{self.wraps.__name__}")
        require_no_bypass([operator.weight], self.weight, self.readers)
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


class SparseConv1d(SparseConv):
    """An `nn.Conv1d` under a mask of its weight's shape, sharing its parameters. True means keep."""

    wraps = nn.Conv1d


class SparseConv2d(SparseConv):
    """An `nn.Conv2d` under a mask of its weight's shape, sharing its parameters. True means keep."""

    wraps = nn.Conv2d
