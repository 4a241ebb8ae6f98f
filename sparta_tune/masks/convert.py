"""Patterns from what users already have: dense, additive, torch sparse, SciPy, or a function."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from sparta_tune.masks import csr, patterns
from sparta_tune.masks.csr import Csr

Dense = torch.Tensor | np.ndarray

_NUMPY_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float32, torch.float64)

# BERT-style masks drop with -10,000, which bfloat16 rounds to this.
_ADDITIVE_DROP = -9984


def is_scipy(x: object) -> bool:
    # Whoever holds a SciPy matrix has imported SciPy: nobody else should pay for that import.
    module = sys.modules.get("scipy.sparse")
    return module is not None and module.issparse(x)


def is_torch_sparse(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.layout != torch.strided


def as_dense(x: Any) -> Dense:
    """`x` as a tensor or a numeric array, without copying either."""
    if isinstance(x, torch.Tensor):
        if x.is_meta:
            raise ValueError("a tensor on the meta device has no values to read a mask from")
        return x.detach()
    if isinstance(x, np.ndarray | list | tuple):
        array = np.asarray(x)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"expected bools or numbers, got values of dtype {array.dtype}")
        return array
    raise TypeError(
        "expected a Mask, a bool or 0/1 tensor or array, a torch sparse tensor, a SciPy sparse matrix "
        f"or a BlockMask, got {type(x).__name__} (Mask.load reads files, Mask.from_function calls functions)"
    )


def _strips(x: Any) -> Iterator[Dense]:
    """Consecutive rows of the matrix view. Only a strip is ever copied, whatever the strides."""
    if x.ndim == 1:
        yield x[None]
    elif x.ndim > 2 and math.prod(x.shape[1:]) > csr.STRIP_ENTRIES:
        for index in range(len(x)):
            yield from _strips(x[index])
    else:
        for start, stop in csr.strip_ranges(len(x), math.prod(x.shape[1:])):
            strip = x[start:stop]
            yield strip.reshape(csr.matrix_shape(tuple(strip.shape)))


def _scan(x: Dense, keep: Callable[[Any], Dense]) -> Csr:
    """Apply `keep` strip by strip, in NumPy where possible: its comparisons are faster than torch's."""
    shape = csr.check_shape(x.shape)
    if isinstance(x, torch.Tensor) and x.is_cpu and x.dtype in _NUMPY_DTYPES:
        x = np.from_dlpack(x.resolve_neg())  # `numpy()` would forbid resizing its storage from then on
    kept = (keep(strip) for strip in _strips(x))
    on_host = (strip.numpy(force=True) if isinstance(strip, torch.Tensor) else strip for strip in kept)
    return csr.stack_rows(map(csr.from_strip, on_host), shape)


def from_nonzeros(x: Any) -> Csr:
    if is_torch_sparse(x):
        return from_torch_sparse(x, drop_zeros=True)
    if is_scipy(x):
        return from_scipy(x, drop_zeros=True)
    return _scan(as_dense(x), lambda strip: strip != 0)


def _zero_or_one(strip: Any) -> Dense:
    if strip.dtype in (torch.bool, np.bool_):
        return strip
    kept = strip != 0
    other = kept & (strip != 1)
    if other.any():
        raise ValueError(
            f"a dense mask holds only 0 and 1, found {strip[other][0].item()}: use Mask.from_nonzeros "
            "for a pruned weight, or Mask.from_additive for a mask that is added to scores"
        )
    return kept


def from_binary(x: Any) -> Csr:
    return _scan(as_dense(x), _zero_or_one)


def _zero_or_dropped(strip: Any) -> Dense:
    if strip.dtype in (torch.bool, np.bool_):
        raise ValueError("an additive mask holds 0 and -inf, got bools: use Mask(x), where True means keep")
    if isinstance(strip, torch.Tensor):
        strip = strip.cpu().double().numpy()
    kept = strip == 0
    other = ~(kept | (strip <= _ADDITIVE_DROP))
    if other.any():
        raise ValueError(
            "an additive mask holds only 0 (keep) and -inf or values of -10,000 and below (drop), found "
            f"{strip[other][0].item()}: a bias, such as ALiBi, is not a mask"
        )
    return kept


