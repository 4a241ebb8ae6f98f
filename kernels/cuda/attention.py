"""What the attention families share: their kernels differ only in the mask's layout."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends.cuda import CudaDevice, Module, Resident
from sparta_tune.families import Config, Empty, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from sparta_tune.torch_internals import read_address

from .base import CHUNK_BYTES, CudaFamily, chunked
from .layouts import heaviest_first, transposed

_SUMMARY_FLOATS = 4
BACKWARD_PRODUCTS = 3.5
"""The gradient's seven products, over the forward pass's two."""


def shared_order(loads: np.ndarray, mask: Mask) -> np.ndarray:
    """One order of rows or panels for all of the mask's matrices, heaviest first."""
    return heaviest_first(loads.reshape(mask.shape[0] if mask.ndim == 3 else 1, -1).sum(0))


class AttentionFamily(CudaFamily):
    def __init__(self, op: str) -> None:
        self.op, self.template = op, f"{op}_{self.name}"

    @abstractmethod
    def pattern(self, mask: Mask, config: Config, device: CudaDevice) -> Sequence[Resident]:
        """The arrays that a kernel reads `mask` from."""

    @abstractmethod
    def blocks(self, problem: Problem, config: Config, heads: int, length: int, for_keys: bool) -> int:
        """The blocks that cover `heads` heads, counted through the batch, of `length` rows."""

    def plan(self, problem: Problem, config: Config, device: CudaDevice, kernel: Module) -> Plan:
        mask, block = problem.mask, self.block(problem, config)
        queries, keys = mask.shape[-2:]
        sizes = problem["heads"], problem["kv_heads"], queries, keys, problem["dim"], problem["value_dim"]

        def launcher(name: str, for_keys: bool) -> Callable[..., None]:
            pattern = self.pattern(transposed(mask) if for_keys else mask, config, device)
            fixed = *pattern, *sizes, int(mask.ndim == 3)
            launch = kernel.launcher(name, block.threads, block.shared_bytes, fixed)
            heads, length = (problem["kv_heads"], keys) if for_keys else (problem["heads"], queries)
            return lambda items, inputs, *others: launch(
                self.blocks(problem, config, items * heads, length, for_keys), *inputs, items, *others
            )

        if self.op == "attention":
            return _forward(launcher(self.template, False))
        return _backward(launcher("attention_grad_queries", False), launcher("attention_grad_keys", True))


def _forward(launch: Callable[..., None]) -> Plan:
    def run(
        empty: Empty, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        rows = q.shape[:3]
        out = empty((*rows, v.shape[3]), dtype=q.dtype, device=q.device)
        lse = empty(rows, dtype=torch.float32, device=q.device)
        if scale <= 0:  # The kernels take the largest score before they scale it.
            q, scale = (q.neg(), -scale) if scale else (q * 0, 1.0)
        q, k, v = map(_in_chunks, (q, k, v))
        strides = *q.stride()[:3], *k.stride()[:3], *v.stride()[:3]
        launch(rows[0], (q, k, v, key_mask, float(scale)), *strides, out, lse)
        return out, lse

    return Plan(run, any_strides=True)


def _in_chunks(tensor: Tensor) -> Tensor:
    """`tensor` itself wherever its rows are whole, aligned chunks, as the heads of a projection are."""
    *strides, last = tensor.stride()
    edges = read_address(tensor) | tensor.itemsize * (tensor.shape[3] | strides[0] | strides[1] | strides[2])
    is_near = strides[2] * tensor.itemsize < 2**31
    return tensor if last == 1 and is_near and not edges % CHUNK_BYTES else chunked(tensor)


def _backward(for_queries: Callable[..., None], for_keys: Callable[..., None]) -> Plan:
    def run(
        empty: Empty,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        key_mask: Tensor | None,
        scale: float,
    ) -> tuple[Tensor, ...]:
        dq, dk, dv = (empty(t.shape, dtype=t.dtype, device=t.device) for t in (q, k, v))
        summaries = empty((*lse.shape, _SUMMARY_FLOATS), dtype=torch.float32, device=q.device)
        inputs, grad = (chunked(q), chunked(k), chunked(v), key_mask, float(scale)), chunked(grad)
        for_queries(len(q), inputs, grad, summaries, chunked(out), lse, dq)
        for_keys(len(q), inputs, grad, summaries, dk, dv)
        return dq, dk, dv

    return Plan(run)
