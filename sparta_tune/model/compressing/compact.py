"""Choosing the smallest form of one linear layer, and building it."""

import warnings
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from sparta_tune.masks import BitmapMask, Mask
from sparta_tune.nn.bitmap import BitmapLinear
from sparta_tune.nn.csr import CsrLinear
from sparta_tune.ops.bitmap import stored_bytes

LAYOUTS = ("csr", "bitmap", "smallest")
Compact = CsrLinear | BitmapLinear
_INDEX_BYTES, _MOST_NAMED = 4, 3


def require_layout(layout: str, has_precision: bool) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}, expected {', '.join(map(repr, LAYOUTS))}")
    if layout == "csr" and has_precision:
        raise ValueError('layout="csr" stores values as they are; with a precision, use layout="smallest"')


def lowers(weight: Tensor, precision: str | None) -> bool:
    return precision is not None and getattr(torch, precision).itemsize < weight.itemsize


def compact(
    weight: Tensor, mask: Mask, bias: Tensor | None, layout: str, precision: str | None, trainable: bool
) -> Compact | str:
    """The layer for an `(out, in)` weight under `mask`, or why the dense one should stay."""
    precision = precision if lowers(weight, precision) else None
    dtype = getattr(torch, precision) if precision else weight.dtype
    as_csr = mask.nnz * weight.itemsize + (mask.nnz + mask.shape[0] + 1) * _INDEX_BYTES
    patterns = [] if layout == "csr" else [BitmapMask.of(mask), BitmapMask.full(mask.shape)]
    sizes = [stored_bytes(p, dtype) + _pattern_bytes(p) for p in patterns]
    if layout != "bitmap" and as_csr < min([weight.nbytes, *sizes]):
        mask = Mask(mask)
        values = weight.take(torch.from_numpy(mask.flat_indices()).to(weight.device))
        return CsrLinear.from_values(mask, nn.Parameter(values, trainable), bias)
    if layout == "csr":
        least, name = _INDEX_BYTES / (_INDEX_BYTES + weight.itemsize), str(dtype).removeprefix("torch.")
        return f'in {name}, CSR is smaller only above {least:.0%} sparsity; try layout="smallest"'
    if min(sizes) >= weight.nbytes:
        return "too few of its weights are zero for a bitmap to be smaller"
    if sizes[1] < sizes[0]:
        weight = weight if patterns[0].is_full else torch.where(mask.to_dense(weight.device), weight, 0)
    layer = BitmapLinear(weight, bias, mask=patterns[sizes[1] < sizes[0]], precision=precision)
    layer.weight.requires_grad_(trainable and layer.weight.is_floating_point())
    return layer


def _pattern_bytes(mask: BitmapMask) -> int:
    return mask.indptr.nbytes + (0 if mask.is_full else mask.bits.nbytes)


def warn_of_left(caller: str, left: Mapping[str, str]) -> None:
    """`left` gives the reason for each layer's name."""
    names = defaultdict(list)
    for name, reason in left.items():
        names[reason].append(name or "the model")
    for reason, layers in names.items():
        more = f" and {len(layers) - _MOST_NAMED} more" if len(layers) > _MOST_NAMED else ""
        warnings.warn(f"{caller} left {', '.join(layers[:_MOST_NAMED])}{more} dense: {reason}", stacklevel=3)
