"""Running users' own layers on sparse operators, with their class, parameters and hooks left as they are.

A patch sets the module's `forward` on the instance. A hook would switch off torch's fast paths, and a new
class would clash with parametrizations. A module has one patch for life, since other libraries wrap that
`forward` and hold on to it. A new kind of layer is one subclass of `Patch`, listed in `discovery.KINDS`.
"""

import copy
import types
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

from torch import nn

from sparta_tune.masks import Mask
from sparta_tune.model.layers import pruning_tools
from sparta_tune.nn import given_masks
from sparta_tune.nn.given_masks import Readers
from sparta_tune.nn.linear import weight_mask_of
from sparta_tune.runtime.attachment import Attachment
from sparta_tune.runtime.layer import Layer
from sparta_tune.runtime.saved import require_readable, versioned
from sparta_tune.runtime.weights import DenseWeight

Operators = dict[str, Sequence[Layer]]
"""By the attribute that holds their weight."""

_KEY: Any = "_sparta_tune"
_LIBRARIES = (
    *("torch.nn.modules.linear", "torch.nn.modules.conv", "torch.nn.modules.activation"),
    "transformers.pytorch_utils",
)
_CHECKPOINTS = ("_save_to_state_dict", "_load_from_state_dict")


def patch_of(module: nn.Module) -> "Patch | None":
    """The module's patch, unless it has none or that is switched off."""
    patch: Patch | None = vars(module).get(_KEY)
    return patch if patch and patch.is_on else None


def weight_name(layer: str, attribute: str) -> str:
    """What `masks` and the report call a weight."""
    return layer if attribute == "weight" else ".".join(filter(None, [layer, attribute]))


def is_patchable(module: nn.Module) -> bool:
    """False where other code has replaced `forward`, and left no way to get beneath it."""
    return _KEY in vars(module) or _entry(module) is not None


def is_unchanged(method: Any) -> bool:
    """Whether a class's method is its library's own, and not one that other code has put there."""
    return type(method) is types.FunctionType and method.__globals__["__name__"] in _LIBRARIES


def _entry(module: nn.Module) -> str | None:
    """The attribute through which calls reach the class's `forward`, or the patch's.

    A library that wraps `forward` keeps what it found in another attribute, as Accelerate's `_old_forward`.
    """
    own = vars(module)
    ours = [types.MethodType(type(module).forward, module), *([own[_KEY].forward] if _KEY in own else [])]
    found = [name for name, value in own.items() if isinstance(value, types.MethodType) and value in ours]
    return "forward" if "forward" not in own or "forward" in found else next(iter(found), None)


