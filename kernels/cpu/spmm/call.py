"""The call of a linear layer's kernel that has a loop of its own."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sparta_tune.backends.cpu import scratch
from sparta_tune.families import Empty
from sparta_tune.ops import Problem
from sparta_tune.torch_internals import read_address

from ..signature import Call

CALL = "x y bias scratch rows threads values"
"""The arguments that `spmm_run` passes on each call."""


def spmm_run(problem: Problem, call: Call, worker_size: int) -> Callable[..., Tensor]:
    """`Plan.run` for a kernel that is bound but for `CALL`, whose workers each take `worker_size` floats."""
    outs, dtype, cpu = problem.mask.shape[0], problem.dtype, torch.device("cpu")
    worker_bytes, kernel = 4 * worker_size, call.leading(*CALL.split())

    def run(empty: Empty, packed: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        *leading, _ = x.shape
        threads = torch.get_num_threads()
        y = empty((*leading, outs), dtype=dtype, device=cpu)
        added, own = 0 if bias is None else read_address(bias), scratch(worker_bytes * threads)
        kernel(x.data_ptr(), y.data_ptr(), added, own, math.prod(leading), threads, packed.data_ptr())
        return y

    return run
