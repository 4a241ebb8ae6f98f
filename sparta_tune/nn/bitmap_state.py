"""The tensors that a `BitmapLinear` saves, and reading them back checked, in either format.

The header is the format, out, in, the place of the inputs' dtype in `INPUTS`, and the bitmap's CRC-32: one
wrong bit there would move all the values after it. The bitmap is as `BitmapMask` takes it, with no rows if
all is kept. Format 1 has no checksum, and keeps the bytes of int8 scales at the end of `weight`.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparta_tune.masks import BitmapMask
from sparta_tune.nn.compressed import check_saved_bias
from sparta_tune.ops import bitmap
from sparta_tune.runtime.tensors import has_memory

PATTERN_KEYS = ("header", "bitmap")
INPUTS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_FORMAT = 2


def pattern_tensors(mask: BitmapMask, input_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    bits = mask.bitmap[: 0 if mask.is_full else None]
    header = [_FORMAT, *mask.shape, INPUTS.index(input_dtype), _checksum(mask)]
    return torch.tensor(header, device="cpu"), torch.tensor(bits, device="cpu")


def _checksum(mask: BitmapMask) -> int:
    return 0 if mask.is_full else zlib.crc32(np.ascontiguousarray(mask.bitmap).data)


def read(
    state: Mapping[str, Any], prefix: str, shape: tuple[int, ...], has_bias: bool
) -> tuple[BitmapMask, bitmap.Stored, torch.dtype]:
    """The pattern, the weight and the inputs' dtype."""
    header, bits, values = (_tensor(state, prefix + key) for key in (*PATTERN_KEYS, "weight"))
    fields = header.flatten()[:8].tolist()
    if fields[:1] not in ([1], [_FORMAT]):
        raise ValueError(
            f"{prefix}header gives format {fields[:1]}, and this sparta_tune reads up to {_FORMAT}"
        )
    is_first = fields[0] == 1
    if (
        header.is_floating_point()
        or header.shape != (4 if is_first else 5,)
        or fields[1:4] not in [[*shape, code] for code in range(len(INPUTS))]
    ):
        raise ValueError(f"{prefix}header is {fields}, expected the shape {shape} and a dtype's code")
    if bits.dtype is not torch.uint8:
        raise ValueError(f"{prefix}bitmap is {bits.dtype}, expected torch.uint8")
    try:
        mask = BitmapMask(bits.cpu().numpy(), shape) if bits.numel() else BitmapMask.full(shape)
    except ValueError as error:
        raise ValueError(f"{prefix}bitmap: {error}") from None
    if values.dtype not in (*INPUTS, torch.int8):
        raise ValueError(f"{prefix}weight is {values.dtype}, expected one of {', '.join(bitmap.STORAGES)}")
    is_joined = is_first and values.dtype is torch.int8
    if values.shape != (length := _joined_length(mask) if is_joined else bitmap.stored_length(mask),):
        raise ValueError(f"{prefix}weight has shape {tuple(values.shape)}, but its bitmap needs ({length},)")
    if not is_first and fields[4] != _checksum(mask):
        raise ValueError(f"{prefix}bitmap is damaged: its checksum is not the one in its header")
    check_saved_bias(state.get(prefix + "bias"), shape[0], has_bias)
    if values.dtype is not torch.int8:
        if prefix + "scales" in state:
            raise ValueError(f"{prefix}weight has scales, so it must be torch.int8, but it is {values.dtype}")
        return mask, values, INPUTS[fields[3]]
    levels, scales = split(mask, values) if is_joined else (values, _tensor(state, prefix + "scales"))
    if (scales.dtype, scales.shape) != (torch.float32, wanted := bitmap.scales_shape(mask)):
        found = f"{scales.dtype} of shape {tuple(scales.shape)}"
        raise ValueError(f"{prefix}scales is {found}, expected torch.float32 of shape {wanted}")
    if levels.min() < -bitmap.LARGEST_LEVEL or not scales.isfinite().all():
        raise ValueError(f"{prefix}weight holds a level of -128, or a scale that is not finite")
    if is_joined and _is_shifted(mask, levels, scales):
        raise ValueError(f"{prefix}bitmap is damaged: it does not keep as many values as {prefix}weight has")
    return mask, (levels, scales), INPUTS[fields[3]]


def _tensor(state: Mapping[str, Any], key: str) -> Tensor:
    if key not in state:
        raise ValueError(f"the checkpoint lacks {key}; was it saved before compress()?")
    if not has_memory(tensor := state[key]):
        raise ValueError(f"{key} is not an ordinary tensor")
    detached: Tensor = tensor.detach()
    return detached


def _scales_at(mask: BitmapMask) -> int:
    return -(-bitmap.stored_length(mask) // 64) * 64


def _joined_length(mask: BitmapMask) -> int:
    outs, groups = bitmap.scales_shape(mask)
    return _scales_at(mask) + 4 * outs * groups


def split(mask: BitmapMask, joined: Tensor) -> tuple[Tensor, Tensor]:
    """A view of the levels, and a copy of the scales, of an int8 vector of format 1."""
    scales = joined[_scales_at(mask) :].clone().view(torch.float32)
    return joined[: bitmap.stored_length(mask)], scales.view(bitmap.scales_shape(mask))


def _is_shifted(mask: BitmapMask, levels: Tensor, scales: Tensor) -> bool:
    """Format 1 rounds its length up, which hides a bit too few or too many. Where the zeros start shows it.

    The last level may itself be zero. Then the groups tell: each was scaled to reach the largest level.
    """
    if levels[mask.nnz :].any():
        return True
    if mask.is_full or levels[mask.nnz - 1]:
        return False
    unscaled = levels, torch.ones_like(scales)
    for start, stop in bitmap.row_ranges(mask):
        strip = bitmap.dense_strip(mask, unscaled, start, stop, torch.float32)
        peaks = bitmap.quantised(strip, bitmap.GROUP)[1]
        if ((peaks != 1) & (scales[start:stop] > bitmap.LEAST_PEAK)).any():
            return True
    return False