class Patch(Attachment):
    def __init__(self, module: nn.Module, name: str) -> None:
        self.module: Any = module
        self.name, self.is_on = name, False
        self.operators: dict[str, Any] = {}
        self.products: list[pruning_tools.RememberedProduct] = []
        self.readers: dict[str, Readers] = {}

    @classmethod
    def of(cls, module: nn.Module, name: str) -> Self:
        """The module's patch, on or off, or a new one that is off."""
        return vars(module).get(_KEY) or cls(module, name)

    @staticmethod
    def weights(module: nn.Module) -> Sequence[str]:
        """The attributes that may be pruned: none if `module` is not of this kind."""
        return []

    @staticmethod
    def stands_for(owner: type) -> bool:
        """Whether `forward` computes what that of the class `owner` does."""
        return True

    @staticmethod
    def obstacle(module: Any) -> str:
        """Why this kind cannot serve `module` as it is configured, if so."""
        return ""

    def build(self, attribute: str, mask: Mask, imposed: bool, name: str) -> Sequence[Layer]:
        """The operators for one of the `weights`. `mask` has its stored shape."""
        return []

    @abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """While the patch is off, it is the class's own."""

    def as_masked(self) -> Any:
        """The module for its class's own code, which must see each weight under its given mask."""
        given = [name for name in self.operators if self._weights(name)[0].imposed]
        if not given:
            return self.module
        view = object.__new__(type(self.module))
        vars(view).update(vars(self.module))
        for name in given:
            weight = getattr(self.module, name)
            vars(view)[name] = weight.where(given_masks.kept(self._weights(name), weight.device), 0)
        return view

    def each(self) -> Iterator[tuple[str, Layer]]:
        return ((attribute, one) for attribute, found in self.operators.items() for one in found)

    def switch(self, operators: Operators | None) -> None:
        """Run `operators` from now on. None switches the patch off, and takes it out if it can be reached."""
        module, own = self.module, vars(self.module)
        for product in self.products:
            product.detach()
        module._load_state_dict_post_hooks.pop(_KEY, None)  # a model of format 1 has one
        own[_KEY], entry = self, _entry(module)
        self.leave(module)
        own[_KEY] = self
        self.operators, self.is_on = dict(operators or {}), operators is not None
        if not self.is_on:
            if entry == "forward":
                own.pop("forward", None)
            elif entry:
                own[entry] = types.MethodType(type(module).forward, module)
            if entry:
                del own[_KEY]
            return
        if entry:
            own[entry] = self.forward
        self._add_methods()
        products = (pruning_tools.remembered_product(module, name, self.products) for name in self.operators)
        self.products = [product for product in products if product]
        for product in self.products:
            product.attach()
        self.follow_tools()

    def move_to(self, replica: nn.Module) -> None:
        own, patch = vars(replica), copy.copy(self)
        patch.module, own[_KEY] = replica, patch
        for name, value in list(own.items()):
            if isinstance(value, types.MethodType) and value.__self__ is self:
                own[name] = getattr(patch, value.__name__)

    def _add_methods(self) -> None:
        self.follow_copies()
        is_given = any(operator.weight.imposed for _, operator in self.each())
        for method in ("set_mask",) * bool(self.operators) + _CHECKPOINTS * is_given:
            vars(self.module).setdefault(method, getattr(self, method))

    def _weights(self, attribute: str) -> list[DenseWeight]:
        return [operator.weight for operator in self.operators[attribute]]

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        type(self.module)._save_to_state_dict(self.module, state, prefix, keep_vars)
        for name in () if keep_vars else self.operators:  # a tracer asks for the parameters themselves
            tensor, readers = (
                pruning_tools.effective_weight(self.module, name),
                self.readers.get(name, Readers()),
            )
            given_masks.save(state, prefix + name, self._weights(name), tensor, readers)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for name in self.operators:
            given_masks.accept(state, prefix + name, self._weights(name))
        type(self.module)._load_from_state_dict(self.module, state, prefix, *arguments)

    def follow_tools(self) -> None:
        """Note which weights other code computes. A parametrization, such as LoRA, may come after `tune`."""
        for attribute, operator in self.each():
            opaque = pruning_tools.is_opaque(self.module, attribute)
            if operator.weight.dense_grad != opaque:
                operator.weight.dense_grad = opaque

    def set_mask(self, mask: Any, weight: str = "weight") -> None:
        """Apply a new mask from the next call on. The next `tune` starts from the old winners."""
        if weight not in (known := self.weights(self.module)):
            raise ValueError(f"set_mask: weight is {weight!r}, expected one of {', '.join(map(repr, known))}")
        tensor = pruning_tools.effective_weight(self.module, weight)
        new = self.rebuilt(weight, weight_mask_of(mask, tensor, "the mask"), True)
        given_masks.require_no_bypass(
            [one.weight for one in new], tensor, self.readers.get(weight, Readers())
        )
        self.switch({**self.operators, weight: new})

    def rebuilt(self, attribute: str, mask: Mask, imposed: bool) -> Sequence[Layer]:
        """The operators for a weight under `mask`: the present ones, winners and all, if it is theirs."""
        new = list(self.build(attribute, mask, imposed, weight_name(self.name, attribute)))
        for index, old in enumerate(self.operators.get(attribute, ())):
            if new[index].computes_as(old):
                new[index] = old
            else:
                new[index].start_from(old)
        if imposed:  # so that a later non-zero outside the mask is known to be new
            tensor = pruning_tools.effective_weight(self.module, attribute)
            for operator in new:
                operator.weight.is_readable_as_is(tensor)
        return new

    def __getstate__(self) -> dict[str, Any]:
        return versioned(**vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_readable(state["format"])
        own = {key: value for key, value in state.items() if key != "format"}
        vars(self).update({"is_on": True, "readers": {}} | own)
        if "readers" not in state and self.is_on:  # up to format 2
            self._add_methods()
