"""The model in ONNX, as torch exports it, with a gap for each tower and region."""

import contextlib
import functools
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from sparta_tune.exporting.gaps import Gap
from sparta_tune.exporting.interface import Interface, named_tensors
from sparta_tune.graph import search
from sparta_tune.graph.capture import unfused
from sparta_tune.graph.chains import chains
from sparta_tune.graph.convolutions import convolutions
from sparta_tune.graph.nodes import example, is_stored, layer_of
from sparta_tune.graph.region import Pattern
from sparta_tune.graph.rewrite import Fused
from sparta_tune.graph.towers.tower import Tower
from sparta_tune.graph.trace import Scope, Untraceable, rewritten
from sparta_tune.runtime import library
from sparta_tune.runtime.linear import Linear
from sparta_tune.torch_internals import is_same_size, size_hint

OPSET = 18
_PATTERNS: list[Pattern] = [
    chains,
    functools.partial(chains, least=1),
    functools.partial(convolutions, least=1, is_planar=True),
]
"""First the chains that `tune` finds, so that their winners serve. Lone layers then become regions too."""
_AXES = "batch", "length"


class Outline:
    def __init__(self, interface: Interface, skip_padding: bool) -> None:
        self._interface, self.tensors = interface, _general(interface)
        call = interface.caller.forward, *interface.arguments(self.tensors)
        scope = Scope(skip_padding=skip_padding)
        try:
            with _spelt_out(interface.model):
                self._traced = rewritten(interface.model, "", call, {}, scope, _PATTERNS).traced
        except Untraceable as error:
            raise ValueError(f"the model cannot be exported as one graph: {error}") from error
        module = self._traced.graph
        nodes = dict(
            zip(map(id, self._traced.inputs), module.graph.find_nodes(op="placeholder"), strict=True)
        )
        self._dynamic = [
            [axis for axis in range(axes) if x.shape[axis] > 1 and not _is_fixed(nodes.get(id(x)), axis)]
            for x, axes in zip(self.tensors, interface.axes, strict=True)
        ]
        self.gaps: list[Gap] = []
        for node in module.graph.nodes:
            node.target = self._target(node)
        self._function = self._traced.function(GraphModule(module, module.graph).forward)
        with _spelt_out(interface.model), search.recording() as self.calls:
            self._run(interface.tensors if self.serves(interface.tensors) else self.tensors)

    def serves(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the model's code is sure to take the traced path. It never is for a size of one."""
        with _spelt_out(self._interface.model):
            return self._traced.passes(
                self._interface.caller.forward, *self._interface.arguments(tensors), True
            )

    def is_dynamic(self, axis: int) -> bool:
        return any(axis in axes for axes in self._dynamic)

    def free_sizes(self) -> list[tuple[int, int]]:
        """Each axis and size of `tensors` that is free in all the inputs that have it."""
        found: dict[tuple[int, int], bool] = {}
        for x, axes, dynamic in zip(self.tensors, self._interface.axes, self._dynamic, strict=True):
            for axis, size in enumerate(x.shape[:axes]):
                found[axis, size] = found.get((axis, size), True) and axis in dynamic
        return [pair for pair, is_free in found.items() if is_free]

    def exported(self) -> Any:
        interface, shapes = self._interface, [dict.fromkeys(a, torch.export.Dim.AUTO) for a in self._dynamic]
        try:
            with _spelt_out(interface.model), _quietly():
                program = torch.onnx.export(
                    _Flat(self._run).eval(),
                    tuple(self.tensors),
                    input_names=interface.inputs,
                    output_names=interface.outputs,
                    dynamic_shapes=(tuple(shapes),),
                    opset_version=OPSET,
                    dynamo=True,
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            why = str(cause).strip().partition("\n")[0]
            raise ValueError(f"torch cannot write the model in ONNX: {why:.300}") from error
        assert program
        _name_axes(program.model.graph)
        return program.model

    def _run(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        found = self._function(self._interface.caller.forward, *self._interface.arguments(tensors))
        return tuple(tensor for _, tensor in named_tensors(found, ""))

    def _target(self, node: Node) -> Any:
        layer = layer_of(node)
        is_linear = isinstance(layer, Linear) and all(map(is_stored, filter(None, node.args[1:])))
        if is_linear or isinstance(node.target, Tower | Fused):
            self.gaps.append(Gap(node.target, len(self.gaps)))  # type: ignore[arg-type]
            return self.gaps[-1]
        if layer:
            return _Plain(layer.plain)
        if str(node.target).startswith("sparta_tune.") and isinstance(name := node.args[0], str):
            return _Plain(functools.partial(_operator, library.find(name), isinstance(example(node), tuple)))
        return node.target


class _Plain:
    __name__ = "plain"

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)


def _operator(operator: Any, gives_pair: bool, name: str, *arguments: Any) -> Any:
    """In place of a registered op."""
    found = operator.plain(*(one for one in arguments if not isinstance(one, bool)))
    return (found, None) if gives_pair else found


class _Flat(nn.Module):
    """It does not hold the model, so that torch leaves that alone, and takes only the tensors it reads."""

    def __init__(self, run: Callable[[Sequence[Tensor]], Any]) -> None:
        super().__init__()
        self._run = run

    def forward(self, *tensors: Tensor) -> Any:
        return self._run(tensors)


def _general(interface: Interface) -> list[Tensor]:
    """The sample with no batch or length of one, which a trace would take for a constant."""
    batch, length = interface.size(0), interface.size(1)
    for sizes in dict.fromkeys([(max(2, batch), max(2, length)), (max(2, batch), length)]):
        if interface.run(tensors := interface.resized(*sizes)):
            return tensors
    return interface.tensors


def _is_fixed(node: Node | None, axis: int) -> bool:
    return bool(node) and is_same_size(size := example(node).shape[axis], size_hint(size))


def _name_axes(graph: Any) -> None:
    names: dict[str, str] = {}
    for value in graph.inputs:
        for kind, size in zip(_AXES, value.shape, strict=False):
            if not isinstance(size, int) and size.value.isidentifier() and size.value not in names:
                count = sum(name.startswith(kind) for name in names.values())
                names[size.value] = f"{kind}_{count + 1}" if count else kind

    def renamed(size: Any) -> Any:
        is_named = not isinstance(size, int) and size.value
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size.value) if is_named else size

    for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        if value.shape is not None:
            value.shape = ir.Shape(map(renamed, value.shape))


@contextlib.contextmanager
def _spelt_out(model: nn.Module) -> Iterator[None]:
    """Without our fusion, or torch's of its own encoder layers."""
    with unfused(model), contextlib.ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs each library that it has no operators for, and warns of its own internals."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
