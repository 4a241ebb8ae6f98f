"""`Mask`, an immutable sparsity pattern, and `as_mask`, the one way that modules accept one."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch

from sparta_tune.masks import convert, csr, files, flex, patterns
from sparta_tune.masks.csr import Csr
from sparta_tune.masks.patterns import Size

if TYPE_CHECKING:
    import scipy.sparse
    from torch.nn.attention.flex_attention import BlockMask

MaskLike: TypeAlias = Any
"""A Mask, a bool or 0/1 tensor, array or nested list, a torch or SciPy sparse matrix, or a BlockMask."""


class Mask:
    """Which entries of a tensor are kept. **True means keep.**

    `Mask(x)` takes another Mask, a bool or 0/1 tensor, array or nested list, a torch sparse tensor or a
    SciPy matrix (whose stored entries are kept, zeros included), or a FlexAttention BlockMask.

    It is stored as CSR over the matrix view, `(prod(shape[:-1]), shape[-1])`: 4 bytes for each kept entry
    and 8 for each row. Masks with the same shape and entries are equal, however they were built.
    """

    __slots__ = ("__weakref__", "_csr", "_digest")
    __array_ufunc__ = None  # Makes `array | mask` come here, not loop over the array.

    _csr: Csr
    _digest: str | None

    def __init__(self, x: MaskLike) -> None:
        self._csr = _read(x)
        self._csr.indptr.flags.writeable = False
        self._csr.indices.flags.writeable = False
        self._digest = x._digest if isinstance(x, Mask) else None

    # Building

    @classmethod
    def from_csr(cls, indptr: Any, indices: Any, shape: Iterable[int]) -> Mask:
        """From row offsets and columns of the matrix view. Columns may be unsorted or repeated."""
        return cls(csr.from_compressed(indptr, indices, shape))

    @classmethod
    def from_coo(cls, rows: Any, cols: Any, shape: Iterable[int]) -> Mask:
        """From coordinates in the matrix view, in any order and with any repeats."""
        return cls(csr.from_coordinates(rows, cols, shape))

    @classmethod
    def from_nonzeros(cls, tensor: Any) -> Mask:
        """The non-zeros of a tensor or array. `-0.0` is zero, and NaN is kept."""
        return cls(convert.from_nonzeros(tensor))

    @classmethod
    def from_block_mask(cls, block_mask: BlockMask) -> Mask:
        """What FlexAttention keeps under `block_mask`. Its `mask_mod` runs on the partial blocks only."""
        return cls(flex.from_block_mask(block_mask))

    @classmethod
    def from_function(cls, fn: Callable[..., Any], shape: Iterable[int]) -> Mask:
        """Where `fn(rows, cols)` is true, evaluated a strip at a time.

        `fn` gets one int64 index tensor for each axis of `shape`, and they broadcast against each other.
        """
        return cls(convert.from_function(fn, shape))

    @classmethod
    def from_blocks(cls, layout: MaskLike, block: Size, size: Size | None = None) -> Mask:
        """Each kept entry of `layout` becomes a block of `block`, a side or `(height, width)`.

        `size` gives the last two axes where they are not whole multiples of the block.
        """
        return cls(patterns.from_blocks(_read(layout), block, size))

    @classmethod
    def from_additive(cls, tensor: Any) -> Mask:
        """From a mask that is added to scores: 0 keeps, and -inf or -10,000 and below drops."""
        return cls(convert.from_additive(tensor))

    # Attention patterns. `size` is a length or `(queries, keys)`. Query `i` stands at key `i + offset`:
    # 0 matches torch's `is_causal`, and `keys - queries` suits decoding with a cache.

    @classmethod
    def causal(cls, size: Size, *, offset: int = 0) -> Mask:
        """Each query sees the keys up to and including its own position."""
        return cls(patterns.strided(size, 1, True, offset))

    @classmethod
    def sliding_window(cls, size: Size, window: int, *, causal: bool = False, offset: int = 0) -> Mask:
        """Each query sees its own position and `window` keys on each side (if `causal`, only before)."""
        return cls(patterns.sliding_window(size, window, causal, offset))

    @classmethod
    def strided(cls, size: Size, stride: int, *, causal: bool = False, offset: int = 0) -> Mask:
        """Each query sees the keys a multiple of `stride` away, its own included."""
        return cls(patterns.strided(size, stride, causal, offset))

    @classmethod
    def global_tokens(
        cls, size: Size, tokens: int | Iterable[int], *, causal: bool = False, offset: int = 0
    ) -> Mask:
        """The first `tokens` positions, or those listed, see every key and are seen by every query."""
        return cls(patterns.global_tokens(size, tokens, causal, offset))

    # Files

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Mask:
        """Read a .smtx, .mtx, .npz or .npy file. A damaged one is a ValueError naming file and cause."""
        return cls(files.load(Path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the format that the suffix names, whole or not at all. Only .npz and .npy take any rank."""
        files.save(self._csr, Path(path))

    # Reading

    @property
    def shape(self) -> tuple[int, ...]:
        return self._csr.shape

    @property
    def ndim(self) -> int:
        return len(self._csr.shape)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return csr.matrix_shape(self._csr.shape)

    @property
    def indptr(self) -> np.ndarray:
        """Where each row of the matrix view starts in `indices`: int64, read-only."""
        return self._csr.indptr

    @property
    def indices(self) -> np.ndarray:
        """The column of each kept entry, sorted and unique in each row: int32, read-only."""
        return self._csr.indices

    @property
    def nnz(self) -> int:
        return len(self._csr.indices)

    @property
    def sparsity(self) -> float:
        """The fraction that is dropped."""
        size = math.prod(self.shape)
        return (size - self.nnz) / size if size else 0.0

    @property
    def digest(self) -> str:
        """SHA-256 of the shape and the entries, in hex. Computed once."""
        if self._digest is None:
            digest = hashlib.sha256(repr(self.shape).encode())
            digest.update(np.ascontiguousarray(self.indptr, "<i8").data)
            digest.update(np.ascontiguousarray(self.indices, "<i4").data)
            self._digest = digest.hexdigest()
        return self._digest

    def row_lengths(self) -> np.ndarray:
        return np.diff(self.indptr)

    def column_counts(self, start: int, stop: int) -> np.ndarray:
        """The kept entries in each column of rows `start` to `stop` of the matrix view."""
        return np.bincount(self.indices[self.indptr[start] : self.indptr[stop]], minlength=self.shape[-1])

    def row_indices(self) -> np.ndarray:
        """The matrix view's row of each kept entry: int32, built on each call."""
        return csr.row_indices(self._csr)

    def flat_indices(self) -> np.ndarray:
        """The row-major position of each kept entry: int64, built on each call."""
        return csr.flat_indices(self._csr)

    def strip(self, start: int, stop: int) -> torch.Tensor:
        """Rows `[start:stop]` of the matrix view as a bool tensor. The bounds act as in a slice."""
        start, stop, _ = slice(start, stop).indices(self.matrix_shape[0])
        return torch.from_numpy(csr.to_strip(self._csr, start, max(start, stop)))

    def to_dense(self, device: torch.device | str | None = None) -> torch.Tensor:
        """A new bool tensor, on the CPU unless `device` is given."""
        return self.strip(0, self.matrix_shape[0]).reshape(self.shape).to(device=device)

    def to_scipy(self) -> scipy.sparse.csr_array:
        """The matrix view as a new bool CSR array."""
        return csr.to_scipy(self._csr).copy()

    # Deriving

    @property
    def T(self) -> Mask:
        """The last two axes swapped, built on each use. A vector is its own transpose."""
        return Mask(csr.transpose(self._csr)[0]) if self.ndim > 1 else self

    def transposed_order(self) -> np.ndarray:
        """The int64 permutation `p` for which `values[p]` is in the row-major order of `self.T`."""
        order = np.arange(self.nnz, dtype=np.int64)
        return csr.transpose(self._csr, order)[1] if self.ndim > 1 else order

    def reshape(self, shape: Iterable[int]) -> Mask:
        """The same entries in the same row-major order. One size may be -1."""
        sizes, size = list(shape), math.prod(self.shape)
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0 and size % known == 0:
            sizes[sizes.index(-1)] = size // known
        if math.prod(sizes) != size:
            raise ValueError(f"a mask of shape {self.shape} cannot be reshaped to {tuple(sizes)}")
        target = csr.check_shape(sizes)
        if csr.matrix_shape(target) == self.matrix_shape:
            return Mask(Csr(self.indptr, self.indices, target))
        return Mask(csr.from_flat(self.flat_indices(), target))

    def __or__(self, other: MaskLike) -> Mask:
        return Mask(csr.combine(self._csr, _read(other), union=True))

    def __and__(self, other: MaskLike) -> Mask:
        return Mask(csr.combine(self._csr, _read(other), union=False))

    __ror__ = __or__
    __rand__ = __and__

    # Behaving as a value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mask):
            return NotImplemented
        if self.indptr is other.indptr and self.shape == other.shape:
            return True
        return self.shape == other.shape and self.nnz == other.nnz and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mask.from_csr, (self.indptr, self.indices, self.shape)

    def __copy__(self) -> Mask:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Mask:
        return self

    def __repr__(self) -> str:
        return f"Mask(shape={self.shape}, nnz={self.nnz}, sparsity={self.sparsity:.2%})"


