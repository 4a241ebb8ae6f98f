"""What stands in a graph for a tower's nodes."""

import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled, nn
from torch.fx import Graph, GraphModule, Node

from sparta_tune.graph.chains import chains
from sparta_tune.graph.gradients import Gradients, saving_nothing
from sparta_tune.graph.nodes import VIEWS, as_function, calls, example, is_tensor, layer_of, name_of
from sparta_tune.graph.parts import linear_of, matrix_of
from sparta_tune.graph.region import Region
from sparta_tune.graph.rewrite import is_plain, replace_matches
from sparta_tune.graph.runs import Run, join_runs
from sparta_tune.graph.towers.blocks import is_tokens
from sparta_tune.graph.towers.finding import Draft, Value, drafts, drop_unread
from sparta_tune.graph.towers.layout import Masks
from sparta_tune.graph.towers.lean import Lean, attentions, weight_of
from sparta_tune.graph.towers.prelude import Prelude, Shown
from sparta_tune.graph.towers.trimming import dead_columns, trimmed
from sparta_tune.runtime.tensors import has_memory, is_capturing
from sparta_tune.runtime.validity import Watcher
from sparta_tune.torch_internals import may_autocast

_LEAST_LEAD = 0.6
"""One region that runs unfused costs the others their plan, and a race in the cache flatters its layers."""
_WIDENINGS = "expand", "expand_as", "float", "double", "contiguous"


