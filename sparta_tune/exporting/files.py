"""Filling an outline's gaps, with standard operators or with those of the library."""

import enum
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor
from torch.fx import Node

import sparta_tune
from sparta_tune.exporting import custom, gaps, standard
from sparta_tune.exporting.choices import Ladder
from sparta_tune.exporting.gaps import Gap
from sparta_tune.exporting.library import Library
from sparta_tune.exporting.nodes import Nodes, Value
from sparta_tune.graph import chains
from sparta_tune.graph.nodes import LayerCall, calls, layer_of, sizes
from sparta_tune.graph.parts import PartCall, matrix_of
from sparta_tune.graph.region import Region
from sparta_tune.graph.rewrite import Fused
from sparta_tune.graph.towers.tower import Tower
from sparta_tune.ops import Problem
from sparta_tune.ops.chain import Chain, Step, Stored, matrix
from sparta_tune.ops.propagation import shrunk
from sparta_tune.runtime.linear import Linear

_IR_VERSION = 8
"""The first that has the opset."""
_LARGEST_FILE = 1_800_000_000
"""Bytes of weights. Protobuf ends at 2 GB."""


class Rounding(enum.IntEnum):
    """What standard operators hold in int8, in a model that is tuned in it."""

    NOTHING = 0
    LAYERS = 1
    TABLES = 2


