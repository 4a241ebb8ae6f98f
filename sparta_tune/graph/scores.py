"""Bringing attention's scores to a scaled product plus one mask, however many terms a model adds."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from sparta_tune.graph.nodes import arguments, calls, example, is_calm, is_tensor, may_write, name_of, sizes
from sparta_tune.torch_internals import is_same_size

_ABSORBING = -1e30
"""Any score that is added to a number below this is lost, as if it were overwritten."""
_SCALINGS = "mul", "div", "truediv"
_CONSTANT = "tensor", "sqrt", "rsqrt", "to", *_SCALINGS


def fold_scale(node: Node) -> None:
    """A factor that is a tensor of one constant becomes a number."""
    if name_of(node) in _SCALINGS and len(node.args) == 2 and all(map(is_tensor, node.args)):
        scaled = example(node.args[0])
        if scaled.dim() and scaled.is_floating_point() and (found := _constant(node.args[1])) is not None:
            node.args = node.args[0], found.item()


def _constant(node: Any) -> torch.Tensor | None:
    if name_of(node) not in _CONSTANT or not is_tensor(node) or sizes(node) or not example(node).is_cpu:
        return None
    known = {source: _constant(source) for source in node.all_input_nodes}
    if any(value is None for value in known.values()) or any(map(may_write, node.users)):
        return None
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
    found: torch.Tensor = (getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target)(
        *args, **kwargs
    )
    return found


def join_masks(graph: Graph) -> None:
    """Blocks that add the same terms share their sum."""
    sums: dict[Hashable, Node] = {}
    for node in list(graph.nodes):
        if may_write(node):
            sums.clear()
        elif name_of(node) == "softmax":
            found = arguments(node, "input dim _stacklevel dtype", _stacklevel=3, dtype=None)
            if found and found[1] == -1 and found[3] is None:
                _join(node, found[0], sums)


def _is_product(node: Any) -> bool:
    while name_of(node) in _SCALINGS and not is_tensor(node.args[-1]):
        node = node.args[0]
    return name_of(node) in ("matmul", "bmm")


def _splits_batch(node: Any, source: Any) -> bool:
    """Whether it views `(batch * heads, queries, keys)` with the first two apart."""
    if (len(sizes(node)), len(sizes(source))) != (4, 3):
        return False
    return all(map(is_same_size, example(node).shape[2:], example(source).shape[1:]))


def _join(softmax: Node, scores: Any, sums: dict[Hashable, Node]) -> None:
    steps: list[Any] = []
    while not _is_product(scores):
        is_sum = calls(scores, operator.add) and all(map(is_tensor, scores.args))
        is_fill = (
            name_of(scores) == "masked_fill"
            and isinstance(scores.args[-1], float)
            and scores.args[-1] < _ABSORBING
        )
        is_view = name_of(scores) == "view" and _splits_batch(scores, scores.args[0])
        if not (is_sum or is_fill or is_view) or len(scores.users) > 1:
            return
        steps, scores = [scores, *steps], scores.args[0]
    views, user = [step for step in steps if name_of(step) == "view"], next(iter(softmax.users), None)
    if (
        len(steps) < 2
        or name_of(steps[0]) != "add"
        or len(scores.users) > 1
        or not is_calm(steps[0], softmax)
    ):
        return
    if any(example(one).dtype is not example(scores).dtype for one in (*steps, steps[0].args[1])):
        return
    is_whole = sizes(steps[0].args[1]) == sizes(scores) and all(
        map(is_same_size, example(steps[0].args[1]).shape, example(scores).shape)
    )
    if views and not (
        is_whole
        and len(softmax.users) == 1
        and name_of(user) == "view"
        and _splits_batch(softmax, user)
        and sizes(user) == sizes(scores)
    ):
        return

    def call(function: Callable[..., Any], *args: Any) -> Node:
        if (function, args) not in sums:
            with softmax.graph.inserting_before(softmax):
                sums[function, args] = softmax.graph.call_function(function, args)
            sums[function, args].meta["example_value"] = function(*torch.fx.map_arg(args, example))
        return sums[function, args]

    mask = steps[0].args[1]
    for step in steps[1:]:
        if step in views:
            mask = call(torch.reshape, mask, step.args[1:] if step.args[2:] else step.args[1])
        else:
            mask = call(
                operator.add if step.target is operator.add else torch.masked_fill, mask, *step.args[1:]
            )
    total = call(operator.add, scores, call(torch.flatten, mask, 0, 1) if views else mask)
    softmax.replace_input_with(steps[-1], total)
    for step in reversed(steps):
        softmax.graph.erase_node(step)
    if views and user:
        softmax.meta.update(user.meta)
        user.replace_all_uses_with(softmax)
        softmax.graph.erase_node(user)
