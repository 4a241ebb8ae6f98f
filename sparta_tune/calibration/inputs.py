"""What each weight is multiplied by, as rows, and the sums over those rows that the solvers need."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from sparta_tune.calibration.batches import Padding, layer_by_layer
from sparta_tune.sparsify.layers import is_conv1d
from sparta_tune.sparsify.pruning import Target

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CHUNK_ENTRIES = 2**22
"""Of an input, taken at once. A convolution's patches are its kernel's size times more."""
_STRIP = 192

Listener = Callable[[Target, Tensor], None]


def require_supported(target: Target) -> None:
    module = target.module
    if not (isinstance(module, (nn.Linear, nn.MultiheadAttention, *_CONVOLUTIONS)) or is_conv1d(module)):
        raise ValueError(
            f"calibration covers linear layers, attention and convolutions, not {type(module).__name__}"
        )


def group_count(target: Target) -> int:
    return target.module.groups if isinstance(target.module, _CONVOLUTIONS) else 1


@contextlib.contextmanager
def listening(model: nn.Module, targets: Iterable[Target], listener: Listener) -> Iterator[None]:
    """During one run, hand `listener` each input of each target. A linear layer's is rows, less padding."""
    padding, by_module = Padding(), dict[nn.Module, list[Target]]()
    for target in targets:
        by_module.setdefault(target.module, []).append(target)

    def hear(target: Target, x: Tensor) -> None:
        if not isinstance(target.module, _CONVOLUTIONS):
            keep, x = padding.tokens(x), x.reshape(-1, x.shape[-1])
            x = x if keep is None else x[keep]
        if x.numel():
            listener(target, x)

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


def sums_of(target: Target, x: Tensor, diagonal: bool) -> Tensor:
    """For each group's input rows `X`: the diagonal of `X.T @ X`, or at least its upper triangle."""
    dtype = torch.float64 if target.weight.dtype is torch.float64 else torch.float32
    if isinstance(target.module, _CONVOLUTIONS) and x.ndim < target.weight.ndim:
        x = x[None]
    total = None
    with torch.autocast(x.device.type, enabled=False):
        for part in x.split(max(1, _CHUNK_ENTRIES // x[0].numel())):
            rows = _rows(target, part.to(dtype))
            sums = rows.square().sum(1) if diagonal else _upper_gram(rows)
            total = sums if total is None else total.add_(sums)
    assert total is not None
    return total


def _upper_gram(rows: Tensor) -> Tensor:
    groups, _, width = rows.shape
    gram = rows.new_zeros(groups, width, width)
    for start in range(0, width, _STRIP):
        gram[:, start : start + _STRIP, start:] = rows[..., start : start + _STRIP].mT @ rows[..., start:]
    return gram


def _rows(target: Target, x: Tensor) -> Tensor:
    """`(groups, rows, in)`. A convolution has a row for each place of its window."""
    conv = target.module
    if not isinstance(conv, _CONVOLUTIONS):
        return x[None]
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
    return patches.reshape(-1, conv.groups, conv.weight[0].numel()).transpose(0, 1)
