"""Subclasses of nn.Linear whose own `forward` only writes out the product, as Falcon's does."""

import functools
import operator
import types
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

_NAMES = {"weight", "bias", "T", "t", "matmul", "linear", "torch", "nn", "functional", "F"}
_PRODUCTS = "matmul(x, T(w))", "matmul(x, t(w))", "linear(x, w)", "linear(x, w, None)"


@torch.compiler.assume_constant_result
def is_written_out(forward: Any) -> bool:
    """Whether this is `input @ weight.T + bias`, with a bias and without, and reads nothing else."""
    return type(forward) is types.FunctionType and _is_product(forward, forward.__code__)


@functools.cache
def _is_product(forward: Any, code: types.CodeType) -> bool:
    if (
        code.co_freevars
        or not _NAMES.issuperset(code.co_names)
        or code.co_varnames[1 : code.co_argcount] not in [("input",), ("x",)]
    ):
        return False
    biased = "linear(x, w, b)", *(f"add({product}, b)" for product in _PRODUCTS)
    try:
        return _formula(forward, False) in _PRODUCTS and _formula(forward, True) in biased
    except Exception:  # it does something else
        return False


def _formula(forward: Any, has_bias: bool) -> str:
    tracer = GraphAppendingTracer(Graph())
    x, weight, bias = (Proxy(tracer.graph.placeholder(name), tracer) for name in "xwb")
    return _text(forward(types.SimpleNamespace(weight=weight, bias=bias if has_bias else None), x).node)


def _text(node: Any) -> str:
    if not isinstance(node, Node) or node.op == "placeholder":
        return str(node)
    if node.target is getattr:
        return f"{node.args[1]}({_text(node.args[0])})"
    known = {operator.add, operator.matmul, torch.matmul, torch.nn.functional.linear}
    name = node.target.__name__ if callable(node.target) and node.target in known else node.target
    return f"{name}({', '.join(map(_text, (*node.args, *node.kwargs.items())))})"
