"""Bringing the many ways to write one computation to one node, before any pattern looks at the graph.

Afterwards a tuned layer is a `LayerCall`, an activation is `activation`, a layer or RMS norm is `norm`, and a
sum or product of two tensors is `operator.add` or `operator.mul`. What does nothing is gone, and an operator
that works in place on a value that nothing else sees does so no longer.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from sparta_tune.graph.nodes import (
    STORED,
    LayerCall,
    arguments,
    calls,
    example,
    is_calm,
    is_stored,
    is_tensor,
    layer_of,
    may_write,
    name_of,
    sizes,
)
from sparta_tune.graph.scores import fold_scale, join_masks
from sparta_tune.ops.chain import ACTIVATIONS, activation, norm
from sparta_tune.runtime import library
from sparta_tune.runtime.layer import Layer
from sparta_tune.torch_internals import is_same_size

_SMOOTH = {"add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "exp", "tanh", "erf", "sigmoid"}
_FRESH = {
    "linear",
    "conv1d",
    "conv2d",
    "batch_norm",
    "add",
    "mul",
    "activation",
    "norm",
    "matmul",
    "div",
    "truediv",
}
"""Operators whose result is never one of their operands, or a view of one."""
_ARITHMETIC = {"add": operator.add, "mul": operator.mul, "iadd": operator.add, "imul": operator.mul}
_QUESTIONS = "getattr", "size", "getitem", "dim", "stride", "numel", "_log_api_usage_once"
_CASTS = ("to", "float", "type_as", "type")


def drop_unused(graph: Graph) -> None:
    """Questions about a tensor whose answers Dynamo has used up would make it an output of its region."""
    for node in reversed(graph.nodes):
        if not node.users and name_of(node) in _QUESTIONS:
            graph.erase_node(node)


def normalise(graph: Graph) -> None:
    _state_shapes(graph)
    drop_unused(graph)
    for rule in (
        _layer,
        _identity,
        _chunk,
        _arithmetic,
        _activation,
        _norm,
        _rms_by_hand,
        _smooth_by_hand,
        fold_scale,
    ):
        for node in list(graph.nodes):
            if is_tensor(node) and (node.users or rule is _layer):
                rule(node)
    # In the order of the graph, since what one of them overwrites may be the result of the one before.
    for node in list(graph.nodes):
        if is_tensor(node) and may_write(node):
            _arithmetic(node)
            _activation(node)
    join_masks(graph)


def _state_shapes(graph: Graph) -> None:
    """Asking for a tensor's shape would count as reading all of it, where the graph's own sizes tell."""
    symbols = [node for node in graph.find_nodes(op="placeholder") if isinstance(example(node), torch.SymInt)]

    def stated(size: Any) -> Any:
        return (
            size
            if isinstance(size, int)
            else next((s for s in symbols if is_same_size(example(s), size)), None)
        )

    for node in list(graph.nodes):
        is_shape = isinstance(example(node), torch.Size) and name_of(node) in ("size", "getattr")
        is_like = name_of(node) == "expand_as" and len(node.args) == 2
        if is_shape or is_like:
            shape = list(map(stated, example(node).shape if is_like else example(node)))
            if None not in shape:
                node.target, node.args = (
                    ("expand", (node.args[0], *shape)) if is_like else (torch.Size, (shape,))
                )
                node.op = "call_method" if is_like else "call_function"


def _become(node: Node, target: Callable[..., Any], *args: Any) -> None:
    before = node.all_input_nodes
    node.op, node.target, node.args, node.kwargs = "call_function", target, args, {}
    for source in before:
        _prune(source)


def _prune(node: Node) -> None:
    """Erase a part of what has become one node, unless something else uses it."""
    is_part = name_of(node) in {*_SMOOTH, *_CASTS, "mean", "rsqrt", "norm"}
    if is_part and not node.users and not node._erased and not may_write(node):
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            _prune(source)


def _is_private(value: Any) -> bool:
    """Whether a value has one reader, and shares its memory with no other."""
    is_fresh = layer_of(value) or (name_of(value) in _FRESH and not may_write(value))
    return bool(is_fresh) and len(value.users) == 1


def _layer(node: Node) -> None:
    if str(node.target).startswith("sparta_tune.") and isinstance(name := node.args[0], str):
        layer = library.find(name)
        if isinstance(layer, Layer):
            _become(node, LayerCall(layer, training=not node.args[4]), *node.args[1:4])


def _identity(node: Node) -> None:
    name, source = name_of(node), node.args[0] if node.args else None
    if not is_tensor(source):
        return
    if calls(node, functional.dropout):
        found = arguments(node, "input p training inplace", p=0.5, training=True, inplace=False)
        is_same = found is not None and (found[2] is False or found[1] == 0)
    else:
        before, after = example(source), example(node)
        copies = node.kwargs.keys() - {"dtype", "device"} or any(argument is True for argument in node.args)
        is_same = (
            name in _CASTS and not copies and (before.dtype, before.device) == (after.dtype, after.device)
        )
    if is_same:
        assert isinstance(source, Node)
        node.replace_all_uses_with(source)
        node.graph.erase_node(node)
    elif name == "type_as" and example(source).device == example(node).device:  # which reads no value
        node.op, node.target, node.args, node.kwargs = "call_method", "to", (source, example(node).dtype), {}


def _chunk(node: Node) -> None:
    """A chunk of a stored tensor is stored too, and is there from the start."""
    parts: Any = node.args[0] if calls(node, operator.getitem) else None
    is_chunk = name_of(parts) == "chunk" and len(parts.all_input_nodes) == len(node.all_input_nodes) == 1
    if is_chunk and is_stored(parts.args[0]) and parts.args[0].op == "placeholder":
        node.meta[STORED] = f"{parts.args[0].meta[STORED]}[{node.args[1]}]"
        if (start := next(other for other in node.graph.nodes if other.op != "placeholder")) is not parts:
            start.prepend(parts)
        if parts.next is not node:
            parts.append(node)


def _arithmetic(node: Node) -> None:
    target = _ARITHMETIC.get(name_of(node).removesuffix("_"))
    if target and len(node.args) == 2 and not node.kwargs and all(map(is_tensor, node.args)):
        a, b = (example(argument) for argument in node.args)
        if not may_write(node) or (_is_private(node.args[0]) and a.dtype is b.dtype):
            _become(node, target, *node.args)


def _activation(node: Node) -> None:
    name = name_of(node).removesuffix("_")
    if name == "gelu" and (found := arguments(node, "input approximate", approximate="none")):
        name = {"none": "gelu", "tanh": "gelu_tanh"}[found[1]]
    elif name not in ("relu", "silu") or not (found := arguments(node, "input inplace", inplace=False)):
        return
    if not may_write(node) or _is_private(found[0]):
        _become(node, activation, found[0], name)


def _norm(node: Node) -> None:
    if name_of(node) == "layer_norm":
        found = arguments(node, "input normalized_shape weight bias eps", weight=None, bias=None, eps=1e-5)
    elif name_of(node) == "rms_norm":
        found = arguments(node, "input normalized_shape weight eps", weight=None, eps=None)
        found = found and [*found[:3], None, found[3]]
    else:
        return
    if found and isinstance(found[1], tuple | list) and len(found[1]) == 1:
        x, _, weight, bias, eps = found
        if eps is None and example(x).dtype is torch.float32:
            eps = torch.finfo(torch.float32).eps
        # With no weight to do so, nothing would hold a later input to the width.
        if isinstance(eps, float) and (weight is not None or isinstance(example(x).shape[-1], int)):
            _become(node, norm, x, weight, bias, eps, name_of(node) == "layer_norm")


def _uncast(node: Any) -> Any:
    """Through a cast to float32, in which a norm is computed anyway."""
    is_widened = name_of(node) in _CASTS and example(node).dtype is torch.float32
    return node.args[0] if is_widened and example(node.args[0]).device == example(node).device else node


def _squared(node: Any) -> Any:
    name = name_of(node)
    if name == "square" or (name == "pow" and node.args[1:] == (2,)):
        return node.args[0]
    return node.args[0] if name == "mul" and node.args[1:] == node.args[:1] else None


def _rms_of(node: Any) -> tuple[Node, float] | None:
    """For `x * rsqrt(mean(x ** 2) + eps)`: `x` and `eps`."""
    if not calls(node, operator.mul):
        return None
    for x, factor in (node.args, node.args[::-1]):
        total: Any = factor.args[0] if name_of(factor) == "rsqrt" else None
        if name_of(total) != "add" or total.kwargs or not isinstance(total.args[1], float):
            continue
        mean = total.args[0]
        found = arguments(mean, "input dim keepdim") if name_of(mean) == "mean" else None
        by_rows = found and found[1] in (-1, len(sizes(node)) - 1, (-1,), [-1]) and found[2] is True
        if found and by_rows and _uncast(_squared(found[0])) is _uncast(x):
            return _uncast(x), total.args[1]
    return None


def _rms_by_hand(node: Any) -> None:
    """The norm with its weight. Its steps may have been spread over a stretch in which `x` changes."""
    for weight, scaled in (node.args, node.args[::-1]) if calls(node, operator.mul) else ():
        found = _rms_of(scaled.args[0] if name_of(scaled) in _CASTS else scaled)
        if found and is_stored(weight) and sizes(weight) == sizes(found[0])[-1:]:
            dtypes = {example(part).dtype for part in (node, weight, scaled, found[0])}
            if len(dtypes) == 1 and _is_calm(found[0], node):
                _become(node, norm, found[0], weight, None, found[1], False)
                return


def _is_calm(source: Node, last: Node) -> bool:
    return is_calm(min(source.users), last)


def _smooth_by_hand(node: Node) -> None:
    """An activation that is written out. Smooth functions that agree on an interval are the same."""
    if name_of(node) not in ("mul", "div", "truediv") or not example(node).is_floating_point():
        return
    parts, frontier = {node}, set(node.all_input_nodes)
    while len(frontier) > 1 or len(parts) == 1:
        latest = max(frontier)
        if name_of(latest) not in _SMOOTH or may_write(latest) or len(parts) > 16:
            return
        parts.add(latest)
        frontier = frontier - {latest} | set(latest.all_input_nodes)
    (source,) = frontier
    if (
        not is_tensor(source)
        or example(source).dtype is not example(node).dtype
        or not _is_calm(source, node)
    ):
        return
    values = {source: _probes()}
    for part in sorted(parts):
        args, kwargs = torch.fx.map_arg((part.args, part.kwargs), values.__getitem__)
        if kwargs:
            return
        values[part] = (getattr(Tensor, part.target) if isinstance(part.target, str) else part.target)(*args)
    for name in ACTIVATIONS:
        if (values[node] - activation(_probes(), name)).abs().max() < 1e-8:
            _become(node, activation, source, name)


@functools.cache
def _probes() -> Tensor:
    """Some are close to zero, where alone a sharp curve differs from ReLU."""
    even = torch.linspace(-12, 12, 97, dtype=torch.float64, device="cpu")
    return torch.cat([even, even * 1e-2, even * 1e-4, even * 1e-6])
