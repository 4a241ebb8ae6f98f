"""Dynamo's trace of a call. This and `torch_internals.py` have all of torch's private names that are used."""

import builtins
import contextlib
import gc
import inspect
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

Read = tuple[Any, str]
"""An object, and the attribute that is read of it. With no name, its class or its items are."""
_IMMUTABLE = int | float | str | types.CodeType | torch.dtype | torch.layout | None
_OF_VALUES = "CONSTANT_MATCH", "EQUALS_MATCH"
_OF_OBJECTS = {
    *(f"{kind}_MATCH" for kind in ("TYPE", "ID", "CLASS", "MODULE", "BUILTIN", "TENSOR")),
    "DUPLICATE_INPUT",
}
_OF_ITEMS = [
    "EMPTY_NN_MODULE_HOOKS_DICT",
    "SEQUENCE_LENGTH",
    "DICT_CONTAINS",
    "DICT_NOT_CONTAINS",
    "DICT_KEYS_MATCH",
]
_ATTRIBUTES = {"ClosureSource": "__closure__", "TypeMROSource": "__mro__"}
_OF_ATTRIBUTES = {"NOT_PRESENT_IN_GENERIC_DICT": "__dict__", "CLOSURE_MATCH": "__code__"}


class Traced:
    """Dynamo's trace of a call as one graph, for inputs of any size. Nothing is run.

    Unlike torch.compile, this leaves the process's random states alone, and shares no cache. It raises if the
    graph breaks, or if one of these names is missing.
    """

    def __init__(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        from unittest import mock

        from torch._dynamo import config, convert_frame, utils
        from torch.fx.experimental import _config as shapes

        # Dynamo keeps what it knows of a function on its code and in its globals.
        self._scope: dict[str, Any] = {"__name__": __name__, "__builtins__": builtins.__dict__}
        entry = types.FunctionType(_entry.__code__.replace(), self._scope)
        settings = {
            "assume_static_by_default": False,
            "specialize_float": True,
            "skip_nnmodule_hook_guards": False,
            "skip_tensor_guards_with_matching_dict_tags": False,
            "use_numpy_random_stream": True,
        }
        newer = "record_runtime_overhead", "use_lamba_guard_for_object_aliasing"
        settings |= {name: False for name in newer if hasattr(config, name)}
        with (
            convert_frame.compile_lock,
            _without_collecting(),
            # Its wrapper would rewind the random numbers that other threads draw meanwhile.
            mock.patch.object(convert_frame, "trace_frame", inspect.unwrap(convert_frame.trace_frame)),
            torch._C._PreserveDispatchKeyGuard(),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            config.patch(settings),
            shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            utils.get_metrics_context(),
            utils.dynamo_timed("fullgraph_capture"),
        ):
            found = convert_frame.fullgraph_capture(entry, (forward, args, kwargs))
            output, backend = found.graph_capture_output, found.backend_input
            if backend is None:
                raise ValueError("it calls no operator")
            guards = output.output_graph.guards
            for guard in [guard for guard in guards if guard.create_fn_name() == "GLOBAL_STATE"]:
                guards.inner.discard(guard)
            self._guards = output.build_guards(entry.__code__).guard_manager
            held = [(guard, guard.obj_weakref()) for guard in guards if callable(guard.obj_weakref)]
            reader, self._followed = _Reader(self._scope, forward), []
            for guard in list(guards):
                with contextlib.suppress(Exception):
                    reader.add(guard)
                    self._followed.append(guard)
                    guards.inner.discard(guard)
            self._others = output.build_guards(entry.__code__).guard_manager
        self.graph, self.inputs, self.code = backend.graph_module, backend.example_inputs, output.traced_code
        self._name, self._bytecode = backend.backend_id, output.bytecode
        self._compared = [thing for guard, thing in held if "ID_MATCH" in (guard.guard_types or ())]
        """Guards know these by their addresses, which must not pass to other objects."""
        self.read = [thing for _, thing in held]
        """The objects that have guards."""

    def passes(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any], whole: bool) -> bool:
        """Its guards but that of torch's global settings: all, or only those that `reads` leaves out."""
        guards = self._guards if whole else self._others
        return bool(guards.check({"forward": forward, "args": args, "kwargs": kwargs}))

    def reads(self, forward: Callable[..., Any]) -> list[Read]:
        """All that most guards read by now, where they pass. None of those reads an argument."""
        reader = _Reader(self._scope, forward)
        for guard in self._followed:
            reader.add(guard)
        return reader.reads

    def function(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """What stands in for the call, with `graph` in place of the traced one, which it lets go of."""
        self._scope[self._name] = graph
        del self.graph, self.inputs, self.read
        return types.FunctionType(self._bytecode, self._scope)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """A trace makes millions of objects, and looking for cycles among them takes a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _entry(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


class _Reader:
    """Follows the sources of guards, in a call of `forward`. It raises KeyError for one that it cannot."""

    def __init__(self, scope: dict[str, Any], forward: Callable[..., Any]) -> None:
        self._scope, self._values = {"G": scope, "L": {"forward": forward}}, dict[Any, Any]()
        self._followed: set[Any] = set()
        self.reads: list[Read] = []

    def add(self, guard: Any) -> None:
        kind = guard.create_fn_name()
        other = [guard.create_fn.keywords["source_b"]] if kind == "DUPLICATE_INPUT" else []
        for value in map(self._follow, [guard.originating_source, *other]):
            is_plain = kind in _OF_VALUES and isinstance(value, _IMMUTABLE)
            if is_plain or kind in _OF_OBJECTS or (kind in _OF_ITEMS and _is_container(value)):
                self.reads.append((value, ""))
            elif kind == "HASATTR":
                self.reads.append((value, guard.create_fn.keywords["attr"]))
            else:
                self.reads.append((value, _OF_ATTRIBUTES[kind]))

    def _follow(self, source: Any) -> Any:
        if source not in self._followed:
            if hasattr(source, "base"):
                self.reads += self._step(source, self._follow(source.base))
            elif type(source).__name__ not in ("LocalSource", "GlobalSource"):
                raise KeyError(source)
            source.get_value(self._scope, {}, self._values)
            self._followed.add(source)
        return self._values[source]

    @staticmethod
    def _step(source: Any, owner: Any) -> Iterator[Read]:
        kind = type(source).__name__
        if name := getattr(source, "member", _ATTRIBUTES.get(kind)):
            if getattr(owner, name) is not getattr(owner, name):
                raise KeyError(source)
            yield owner, name
        elif kind == "TypeDictSource":
            yield owner, "__dict__"
        elif kind == "DefaultsSource":
            yield from [(owner, source.field), (getattr(owner, source.field), "")]
        elif kind in ("GetItemSource", "DictGetItemSource"):
            if not (_is_container(owner) and isinstance(source.index, int | str)):
                raise KeyError(source)
            yield owner, ""
        elif kind == "TypeSource" or kind.endswith("NNModuleSource"):
            yield owner, ""
        else:
            raise KeyError(source)


def _is_container(thing: Any) -> bool:
    """An OrderedDict's order is not part of its version: see `Surroundings`."""
    return type(thing) in (dict, OrderedDict, list, tuple)
