"""`BitmapMask`: a matrix's pattern as a bit for each entry, for weights too large for an index each."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from sparta_tune.masks import csr
from sparta_tune.masks.mask import Mask

WORD = 64
"""A row is padded with zeros to a multiple of this many bits."""
_ONES = (
    np.unpackbits(np.arange(1 << 16, dtype=np.uint16).view(np.uint8)).reshape(-1, 16).sum(1, dtype=np.uint8)
)


class BitmapMask(Mask):
    """It equals the `Mask` of the same entries, and has the same digest.

    `BitmapMask(bitmap, shape)` copies uint8 `(rows, ceil(columns / 8))`, in which column `c` is bit `c % 8`
    of byte `c // 8`. Whatever needs all the indices at once, as `indices` and `T` do, builds them each time.
    """

    __slots__ = ("_bits", "_indptr", "_shape")

    def __init__(self, bitmap: np.ndarray, shape: Iterable[int]) -> None:
        rows, columns = self._shape = _matrix(shape)
        if (bitmap.dtype, bitmap.shape) != (np.uint8, (rows, -(-columns // 8))):
            raise ValueError(
                f"the bitmap is {bitmap.dtype} of shape {bitmap.shape}, "
                f"expected uint8 of shape {(rows, -(-columns // 8))} for a matrix of {self._shape}"
            )
        if columns % 8 and (bitmap[:, -1] >> columns % 8).any():
            raise ValueError(f"the bitmap has bits set beyond its {columns} columns")
        bits = np.zeros((rows, -(-columns // WORD) * WORD // 8), np.uint8)
        bits[:, : bitmap.shape[1]] = bitmap
        lengths = np.zeros(rows, np.int64)
        for start, stop in csr.strip_ranges(rows, columns):
            lengths[start:stop] = _ONES.take(bits[start:stop].view(np.uint16)).sum(1, dtype=np.int64)
        self._hold(bits, lengths)

    def _hold(self, bits: np.ndarray, lengths: np.ndarray) -> None:
        if len(bits) > 1 and (lengths == self._shape[1]).all():
            bits = np.broadcast_to(bits[0].copy(), bits.shape)
        self._bits, self._indptr, self._digest = bits, csr.offsets(lengths), None
        self._bits.flags.writeable = self._indptr.flags.writeable = False

    @classmethod
    def full(cls, shape: Iterable[int]) -> BitmapMask:
        """Every entry. The rows share one row of bits."""
        rows, columns = shape = _matrix(shape)
        mask = cls(packed(np.ones((1, columns), bool)), (1, columns))
        mask._shape = shape
        mask._hold(np.broadcast_to(mask._bits, (rows, mask._bits.shape[1])), np.full(rows, columns))
        return mask

    @classmethod
    def of(cls, mask: Mask) -> BitmapMask:
        """The same entries as a matrix's `mask`."""
        if isinstance(mask, BitmapMask):
            return mask
        rows, columns = _matrix(mask.shape)
        bitmap = np.empty((rows, -(-columns // 8)), np.uint8)
        for start, stop in csr.strip_ranges(rows, columns):
            bitmap[start:stop] = packed(mask.strip(start, stop).numpy())
        return cls(bitmap, mask.shape)

    @classmethod
    def from_nonzeros(cls, tensor: Any) -> BitmapMask:
        """The non-zeros of a matrix. `-0.0` is zero, and NaN is kept."""
        matrix = torch.as_tensor(tensor).detach()
        rows, columns = _matrix(matrix.shape)
        bitmap = np.empty((rows, -(-columns // 8)), np.uint8)
        for start, stop in csr.strip_ranges(rows, columns):
            bitmap[start:stop] = packed(matrix[start:stop].to(torch.bool, copy=True).cpu().numpy())
        return cls(bitmap, matrix.shape)

    @property
    def bits(self) -> np.ndarray:
        """uint8, read-only, with rows of whole words. Where every entry is kept, their stride is zero."""
        return self._bits

    @property
    def bitmap(self) -> np.ndarray:
        """`bits` without the padding, as the constructor takes it."""
        return self._bits[:, : -(-self._shape[1] // 8)]

    @property
    def is_full(self) -> bool:
        return self.nnz == self._shape[0] * self._shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    matrix_shape = shape

    @property
    def ndim(self) -> int:
        return 2

    @property
    def indptr(self) -> np.ndarray:
        return self._indptr

    @property
    def nnz(self) -> int:
        return int(self._indptr[-1])

    @property
    def digest(self) -> str:
        if self._digest is None:
            digest = hashlib.sha256(repr(self._shape).encode())
            digest.update(np.ascontiguousarray(self._indptr, "<i8").data)
            for start, stop in csr.strip_ranges(*self._shape):
                digest.update(np.ascontiguousarray(self._columns(start, stop), "<i4").data)
            self._digest = digest.hexdigest()
        return self._digest

    def strip(self, start: int, stop: int) -> torch.Tensor:
        return torch.from_numpy(self._kept(start, stop))

    def column_counts(self, start: int, stop: int) -> np.ndarray:
        counts = np.zeros(self._shape[1], np.int64)
        for top in range(start, stop, 255):
            counts += self._kept(top, min(stop, top + 255)).view(np.uint8).sum(0, dtype=np.uint8)
        return counts

    def _kept(self, start: int, stop: int) -> np.ndarray:
        return np.unpackbits(self._bits[start:stop], 1, self._shape[1], "little").view(bool)

    def _columns(self, start: int, stop: int) -> np.ndarray:
        every = np.tile(np.arange(self._shape[1], dtype=np.int32), stop - start)
        return every if self.is_full else every.take(np.flatnonzero(self._kept(start, stop)))

    @property
    def _csr(self) -> csr.Csr:  # type: ignore[override]
        indices = np.empty(self.nnz, np.int32)
        for start, stop in csr.strip_ranges(*self._shape):
            indices[self._indptr[start] : self._indptr[stop]] = self._columns(start, stop)
        return csr.Csr(self._indptr, indices, self._shape)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_full:
            return BitmapMask.full, (self._shape,)
        return BitmapMask, (self.bitmap, self._shape)


def packed(kept: np.ndarray) -> np.ndarray:
    """The bitmap of a 2-D bool array."""
    return np.packbits(np.ascontiguousarray(kept), 1, "little")


def _matrix(shape: Iterable[int]) -> tuple[int, int]:
    sizes = csr.check_shape(shape)
    if len(sizes) != 2:
        raise ValueError(f"a bitmap is the pattern of a matrix, not of shape {sizes}")
    return sizes[0], sizes[1]
