"""An operator's place in autograd: its own backward pass, or plain torch for what no kernel can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled

from sparta_tune.runtime.tensors import is_ordinary, resolved
from sparta_tune.torch_internals import apply_directly, has_storage, is_under_functorch, may_autocast

Tensors = Sequence[Tensor | None]
T = TypeVar("T")


class Differentiable(ABC):
    """A function of tensors whose shapes are checked, and which share a dtype and device apart from masks."""

    @abstractmethod
    def forward(self, *tensors: Any) -> Sequence[Tensor]:
        """The result, then whatever else `backward` needs: new, contiguous tensors."""

    @abstractmethod
    def fake(self, *tensors: Any) -> Sequence[Tensor]:
        """Empty tensors like those of `forward`, from shapes alone."""

    @abstractmethod
    def backward(self, grad: Tensor, tensors: Any, saved: Sequence[Tensor], needs: Sequence[bool]) -> Tensors:
        """A new gradient for each tensor that `needs` one, else None. `saved` is `self.keep(outputs)`."""

    @abstractmethod
    def plain(self, *tensors: Any) -> Tensor:
        """The result in dense, differentiable torch."""

    def recompute(self, *tensors: Any) -> Tensor:
        """`plain`, from the tensors that `forward` was given."""
        return self.plain(*tensors)

    def keep(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs that `backward` reads. Users may change the result in place only if it is left out."""
        return outputs[1:]


def run(method: Callable[..., T], first: Tensor, *others: Any) -> T:
    """Modules have already cast their inputs, and plain torch inside a plan must keep the dtypes it picks."""
    if not may_autocast():
        return method(first, *others)
    with torch.autocast(first.device.type, enabled=False):
        return method(first, *others)


def save(ctx: Any, operator: Differentiable, tensors: Tensors, outputs: Sequence[Tensor]) -> None:
    ctx.operator, ctx.count = operator, len(tensors)
    ctx.save_for_backward(*tensors, *operator.keep(outputs))


def restore(ctx: Any, first: int = 1) -> tuple[Tensors, Sequence[Tensor], Sequence[bool]]:
    """The inputs, the kept outputs, and which inputs need a gradient. They are arguments from `first` on."""
    kept = ctx.saved_tensors
    return kept[: ctx.count], kept[ctx.count :], ctx.needs_input_grad[first : first + ctx.count]


def is_beyond_kernels(grad: Tensor) -> bool:
    """Whether this pass is for a second derivative, or for a batch of gradients."""
    return is_grad_enabled() or is_under_functorch() or not has_storage(grad)


def by_plain_torch(operator: Differentiable, grad: Tensor, tensors: Any, needs: Sequence[bool]) -> Tensors:
    return recomputed(lambda *inputs: [operator.recompute(*inputs)], [grad], tensors, needs)


def recomputed(
    function: Callable[..., Sequence[Tensor]], grads: Tensors, tensors: Any, needs: Sequence[bool]
) -> Tensors:
    """The gradients of `tensors`, from those of the function's outputs, by running it again."""
    again = is_grad_enabled()
    with torch.enable_grad():
        # Views, since one input may have been computed from another, whose gradient would then count twice.
        inputs = [t.view_as(t) if need else t for t, need in zip(tensors, needs, strict=True)]
        pairs = zip(run(function, *inputs), grads, strict=True)
        used = {output: grad for output, grad in pairs if grad is not None and output.requires_grad}
        wanted = [t for t, need in zip(inputs, needs, strict=True) if need]
        found = iter(
            torch.autograd.grad([*used], wanted, [*used.values()], create_graph=again, allow_unused=True)
        )
    return [next(found) if need else None for need in needs]


class _Eager(torch.autograd.Function):
    """It costs less for each call than the registered ops do."""

    @staticmethod
    def forward(ctx: Any, operator: Differentiable, options: tuple[bool, ...], *tensors: Any) -> Tensor:
        result, *others = run(operator.forward, *tensors, *options)
        if result._base is not None:  # Autograd would forbid changing a view in place.
            result = result.detach()
        save(ctx, operator, tensors, [result, *others])
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, saved, needs = restore(ctx, 2)
        if is_beyond_kernels(grad) or not is_ordinary(grad):
            return None, None, *by_plain_torch(ctx.operator, grad, tensors, needs)
        return None, None, *run(ctx.operator.backward, resolved(grad), tensors, saved, needs)


differentiable = apply_directly(_Eager)
"""`differentiable(operator, options, *tensors)`"""
