"""Weights that are saved as several tensors: `compress`'s layers, and compressed-tensors' bitmasks."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from sparta_tune.checkpoints.files import Stored, held, tensors
from sparta_tune.masks import BitmapMask, Mask
from sparta_tune.nn import bitmap_state, csr
from sparta_tune.ops import bitmap

_BITMASK_KEYS = ("compressed", "bitmask", "shape", "row_offsets")
_QUANTISATION_KEYS = ("weight_scale", "weight_zero_point", "weight_g_idx")
_ACTIVATION_KEYS = ("input_scale", "input_zero_point", "output_scale", "output_zero_point")
"""They say how another runtime would round activations, and are no part of the weight."""


@dataclass(frozen=True)
class Compressed:
    """The weight of a layer that `compress` made. It is `(out, in)`, whatever the layer was before."""

    mask: Mask
    stored: bitmap.Stored
    dtype: torch.dtype
    """That of the layer's inputs."""

    def storage_for(self, dtype: torch.dtype) -> torch.dtype:
        """In a model of `dtype`, the values follow it, unless they were saved narrower than their inputs."""
        saved = bitmap.parts(self.stored)[0].dtype
        return dtype if saved is self.dtype else saved


@dataclass(frozen=True)
class Entry:
    """One of the model's tensors, however it is stored. A bitmask's is read as a dense tensor."""

    layout: Literal["dense", "bitmask", "compressed"]
    ndim: int
    shape: Callable[[], tuple[int, ...]]
    read: Callable[[], Tensor | Compressed]


def entries(path: Path) -> dict[str, Entry]:
    """By the names that a dense model would have saved them under. Only the files' headers are read now."""
    stored, found = tensors(path), dict[str, Entry]()
    used: set[str] = set()
    for name in stored:
        key = name.rpartition(".")[2]
        prefix = name.removesuffix(key)
        layer = prefix.removesuffix("weight.")  # as compressed-tensors named them before 0.9
        if key in ("header", "weight") and (pattern := _pattern_keys(stored, prefix)):
            keys = [prefix + key for key in (*pattern, "weight", *["scales"] * (prefix + "scales" in stored))]
            shape = functools.partial(_sizes, stored, prefix + "header", slice(1, 3))
            entry = Entry("compressed", 2, shape, functools.partial(_compressed, stored, prefix, keys))
        elif key in ("compressed", "bitmask") and sum(prefix + key in stored for key in _BITMASK_KEYS) > 1:
            keys = [prefix + key for key in _BITMASK_KEYS]
            shape = functools.partial(_sizes, stored, prefix + "shape", slice(None))
            entry = Entry("bitmask", 2, shape, functools.partial(_bitmask, stored, prefix, layer))
        else:
            continue
        found[layer + "weight"] = entry
        used.update(keys, (layer + key for key in _QUANTISATION_KEYS + _ACTIVATION_KEYS))
    plain = {
        name: Entry("dense", len(tensor.shape), functools.partial(tuple, tensor.shape), tensor.read)
        for name, tensor in stored.items()
        if name not in used
    }
    # A quantised layer that was not sparse enough for a bitmask, among those that were.
    for name in plain.copy() if any(entry.layout == "bitmask" for entry in found.values()) else ():
        if name.endswith("weight") and f"{name}_scale" in plain:
            layer = name.removesuffix("weight")
            read = functools.partial(_scaled, stored, layer)
            plain = {
                k: v
                for k, v in plain.items()
                if k.removeprefix(layer) not in _QUANTISATION_KEYS + _ACTIVATION_KEYS
            }
            plain[name] = Entry("bitmask", 2, plain[name].shape, read)
    return plain | found


def _pattern_keys(stored: Mapping[str, Stored], prefix: str) -> tuple[str, ...]:
    """Those that `compress`'s layer here should have, if there is one. Any two of its tensors tell."""
    has_header = prefix + "header" in stored
    is_flat = prefix + "weight" in stored and len(stored[prefix + "weight"].shape) == 1
    for keys in (csr.PATTERN_KEYS, bitmap_state.PATTERN_KEYS):
        if (has_header or is_flat) and any(prefix + key in stored for key in keys[1:]):
            return keys
    return bitmap_state.PATTERN_KEYS if has_header and is_flat else ()


def _read(stored: Mapping[str, Stored], name: str) -> Tensor:
    if name not in stored:
        raise ValueError(f"the checkpoint lacks {name}")
    tensor = stored[name].read()
    if tensor.layout is torch.strided and tensor.numel() > held(tensor):
        raise ValueError(f"{name} claims {tensor.numel():,} values, and holds {held(tensor):,}")
    return tensor


