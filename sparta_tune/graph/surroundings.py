"""What a trace depends on, and Dynamo's guards take to be constant."""

import os
from collections import OrderedDict
from collections.abc import Sequence
from itertools import repeat
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

_CALLED = FunctionType, BuiltinFunctionType, MethodType, property


class Surroundings:
    """Of a trace that has run `code`, and has read these `things`."""

    def __init__(self, code: Sequence[CodeType], things: Sequence[Any]) -> None:
        code, things = list(set(code)), list({id(thing): thing for thing in things}.values())
        names = {"forward", "__call__", *(name for one in code for name in (one.co_name, *one.co_names))}
        classes = {thing if isinstance(thing, type) else type(thing) for thing in things}
        places = [
            (owner, name)
            for owner in (*classes, torch, torch.nn.functional)
            for name in names.intersection(dir(owner))
            if isinstance(getattr(owner, name, None), _CALLED)
        ]
        self._owners, self._names = zip(*places, strict=True)
        # What `getattr` with a default did not find in a Python module.
        texts = {text for one in code if {"getattr", "hasattr"} & {*one.co_names} for text in one.co_consts}
        self._modules = [vars(thing).keys() for thing in things if isinstance(thing, ModuleType)]
        self._texts = {text for text in texts if isinstance(text, str)}
        self._ordered = [thing for thing in things if isinstance(thing, OrderedDict) and len(thing) > 1]
        self._reads_environment = not names.isdisjoint(["environ", "getenv"])
        self._state = self._read()

    def are_same(self) -> bool:
        return self._read() == self._state

    def _read(self) -> tuple[Any, ...]:
        """The number of threads is no part of it, so a server's workers may set their own."""
        return (
            list(map(getattr, self._owners, self._names, repeat(None))),
            [names & self._texts for names in self._modules],
            list(map(list, self._ordered)),
            self._reads_environment and os.environ.copy(),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
        )
