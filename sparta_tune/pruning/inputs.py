"""What each weight is multiplied by, as rows, and the sums over those rows that the solvers need."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from sparta_tune.nn.foreign import is_conv1d
from sparta_tune.pruning.batches import layer_by_layer
from sparta_tune.pruning.marks import PADDING
from sparta_tune.pruning.padding import Padding
from sparta_tune.pruning.targets import Target
from sparta_tune.torch_internals import unwatched

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CHUNK_ENTRIES = 2**22
"""Of an input, taken at once. A convolution's patches are its kernel's size times more."""
_STRIP = 192

Listener = Callable[[Target, Tensor], None]
"""It gets a matrix of rows, or a convolution's whole input where that has no padding."""


def require_supported(target: Target) -> None:
    module = target.module
    if not (isinstance(module, (nn.Linear, nn.MultiheadAttention, *_CONVOLUTIONS)) or is_conv1d(module)):
        raise ValueError(
            f"calibration covers linear layers, attention and convolutions, not {type(module).__name__}"
        )


def group_count(target: Target) -> int:
    return target.module.groups if isinstance(target.module, _CONVOLUTIONS) else 1


@contextlib.contextmanager
def listening(
    model: nn.Module, targets: Iterable[Target], listener: Listener, padding: Padding
) -> Iterator[None]:
    """During one run, hand `listener` each input of each target, less padding."""
    by_module = dict[nn.Module, list[Target]]()
    for target in targets:
        by_module.setdefault(target.module, []).append(target)

    def hear(target: Target, x: Tensor) -> None:
        with unwatched():
            marks = padding.marks.of(x)
            for part in _real_parts(target, x, marks) if x.numel() else ():
                if part.numel():
                    listener(target, part)

    def before_layer(module: nn.Module, args: Any, kwargs: Any) -> None:
        hear(by_module[module][0], (*args, *kwargs.values())[0])

    busy = False

    def before_attention(module: Any, args: Any, kwargs: Any) -> None:
        nonlocal busy
        if busy:
            return
        given = inspect.signature(nn.MultiheadAttention.forward).bind(module, *args, **kwargs).arguments
        for target in by_module.get(module, ()):
            weights = {
                "query": module.q_proj_weight,
                "key": module.k_proj_weight,
                "value": module.v_proj_weight,
            }
            names = [name for name, weight in weights.items() if weight is None or weight is target.weight]
            for x in {id(given[name]): given[name] for name in names}.values():
                hear(target, x)
        for target in by_module.get(module.out_proj, ()):  # never called: its input is the output without it
            weight = target.weight
            neutral = {"out_proj.weight": torch.eye(len(weight), dtype=weight.dtype, device=weight.device)}
            if module.out_proj.bias is not None:
                neutral["out_proj.bias"] = torch.zeros_like(module.out_proj.bias)
            busy = True
            try:
                hear(target, functional_call(module, neutral, args, kwargs)[0])
            finally:
                busy = False

    with padding.following(model), layer_by_layer(), contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.MultiheadAttention):
                if module in by_module or module.out_proj in by_module:
                    stack.enter_context(module.register_forward_pre_hook(before_attention, with_kwargs=True))
            elif module in by_module:
                stack.enter_context(module.register_forward_pre_hook(before_layer, with_kwargs=True))
        yield


def _real_parts(target: Target, x: Tensor, marks: Tensor | None) -> Iterator[Tensor]:
    if not isinstance(target.module, _CONVOLUTIONS):
        rows = x.reshape(-1, x.shape[-1])
        yield rows if marks is None else rows[marks.amax(-1).flatten() != PADDING]
        return
    x = x if x.ndim == target.weight.ndim else x[None]
    if marks is None or not (marks == PADDING).any():
        yield x
        return
    for part, own in zip(_chunks(x), _chunks(marks.reshape(x.shape)), strict=True):
        yield _patches(target.module, part)[_patches(target.module, own.half()).amax(1) != PADDING]


def _chunks(x: Tensor) -> tuple[Tensor, ...]:
    return x.split(max(1, _CHUNK_ENTRIES // x[0].numel()))


def sums_of(target: Target, x: Tensor, diagonal: bool) -> Tensor:
    """For each group's input rows `X`: the diagonal of `X.T @ X`, or at least its upper triangle."""
    dtype = torch.float64 if target.weight.dtype is torch.float64 else torch.float32
    total = None
    with torch.autocast(x.device.type, enabled=False):
        for part in _chunks(x):
            rows = part.to(dtype) if x.ndim == 2 else _patches(target.module, part.to(dtype))
            rows = rows.unflatten(1, (group_count(target), -1)).transpose(0, 1)
            sums = rows.square().sum(1) if diagonal else upper_gram(rows)
            total = sums if total is None else total.add_(sums)
    assert total is not None
    return total


def upper_gram(rows: Tensor) -> Tensor:
    groups, _, width = rows.shape
    gram = rows.new_zeros(groups, width, width)
    for start in range(0, width, _STRIP):
        gram[:, start : start + _STRIP, start:] = rows[..., start : start + _STRIP].mT @ rows[..., start:]
    return gram


def _patches(conv: Any, x: Tensor) -> Tensor:
    """A row for each place of a convolution's window."""
    spans = [gap * (size - 1) + 1 for gap, size in zip(conv.dilation, conv.kernel_size, strict=True)]
    if isinstance(conv.padding, str):
        sides = [((span - 1) // 2, span // 2) if conv.padding == "same" else (0, 0) for span in spans]
    else:
        sides = [(size, size) for size in conv.padding]
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    x = nn.functional.pad(x, [size for pair in reversed(sides) for size in pair], mode)
    for axis, (span, stride, gap) in enumerate(zip(spans, conv.stride, conv.dilation, strict=True), 2):
        x = x.unfold(axis, span, stride)[..., ::gap]
    patches = x.movedim(1, 1 + len(spans))
    return patches.reshape(-1, conv.groups * conv.weight[0].numel())