class Tower:
    """Its arguments are the values of its `sources`. Gradients are those of the original nodes."""

    __name__ = "tower"

    def __init__(
        self,
        draft: Draft,
        stretch: Sequence[Node],
        weights: Mapping[Node, Tensor],
        regions: dict[Hashable, Region],
        skip_padding: bool,
    ) -> None:
        self.outputs, movable = draft.outputs, set(stretch) - draft.later
        results: list[Any] = [draft.members[node] for node in self.outputs]
        shown = _shown(draft, movable, skip_padding)
        values, checked = trimmed(draft.values, results, partial(_unread, weights))
        lean = Lean(values, results, draft.like)
        self._prelude = prelude = Prelude(lean, shown, draft.position, movable)
        self.nodes = nodes = sorted({*draft.members, *prelude.nodes})
        read = {source for node in nodes for source in node.all_input_nodes}.difference(nodes)
        # Some node has the batch and the length, whichever of the inputs is needed.
        like = next(v.node for v in draft.values if v.kind == "input" and is_tokens(v.node, draft.like))
        varying = [node for node in lean.inputs if node not in prelude.fixed]
        self.sources = list(dict.fromkeys([like, *varying, *prelude.sources, *lean.stored, *sorted(read)]))
        own = [node for node in nodes if node not in self.sources]
        self._unfused = as_function(own, self.sources, self.outputs)
        self._exact = as_function(own, self.sources, self.outputs, training=True)
        self._gradients = Gradients(self.outputs, self.sources, are_whole=shown is None)

        def getter(wanted: Sequence[Node]) -> Any:
            places = [self.sources.index(node) for node in wanted]
            return lambda arguments: [arguments[at] for at in places]

        self._varying, self._for_prelude, self._stored = map(
            getter, (varying, prelude.sources, list(lean.stored))
        )
        self._order = [[*varying, *prelude.fixed].index(node) for node in lean.inputs]
        self.is_picked = [value.is_picked for value in results]
        self._zeros = [(linear_of(v.node), torch.from_numpy(np.flatnonzero(~v.columns))) for v in checked]  # type: ignore[operator]
        self._checked, self._watcher, self._verdict = (
            getter(list(map(weight_of, checked))),
            Watcher(),
            (object(), True),
        )
        self.is_smaller = bool(checked)
        """Whether it has less to multiply than the original, with kernels or without."""
        self.regions = replace_matches(lean.graph, [attentions, partial(chains, is_packed=True)], regions)
        for region in self.regions:
            region.slot.least_lead = _LEAST_LEAD
        self.slots = [layer.slot for layer in map(layer_of, nodes) if layer]
        self.runs: list[Run] = []
        self.sights, self.lean = lean.sights, GraphModule(nn.Module(), lean.graph)
        self._lean = self.lean.forward

    def join_runs(self) -> list[Run]:
        self.runs = join_runs(self.lean.graph)
        self.lean.recompile()
        self._lean = self.lean.forward
        return self.runs

    def operands(self, arguments: Sequence[Any]) -> tuple[list[Tensor], Masks, list[Any]]:
        """The lean graph's inputs before they are packed, what decides their layout, and its stored ones."""
        masks, fixed = self._prelude.evaluate(self._for_prelude(arguments))
        inputs = [*self._varying(arguments), *fixed]
        return [inputs[at] for at in self._order], masks, self._stored(arguments)

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        if not is_grad_enabled():
            return self._run(arguments)
        with torch.no_grad():
            outputs = self._run(arguments)
        return self._gradients.attach(outputs, arguments)

    def exactly(self, *arguments: Any) -> Sequence[Tensor]:
        """As for `Fused`."""
        with saving_nothing():
            outputs = self._exact(*arguments)
        return self._gradients.attach(outputs, arguments)

    def _run(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        like, varying = arguments[0], self._varying(arguments)
        is_usual = all(map(is_plain, varying)) and like.numel() and not (may_autocast() or is_capturing(like))
        if not (is_usual and (not self._zeros or self._has_its_zeros(self._checked(arguments)))):
            for region in self.regions:
                region.slot.last = None
            for run in self.runs:
                run.last = None
            return self._unfused(*arguments)
        layout, fixed = self._prelude(like, self._for_prelude(arguments))
        inputs = [*map(layout.pack, varying), *fixed]
        found = self._lean(
            *[inputs[at] for at in self._order], layout.picks, *layout.operands, *self._stored(arguments)
        )
        return [
            y if is_picked else layout.unpack(y) for y, is_picked in zip(found, self.is_picked, strict=True)
        ]

    def _has_its_zeros(self, weights: Sequence[Tensor]) -> bool:
        if (token := self._watcher.look(*weights)) is not (verdict := self._verdict)[0]:
            pairs = zip(self._zeros, weights, strict=True)
            holds = all(
                has_memory(w) and not matrix_of(layer, w)[:, dead].any() for (layer, dead), w in pairs
            )
            self._verdict = verdict = token, holds
        return verdict[1]

    def forget(self) -> None:
        self._watcher = Watcher()
        self._prelude.forget()


def _unread(weights: Mapping[Node, Tensor], value: Value) -> np.ndarray | None:
    weight = weights.get(weight_of(value))
    return (
        None
        if weight is None or not has_memory(weight)
        else dead_columns(matrix_of(linear_of(value.node), weight))
    )


def _shown(draft: Draft, movable: Collection[Node], skip_padding: bool) -> list[Shown] | None:
    """For each reader of the tower's tokens, a mask of those that it reads. None if one reads them all."""
    found = []
    for node in draft.outputs:
        value = draft.members[node]
        for user in node.users if value and not value.is_picked else ():
            if user in draft.members or (skip_padding and _is_returned(user)):
                continue
            mask, hides = _masking(node, user)
            if not is_tokens(mask, draft.like, broadcasts=True) or example(mask).requires_grad:
                return None
            while _only_widens(mask) and is_tokens(mask.args[0], draft.like, broadcasts=True):
                mask = mask.args[0]
            if mask in draft.later or not (mask in movable or mask < min(draft.members)):
                return None
            found.append(Shown(mask, hides))
    return found


def _masking(node: Node, user: Node) -> tuple[Any, bool]:
    """The mask that `user` applies to `node`, if any, and whether it is true at what it hides."""
    others = [other for other in user.args if other is not node]
    if calls(user, operator.mul):
        return next(iter(others), None), False
    if len(user.args) == 3 and len(others) == 2 and not user.kwargs:
        if name_of(user) == "masked_fill" and user.args[0] is node:
            return others[0], True
        if calls(user, torch.where) and user.args[0] is not node:
            return others[0], user.args[2] is node
    return None, False


def _only_widens(node: Node) -> bool:
    """Whether it is zero just where its first argument is."""
    if name_of(node) in ("to", "type_as") and is_tensor(node.args[0]):
        return example(node).is_floating_point() and not example(node.args[0]).is_floating_point()
    return name_of(node) in _WIDENINGS


def _is_returned(node: Node) -> bool:
    """Whether it goes to the graph's output alone, as it is or in views."""
    return node.op == "output" or (name_of(node) in VIEWS and all(map(_is_returned, node.users)))


def build_towers(
    graph: Graph, weights: Mapping[Node, Tensor], regions: dict[Hashable, Region], skip_padding: bool
) -> list[Tower]:
    """In place. `weights` has the values of the stored tensors, and `regions` is as for `replace_matches`."""
    towers = []
    for draft, stretch in drafts(graph):
        towers.append(tower := Tower(draft, stretch, weights, regions, skip_padding))
        end = stretch[-1].next
        with graph.inserting_before(end):
            call = graph.call_function(tower, tuple(tower.sources))
            for index, node in enumerate(tower.outputs):
                result = graph.call_function(operator.getitem, (call, index))
                result.meta.update(node.meta)
                node.replace_all_uses_with(result, lambda user: user not in draft.members)  # noqa: B023
        for node in stretch:
            if node in draft.later and node not in draft.members:
                end.prepend(node)
        for node in sorted(draft.members, reverse=True):
            graph.erase_node(node)
        drop_unread([node for node in stretch if node in tower.nodes])
        del tower.nodes, tower.sources, tower.outputs
    return towers
