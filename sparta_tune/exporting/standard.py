"""Chains, attention and convolutions in ONNX's standard operators, on matrices and planar images."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from sparta_tune.exporting.nodes import Nodes, Value
from sparta_tune.graph.attention import Form
from sparta_tune.ops import Problem
from sparta_tune.ops.chain import NORMS, Chain, Step, Stored
from sparta_tune.ops.conv import Window
from sparta_tune.ops.conv_chain import Stages, folded

_FEWEST_OUTPUTS = 16
"""A smaller layer, such as a classifier's last, gains nothing from int8."""
_LARGE_TABLE = 1 << 20
"""Entries."""
_TINY = 1e-30


def chain(
    op: Nodes,
    whole: Chain,
    stored: Sequence[Stored],
    smoothing: Mapping[int, Tensor] | None,
    inputs: Sequence[Value],
) -> list[Value]:
    """Each linear step's weight is a matrix. With no `smoothing`, none is rounded."""
    values, given, rounded = list[Value](), iter(inputs), {}
    readers: dict[int, list[int]] = {}
    for index in whole.indices("linear") if smoothing is not None else ():
        if (step := whole.steps[index]).precision == "int8" and step.width >= _FEWEST_OUTPUTS:
            readers.setdefault(step.sources[0], []).append(index)
    for index, step in enumerate(whole.steps):
        sources, (weight, bias) = [values[source] for source in step.sources], stored[index]
        if step.kind == "input":
            value = next(given)
        elif step.kind != "linear":
            value = _pointwise(op, step, stored[index], [whole.steps[s].width for s in step.sources], sources)
        elif smoothing is not None and index in (kin := readers.get(step.sources[0], [])):
            factors = _factors([stored[i].weight for i in kin], [smoothing.get(i) for i in kin])
            if index == kin[0]:
                rounded[kin[0]] = _rounded_rows(op, sources[0], factors)
            assert weight is not None
            value = _int8_product(op, *rounded[kin[0]], weight / factors.where(factors > 0, 1))
        else:
            value = op.MatMul(sources[0], weight.T)  # type: ignore[union-attr]
        values.append(op.Add(value, bias) if step.kind == "linear" and bias is not None else value)
    return [values[index] for index in whole.outputs]


def _factors(weights: Sequence[Tensor | None], smoothings: Sequence[Tensor | None]) -> Tensor:
    """For the input that these layers share: zero where none reads it, and else the least of theirs."""
    factors = torch.cat([weight for weight in weights if weight is not None]).any(0).float()
    for own in smoothings:
        factors = factors if own is None else factors.minimum(own)
    return factors


def _rounded_rows(op: Nodes, x: Value, factors: Tensor) -> tuple[Value, Value]:
    """Each row has its own scale, so that its result does not depend on the rest of its batch.

    OpenVINO cannot run a `QuantizeLinear` that is given those.
    """
    x = x if (factors == 1).all() else op.Mul(x, factors)
    top = op.Max(op.ReduceMax(x, [1]), op.Neg(op.ReduceMin(x, [1])), _TINY)
    return op.QuantizeLinear(op.Mul(x, op.Div(127.0, top)), 1.0, np.uint8(128)), op.Div(top, 127.0)


