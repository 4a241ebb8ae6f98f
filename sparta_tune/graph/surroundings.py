"""What a trace depends on besides its arguments, and whether all of that is still as it was."""

import functools
import gc
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from operator import attrgetter, is_
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.graph.dynamo import Read
from sparta_tune.torch_internals import dict_version, likeness_test

_CALLED = FunctionType, BuiltinFunctionType, MethodType, property, staticmethod, classmethod
_OF_FIXED_CLASS = dict, list, tuple, int, float, str, CodeType, Tensor, *_CALLED
_MISSING = object()


class Footprint:
    """The dicts, lists, attributes and tensors that some guards read. While it `holds`, they pass again.

    The guards themselves are thousands of steps from object to object, which take longer than the kernels
    of a short sentence.
    """

    def __init__(self, reads: Iterable[Read]) -> None:
        things: dict[int, Any] = {}
        attributes: dict[tuple[int, str], Any] = {}
        classes: set[type] = set()
        for thing, name in reads:
            things[id(thing)] = thing
            if (isinstance(thing, type) and name == "__dict__") or _has_own_lookup(thing):
                classes.add(thing if isinstance(thing, type) else type(thing))
            if isinstance(thing, type) and name == "__dict__":
                continue
            # Other objects' dicts may change with each call, and so are not watched whole.
            if (
                name == "__dict__"
                or _has_own_lookup(thing)
                or (isinstance(thing, nn.Module) and name in vars(thing))
            ):
                things[id(vars(thing))], name = vars(thing), "__dict__"
            if name and not (isinstance(thing, MethodType) and name in ("__self__", "__func__")):
                attributes[id(thing), name] = thing
        things |= {id(own): own for own in _class_dicts(classes)}
        dicts, self._lists = (
            [thing for thing in things.values() if isinstance(thing, kind)] for kind in (dict, list)
        )
        self._tensors = [thing for thing in things.values() if isinstance(thing, Tensor)]
        self._empty, self._filled = [d for d in dicts if not d], [d for d in dicts if d]
        self._instances = [thing for thing in things.values() if not isinstance(thing, _OF_FIXED_CLASS)]
        self._owners, self._names = list(attributes.values()), [name for _, name in attributes]
        self._sizes, self._objects = self._read_sizes(), list(self._read_objects())
        self._are_alike = likeness_test(*self._tensors)

    def holds(self) -> bool:
        return (
            not any(self._empty)
            and self._read_sizes() == self._sizes
            and all(map(is_, self._read_objects(), self._objects))
            and self._are_alike(*self._tensors)
        )

    def _read_sizes(self) -> list[int]:
        return [*map(dict_version, self._filled), *map(len, self._lists)]

    def _read_objects(self) -> Iterable[Any]:
        found = map(getattr, self._owners, self._names, repeat(_MISSING))
        return chain(map(type, self._instances), found, *self._lists)


def _has_own_lookup(thing: Any) -> bool:
    """Such a lookup is slow, so what it reads is watched in its place: the object's dict, and its class's."""
    return isinstance(type(thing).__getattribute__, FunctionType) and not isinstance(thing, type)


def _class_dicts(classes: Iterable[type]) -> list[dict[str, Any]]:
    """`vars` gives only a view of each, which has no version."""
    return [gc.get_referents(vars(one))[0] for one in {base for cls in classes for base in cls.__mro__}]


class Surroundings:
    """What Dynamo's guards take to be constant, for a trace that has run `code` and read these `things`."""

    def __init__(self, code: Sequence[CodeType], things: Sequence[Any]) -> None:
        code, things = list(set(code)), list({id(thing): thing for thing in things}.values())
        names = {"forward", "__call__", *(name for one in code for name in (one.co_name, *one.co_names))}
        classes = {thing if isinstance(thing, type) else type(thing) for thing in things}
        # What `getattr` with a default did not find in a Python module.
        texts = {text for one in code if {"getattr", "hasattr"} & {*one.co_names} for text in one.co_consts}
        modules = [vars(thing) for thing in things if isinstance(thing, ModuleType)]
        self._present = _Derived(modules, lambda own: own.keys() & texts)
        self._called = _Derived(
            [*_class_dicts(classes), vars(torch), vars(torch.nn.functional)],
            lambda own: {name: own[name] for name in own.keys() & names if isinstance(own[name], _CALLED)},
        )
        self._functions = [f for own in self._called() for f in own.values() if isinstance(f, FunctionType)]
        self._ordered = [thing for thing in things if isinstance(thing, OrderedDict) and len(thing) > 1]
        self._reads_environment = not names.isdisjoint(["environ", "getenv"])
        self._state = self._read()

    def are_same(self) -> bool:
        return self._read() == self._state

    def _read(self) -> tuple[Any, ...]:
        """The number of threads is no part of it, so a server's workers may set their own."""
        return (
            self._called(),
            list(map(attrgetter("__code__"), self._functions)),
            self._present(),
            list(map(list, self._ordered)),
            self._reads_environment and os.environ.copy(),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
        )


class _Derived:
    """A function of each of some dicts, which is computed again only after one has changed."""

    def __init__(self, dicts: list[dict[str, Any]], function: Callable[[dict[str, Any]], Any]) -> None:
        self._dicts, self._found = dicts, functools.lru_cache(1)(lambda *_: list(map(function, dicts)))

    def __call__(self) -> list[Any]:
        return self._found(*map(dict_version, self._dicts))
