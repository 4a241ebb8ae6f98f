"""The call of a layer with a sparse weight, from the input to a kernel or to plain torch."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, is_grad_enabled, strided
from torch.compiler import is_compiling, is_exporting

from sparta_tune.ops import Params
from sparta_tune.runtime import library
from sparta_tune.runtime.autograd import differentiable, run
from sparta_tune.runtime.dispatch import Kernel, Slot, observers
from sparta_tune.runtime.operator import Operator
from sparta_tune.runtime.saved import require_readable, versioned
from sparta_tune.runtime.tensors import PLAIN, has_memory, is_ordinary
from sparta_tune.runtime.weights import Weight
from sparta_tune.torch_internals import (
    has_storage,
    is_inference,
    is_tracing,
    is_transformed,
    is_zero_tensor,
    may_autocast,
    read_address,
)

WeightT = TypeVar("WeightT", bound=Weight)
_AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Layer(Operator, Generic[WeightT]):
    """`call` takes whatever dense takes. Anything that a kernel cannot serve goes to plain torch.

    A subclass gives the geometry and the gradients.
    """

    def __init__(self, weight: WeightT, op: str) -> None:
        self.weight, self.slot = weight, Slot(op, weight.mask)
        self._bias_shape, self.compressed = weight.mask.shape[:1], weight.is_compressed

    def call(self, x: Any, weight: Any, bias: Any, training: bool = True) -> Tensor:
        """`training` is the calling module's mode. In eval mode, a call with gradients is inference too."""
        slot, learning = self.slot, is_grad_enabled()
        inference = (slot.is_for_inference and not training) or (
            not learning and (slot.precision is None or is_inference())
        )
        if is_compiling():
            return self._in_graph(x, weight, bias, training, inference)
        before, slot.last = slot.last, None
        if is_transformed():
            return (self.exported if is_tracing() else self.plain)(x, weight, bias)
        # Asking first makes a dense call quick. After a sparse one, `forward` may as well find out.
        is_sparse = self.compressed or (self.trains_sparse() if learning else before and not before.is_dense)
        if not (is_sparse or self._has_kernel(x, weight, inference)):
            return self.plain(x, weight, bias)
        if not (tensors := self._for_kernels(x, weight, bias, _is_there)):
            return self.unusual(x, weight, bias, training)
        if learning and any(tensor is not None and tensor.requires_grad for tensor in tensors):
            return differentiable(self, (inference,), *tensors)
        return run(self.forward, *tensors, inference)[0]

    def _in_graph(self, x: Any, weight: Any, bias: Any, training: bool, inference: bool) -> Tensor:
        if library.is_capturing() and is_ordinary(x) and not may_autocast():
            return self.registered(x, weight, bias, self.slot.is_for_inference and not training)
        # In plain torch, a graph would multiply by the whole mask on each call.
        if not (self.slot.active or self.weight.imposed or is_grad_enabled()):
            return self.plain(x, weight, bias)
        if is_exporting():
            return self.exported(x, weight, bias)
        tensors = self._for_kernels(x, weight, bias, None)
        return self.registered(*tensors, inference) if tensors else self.unusual(x, weight, bias, training)

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, inference: bool = False
    ) -> Sequence[Tensor]:
        """Only `inference` may run in a lower precision."""
        params, rows = self.sizes(x, weight)
        kernel = self.slot.select(params, rows, x.dtype, x.device, inference)
        is_packed = not kernel.is_dense or (self.slot.bindings and self.weight.wants_dense_plan())
        packed = self.weight.packed(kernel, weight) if is_packed else None
        if packed is None:
            self.slot.last = None
            return (self.without_kernel(x, weight, bias),)
        return (self.launch(kernel, packed, params, x, None if bias is None else bias.contiguous()),)

    def plain(self, x: Any, weight: Any, bias: Any) -> Tensor:
        """It also has the right errors for bad input."""
        return self.dense(x, self.weight.operand(weight, x), bias)

    def recompute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.dense(x, self.weight.operand(weight).to(x.dtype), bias)

    def _has_kernel(self, x: Any, weight: Any, inference: bool) -> bool:
        """False only where it is known that none would run."""
        if not self.slot.active:
            return False
        if observers or may_autocast() or not (is_ordinary(x) and self.takes(x.shape)):
            return True
        return not self.slot.select(*self.sizes(x, weight), x.dtype, x.device, inference).is_dense

    def _for_kernels(
        self, x: Any, weight: Any, bias: Any, is_there: Callable[[Tensor], bool] | None
    ) -> tuple[Tensor, Tensor, Tensor | None] | None:
        """The tensors as autocast has them, if kernels may be given their addresses, which a graph's lack."""
        if not (
            type(x) in PLAIN
            and type(weight) in PLAIN
            and x.layout is weight.layout is strided
            and not (x.is_nested or x.is_meta)
            and (device := x.device) == weight.device
            and weight.shape == self.weight.shape
            and (dtype := x.dtype).is_floating_point
            and self.takes(x.shape)
            and (is_there is None or is_there(x))
        ):
            return None
        if bias is not None and not (
            type(bias) in PLAIN
            and bias.layout is strided
            and bias.shape == self._bias_shape
            and bias.device == device
            and (is_there is None or is_there(bias))
        ):
            return None
        own, added = self.weight.dtype_for(weight, x), dtype if bias is None else bias.dtype
        if not (may_autocast() and torch.is_autocast_enabled(device.type) and dtype is not torch.float64):
            return (x, weight, bias) if own is dtype is added else None
        if not all(one in _AUTOCAST_DTYPES for one in (dtype, own, added)):
            return None
        dtype = torch.get_autocast_dtype(device.type)
        return x.to(dtype), weight, None if bias is None else bias.to(dtype)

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
        return self.weight.settings()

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
