"""Putting objects and tensors back as they were, in place."""

import argparse
import inspect
import random
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sparta_tune.graph.capture import IDLE_HOOKS
from sparta_tune.runtime.tensors import has_memory
from sparta_tune.runtime.validity import checksum_of
from sparta_tune.torch_internals import version_counter

_DEEPEST = 8
"""A key-value cache's tensors are five steps in. Further on lies what merely has a reference to it."""
_ATOMS = frozenset([bool, int, float, str, bytes, type(None), torch.dtype, torch.device])
_CONTAINERS = (dict, list, deque, set)
_RECORDS = (*_CONTAINERS, tuple, types.SimpleNamespace, argparse.Namespace)
"""The standard library's other objects, such as loggers, locks and queues, belong to the whole process."""
_GENERATORS: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (lambda g: g.bit_generator.state, lambda g, s: setattr(g.bit_generator, "state", s)),
}


class _Place(NamedTuple):
    """Where a tensor lies. A view would say the same, but would count as one more writer of its memory."""

    storage: torch.UntypedStorage
    offset: Any
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Place":
        return cls(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        )


class Snapshot:
    """Holds each thing as it was when first added: containers, objects' attributes, arrays and tensors.

    It holds the values of those tensors that it is told to copy, and of the others only where they lie. If
    `thorough`, it also takes their checksums, since no version counter shows a write through `.data`.
    """

    def __init__(
        self, copies: Callable[[Tensor], bool] = lambda tensor: type(tensor) is Tensor, thorough: bool = False
    ) -> None:
        self._copies, self._thorough = copies, thorough
        self._modules: list[nn.Module] = []
        self._classes: dict[type, dict[str, Any]] = {}
        self._generators: dict[Any, Any] = {}
        self._contents: dict[int, tuple[Any, Any]] = {}
        self._slots: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._tensors: dict[int, tuple[Tensor, _Place, Tensor | None, Any]] = {}
        """Each with its place, its values if they were copied, and its version."""
        self._lazy: list[Tensor] = []

    def add_model(self, model: nn.Module) -> None:
        """With every module that it refers to, registered or not, and the data on their classes."""
        self._modules.append(model)
        for module in self._modules:
            self.add(vars(module))
            if (kind := type(module)) not in self._classes:
                self._classes[kind] = _data_of(kind)
                self.add(list(self._classes[kind].values()))

    def add(self, thing: Any, depth: int = _DEEPEST) -> None:
        """With all that it refers to, short of modules, code and this package's own objects."""
        if isinstance(thing, Tensor):
            self._add_tensor(thing)
            return
        if isinstance(thing, nn.Module) and id(vars(thing)) not in self._contents:
            self._modules.append(thing)
        if type(thing) in _GENERATORS:
            self._generators.setdefault(thing, _GENERATORS[type(thing)][0](thing))
        if not depth or id(thing) in self._contents or not _is_data(thing):
            return
        inner: list[Any] = []
        if isinstance(thing, (*_CONTAINERS, np.ndarray)):
            self._contents[id(thing)] = thing, _contents(thing)
        if isinstance(thing, dict | list | deque | tuple):
            inner += thing.values() if isinstance(thing, dict) else thing
        if getattr(thing, "__dict__", None) or not isinstance(thing, _CONTAINERS):
            inner.append(getattr(thing, "__dict__", None))
        if hasattr(type(thing), "__slots__") and id(thing) not in self._slots:
            owners = [cls for cls in type(thing).__mro__ if "__slots__" in vars(cls)]
            members = [m for cls in owners for m in vars(cls).values() if inspect.ismemberdescriptor(m)]
            held = {member: member.__get__(thing) for member in members if hasattr(thing, member.__name__)}
            self._slots[id(thing)] = thing, held
            inner += held.values()
        for part in inner:
            if type(part) not in _ATOMS:
                self.add(part, depth - 1)

    def _add_tensor(self, tensor: Tensor) -> None:
        if is_lazy(tensor):
            self._lazy.append(tensor)
        elif id(tensor) not in self._tensors and has_memory(tensor):
            values = tensor.detach().clone() if self._copies(tensor) else None
            version = self._version(tensor) if values is None else None
            self._tensors[id(tensor)] = tensor, _Place.of(tensor), values, version

    def _version(self, tensor: Tensor) -> tuple[int, bytes | str]:
        if not self._thorough:
            return version_counter(tensor), ""
        return version_counter(tensor), checksum_of(tensor) if tensor.is_cpu else repr(tensor.sum().item())

    def lost(self) -> list[Tensor]:
        """The tensors that have been written or initialised, and whose values it does not hold."""
        written = [t for t, _, held, v in self._tensors.values() if held is None and v != self._version(t)]
        return written + [tensor for tensor in self._lazy if not is_lazy(tensor)]

    def restore(self) -> list[Tensor]:
        """Returns the tensors whose values had changed."""
        for thing, before in self._contents.values():
            if isinstance(thing, np.ndarray):
                if thing.flags.writeable:
                    thing[...] = before
            elif not _is_unchanged(thing, before):
                _refill(thing, before)
        for thing, held in self._slots.values():
            for member, value in held.items():
                member.__set__(thing, value)
        for generator, state in self._generators.items():
            _GENERATORS[type(generator)][1](generator, state)
        for kind, data in self._classes.items():
            for name in _data_of(kind).keys() - data.keys():
                delattr(kind, name)
            for name in [name for name in data if vars(kind).get(name, kind) is not data[name]]:
                setattr(kind, name, data[name])
        changed = []
        for tensor, place, values, _ in self._tensors.values():
            with torch.inference_mode(tensor.is_inference()):
                if _Place.of(tensor) != place:
                    storage, *geometry, dtype = place
                    tensor.data = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)
                if values is not None and has_memory(tensor) and not torch.equal(tensor, values):
                    tensor.data.copy_(values)
                    changed.append(tensor)
        return changed