def _sizes(stored: Mapping[str, Stored], name: str, part: slice) -> tuple[int, ...]:
    tensor = _read(stored, name)
    sizes = tuple(tensor.flatten()[:8].tolist()[part])
    if tensor.is_floating_point() or len(sizes) != 2 or min(sizes) < 0:
        raise ValueError(f"{name} gives the shape {sizes}, expected the two sizes of a matrix")
    return sizes


def _compressed(stored: Mapping[str, Stored], prefix: str, keys: list[str]) -> Compressed:
    state, shape = {key: _read(stored, key) for key in keys}, _sizes(stored, prefix + "header", slice(1, 3))
    values = state[prefix + "weight"]
    if prefix + "bitmap" in keys:
        return Compressed(*bitmap_state.read(state, prefix, shape, has_bias=False))
    try:
        return Compressed(csr.read_pattern(state, prefix, shape, has_bias=False), values, values.dtype)
    except ValueError as error:
        raise ValueError(f"{prefix}weight: {error}") from None


def _bitmask(stored: Mapping[str, Stored], prefix: str, layer: str) -> Tensor:
    """`sparse-bitmask` and `sparse-24-bitmask` differ only in the shapes of their tensors."""
    shape = _sizes(stored, prefix + "shape", slice(None))
    values, bits = _read(stored, prefix + "compressed"), _read(stored, prefix + "bitmask")
    in_rows, values = values.dim() == 2, values.flatten()
    if bits.dtype is not torch.uint8:
        raise ValueError(f"{prefix}bitmask is {bits.dtype}, expected torch.uint8")
    try:
        mask = BitmapMask(bits.numpy(), shape)
    except ValueError as error:
        raise ValueError(f"{prefix}bitmask: {error}") from None
    if len(values) != mask.nnz:
        raise ValueError(f"{prefix}compressed has {len(values):,} values, but its bitmask keeps {mask.nnz:,}")
    if in_rows and not _is_two_of_four(mask):
        raise ValueError(f"{prefix}bitmask is damaged: it does not keep two of every four weights")
    offsets = prefix + "row_offsets"
    if offsets in stored and not np.array_equal(_read(stored, offsets).long().numpy(), mask.indptr[:-1]):
        raise ValueError(f"{offsets} disagrees with its bitmask")
    if not _are_levels(values):
        return bitmap.dense(mask, values)
    if layer + "weight_scale" not in stored:
        raise ValueError(
            f"{prefix}compressed is {values.dtype}, and the checkpoint lacks {layer}weight_scale"
        )
    levels = bitmap.dense(mask, values.to(torch.bfloat16) if values.itemsize == 1 else values)
    return _dequantised(stored, layer, levels)


def _is_two_of_four(mask: BitmapMask) -> bool:
    """With half of the weights kept in all, no four may have more than two."""
    crowded = np.array([max((byte & 15).bit_count(), (byte >> 4).bit_count()) > 2 for byte in range(256)])
    return 2 * mask.nnz == math.prod(mask.shape) and not crowded[mask.bitmap].any()


def _are_levels(values: Tensor) -> bool:
    """Wider floats are the weights themselves: their scales only say how another runtime would round them."""
    return not values.is_floating_point() or values.itemsize == 1


def _scaled(stored: Mapping[str, Stored], layer: str) -> Tensor:
    values = stored[layer + "weight"].read()
    return _dequantised(stored, layer, values) if _are_levels(values) else values


def _dequantised(stored: Mapping[str, Stored], layer: str, levels: Tensor) -> Tensor:
    """Symmetric int8 or float8, with a scale for the tensor, each row, or each group of a row's inputs."""
    scales = _read(stored, layer + "weight_scale")
    if layer + "weight_g_idx" in stored:
        raise ValueError(f"{layer}weight_g_idx orders its groups, a layout that sparta_tune does not read")
    if layer + "weight_zero_point" in stored and _read(stored, layer + "weight_zero_point").float().any():
        raise ValueError(f"{layer}weight_zero_point is not zero, and sparta_tune reads only symmetric levels")
    grid = scales.reshape(1, 1) if scales.numel() == 1 else scales
    fits = levels.dim() == grid.dim() == 2 and len(grid) in (1, len(levels)) and grid.numel()
    if not fits or levels.shape[1] % grid.shape[1] or not scales.is_floating_point() or scales.itemsize == 1:
        raise ValueError(
            f"{layer}weight_scale is {scales.dtype} of shape {tuple(scales.shape)}, expected floats for the "
            f"tensor, the rows or the rows' groups of a weight of {tuple(levels.shape)}"
        )
    groups = levels.to(scales.dtype, copy=True).view(len(levels), grid.shape[1], -1)
    return groups.mul_(grid[..., None]).view(levels.shape)
