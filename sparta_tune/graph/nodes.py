"""Questions that patterns ask about the nodes of a captured graph."""

import functools
import inspect
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from sparta_tune.runtime.layer import Layer
from sparta_tune.torch_internals import size_hint

STORED = "sparta_tune_stored"
"""In the `meta` of a node that is a parameter or a buffer, or a chunk of one: its name in the model."""

VIEWS = {
    *("view", "reshape", "contiguous", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("transpose", "permute", "getitem", "narrow", "chunk", "split", "unbind"),
}
"""Operators that at most move a tensor's entries, where their other arguments are no tensors."""

_ASSIGNMENTS = "iadd isub imul itruediv ifloordiv imod ipow iand ior ixor imatmul ilshift irshift setitem"
_IN_PLACE = {setattr, *(getattr(operator, name) for name in _ASSIGNMENTS.split())}
_PURE_MODULES = ("torch", "_operator", "math", "builtins", "sparta_tune")


@dataclass(frozen=True, eq=False)
class LayerCall:
    """The target of a tuned layer's node, whose arguments are `x, weight, bias`."""

    layer: Layer
    training: bool
    __name__ = "tuned_layer"

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.layer.call(x, weight, bias, self.training)


def example(node: Any) -> Any:
    """The node's value as it was traced: a fake tensor, whose sizes may be symbols. A constant is its own."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(example(node), Tensor)


def sizes(node: Any) -> tuple[int, ...]:
    """Its shape in the traced call. Later calls may differ, so a region checks what it is given."""
    return tuple(map(size_hint, example(node).shape))


def is_contiguous(node: Node, order: Sequence[int] = ()) -> bool:
    """In the traced call, with its axes in this `order` if there is one."""
    strides = [size_hint(stride) for stride in example(node).stride()]
    like = torch.empty_strided(sizes(node), strides, device="meta")
    return (like.permute(*order) if order else like).is_contiguous()


def is_stored(node: Any) -> bool:
    return isinstance(node, Node) and STORED in node.meta


def layer_of(node: Any) -> Layer | None:
    """The tuned layer that this node calls, if any."""
    return node.target.layer if isinstance(node, Node) and isinstance(node.target, LayerCall) else None


def name_of(node: Any) -> str:
    """The same for `x.add(y)`, `torch.add(x, y)` and `x + y`. It is "" for what is no operator of torch's."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    if isinstance(node.target, str):
        return node.target
    module = getattr(node.target, "__module__", None) or ""
    return node.target.__name__ if module.partition(".")[0] in _PURE_MODULES else ""


def calls(node: Any, target: Callable[..., Any]) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target is target


def arguments(node: Node, names: str, **defaults: Any) -> Sequence[Any] | None:
    """The values of these parameters, by position or by keyword. None if the call has other ones."""
    wanted = names.split()
    found = defaults | dict(zip(wanted, node.args, strict=False)) | dict(node.kwargs)
    if len(node.args) > len(wanted) or found.keys() != set(wanted):
        return None
    return [found[name] for name in wanted]


def may_write(node: Node) -> bool:
    """Whether the node may change a tensor or torch's state, so that nothing can be moved across it."""
    if node.op in ("placeholder", "output", "get_attr") or layer_of(node):
        return False
    name, target = name_of(node), node.target
    if not name or target in _IN_PLACE or node.kwargs.get("out") is not None:
        return True
    if schema := getattr(target, "_schema", None):
        return bool(schema.is_mutable)
    if name.startswith("_") or (name.endswith("_") and name not in ("and_", "or_", "not_")):
        return True
    if inspect.isfunction(target):
        given = dict(zip(inspect.signature(target).parameters, node.args, strict=False)) | dict(node.kwargs)
        has_statistics = "running_mean" in given and (given.get("training") or given.get("use_input_stats"))
        return bool(given.get("inplace") or has_statistics)
    # A packet of overloads, such as a custom op, does not say which of them runs.
    return hasattr(target, "overloads") or bool(node.kwargs.get("inplace"))


def is_calm(first: Node, last: Node) -> bool:
    """Whether nothing is written from `first` until `last`."""
    while first is not last and not may_write(first):
        first = first.next
    return first is last


def may_draw(node: Node) -> bool:
    """Whether the node may use random numbers."""
    name = name_of(node)
    if name == "scaled_dot_product_attention":
        return bool(node.kwargs.get("dropout_p") or any(node.args[4:5]))
    return _draws(name)


@functools.cache
def _draws(name: str) -> bool:
    overloads = getattr(torch.ops.aten, name, None) if name else None
    tags = [tag for one in overloads.overloads() for tag in getattr(overloads, one).tags] if overloads else []
    return torch.Tag.nondeterministic_seeded in tags or "dropout" in name or "gumbel" in name


def written_by(node: Node) -> list[Node]:
    """The tensors that a node may change."""
    if not may_write(node) or getattr(node.target, "namespace", None) == "higher_order":
        return []
    is_unknown = not name_of(node) or hasattr(node.target, "overloads") or hasattr(node.target, "_schema")
    if is_unknown or name_of(node) in ("batch_norm", "instance_norm"):
        return [] if str(node.target).startswith("sparta_tune.") else node.all_input_nodes
    found: list[Node] = []
    torch.fx.map_arg(node.kwargs.get("out") or node.args[:1], found.append)
    return found


def as_function(
    nodes: Collection[Node], sources: Sequence[Node], outputs: Sequence[Node], training: bool = False
) -> Callable[..., Sequence[Tensor]]:
    """From the values of `sources` to those of `outputs`. With `training`, no layer lowers its precision."""
    graph = Graph()
    copies = {source: graph.placeholder(f"argument_{index}") for index, source in enumerate(sources)}
    for node in sorted(nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if training and (layer := layer_of(node)):
            copies[node].target = LayerCall(layer, training)
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(nn.Module(), graph).forward
