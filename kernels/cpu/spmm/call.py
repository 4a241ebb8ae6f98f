"""The call of a linear layer's kernel that has a loop of its own."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sparta_tune.backends.cpu import scratch
from sparta_tune.families import Empty
from sparta_tune.ops import Problem
from sparta_tune.torch_internals import read_address

CALL = "x y bias scratch rows threads values"
"""The arguments that `spmm_run` passes on each call."""


def spmm_run(problem: Problem, call: Callable[..., None], worker_size: int) -> Callable[..., Tensor]:
    """`Plan.run` for a kernel that is bound but for `CALL`, whose workers each take `worker_size` floats."""
    outs, dtype, cpu = problem.mask.shape[0], problem.dtype, torch.device("cpu")
    worker_bytes = 4 * worker_size

    def run(empty: Empty, packed: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        *leading, _ = x.shape
        threads = torch.get_num_threads()
        y = empty((*leading, outs), dtype=dtype, device=cpu)
        call(
            x=x.data_ptr(),
            y=y.data_ptr(),
            bias=0 if bias is None else read_address(bias),
            scratch=scratch(worker_bytes * threads),
            rows=math.prod(leading),
            threads=threads,
            values=packed.data_ptr(),
        )
        return y

    return run
