"""Telling which layers have their `.weight` read by other code: from a run, or from the model's bytecode.

The bytecode serves where there are no inputs to run the model on, and errs towards yes.
"""

import contextlib
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import Tensor, nn

from sparta_tune.torch_internals import leaves, without_subclasses

Weight = tuple[nn.Module, str]
"""A layer and the name of its attribute."""
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_ANY = "*"
"""For a read through a variable or an index, which may be any of the parent's own layers."""


def read_by_parents(model: nn.Module, *, except_torch: bool = False) -> set[nn.Module]:
    """With `except_torch`, torch's own transformer modules do not count: their patches call the layers."""
    found: set[nn.Module] = set()
    for parent in model.modules():
        cls: type = type(parent)
        if except_torch and cls.forward.__module__.startswith("torch.nn."):  # type: ignore[attr-defined]
            continue
        if names := _weight_holders(cls):
            modules = parent.named_modules(remove_duplicate=False)
            found.update(module for name, module in modules if name.rpartition(".")[2] in names)
            found.update(_own_layers(parent) if _ANY in names else ())
    return found


def _own_layers(parent: nn.Module) -> Iterator[nn.Module]:
    for child in parent.children():
        yield from _own_layers(child) if isinstance(child, _CONTAINERS) else [child]


@functools.cache
def _weight_holders(cls: type) -> frozenset[str]:
    """Each `name` in an expression `....name.weight`, in `forward` and the methods that it names."""
    names = set()
    for code in _reachable_code(cls):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for before, step in itertools.pairwise(steps):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval == "weight":
                holder = before.argval[-1] if isinstance(before.argval, tuple) else before.argval
                if before.opname == "LOAD_ATTR":
                    names.add(holder)
                elif holder != "self":
                    names.add(_ANY)
    return frozenset(names)


def _reachable_code(cls: type) -> set[CodeType]:
    found: set[CodeType] = set()
    waiting = _methods(cls, "forward")
    while waiting:
        code = waiting.pop()
        if code not in found:
            found.add(code)
            waiting += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            waiting += [method for name in code.co_names for method in _methods(cls, name)]
    return found


def _methods(cls: type, name: str) -> list[CodeType]:
    """Overridden ones too, as `super()` may reach them."""
    members = [vars(base)[name] for base in cls.__mro__ if name in vars(base) and base is not nn.Module]
    functions = [inspect.unwrap(m.fget if isinstance(m, property) and m.fget else m) for m in members]
    return [function.__code__ for function in functions if inspect.isfunction(function)]


@contextlib.contextmanager
def read_in_a_run(weights: list[Weight]) -> Iterator[set[Weight]]:
    """Collects the weights that other code computes with. Reading a dtype or a shape does not count."""
    found: set[Weight] = set()
    originals = {layer: layer._parameters for layer, _ in weights}
    for layer in originals:
        spies = {name: _spy((layer, name), found) for owner, name in weights if owner is layer}
        layer._parameters = _Watched(layer._parameters, spies)
    try:
        yield found
    finally:
        for layer, parameters in originals.items():
            layer._parameters = parameters


def _spy(weight: Weight, found: set[Weight]) -> type[Tensor]:
    class Spy(Tensor):
        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with without_subclasses():
                result = func(*args, **(kwargs or {}))
            if any(isinstance(leaf, Tensor) for leaf in leaves(result)):
                found.update(type(t).watched for t in leaves((args, kwargs)) if hasattr(t, "watched"))
            return result

    Spy.watched = weight  # type: ignore[attr-defined]
    return Spy


class _Watched(dict[str, Any]):
    """An attribute lookup goes through `[]`. A patch uses `get`, and so sees the real weight."""

    def __init__(self, parameters: dict[str, Any], spies: dict[str, type[Tensor]]) -> None:
        super().__init__(parameters)
        self._spies = spies

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return value.as_subclass(self._spies[name]) if name in self._spies else value
