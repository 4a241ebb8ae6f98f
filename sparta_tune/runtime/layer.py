"""The call of a layer with a sparse weight, from the input to a kernel or to plain torch."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, strided
from torch.compiler import is_compiling, is_exporting

from sparta_tune.ops import Params
from sparta_tune.runtime import library
from sparta_tune.runtime.autograd import differentiable, run
from sparta_tune.runtime.dispatch import Kernel, Slot, observers
from sparta_tune.runtime.operator import Operator
from sparta_tune.runtime.saved import require_readable, versioned
from sparta_tune.runtime.storage import Csr, Dense
from sparta_tune.runtime.tensors import PLAIN, has_memory, is_ordinary, is_queued
from sparta_tune.runtime.weight import SparseWeight
from sparta_tune.torch_internals import (
    has_storage,
    is_inference,
    is_tracing,
    is_transformed,
    is_zero_tensor,
    likeness_test,
    matmul_precision,
    may_autocast,
    read_address,
)

_MOST_SHORTCUTS = 64
_LARGEST_KEPT_DENSE = 1 << 19
_AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _while_tf32_stays(test: Callable[..., bool]) -> Callable[..., bool]:
    """On a GPU, float32's kernel also depends on torch's setting for TF32."""
    setting = matmul_precision()
    return lambda *tensors: matmul_precision() == setting and test(*tensors)


class Layer(Operator):
    """`call` takes whatever dense takes, and goes one of three ways.

    Plain torch, where no kernel is bound or may see the tensors; a kernel under autograd or torch.compile;
    or a kernel by itself. A subclass gives the geometry and the gradients.
    """

    def __init__(self, weight: SparseWeight, op: str) -> None:
        self.weight, self.slot = weight, Slot(op, weight.mask)
        self._bias_shape, self.compressed = weight.mask.shape[:1], not isinstance(weight.storage, Dense)
        self._is_operand = not weight.imposed and weight.storage == Dense(weight.shape)
        """Whether inference may hand the parameter to torch's own function as it is."""

    def call(self, x: Any, weight: Any, bias: Any, training: bool = True) -> Tensor:
        """`training` is the calling module's mode. In eval mode, a call with gradients is inference too."""
        compiling, learning = is_compiling(), is_grad_enabled()
        serving = not training and self.slot.is_for_inference
        if compiling and library.is_capturing() and is_ordinary(x) and not may_autocast():
            return self.registered(x, weight, bias, serving)
        if not compiling:
            self.slot.last = None
        if not (self.slot.active or self._has_other_work(compiling, learning)):
            return self.plain(x, weight, bias)
        if is_exporting() if compiling else is_transformed():
            return (self.exported if compiling or is_tracing() else self.plain)(x, weight, bias)
        inference = serving or (not learning and (self.slot.precision is None or is_inference()))
        eager = inference and not (learning or compiling) and type(x) is Tensor and not x.is_nested
        # Tensors just like some that came before need none of the steps below again.
        if eager and (found := self.slot.shortcuts.get((x.shape, x.dtype, x.is_cpu, bias is None))):
            is_like, kernel, params = found
            if kernel.is_dense and not (self.compressed or may_autocast()):
                return self.dense(x, weight, bias) if self._is_operand else self.plain(x, weight, bias)
            fits = is_like(x, weight) if bias is None else is_like(x, weight, bias) and read_address(bias)
            if fits and read_address(x) and (packed := self.weight.packed(kernel, weight)) is not None:
                self.slot.last = kernel
                return self.launch(kernel, packed, params, x, bias)
        if not self._fits(x, weight, bias, compiling):
            return self.unusual(x, weight, bias, training)

        dtype, casts, own = x.dtype, may_autocast(), x if self.weight.storage.in_place else weight
        if casts and torch.is_autocast_enabled(x.device.type) and dtype is not torch.float64:
            if any(t is not None and t.dtype not in _AUTOCAST_DTYPES for t in (x, own, bias)):
                return self.plain(x, weight, bias)
            dtype = torch.get_autocast_dtype(x.device.type)
            x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
        elif own.dtype is not dtype or (bias is not None and bias.dtype is not dtype):
            return self.plain(x, weight, bias)

        if compiling:
            return self.registered(x, weight, bias, inference)
        if learning and (
            x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
        ):
            return differentiable(self, (inference,), x, weight, bias)
        if inference and not (learning or casts):
            self._keep_shortcut(x, weight, bias)
        return run(self.forward, x, weight, bias, inference)[0]

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, inference: bool = False
    ) -> Sequence[Tensor]:
        """Only `inference` may run in a lower precision."""
        params, rows = self.sizes(x, weight)
        kernel = self.slot.select(params, rows, x.dtype, x.device, inference)
        packed = None if kernel.is_dense and not self._keeps_dense() else self.weight.packed(kernel, weight)
        if packed is None:
            self.slot.last = None
            return (self.without_kernel(x, weight, bias),)
        return (self.launch(kernel, packed, params, x, None if bias is None else bias.contiguous()),)

    def plain(self, x: Any, weight: Any, bias: Any) -> Tensor:
        """It also has the right errors for bad input."""
        operand = self.weight.operand(weight)
        if self.weight.storage.in_place and isinstance(x, Tensor) and x.is_floating_point():
            operand = operand.to(x.dtype)
        return self.dense(x, operand, bias)

    def recompute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.dense(x, self.weight.operand(weight).to(x.dtype), bias)

    def _keep_shortcut(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        if observers or not (bias is None or bias.is_contiguous()):
            return
        (params, rows), tensors = self.sizes(x, weight), (x, weight) if bias is None else (x, weight, bias)
        kernel = self.slot.select(params, rows, x.dtype, x.device, True)
        if not (kernel.is_dense and self.compressed) or self._keeps_dense():
            if len(self.slot.shortcuts) >= _MOST_SHORTCUTS:
                self.slot.shortcuts.clear()
            test = likeness_test(*tensors)
            if is_queued(x) and x.dtype is torch.float32:
                test = _while_tf32_stays(test)
            self.slot.shortcuts[x.shape, x.dtype, x.is_cpu, bias is None] = test, kernel, params

    def _keeps_dense(self) -> bool:
        """Whether this is a small, tuned CSR layer: rebuilding its weight takes longer than the product."""
        is_small = math.prod(self.weight.mask.shape) <= _LARGEST_KEPT_DENSE
        return is_small and isinstance(self.weight.storage, Csr) and bool(self.slot.bindings)

    def _has_other_work(self, compiling: bool, learning: bool) -> bool:
        """Whether a call with no forward kernel still does better than plain torch."""
        if compiling:  # a graph would multiply by the whole mask on each call
            return self.compressed or self.weight.imposed or learning
        return self.compressed or (learning and self.trains_sparse())

    def _fits(self, x: Any, weight: Any, bias: Any, compiling: bool) -> bool:
        """Whether kernels may be given these tensors' addresses, dtypes aside."""
        if not (
            type(x) in PLAIN
            and type(weight) in PLAIN
            and x.layout is weight.layout is strided
            and not x.is_nested
            and (device := x.device) == weight.device
            and not x.is_meta
            and weight.shape == self.weight.shape
            and x.is_floating_point()
            and self.takes(x.shape)
        ):
            return False
        if bias is not None and not (
            type(bias) in PLAIN
            and bias.layout is strided
            and bias.shape == self._bias_shape
            and bias.device == device
            and (compiling or _is_there(bias))
        ):
            return False
        return compiling or _is_there(x)

    def is_bypassable(self, weight: Any, x: Any = None) -> bool:
        """Whether torch's own dense code may read `weight` in place of any call, or one with `x`'s rows."""
        if self.slot.active:
            if (
                x is None
                or is_compiling()
                or observers
                or may_autocast()
                or not (is_ordinary(x) and x.numel())
            ):
                return False
            if not self.slot.select((), x.shape[:-1].numel(), x.dtype, x.device, True).is_dense:
                return False
        return (is_compiling() or not is_tracing()) and self.weight.is_readable_as_is(weight)

    def pack(self, weight: Tensor) -> None:
        """Pack `weight` for each winner now, ahead of the first call."""
        bindings = [binding for slot in self.slots if slot.op == self.slot.op for binding in slot.bindings]
        if has_memory(weight) and weight.shape == self.weight.shape:
            for binding in bindings:
                serves = (binding.problem.dtype, binding.device) == (weight.dtype, weight.device)
                if serves and not binding.kernel.is_dense:
                    self.weight.packed(binding.kernel, weight)

    def computes_as(self, other: "Layer") -> bool:
        return (self.weight.mask, self.settings()) == (other.weight.mask, other.settings())

    def settings(self) -> tuple[Any, ...]:
        return self.weight.storage, self.weight.imposed

    def trains_sparse(self) -> bool:
        """Whether a gradient has a kernel."""
        return False

    def unusual(self, x: Any, weight: Any, bias: Any, training: bool) -> Tensor:
        """The call on tensors that kernels may not be given."""
        return self.plain(x, weight, bias)

    @abstractmethod
    def takes(self, shape: torch.Size) -> bool:
        """Whether an input of this shape fits the weight, and is not empty."""

    @abstractmethod
    def sizes(self, x: Tensor, weight: Tensor) -> tuple[Params, int]:
        """The params and rows of the problem that this call poses."""

    @abstractmethod
    def launch(
        self, kernel: Kernel, packed: Any, params: Params, x: Tensor, bias: Tensor | None
    ) -> Tensor: ...

    @abstractmethod
    def dense(self, x: Any, operand: Tensor, bias: Any) -> Tensor:
        """Torch's own function."""

    @abstractmethod
    def without_kernel(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`forward`'s result where dense is the winner, or the weight has outgrown its mask."""

    def __getstate__(self) -> dict[str, Any]:
        return versioned(own=super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_readable(state["format"])
        super().__setstate__(state["own"])


def _is_there(tensor: Tensor) -> bool:
    """Whether its values lie at its address: it is no batch of vmap's, lazy view or freed tensor."""
    return (
        has_storage(tensor) and not (tensor.is_neg() or is_zero_tensor(tensor)) and bool(read_address(tensor))
    )
