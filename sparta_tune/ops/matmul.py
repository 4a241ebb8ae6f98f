"""Batched products with a masked operand or a masked result, whose values change with each call.

The mask is 2-D and `Problem.rows` is the batch. A masked tensor is `(batch, nnz)` in the mask's row-major
order if the problem is `compressed`, else `(batch, *mask.shape)`. There, an operand's dropped entries may
hold anything, NaN included, and a result's are zero. The operand that `shared` names has a batch of 1 and
serves every item.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from sparta_tune.ops.bands import Band, accumulator, as_stored, bands, kept_values, masked_sample
from sparta_tune.ops.base import Operands, Params, Primitive, Problem, randn, strips


def matmul_params(
    width: int,
    compressed: bool = True,
    transpose_sparse: bool = False,
    transpose_dense: bool = False,
    transpose_out: bool = False,
    shared: str = "none",
) -> Params:
    return (
        ("width", width),
        ("compressed", compressed),
        ("transpose_sparse", transpose_sparse),
        ("transpose_dense", transpose_dense),
        ("transpose_out", transpose_out),
        ("shared", shared),
    )


def sddmm_params(
    depth: int,
    compressed: bool = True,
    transpose_a: bool = False,
    transpose_b: bool = False,
    shared: str = "none",
) -> Params:
    return (
        ("depth", depth),
        ("compressed", compressed),
        ("transpose_a", transpose_a),
        ("transpose_b", transpose_b),
        ("shared", shared),
    )


def flip(matrices: Tensor, transpose: bool) -> Tensor:
    return matrices.mT if transpose else matrices


def matmul_sizes(problem: Problem) -> tuple[int, int, int]:
    """`(height, depth, width)` of a `matmul`."""
    rows, columns = problem.mask.shape
    height, depth = (columns, rows) if problem["transpose_sparse"] else (rows, columns)
    return height, depth, problem["width"]


def banded_matmul(problem: Problem, parts: Iterable[Band], values: Tensor, dense: Tensor) -> Tensor:
    """`matmul` from `values (batch, nnz)`."""
    height, _, width = matmul_sizes(problem)
    batch, transposed = max(len(values), len(dense)), problem["transpose_sparse"]
    dtype = accumulator(dense.dtype) if transposed else dense.dtype
    out = dense.new_zeros(batch, height, width, dtype=dtype)
    factor = flip(dense, problem["transpose_dense"]).to(dtype)
    for band in parts:
        for start, stop in strips(batch, 4 * band.shape[1] * max(band.shape[0], width)):
            left, right = band.expand(_items(values, start, stop)).to(dtype), _items(factor, start, stop)
            if transposed:
                band.accumulate(out[start:stop], left.mT @ right[:, band.rows])
            else:
                out[start:stop, band.rows] = left @ right[:, band.columns]
    return flip(out, problem["transpose_out"]).contiguous().to(dense.dtype)


def banded_sddmm(problem: Problem, parts: Iterable[Band], a: Tensor, b: Tensor) -> Tensor:
    """`sddmm` as `(batch, nnz)`."""
    a, b = flip(a, problem["transpose_a"]), flip(b, not problem["transpose_b"])
    values = a.new_empty(max(len(a), len(b)), problem.mask.nnz)
    for band in parts:
        for start, stop in strips(len(values), 4 * band.shape[1] * max(band.shape[0], a.shape[2])):
            left, right = _items(a, start, stop)[:, band.rows], _items(b, start, stop)[:, band.columns]
            values[start:stop, band.entries] = band.kept(left @ right.mT)
    return values


def _items(operand: Tensor, start: int, stop: int) -> Tensor:
    return operand if len(operand) == 1 else operand[start:stop]


def _batch(problem: Problem, operand: str) -> int:
    return 1 if problem["shared"] == operand else problem.rows


def _sample(problem: Problem, generator: torch.Generator, operand: str, rows: int, columns: int) -> Tensor:
    shape = (columns, rows) if problem[f"transpose_{operand}"] else (rows, columns)
    return randn(problem, generator, _batch(problem, operand), *shape)


class Matmul(Primitive):
    """`S @ D` for a sparse `S (height, depth)` and a dense `D (depth, width)`.

    Params: `width`, `compressed`, `transpose_sparse`, `transpose_dense`, `transpose_out`, and `shared`
    ("none", "sparse" or "dense").
    Operands: `sparse`, the masked tensor, which is `S`, or `S.T` if `transpose_sparse` (the mask and the
    order of the values are always those of the tensor as passed); `dense (batch, depth, width)`, or
    `(batch, width, depth)` if `transpose_dense`.
    Output: `(rows, height, width)`, or `(rows, width, height)` if `transpose_out`.
    """

    name = "matmul"

    def sample(self, problem: Problem, generator: torch.Generator) -> Operands:
        _, depth, width = matmul_sizes(problem)
        sparse = masked_sample(problem, generator, _batch(problem, "sparse"))
        return sparse, _sample(problem, generator, "dense", depth, width)

    def reference(self, problem: Problem, operands: Operands) -> tuple[Tensor, ...]:
        sparse, dense = operands
        parts = bands(problem.mask, dense.device)
        return (banded_matmul(problem, parts, kept_values(problem, sparse), dense.double()),)


class Sddmm(Primitive):
    """`A @ B` at a `(height, width)` mask, for dense `A (height, depth)` and `B (depth, width)`.

    Params: `depth`, `compressed`, `transpose_a`, `transpose_b`, and `shared` ("none", "a" or "b").
    Operands: `a (batch, height, depth)`, or `(batch, depth, height)` if `transpose_a`;
    `b (batch, depth, width)`, or `(batch, width, depth)` if `transpose_b`.
    Output: the masked tensor, with a batch of `rows`.
    """

    name = "sddmm"

    def sample(self, problem: Problem, generator: torch.Generator) -> Operands:
        (height, width), depth = problem.mask.shape, problem["depth"]
        return _sample(problem, generator, "a", height, depth), _sample(problem, generator, "b", depth, width)

    def reference(self, problem: Problem, operands: Operands) -> tuple[Tensor, ...]:
        a, b = operands
        values = banded_sddmm(problem, bands(problem.mask, a.device), a.double(), b.double())
        return (as_stored(problem, values),)


OPS = [Matmul(), Sddmm()]
