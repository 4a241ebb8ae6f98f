"""The registered ops, by which torch.compile, dispatch modes and tensor subclasses see an operator.

Each takes the id of the operator that runs it. An id is a digest of what the operator computes, and a count
among those that compute the same, so it is equal in every process that builds the same model.
"""

import contextlib
import hashlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparta_tune.runtime import autograd

if TYPE_CHECKING:
    from sparta_tune.runtime.autograd import Differentiable

_SIGNATURES = {
    "linear": "Tensor x, Tensor weight, Tensor? bias, bool inference) -> Tensor",
    "conv1d": "Tensor x, Tensor weight, Tensor? bias, bool inference) -> Tensor",
    "conv2d": "Tensor x, Tensor weight, Tensor? bias, bool inference) -> Tensor",
    "matmul": "Tensor sparse, Tensor dense) -> Tensor",
    "sddmm": "Tensor a, Tensor b) -> Tensor",
    "softmax": "Tensor x) -> Tensor",
    "attention": "Tensor q, Tensor k, Tensor v, Tensor? key_mask, bool inference) -> (Tensor, Tensor)",
}
_TAGS = (torch.Tag.cudagraph_unsafe,)
"""A replayed graph would not ask whether a weight has changed."""

operators: "weakref.WeakValueDictionary[str, Differentiable]" = weakref.WeakValueDictionary()
_registering, _thread = threading.RLock(), threading.local()


def register(operator: "Differentiable", *identity: Any) -> str:
    """An id for `operator`. The `repr` of `identity` says what it computes."""
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    with _registering:
        free = next(name for count in itertools.count() if (name := f"{digest}-{count}") not in operators)
        operators[free] = operator
    return free


def find(name: str) -> "Differentiable":
    if (found := operators.get(name)) is None:
        raise RuntimeError("this graph calls a sparta_tune module that does not exist in this process")
    return found


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Around a trace for fusion, whose graph calls each layer itself where it has the layer's op."""
    _thread.is_capturing = True
    try:
        yield
    finally:
        _thread.is_capturing = False


@torch.compiler.assume_constant_result
def is_capturing() -> bool:
    return getattr(_thread, "is_capturing", False)


def _results(outputs: Any) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _forward(name: str, *arguments: Any) -> Any:
    return _results([output.detach() for output in autograd.run(find(name).forward, *arguments)])


def _fake_forward(name: str, *arguments: Any) -> Any:
    return _results(find(name).fake(*arguments))


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    outputs = [output] if isinstance(output, Tensor) else output
    ctx.id, ctx.options = inputs[0], sum(isinstance(argument, bool) for argument in inputs)
    ctx.mark_non_differentiable(*outputs[1:])
    autograd.save(ctx, find(ctx.id), inputs[1 : len(inputs) - ctx.options], outputs)


def _differentiate(ctx: Any, grad: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
    tensors, saved, needs = autograd.restore(ctx)
    if autograd.is_beyond_kernels(grad):
        grads = autograd.by_plain_torch(ctx.operator, grad, tensors, needs)
    else:
        found = iter(_backward(ctx.id, grad, list(tensors), list(saved), list(needs)))
        grads = [next(found) if need else None for need in needs]
    return None, *grads, *[None] * ctx.options


@torch.library.custom_op("sparta_tune::backward", mutates_args=(), tags=_TAGS)
def _backward(
    name: str, grad: Tensor, tensors: list[Tensor | None], saved: list[Tensor], needs: list[bool]
) -> list[Tensor]:
    grads = autograd.run(find(name).backward, grad, tensors, saved, needs)
    return [
        found.contiguous() for found, need in zip(grads, needs, strict=True) if need and found is not None
    ]


@_backward.register_fake
def _fake_backward(name: str, grad: Tensor, tensors: Any, saved: Any, needs: list[bool]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, need in zip(tensors, needs, strict=True) if need]


for _name, _signature in _SIGNATURES.items():
    _op = torch.library.custom_op(
        f"sparta_tune::{_name}", _forward, mutates_args=(), schema=f"(str id, {_signature}", tags=_TAGS
    )
    _op.register_fake(_fake_forward)
    _op.register_autograd(_differentiate, setup_context=_setup)