def _read(x: MaskLike) -> Csr:
    if isinstance(x, Csr):
        return x
    if isinstance(x, Mask):
        return x._csr
    if convert.is_torch_sparse(x):
        return convert.from_torch_sparse(x)
    if convert.is_scipy(x):
        return convert.from_scipy(x)
    if flex.is_block_mask(x):
        return flex.from_block_mask(x)
    return convert.from_binary(x)


def _is_dense_float(x: MaskLike) -> bool:
    if isinstance(x, torch.Tensor):
        return x.layout == torch.strided and x.is_floating_point()
    return isinstance(x, np.ndarray | list | tuple) and np.asarray(x).dtype.kind == "f"


def as_mask(x: MaskLike, *, what: str = "mask", allow_float: bool = True) -> Mask:
    """`x` as a Mask, with errors that name the argument as `what`.

    Softmax and attention pass `allow_float=False`. Torch adds a float mask to the scores, so that 0 means
    keep there and drop here, and a guess between the two would be silently wrong.
    """
    if isinstance(x, Mask):
        return x
    try:
        if not allow_float and _is_dense_float(x):
            raise ValueError(
                "a floating-point mask is ambiguous, because torch adds such masks to the scores. Pass a "
                "bool mask (True means keep), or Mask.from_additive(mask) for one of 0 and -inf"
            )
        return Mask(x)
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from error
    except TypeError as error:
        raise TypeError(f"{what}: {error}") from error
