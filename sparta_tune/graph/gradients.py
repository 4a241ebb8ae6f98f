"""A fused region in autograd: its backward pass runs the region's own nodes again, in full precision."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils.checkpoint import checkpoint

from sparta_tune.graph.nodes import as_function
from sparta_tune.runtime.autograd import recomputed
from sparta_tune.torch_internals import apply_directly


class Gradients:
    """An output that is computed from another gets an autograd node of its own.

    So a gradient with respect to any output, such as a hidden state, is the whole of it.
    """

    def __init__(self, results: Sequence[Node], sources: Sequence[Node], are_whole: bool = True) -> None:
        """Unless the results `are_whole`, none can stand in a backward pass for the value of its node."""
        values = [*sources, *results]
        stops = values if are_whole else sources
        groups: dict[frozenset[Node], list[Node]] = defaultdict(list)
        for output in sorted(results):
            groups[frozenset(_behind([output], stops)[1]).intersection(results)].append(output)
        self._parts = []
        for outputs in groups.values():
            nodes, read = _behind(outputs, stops)
            places = [values.index(node) for node in read], [values.index(node) for node in outputs]
            self._parts.append((as_function(nodes, read, outputs, training=True), *places))

    def attach(self, outputs: Sequence[Tensor], arguments: Sequence[Any]) -> Sequence[Tensor]:
        values = [*arguments, *outputs]
        for function, reads, writes in self._parts:
            found = _attach(function, [values[at] for at in writes], *[values[at] for at in reads])
            for at, output in zip(writes, found, strict=True):
                values[at] = output
        return values[len(arguments) :]


def saving_nothing() -> contextlib.AbstractContextManager[Any]:
    """For a run with gradients enabled that no backward pass will follow."""
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)


def with_exact_gradients(fast: Callable[..., Any], exact: Callable[..., Any], is_random: bool) -> Any:
    """`fast`, whose backward pass reads the activations of `exact` in place of its own rounded ones."""

    def run(*inputs: Any) -> Any:
        if not torch.is_grad_enabled():
            return fast(*inputs)
        runs = itertools.chain([fast], itertools.repeat(exact))
        options: Any = {"use_reentrant": False, "preserve_rng_state": is_random, "determinism_check": "none"}
        return checkpoint(lambda *given: next(runs)(*given), *inputs, **options)

    return run


def _behind(outputs: Sequence[Node], stops: Collection[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes that compute `outputs` from `stops`, and those of `stops` that they read."""
    nodes, read, seen, stops = list(outputs), list[Node](), set(outputs), set(stops)
    for node in nodes:
        for source in node.all_input_nodes:
            if source not in seen:
                seen.add(source)
                (read if source in stops else nodes).append(source)
    return nodes, read


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], outputs: list[Tensor], *read: Any) -> Any:
        ctx.function, ctx.others = function, [None if isinstance(one, Tensor) else one for one in read]
        ctx.save_for_backward(*[one if isinstance(one, Tensor) else None for one in read])
        ctx.set_materialize_grads(False)
        return tuple([output.detach() for output in outputs])  # autograd forbids changing a view in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        read = [other if t is None else t for t, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        return None, None, *recomputed(ctx.function, grads, read, ctx.needs_input_grad[2:])


_attach: Callable[..., Any] = apply_directly(_Attach)
