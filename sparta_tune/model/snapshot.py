"""Putting objects and tensors back as they were, in place."""

import inspect
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from sparta_tune.runtime.tensors import has_memory
from sparta_tune.torch_internals import version_counter

_DEEPEST = 8
"""A key-value cache's tensors are five steps in. Further on lies what merely has a reference to it."""


class Snapshot:
    """Holds each thing as it was when first added: containers, objects' attributes, arrays and tensors."""

    def __init__(self) -> None:
        self._contents: dict[int, tuple[Any, Any]] = {}
        self._slots: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._tensors = WeakTensorKeyDictionary()

    def add(self, thing: Any, depth: int = _DEEPEST) -> None:
        """With all that it refers to, short of modules, parameters and code."""
        if isinstance(thing, Tensor):
            if type(thing) is Tensor and has_memory(thing) and thing not in self._tensors:
                self._tensors[thing] = thing.detach().clone(), version_counter(thing)
            return
        if not depth or id(thing) in self._contents or isinstance(thing, nn.Module | type):
            return
        inner: list[Any] = []
        if isinstance(thing, dict | list | deque | np.ndarray):
            self._contents[id(thing)] = thing, _contents(thing)
        if isinstance(thing, dict | list | deque | tuple):
            inner += thing.values() if isinstance(thing, dict) else thing
        if hasattr(thing, "__dict__") and not (inspect.ismodule(thing) or inspect.isroutine(thing)):
            inner.append(vars(thing))
        if hasattr(thing, "__slots__") and id(thing) not in self._slots:
            owners = [cls for cls in type(thing).__mro__ if "__slots__" in vars(cls)]
            members = [m for cls in owners for m in vars(cls).values() if inspect.ismemberdescriptor(m)]
            held = {member: member.__get__(thing) for member in members if hasattr(thing, member.__name__)}
            self._slots[id(thing)] = thing, held
            inner += held.values()
        for part in inner:
            self.add(part, depth - 1)

    def restore(self, thorough: bool = True) -> None:
        """Unless `thorough`, a tensor whose version counter has not moved is taken to be unchanged."""
        for thing, before in self._contents.values():
            if isinstance(thing, np.ndarray):
                if thing.flags.writeable:
                    thing[...] = before
            elif not _is_unchanged(thing, before):
                thing.clear()
                if isinstance(thing, dict):
                    for key, value in zip(before[::2], before[1::2], strict=True):
                        thing[key] = value
                else:
                    thing.extend(before)
        for thing, held in self._slots.values():
            for member, value in held.items():
                member.__set__(thing, value)
        for tensor, (value, counter) in list(self._tensors.items()):
            if (thorough or counter < 0 or counter != version_counter(tensor)) and not _equal(tensor, value):
                with torch.inference_mode(tensor.is_inference()):
                    fits = (tensor.shape, tensor.dtype, tensor.device) == (
                        value.shape,
                        value.dtype,
                        value.device,
                    )
                    tensor.data = tensor.data.copy_(value) if fits else value.clone()


def _contents(thing: Any) -> Any:
    if isinstance(thing, np.ndarray):
        return thing.copy()
    return [part for pair in thing.items() for part in pair] if isinstance(thing, dict) else list(thing)


def _is_unchanged(thing: Any, before: list[Any]) -> bool:
    now = _contents(thing)
    return len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True))


def _equal(tensor: Tensor, value: Tensor) -> bool:
    return has_memory(tensor) and tensor.device == value.device and torch.equal(tensor, value)
