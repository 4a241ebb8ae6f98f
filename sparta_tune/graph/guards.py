"""Choosing among a function's graphs, with a shortcut past their guards.

A model's guards are thousands of steps from object to object, which on a short input take as long as its
kernels. Once they have passed, they pass again for like inputs while nothing that they read has changed, and
a dict's version says that much in one step. Whatever this cannot vouch for goes through the guards
themselves.
"""

import contextlib
import functools
import gc
import operator
import threading
import time
import types
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from sparta_tune.runtime.tensors import is_ordinary
from sparta_tune.torch_internals import (
    GuardNode,
    Traced,
    dict_version,
    dynamo,
    leaves,
    likeness_test,
    map_tensors,
)

_SIMPLE = frozenset([bool, int, float, str, type(None)])
_MOST_SHORTCUTS = 256
_PAUSE = 20
"""Between readings, in multiples of the time that one takes. A model may change itself on each call."""
_IDLE_HOOKS = ("_backward_hooks", "_backward_pre_hooks", "_hooks_with_kwargs")
"""These matter only with gradients, or change only along with a dict of hooks that is watched."""
_FIXED = (tuple, frozenset, types.MethodType)


class Reading:
    """All that one graph's guards read, apart from the call's arguments. Raises if that cannot be told."""

    def __init__(self, root: GuardNode, scope: dict[str, Any]) -> None:
        self._scope = scope
        self._dicts: dict[int, Any] = {}
        self._tensors: dict[int, Tensor] = {}
        self._steps: dict[tuple[int, str], Any] = {}
        """Each is an expression, with the object that `@` in it stands for."""
        for child in root.children():
            if not child.source.startswith(("L['args']", "L['kwargs']")):
                self._visit(child, [])
        self._empty = [found for found in self._dicts.values() if not found]
        self._filled = [found for found in self._dicts.values() if found]
        self._versions = list(map(dict_version, self._filled))
        owners = {f"_{number}": owner for number, owner in enumerate(self._steps.values())}
        steps = "".join(
            f"{step.replace('@', name)}, " for (_, step), name in zip(self._steps, owners, strict=True)
        )
        self._read = eval(f"lambda: ({steps})", scope | owners)
        self._values, self._held = self._read(), list(self._tensors.values())
        self._are_alike = likeness_test(*self._held)

    def holds(self) -> bool:
        if any(self._empty) or list(map(dict_version, self._filled)) != self._versions:
            return False
        try:
            return all(map(operator.is_, self._read(), self._values)) and self._are_alike(*self._held)
        except Exception:  # what a step read is gone
            return False

    def _visit(self, node: GuardNode, above: list[tuple[str, Any]]) -> None:
        if node.source.endswith(_IDLE_HOOKS):
            return
        source, owner = next((pair for pair in reversed(above) if pair[0] in node.source), ("", None))
        step = node.source.replace(source, "@") if source else node.source
        value = eval(_compiled(step), self._scope, {"_": owner})
        if step == "dict(@.__dict__)":  # a copy, of what `_watch` has watched
            value = vars(owner)
        elif not (self._is_covered(owner, step) or step in ("G", "@") or _is_made_from_class(value, owner)):
            self._steps[id(owner), step] = owner
        if step != "G" and not (step == "@.__dict__" and isinstance(owner, types.ModuleType)):
            self._watch(value)
        for child in node.children():
            self._visit(child, [*above, (node.source, value)])

    def _is_covered(self, owner: Any, step: str) -> bool:
        if isinstance(owner, (*_FIXED, type, types.MappingProxyType)) or id(owner) in self._dicts:
            return True
        attributes = getattr(owner, "__dict__", None)
        return (
            attributes is not None and id(attributes) in self._dicts and step[2:] in (*attributes, "__dict__")
        )

    def _watch(self, value: Any) -> None:
        """A module's globals are left to steps, since a script assigns to its own all the time."""
        if type(value) in _SIMPLE or isinstance(value, (*_FIXED, types.ModuleType, types.CodeType)):
            return
        if isinstance(value, Tensor):
            self._tensors[id(value)] = value
            return
        if isinstance(value, list | set | deque):
            steps = [
                "len(@)",
                *(f"[*@][{index}] if len(@) > {index} else None" for index in range(len(value))),
            ]
            self._steps |= {(id(value), f"({step})"): value for step in steps}
        if isinstance(value, dict):
            self._dicts[id(value)] = value
        if type(value).__module__ not in ("builtins", "collections") or isinstance(value, type):
            classes = (value if isinstance(value, type) else type(value)).__mro__[:-1]
            own = [] if isinstance(value, type) else [getattr(value, "__dict__", {})]
            self._dicts |= {id(d): d for d in (*own, *(gc.get_referents(vars(cls))[0] for cls in classes))}
            self._steps[id(value), "type(@)"] = value
        if isinstance(value, threading.local):  # each thread sees another dict
            self._steps[id(value), "@.__dict__"] = value


