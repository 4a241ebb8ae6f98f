"""The arrays behind a mask, their size limits, and the operations that keep them canonical.

A pattern of any rank is CSR over its matrix view, ``(prod(shape[:-1]), shape[-1])``. Canonical means
int64 offsets and int32 columns that are sorted and unique in each row, so equal patterns have equal bytes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:
    import scipy.sparse

MAX_ROWS = 2**27  # Even an empty row costs 8 bytes: this holds the offsets to 1 GiB.
MAX_COLUMNS = 2**31 - 1
MAX_NNZ = 2**31 - 1
_ROWS_OF_ANY_FILE = 2**22
_ROWS_PER_BYTE = 64
STRIP_ENTRIES = 2**19  # How much of a mask is dense at a time. Small enough to stay in cache.

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Csr:
    indptr: np.ndarray
    indices: np.ndarray
    shape: Shape


def matrix_shape(shape: Shape) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def check_shape(shape: Iterable[int]) -> Shape:
    """Return `shape` as a tuple of ints, or refuse it before anything is allocated."""
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"a mask's shape must be a sequence of integers, got {shape!r}") from None
    if not sizes or min(sizes) < 0:
        raise ValueError(f"a mask needs at least one axis and no negative size, got shape {sizes}")
    rows, cols = matrix_shape(sizes)
    if rows > MAX_ROWS:
        raise ValueError(f"shape {sizes} has {rows:,} rows, and a mask's limit is {MAX_ROWS:,}")
    if cols > MAX_COLUMNS:
        raise ValueError(f"shape {sizes} has {cols:,} columns, and a mask's limit is {MAX_COLUMNS:,}")
    return sizes


def check_stored_shape(shape: Iterable[int], file_bytes: int) -> Shape:
    """As `check_shape`. Empty rows take memory but no room in a file, so a small one may not claim many."""
    sizes = check_shape(shape)
    rows, most = matrix_shape(sizes)[0], max(_ROWS_OF_ANY_FILE, _ROWS_PER_BYTE * file_bytes)
    if rows > most:
        raise ValueError(
            f"it claims {rows:,} rows, and the limit for a file of {file_bytes:,} bytes is {most:,}: "
            "if the shape is right, read it with SciPy and pass the matrix to Mask"
        )
    return sizes


def check_nnz(nnz: int) -> None:
    if not 0 <= nnz <= MAX_NNZ:
        raise ValueError(f"{nnz:,} kept entries is outside a mask's limit of 0 to {MAX_NNZ:,}")


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Row offsets from row lengths, with the total checked against the limit."""
    indptr = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=indptr[1:])
    check_nnz(int(indptr[-1]))
    return indptr


def row_indices(csr: Csr) -> np.ndarray:
    return np.repeat(np.arange(len(csr.indptr) - 1, dtype=np.int32), np.diff(csr.indptr))


def flat_indices(csr: Csr) -> np.ndarray:
    rows, cols = matrix_shape(csr.shape)
    flat = np.repeat(np.arange(rows, dtype=np.int64) * cols, np.diff(csr.indptr))
    flat += csr.indices
    return flat


def from_flat(flat: np.ndarray, shape: Shape) -> Csr:
    """From sorted, unique row-major positions."""
    rows, cols = matrix_shape(shape)
    check_nnz(len(flat))
    row_starts = np.arange(rows + 1, dtype=np.int64) * cols
    indptr = np.searchsorted(flat, row_starts).astype(np.int64, copy=False)
    indices = flat - np.repeat(row_starts[:-1], np.diff(indptr))
    return Csr(indptr, indices.astype(np.int32), shape)


def _integer_vector(values: Any, name: str) -> np.ndarray:
    array = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a vector, got shape {array.shape}")
    if array.size == 0:
        return np.zeros(0, np.int64)  # NumPy reads an empty list as floats.
    if array.dtype.kind not in "iu":
        raise ValueError(f"{name} must be integers, got {array.dtype}")
    return array


def index_vector(values: Any, name: str, size: int) -> np.ndarray:
    array = _integer_vector(values, f"{name} indices")
    if array.size and (array.min() < 0 or array.max() >= size):
        at = int(np.argmax((array < 0) | (array >= size)))
        raise ValueError(f"{name} index {array[at]} (entry {at}) is out of range for {size} {name}s")
    return array


def _from_unordered_flat(flat: np.ndarray, shape: Shape) -> Csr:
    flat.sort()
    first = np.ones(len(flat), bool)
    first[1:] = flat[1:] != flat[:-1]
    return from_flat(flat[first], shape)


def from_coordinates(rows: Any, cols: Any, shape: Iterable[int]) -> Csr:
    """From coordinates in the matrix view, in any order and with any repeats."""
    shape = check_shape(shape)
    height, width = matrix_shape(shape)
    rows, cols = index_vector(rows, "row", height), index_vector(cols, "column", width)
    if len(rows) != len(cols):
        raise ValueError(f"got {len(rows)} row indices and {len(cols)} column indices; expected as many")
    return _from_unordered_flat(rows.astype(np.int64) * width + cols.astype(np.int64), shape)


