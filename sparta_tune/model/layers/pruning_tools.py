"""Weights that a pruning tool computes from other tensors: torch.nn.utils.prune and parametrizations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from sparta_tune.runtime.tensors import has_memory, is_capturing
from sparta_tune.runtime.validity import Watcher
from sparta_tune.torch_internals import is_transformed


def pruning_hook(module: nn.Module, name: str) -> prune.BasePruningMethod | None:
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, prune.BasePruningMethod) and hook._tensor_name == name:
            return hook
    return None


def _steps(module: Any, name: str) -> list[Any]:
    return list(module.parametrizations[name]) if parametrize.is_parametrized(module, name) else []


def _is_fake_sparsity(step: Any) -> bool:
    return type(step).__name__ == "FakeSparsity" and type(step).__module__.startswith("torch.")


def effective_weight(module: nn.Module, name: str) -> Tensor:
    """The weight as the next call will see it. Under torch.nn.utils.prune, the attribute may be stale."""
    with torch.no_grad():
        hook = pruning_hook(module, name)
        weight: Tensor = hook.apply_mask(module) if hook else getattr(module, name)
    return weight


def stored_weight(module: Any, name: str) -> Tensor | None:
    """The parameter whose zeros are the weight's too. None if other code may do more than mask it."""
    steps = _steps(module, name)
    found: Tensor | None = module._parameters.get(f"{name}_orig" if pruning_hook(module, name) else name)
    if steps and all(map(_is_fake_sparsity, steps)):
        found = module.parametrizations[name].original
    return found


def recompute(module: nn.Module, name: str) -> None:
    """After a write to `stored_weight`, which torch.nn.utils.prune would show only at the next call."""
    if hook := pruning_hook(module, name):
        with torch.set_grad_enabled(getattr(module, name).requires_grad):
            hook(module, ())


def tool_mask(module: nn.Module, name: str) -> Tensor | None:
    """The mask that a pruning tool has left on the weight. It may need broadcasting."""
    steps = _steps(module, name)
    kept: Tensor | None = None
    if pruning_hook(module, name):
        kept = getattr(module, f"{name}_mask")
    elif steps and _is_fake_sparsity(steps[-1]):
        kept = steps[-1].mask
    return kept


def is_opaque(module: nn.Module, name: str) -> bool:
    """Whether the weight is computed by code that may do more than apply a fixed mask."""
    mask = tool_mask(module, name)
    return name not in module._parameters and (mask is None or mask.requires_grad)


def is_recomputed(module: nn.Module, name: str) -> bool:
    """Whether each call gets a new tensor for the weight."""
    return is_opaque(module, name) or (
        name not in module._parameters and not remembered_product(module, name, [])
    )


def remembered_product(
    module: nn.Module, name: str, known: "Sequence[RememberedProduct]"
) -> "RememberedProduct | None":
    """One of those that are `known` already, a new one, or None for a weight that is no such product."""
    # Only torch.ao's own is known to be a function of its tensors: another may draw numbers.
    steps = _steps(module, name)
    tool = pruning_hook(module, name) or (
        steps[0] if len(steps) == 1 and _is_fake_sparsity(steps[0]) else None
    )
    if tool is None:
        return None
    return next((product for product in known if product.tool is tool), None) or RememberedProduct(tool, name)


class RememberedProduct:
    """Stands in for the method by which a pruning `tool` multiplies the weight by its mask.

    On every call, that product and packing it would cost more than the sparse layer.
    """

    def __init__(self, tool: Any, name: str) -> None:
        self.tool, self.name = tool, name
        self._watchers = Watcher(), Watcher(), Watcher()
        self._known: tuple[object, Any] = (None, None)

    @property
    def _method(self) -> str:
        return "forward" if isinstance(self.tool, nn.Module) else "apply_mask"

    def attach(self) -> None:
        vars(self.tool)[self._method] = self

    def detach(self) -> None:
        vars(self.tool).pop(self._method, None)

    def forget(self) -> None:
        self._known = (None, None)

    def __call__(self, argument: Any) -> Tensor:
        if isinstance(argument, nn.Module):
            original, mask = getattr(argument, f"{self.name}_orig"), getattr(argument, f"{self.name}_mask")
        else:
            original, mask = argument, self.tool.mask
        if (
            torch.compiler.is_compiling()
            or is_transformed()
            or not has_memory(original)
            or mask.requires_grad
        ):
            return _multiply(original, mask)
        learns = torch.is_grad_enabled() and original.requires_grad
        if is_capturing(original):  # each replay multiplies anew
            if learns:
                self._watchers[0].expect_write(original)
            return _multiply(original, mask)
        versions = self._watchers[0].look(original), self._watchers[1].look(mask)
        seen, product = self._known
        if product is None or seen != (versions, self._watchers[2].look(product)):
            with torch.inference_mode(False), torch.no_grad():
                product = _multiply(original, mask)
            self._known = ((versions, self._watchers[2].look(product)), product)
        if learns:
            self._watchers[0].expect_write(original)
            product = _Product.apply(original, mask, [product])
        found: Tensor = product
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        # The tool refers back to this object, so it goes in the state.
        return RememberedProduct, (None, self.name), {"tool": self.tool}


def _multiply(original: Tensor, mask: Tensor) -> Tensor:
    return mask.to(original.dtype) * original


class _Product(torch.autograd.Function):
    """Gives a product that is already known its place in the graph."""

    @staticmethod
    def forward(ctx: Any, original: Tensor, mask: Tensor, known: list[Tensor]) -> Tensor:
        ctx.mask = mask
        return known[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _multiply(grad, ctx.mask), None, None