def _levels(matrix: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """And the scale of each row, which takes the largest of its `sizes` to 127."""
    scales = sizes.abs().amax(1, keepdim=True).clamp(min=_TINY) / 127
    return (matrix / scales).round().to(torch.int8), scales


def _int8_product(op: Nodes, x: Value, row_scales: Value, weight: Tensor) -> Value:
    """Engines know this for a product of integers.

    Without VNNI they add two neighbouring products in 16 bits, so those weights' sum must fit a byte.
    """
    pairs = weight[:, :-1:2] + weight[:, 1::2]
    levels, scales = _levels(weight, torch.cat([weight, pairs], 1))
    matrix = op.DequantizeLinear(levels.T, scales.flatten(), np.zeros(len(levels), np.int8), axis=1)
    return op.Mul(op.MatMul(op.DequantizeLinear(x, 1.0, np.uint8(128)), matrix), row_scales)


def _pointwise(
    op: Nodes, step: Step, stored: Stored, widths: Sequence[int], sources: Sequence[Value]
) -> Value:
    x, (weight, bias) = sources[0], stored
    if step.kind in (*NORMS, "affine"):
        weight = torch.ones(step.width) if weight is None else weight
        if step.kind == "layer_norm":
            return op.LayerNormalization(x, weight, *[bias] * (bias is not None), epsilon=step.number)
        if step.kind == "rms_norm":
            x = op.Div(x, op.Sqrt(op.Add(op.ReduceMean(op.Pow(x, 2.0), [-1]), step.number)))
        else:
            weight = weight * step.number
        x = x if (weight == 1).all() else op.Mul(x, weight)
        return x if bias is None else op.Add(x, bias)
    if step.kind == "rotary":
        dim = widths[1]
        heads, (cos, sin) = (
            op.Reshape(x, [-1, step.width // dim, dim]),
            (op.Unsqueeze(a, [1]) for a in sources[1:]),
        )
        low, high = op.Slice(heads, [0], [dim // 2], [2]), op.Slice(heads, [dim // 2], [dim], [2])
        turned = op.Mul(op.Concat(op.Neg(high), low, axis=2), sin)
        return op.Reshape(op.Add(op.Mul(heads, cos), turned), [-1, step.width])
    if step.kind in ("add", "mul"):
        return (op.Add if step.kind == "add" else op.Mul)(*sources)
    return _activation(op, step.kind, x)


def _activation(op: Nodes, kind: str, x: Value) -> Value:
    """Written as engines expect to find them."""
    if kind in ("silu", "quick_gelu"):
        return op.Mul(x, op.Sigmoid(x if kind == "silu" else op.Mul(x, 1.702)))
    if kind == "gelu":
        return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0)), 0.5)
    if kind == "gelu_tanh":
        inner = op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
        return op.Mul(op.Mul(x, 0.5), op.Add(op.Tanh(inner), 1.0))
    return {"": lambda: x, "relu": lambda: op.Relu(x), "relu6": lambda: op.Clip(x, 0.0, 6.0)}[kind]()


def attention(op: Nodes, form: Form, inputs: Sequence[Value], like: Value, bias: Value, sees: Value) -> Value:
    """Within each item of `like`'s batch. `bias` is added to the scores, and `sees` scales the results."""
    heads, kv_heads, dim, value_dim = form.head_sizes
    batch = op.Shape(like, end=1)

    def split(x: Value, count: int, size: int, order: list[int]) -> Value:
        x = op.Transpose(op.Reshape(x, op.Concat(batch, [-1, count, size], axis=0)), perm=order)
        return x if count == heads else op.Gather(x, np.arange(heads) // (heads // count), axis=1)

    q, k = split(inputs[0], heads, dim, [0, 2, 1, 3]), split(inputs[1], kv_heads, dim, [0, 2, 3, 1])
    scores = op.Mul(op.MatMul(q, k), form.scale)
    weights = op.Softmax(scores if bias is None else op.Add(scores, bias), axis=-1)
    mixed = op.MatMul(weights, split(inputs[2], kv_heads, value_dim, [0, 2, 1, 3]))
    mixed = mixed if sees is None else op.Mul(mixed, sees)
    return op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), [-1, heads * value_dim])


def convolutions(op: Nodes, problem: Problem, values: Tensor, inputs: Sequence[Value]) -> Value:
    def moves(window: Window) -> dict[str, list[int]]:
        strides, padding, dilations = window.options
        taps = [axis.taps for axis in window.axes]
        return {"kernel_shape": taps, "strides": strides, "pads": 2 * padding, "dilations": dilations}

    (x, *added), stages = inputs, Stages.of(problem).stages
    for stage, (weight, shift) in zip(stages, folded(problem, values), strict=True):
        x = op.Conv(x, weight, shift, **moves(stage.window))
        x = _activation(op, stage.activation, op.Add(x, *added) if added and stage is stages[-1] else x)
        x = op.MaxPool(x, **moves(stage.pool)) if stage.pool else x
    return x


def large_lookups(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that take rows of a large table of floats, such as a vocabulary's embeddings."""

    def is_lookup(node: ir.Node, position: int) -> bool:
        return (node.op_type, position, node.attributes.get_int("axis", 0)) == ("Gather", 0, 0)

    tables = [
        one for one in graph.initializers.values() if one.dtype == ir.DataType.FLOAT and len(one.shape) == 2
    ]
    tables = [one for one in tables if one.const_value.size >= _LARGE_TABLE]
    return [node for one in tables if all(is_lookup(*use) for use in one.uses()) for node, _ in one.uses()]


def int8_lookup(op: Nodes, lookup: ir.Node) -> Value:
    table, indices = lookup.inputs
    levels, scales = _levels(matrix := torch.tensor(table.const_value.numpy()), matrix)
    return op.Mul(op.Cast(op.Gather(levels, indices), to=ir.DataType.FLOAT), op.Gather(scales, indices))