def _is_ours(thing: Any) -> bool:
    """Operators and captures come and go as a model is tuned, also in the middle of a run."""
    owner = thing.__self__ if isinstance(thing, types.MethodType) else thing
    return type(owner).__module__.startswith("sparta_tune.") and not isinstance(owner, nn.Module)


def _is_idle(key: Any, value: Any) -> bool:
    """Transformers adds these hooks for good when first asked for hidden states. A trace needs them there."""
    return key == "_output_capturing_hooks_installed" or getattr(value, "__module__", None) == IDLE_HOOKS


def _is_data(thing: Any) -> bool:
    if isinstance(thing, _RECORDS):
        return True
    is_foreign = type(thing).__module__.partition(".")[0] in sys.stdlib_module_names
    return not (is_foreign or isinstance(thing, nn.Module | type | types.ModuleType) or _is_ours(thing))


def _data_of(kind: type) -> dict[str, Any]:
    own = {name: value for name, value in vars(kind).items() if not name.startswith("__")}
    return {n: v for n, v in own.items() if type(v) in _ATOMS or isinstance(v, (Tensor, *_RECORDS))}


def _contents(thing: Any) -> Any:
    if isinstance(thing, np.ndarray):
        return thing.copy()
    return [*thing, *thing.values()] if isinstance(thing, dict) else list(thing)


def _is_unchanged(thing: Any, before: list[Any]) -> bool:
    if not (thing or before):
        return True
    now = _contents(thing)
    return len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True))


def _refill(thing: Any, before: list[Any]) -> None:
    if not isinstance(thing, dict):
        thing.clear()
        (thing.update if isinstance(thing, set) else thing.extend)(before)
        return
    entries = dict(zip(before[: len(before) // 2], before[len(before) // 2 :], strict=True))
    entries |= {key: value for key, value in thing.items() if _is_ours(value) or _is_idle(key, value)}
    thing.clear()
    for key, value in entries.items():
        thing[key] = value