def from_additive(x: Any) -> Csr:
    if is_torch_sparse(x) or is_scipy(x):
        raise TypeError("an additive mask must be a dense tensor or array, got a sparse one")
    return _scan(as_dense(x), _zero_or_dropped)


def from_function(fn: Callable[..., Any], shape: Iterable[int]) -> Csr:
    shape = csr.check_shape(shape)
    rows, cols = csr.matrix_shape(shape)

    def evaluate(start: int, stop: int) -> Csr:
        leading = np.unravel_index(np.arange(start, stop), shape[:-1]) if len(shape) > 1 else ()
        row_index = (torch.tensor(axis, device="cpu")[:, None] for axis in leading)
        col_index = torch.arange(cols, device="cpu")[None]  # New for each strip: `fn` may write to it.
        kept = torch.as_tensor(fn(*row_index, col_index))
        strip = np.asarray(_zero_or_one(kept.cpu()))
        try:
            strip = np.broadcast_to(strip, (stop - start, cols))
        except ValueError:
            raise ValueError(
                f"the mask's function returned shape {strip.shape} for indices that broadcast to "
                f"{(stop - start, cols)}"
            ) from None
        return csr.from_strip(strip)

    return csr.stack_rows((evaluate(*bounds) for bounds in csr.strip_ranges(rows, cols)), shape)


def from_scipy(matrix: Any, *, drop_zeros: bool = False) -> Csr:
    """A stored zero is kept: it is a value that happens to be 0. A stored False can only mean dropped."""
    stored = _stored_entries(matrix)
    if not drop_zeros and matrix.dtype != bool:
        return stored
    coo = matrix.tocoo()
    nonzero = coo.data != 0
    return stored if nonzero.all() else _from_axes(tuple(axis[nonzero] for axis in coo.coords), stored.shape)


def _stored_entries(matrix: Any) -> Csr:
    # SciPy's conversions trust the offsets and can crash on damaged ones, so those are read here.
    shape = csr.check_shape(matrix.shape)
    if matrix.format == "csr":
        return csr.from_compressed(matrix.indptr, matrix.indices, shape)
    if matrix.format == "csc":
        return csr.transpose(csr.from_compressed(matrix.indptr, matrix.indices, shape[::-1]))[0]
    if matrix.format == "bsr":
        height, width = matrix.blocksize
        layout = csr.from_compressed(matrix.indptr, matrix.indices, (shape[0] // height, shape[1] // width))
        return patterns.from_blocks(layout, (height, width))
    return _from_axes(matrix.tocoo().coords, shape)


def from_torch_sparse(tensor: torch.Tensor, *, drop_zeros: bool = False) -> Csr:
    """Any layout, with stored zeros read as `from_scipy` reads them."""
    shape = csr.check_shape(tensor.shape)
    coo = tensor.detach().cpu().to_sparse_coo().coalesce()
    values = coo.values()
    by_value = drop_zeros or values.dtype == torch.bool
    kept = values != 0 if by_value else torch.ones_like(values, dtype=torch.bool)
    entry, *dense_axes = np.nonzero(kept.numpy())  # Hybrid tensors store a dense slice for each index.
    return _from_axes((*coo.indices().numpy()[:, entry], *dense_axes), shape)


def _from_axes(axes: tuple[np.ndarray, ...], shape: csr.Shape) -> Csr:
    *leading, cols = axes
    if len(leading) == 1:
        rows = leading[0]
    else:
        rows = np.ravel_multi_index(leading, shape[:-1]) if leading else np.zeros_like(cols)
    return csr.from_coordinates(rows, cols, shape)
