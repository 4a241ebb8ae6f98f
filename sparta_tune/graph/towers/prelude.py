"""What a tower needs before its first kernel: the layout, and the inputs that do not depend on the text.

For a short sentence, torch takes longer over masks and positions than the kernels take over a block. So those
that are likely to come again are kept, by the values of the attention mask: few tokens, or no padding.
"""

import ctypes
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from sparta_tune.graph.nodes import as_function, example, is_stored, is_tensor, layer_of
from sparta_tune.graph.towers.layout import Layout, Masks
from sparta_tune.graph.towers.lean import Lean
from sparta_tune.runtime.validity import Watcher
from sparta_tune.torch_internals import read_address

_FEW_TOKENS, _MOST_TOKENS = 128, 8192
"""In a call with padding that is kept, and in all the calls that are."""


class Closure(NamedTuple):
    nodes: set[Node]
    leaves: set[Node]

    @classmethod
    def of(cls, roots: Iterable[Node], movable: Collection[Node]) -> "Closure":
        found, pending = cls(set(), set()), list(roots)
        while pending:
            if (node := pending.pop()) not in movable or layer_of(node):
                found.leaves.add(node)
            elif node not in found.nodes:
                found.nodes.add(node)
                pending += node.all_input_nodes
        return found

    @property
    def data(self) -> set[Node]:
        """The leaves that may have other values in each call."""
        return {node for node in self.leaves if is_tensor(node) and not is_stored(node)}


class Shown(NamedTuple):
    """A mask that is non-zero at the tokens that a reader reads, or if it `hides`, at the others."""

    mask: Node
    hides: bool


class Prelude:
    """A function of the values of its `sources`. With no `shown`, every token is read."""

    def __init__(
        self,
        lean: Lean,
        shown: Sequence[Shown] | None,
        position: Node | int | None,
        movable: Collection[Node],
    ) -> None:
        masks = Closure.of(lean.masks, movable).data
        self.fixed = fixed = [node for node in lean.inputs if Closure.of([node], movable).data <= masks]
        """Those of the lean graph's inputs that it packs."""
        roots = [
            *lean.masks,
            *(one.mask for one in shown or ()),
            *fixed,
            *[position] * isinstance(position, Node),
        ]
        closure = Closure.of(roots, movable)  # type: ignore[arg-type]
        self.nodes, stored = closure.nodes, sorted(filter(is_stored, closure.leaves))
        self.sources = [*sorted(closure.leaves.difference(stored)), *stored]
        self._function = as_function(closure.nodes, self.sources, roots)  # type: ignore[arg-type]
        self._sights, self._varying = lean.sights, len(self.sources) - len(stored)
        self._counts = len(lean.masks), len(shown or ()), len(fixed)
        self._hides = None if shown is None else [one.hides for one in shown]
        self._position = position if not isinstance(position, Node) else None
        self._has_key = not any(example(node).is_floating_point() for node in closure.data)
        self._watcher, self._tokens = Watcher(), 0
        self._known: tuple[object, dict[Hashable, tuple[Layout, list[Tensor]]]] = None, {}

    def __call__(self, like: Tensor, arguments: Sequence[Any]) -> tuple[Layout, list[Tensor]]:
        tokens = like.shape[0] * like.shape[1]
        if tokens > _MOST_TOKENS or not (self._has_key and like.is_cpu):
            return self._make(like, arguments)
        (seen, known), token = self._known, self._watcher.look(*arguments[self._varying :])
        if token is not seen or self._tokens > _MOST_TOKENS:
            self._known, self._tokens = (token, known := {}), 0
        key = like.shape, *map(_key, arguments[: self._varying])
        if (found := known.get(key)) is None:
            found = self._make(like, arguments)
            if tokens <= _FEW_TOKENS or found[0].is_whole:
                known[key], self._tokens = found, self._tokens + tokens
        return found

    def forget(self) -> None:
        self._watcher = Watcher()

    def evaluate(self, arguments: Sequence[Any]) -> tuple[Masks, Sequence[Tensor]]:
        """And the `fixed` inputs."""
        found, (masks, shown, fixed) = self._function(*arguments), self._counts
        end = masks + shown
        position = found[-1] if len(found) > end + fixed else self._position
        pairs = zip(found[masks:end], self._hides or (), strict=True)
        reads = None if self._hides is None else [~mask if hides else mask for mask, hides in pairs]
        return Masks(found[:masks], reads, position), found[end : end + fixed]

    def _make(self, like: Tensor, arguments: Sequence[Any]) -> tuple[Layout, list[Tensor]]:
        masks, fixed = self.evaluate(arguments)
        layout = Layout(like, self._sights, masks)
        return layout, [layout.pack(x) for x in fixed]


def _key(argument: Any) -> Hashable:
    if not isinstance(argument, Tensor):
        return argument
    x = argument.contiguous()
    return x.shape, ctypes.string_at(read_address(x), x.nbytes)