def _is_made_from_class(value: Any, owner: Any) -> bool:
    """A bound method is a new object each time, and its class is watched."""
    return isinstance(value, types.MethodType) and value.__self__ is owner


@functools.lru_cache(maxsize=4096)
def _compiled(step: str) -> Any:
    return compile(step.replace("@", "_"), "<guard>", "eval")


def _with_other_tensors(given: dict[str, Any]) -> dict[str, Any]:
    """A graph takes an argument and an attribute for one tensor, if they were in its trace."""
    arguments = {name: given[name] for name in ("args", "kwargs")}
    others: dict[str, Any] = map_tensors(Tensor.detach, arguments)
    return given | others


def is_traceable(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Guards raise an error on a nested tensor, and kernels take no subclass."""
    return all(is_ordinary(leaf) for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor))


class Chooser:
    """For a function of `forward, args, kwargs` that Dynamo traces."""

    def __init__(self, function: types.FunctionType) -> None:
        self._function = function
        self._readings: dict[types.CodeType, Reading] = {}
        self._shortcuts: dict[Hashable, tuple[Callable[..., bool], Callable[[], bool], Reading, Any]] = {}
        self._next_reading = 0.0

    def choose(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The function's stand-in for this call, or None if no graph's guards pass."""
        values = (*args, *kwargs.values())
        tensors = [value for value in values if type(value) is Tensor and not value.is_nested]
        key: Any = None
        if len(set(map(id, tensors))) + sum(type(value) in _SIMPLE for value in values) == len(values):
            key = forward, *kwargs, *[v.shape if type(v) is Tensor else (type(v), v) for v in values]
            if found := self._shortcuts.get(key):
                are_alike, is_same_state, reading, run = found
                if are_alike(*tensors) and is_same_state() and reading.holds():
                    return run
        if not is_traceable(args, kwargs):
            return None
        given = {"forward": forward, "args": args, "kwargs": kwargs}
        traced = next((traced for traced in dynamo().traced(self._function) if traced.passes(given)), None)
        if traced is None:
            return None
        run = types.FunctionType(traced.code, self._function.__globals__)
        if (
            key
            and tensors
            and (own := self._reading(traced, given))
            and traced.passes(_with_other_tensors(given))
        ):
            if len(self._shortcuts) >= _MOST_SHORTCUTS:
                self._shortcuts = {}
            self._shortcuts[key] = likeness_test(*tensors), dynamo().state_test(), own, run
        return run

    def _reading(self, traced: Traced, given: dict[str, Any]) -> Reading | None:
        if (reading := self._readings.get(traced.code)) and reading.holds():
            return reading
        if (start := time.monotonic()) < self._next_reading:
            return None
        self._readings.pop(traced.code, None)
        with contextlib.suppress(Exception):  # a kind of guard that it does not know
            reading = Reading(traced.guards(), traced.scope() | {"L": {"forward": given["forward"]}})
            if traced.passes(given):  # still, whatever another thread did during the reading
                self._readings[traced.code] = reading
        self._next_reading = start + _PAUSE * (time.monotonic() - start)
        return self._readings.get(traced.code)
