"""What the plans of the batched primitives share: grouping a mask's rows, and sharing out the work."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends.cpu import Cpu
from sparta_tune.families import Empty
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem

if TYPE_CHECKING:
    import scipy.sparse

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LEAST_FILL = 0.2
"""Below this share of kept entries, blocks are not worth a trial."""
_LARGEST_INDEX = 2**31 - 1


def serves(problem: Problem) -> bool:
    """Whether kernels take the dtype, and can index a masked tensor with 32 bits."""
    rows, columns = problem.mask.matrix_shape
    whole = not dict(problem.params).get("compressed", True)
    return problem.dtype in DTYPES and not (whole and rows * columns > _LARGEST_INDEX)


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def whole_pages(floats: int) -> int:
    """Rounded up, so that no two workers' scratch shares a page for the prefetcher to run across."""
    return -(-floats // 1024) * 1024


def dtype_name(problem: Problem) -> str:
    return str(problem.dtype).removeprefix("torch.")


def offsets_of(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def shares(costs: np.ndarray, device: Cpu, per_thread: int = 4) -> np.ndarray:
    """Cut units into runs of about equal cost. There are enough for a change in the number of threads."""
    total = offsets_of(costs)
    parts = per_thread * device.threads
    middles = (total[1:] + total[:-1]) / 2
    return np.searchsorted(middles, np.arange(parts + 1) * (total[-1] + 1e-3) / parts).astype(np.int32)


def imbalance(costs: np.ndarray, copies: int, device: Cpu) -> float:
    """The busiest thread's work over the mean, where no unit can be cut."""
    return max(1.0, float(costs.max() * device.threads / (copies * costs.sum())))


def segments(mask: Mask, span: int) -> np.ndarray:
    """The first entry of each row in each run of columns that it has any in, and the end."""
    opens = np.ones(mask.nnz + 1, dtype=bool)
    runs = mask.indices // span
    np.not_equal(runs[1:], runs[:-1], out=opens[1:-1])
    opens[mask.indptr] = True
    return np.flatnonzero(opens)


def row_groups(mask: Mask, height: int) -> "scipy.sparse.csr_array":
    """For each `height` rows of each matrix, the columns that any of them keeps, with a bit for each row."""
    import scipy.sparse

    rows = np.arange(mask.matrix_shape[0])
    matrix, within = np.divmod(rows, mask.shape[-2])
    group = (matrix * -(-mask.shape[-2] // height) + within // height).astype(np.int32)
    bits = np.uint64(1) << (within % height).astype(np.uint64)
    groups = scipy.sparse.csr_array((bits, (group, rows.astype(np.int32)))) @ mask.to_scipy()
    groups.sort_indices()
    return groups


def positions(problem: Problem) -> np.ndarray:
    """Where each kept entry is in one item of the masked tensor."""
    mask = problem.mask
    return (
        np.arange(mask.nnz, dtype=np.int32) if problem["compressed"] else mask.flat_indices().astype(np.int32)
    )


def item_shape(problem: Problem) -> tuple[int, ...]:
    return (problem.mask.nnz,) if problem["compressed"] else problem.mask.shape


def in_float32(problem: Problem, run: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A float32 product for the problem's dtype, by converting at its edges."""
    if problem.dtype is torch.float32:
        return run

    def converted(empty: Empty, a: Tensor, b: Tensor) -> Tensor:
        return run(empty, a.float(), b.float()).to(problem.dtype)

    return converted