class File:
    """With no `ladders`, all its operators are standard."""

    def __init__(
        self,
        outline: Any,
        problems: Mapping[Region, Problem],
        rounding: Rounding,
        ladders: Mapping[Region, list[Ladder]],
        library: Library,
    ) -> None:
        self._model, self._problems, self._rounding = outline.clone(), problems, rounding
        self._ladders, self._library, self._op = ladders, library, Nodes(self._model.graph)

    def write(self, known: Sequence[Gap], path: Path) -> None:
        model, graph = self._model, self._model.graph
        for node in standard.large_lookups(graph) if self._rounding is Rounding.TABLES else ():
            _replace(node, [standard.int8_lookup(self._op, node)])
        for node in [node for node in graph if node.domain == gaps.DOMAIN]:
            gap = known[node.attributes.get_int("number")]
            _replace(node, self._fill(gap, dict(zip(gap.names, node.inputs, strict=True))))
        model.opset_imports.pop(gaps.DOMAIN, None)
        for node in [node for node in graph if node.domain == Library.__name__]:
            node.domain, model.opset_imports[self._library.domain] = self._library.domain, 1
        graph.sort()
        # The metadata has the paths of this machine's source files.
        for step in passes.RemoveUnusedNodesPass, passes.ClearMetadataAndDocStringPass, passes.NameFixPass:
            step()(model)
        for value in [
            *graph.inputs,
            *graph.initializers.values(),
            *(v for node in graph for v in node.outputs),
        ]:
            value.metadata_props.clear()
        model.producer_name, model.producer_version = "sparta_tune", sparta_tune.__version__
        model.ir_version = _IR_VERSION
        is_large = sum(value.const_value.nbytes for value in graph.initializers.values()) > _LARGEST_FILE
        (data := path.with_name(f"{path.name}.data")).unlink(missing_ok=True)
        ir.save(model, path, external_data=data.name if is_large else None)

    def _fill(self, gap: Gap, inputs: dict[Any, Value]) -> Sequence[Value]:
        if isinstance(gap.target, Tower):
            return self._tower(gap.target, gap.target.operands(gap.arguments)[2], inputs)
        if isinstance(gap.target, LayerCall):
            return [self._layer(gap.target, inputs[0], *gap.arguments[1:])]
        return self._region(gap.target.region, gap.arguments[gap.target.stored], list(inputs.values()))

    def _custom(self, region: Region, stored: Sequence[Tensor], inputs: Sequence[Value]) -> Sequence[Value]:
        mask = inputs[4] if region.slot.op == "dense_attention" and inputs[4:] else None
        dtype = None if mask is None else torch.bool if mask.dtype == ir.DataType.BOOL else torch.float32
        found = custom.operator(region, self._problems[region], stored, self._ladders[region], dtype)
        constants, count = self._op.without_repeats(found.constants), len(found.outputs) + 1
        kind = self._library.add(found)
        node = self._op.add(kind, [*inputs, constants], {}, domain=Library.__name__, num_outputs=count)
        node.name = region.name
        return list(node.outputs[:-1])

    def _region(self, region: Region, stored: Sequence[Tensor], inputs: Sequence[Value]) -> Sequence[Value]:
        if region in self._ladders:
            return self._custom(region, stored, inputs)
        problem, values = self._problems[region], region.values(*stored)
        if values is None:
            raise custom.outgrown(region)
        if problem.op == "conv_chain":
            return [standard.convolutions(self._op, problem, values, inputs)]
        small, smoothing = shrunk(Chain.of(problem.params), problem.mask), region.smoothing()
        assert smoothing is not None
        whole = [
            own._replace(weight=matrix(small.masks[index], own.weight)) if index in small.masks else own
            for index, own in enumerate(small.stored(values))
        ]
        return self._chain(small.chain, whole, small.by_input(smoothing), inputs)

    def _chain(
        self, chain: Chain, stored: Sequence[Stored], smoothing: Mapping[int, Any], inputs: Sequence[Value]
    ) -> list[Value]:
        return standard.chain(self._op, chain, stored, smoothing if self._rounding else None, inputs)

    def _layer(self, target: Any, x: Value, weight: Tensor, bias: Tensor | None) -> Value:
        """A linear layer that is in no region. `target` is its node's."""
        layer, part = getattr(target, "layer", None), target.part if isinstance(target, PartCall) else None
        if part:
            layer, own, bias = part.layer, part.matrix(weight), None if bias is None else part.bias(bias)
        else:
            own = matrix_of(layer, weight)
        smoothing = layer.weight.smoothing if layer else None
        if part and smoothing is not None:
            smoothing = smoothing[torch.from_numpy(part.kept[1])]
        steps = Step("input", own.shape[1]), Step("linear", len(own), (0,), precision=_precision(layer))
        return self._chain(Chain(steps, (1,)), [Stored(None, None), Stored(own, bias)], {1: smoothing}, [x])[
            0
        ]

    def _tower(self, tower: Tower, stored: Sequence[Tensor], given: dict[Any, Value]) -> list[Value]:
        """Its tokens are packed only if all its attention has kernels, which alone read spans."""
        op, graph = self._op, tower.lean.graph
        has_spans = all(r in self._ladders for r in tower.regions if r.slot.op == "dense_attention")
        inside = given.get("inside") if has_spans else None
        tokens = [x for name, x in given.items() if isinstance(name, int)]
        arguments = [
            *(x if inside is None else op.Compress(x, inside, axis=0) for x in tokens),
            given.get("packed picks" if has_spans else "picks"),
            *(number for number in range(len(tower.sights)) for _ in range(2)),
            *stored,
        ]
        values: dict[Any, Any] = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in graph.nodes:
            args: Any = torch.fx.map_arg(node.args, values.__getitem__)
            if isinstance(fused := node.target, Fused) and fused.region.slot.op == "dense_attention":
                values[node] = self._attention(fused.region, args, tower, given, has_spans)
            elif isinstance(fused, Fused):
                values[node] = self._region(fused.region, args[fused.stored], args[: fused.inputs])
            elif calls(node, operator.getitem):
                values[node] = args[0][args[1]]
            elif calls(node, torch.index_select):
                values[node] = op.Gather(args[0], args[2])
            elif node.op not in ("placeholder", "output"):
                values[node] = self._step(node, values)
        places = given.get("packed places" if has_spans else "places")  # Padding takes a row of zeros.
        return [
            y if is_picked or places is None else op.Gather(op.Pad(y, [1, 0, 0, 0]), places)
            for y, is_picked in zip(args[0], tower.is_picked, strict=True)
        ]

    def _attention(
        self, region: Any, args: Sequence[Any], tower: Tower, given: dict[Any, Value], has_spans: bool
    ) -> Sequence[Value]:
        *tokens, sight, _ = args
        if has_spans:
            masks = [given["mask", sight]] if ("mask", sight) in given else []
            return self._custom(region, (), [*tokens, given["spans", tower.sights[sight].is_picked], *masks])
        zeros = region.settings.zeros and ("mask", sight) in given
        bias = given.get(("finite bias" if zeros else "bias", sight))
        sees = given["sees", sight] if zeros else None
        return [standard.attention(self._op, region.settings, tokens, given["like"], bias, sees)]

    def _step(self, node: Node, values: dict[Any, Any]) -> Value:
        """One of a tower's that is in no region."""
        parsed = chains.parse(node)
        assert parsed
        step, sources, stored = parsed
        tensors = iter([values[one] for one in stored])
        own = Stored(*(next(tensors) if has else None for has in (step.has_weight, step.has_bias)))
        if step.kind == "linear":
            target = node.target if layer_of(node) or isinstance(node.target, PartCall) else None
            return self._layer(target, values[sources[0]], *own)  # type: ignore[arg-type]
        inputs = [Step("input", sizes(source)[-1]) for source in sources]
        chain = Chain((*inputs, step._replace(sources=tuple(range(len(inputs))))), (len(inputs),))
        return self._chain(
            chain, [*[Stored(None, None)] * len(inputs), own], {}, [values[s] for s in sources]
        )[0]


def _precision(layer: Linear | None) -> str | None:
    """A weight that is stored in int8 is tuned in it."""
    if layer is None:
        return None
    return "int8" if ("storage", "int8") in layer.weight.params else layer.slot.precision


def _replace(node: Any, values: Sequence[Value]) -> None:
    graph = node.graph
    for old, new in zip(node.outputs, values, strict=True):
        if old.is_graph_output():
            new = Nodes(graph).Identity(new)
            old.name, new.name = f"{old.name}.old", old.name
        new.type, new.shape = old.type, old.shape
        ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
    graph.remove(node, safe=True)