def from_compressed(indptr: Any, indices: Any, shape: Iterable[int], *, require_sorted: bool = False) -> Csr:
    """From CSR arrays that are not trusted, and are copied."""
    shape = check_shape(shape)
    rows, cols = matrix_shape(shape)
    indptr = _integer_vector(indptr, "row offsets").astype(np.int64)
    indices = index_vector(indices, "column", cols).astype(np.int32)
    check_nnz(len(indices))
    if len(indptr) != rows + 1:
        raise ValueError(f"got {len(indptr)} row offsets, expected {rows + 1} for shape {shape}")
    if indptr[0] != 0 or indptr[-1] != len(indices):
        raise ValueError(
            f"row offsets run from {indptr[0]} to {indptr[-1]}, "
            f"expected 0 to {len(indices)} (the number of column indices)"
        )
    falls = indptr[1:] < indptr[:-1]
    if falls.any():
        row = int(falls.argmax())
        raise ValueError(f"row offsets must not decrease, but row {row} has {indptr[row]}, {indptr[row + 1]}")

    csr = Csr(indptr, indices, shape)
    in_order = np.ones(len(indices) + 1, bool)
    in_order[1:-1] = indices[1:] > indices[:-1]
    in_order[indptr] = True  # The first entry of a row has nothing to follow.
    if in_order.all():
        return csr
    if require_sorted:
        at = int(in_order.argmin())
        row = int(np.searchsorted(indptr, at, side="right")) - 1
        raise ValueError(
            f"columns must increase in each row, but row {row} has {indices[at - 1]}, {indices[at]}"
        )
    return _from_unordered_flat(flat_indices(csr), shape)


def strip_ranges(rows: int, entries_per_row: int) -> Iterator[tuple[int, int]]:
    step = max(1, STRIP_ENTRIES // max(1, entries_per_row))
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def from_strip(strip: np.ndarray) -> Csr:
    """From a small 2-D bool array. One flat search is several times faster than a 2-D `nonzero`."""
    return from_flat(np.flatnonzero(strip), strip.shape)


def to_strip(csr: Csr, start: int, stop: int) -> np.ndarray:
    """Rows `start` to `stop` as a bool array."""
    cols = csr.shape[-1]
    dense = np.zeros((stop - start, cols), bool)
    for top, bottom in strip_ranges(len(dense), cols):
        indptr = csr.indptr[start + top : start + bottom + 1]
        part = Csr(indptr, csr.indices[indptr[0] : indptr[-1]], (bottom - top, cols))
        dense[top:bottom].reshape(-1)[flat_indices(part)] = True
    return dense


def stack_rows(parts: Iterable[Csr], shape: Shape) -> Csr:
    """Join consecutive runs of rows, stopping as soon as they pass the limit."""
    lengths, indices, nnz = [np.zeros(0, np.int64)], [np.zeros(0, np.int32)], 0
    for part in parts:
        nnz += len(part.indices)
        check_nnz(nnz)
        lengths.append(np.diff(part.indptr))
        indices.append(part.indices)
    return Csr(offsets(np.concatenate(lengths)), np.concatenate(indices), shape)


def take_rows(csr: Csr, rows: np.ndarray, shape: Shape) -> Csr:
    """The given rows in the given order, repeats allowed."""
    lengths = np.diff(csr.indptr)[rows]
    indptr = offsets(lengths)
    indices = np.empty(indptr[-1], np.int32)
    for top, bottom in strip_ranges(len(rows), int(lengths.max(initial=0))):
        begin, end = indptr[top], indptr[bottom]
        shifts = np.repeat(csr.indptr[rows[top:bottom]] - indptr[top:bottom], lengths[top:bottom])
        indices[begin:end] = csr.indices[shifts + np.arange(begin, end)]
    return Csr(indptr, indices, shape)


def broadcast(csr: Csr, shape: Shape) -> Csr:
    """Repeat along every axis but the last. The caller has checked that the shapes broadcast."""
    if shape == csr.shape:
        return csr
    rows = np.arange(len(csr.indptr) - 1).reshape(csr.shape[:-1])
    return take_rows(csr, np.broadcast_to(rows, shape[:-1]).ravel(), shape)


def to_scipy(csr: Csr, data: np.ndarray | None = None) -> scipy.sparse.csr_array:
    """A SciPy view that shares the column indices."""
    import scipy.sparse

    if data is None:
        data = np.ones(len(csr.indices), bool)
    # SciPy would widen the columns to match int64 offsets.
    return scipy.sparse.csr_array(
        (data, csr.indices, csr.indptr.astype(np.int32)), shape=matrix_shape(csr.shape)
    )


def transpose(csr: Csr, data: np.ndarray | None = None) -> tuple[Csr, np.ndarray]:
    """Swap the last two axes with a counting sort, carrying one datum per entry along."""
    *batch, height, width = csr.shape
    shape = check_shape((*batch, width, height))
    matrices = math.prod(batch)
    if matrices != 1 and len(csr.indices):
        # Lay the matrices along a diagonal, so that one sort transposes them all.
        indices = csr.indices + row_indices(csr) // height * width
    else:
        indices = csr.indices
    diagonal = Csr(csr.indptr, indices, (matrices * height, matrices * width))
    by_column = to_scipy(diagonal, data).tocsc()
    indices = by_column.indices if matrices == 1 else by_column.indices % max(height, 1)
    indptr = by_column.indptr.astype(np.int64)
    return Csr(indptr, indices.astype(np.int32, copy=False), shape), by_column.data


def combine(left: Csr, right: Csr, *, union: bool) -> Csr:
    """The union or the intersection, with every axis but the last broadcast."""
    mismatch = ValueError(
        f"masks of shapes {left.shape} and {right.shape} cannot be combined: "
        "their last axes must be equal and the others must broadcast"
    )
    if left.shape[-1] != right.shape[-1]:
        raise mismatch
    try:
        shape = np.broadcast_shapes(left.shape, right.shape)
    except ValueError:
        raise mismatch from None
    shape = check_shape(shape)
    a, b = to_scipy(broadcast(left, shape)), to_scipy(broadcast(right, shape))
    result = a + b if union else a.multiply(b)
    return from_compressed(result.indptr, result.indices, shape)
