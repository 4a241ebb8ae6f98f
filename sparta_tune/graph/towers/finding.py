"""Reading a tower's values from a graph."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, Node

from sparta_tune.graph import chains
from sparta_tune.graph.nodes import (
    arguments,
    calls,
    example,
    is_contiguous,
    is_tensor,
    layer_of,
    may_draw,
    may_write,
    name_of,
    sizes,
    written_by,
)
from sparta_tune.graph.towers.blocks import Block, Heads, block_at, is_tokens
from sparta_tune.torch_internals import is_plain_fake, is_same_size


@dataclass(eq=False)
class Value:
    """A row for each token, or if `is_picked`, for one token of each item of the batch."""

    kind: str
    """"input", "linear", "step" (any other of a chain's), "rotary", "attention", "pick" or "bias"."""
    node: Node
    channels: np.ndarray
    """Which of the node's channels it has."""
    sources: list["Value"] = field(default_factory=list)
    reads: Sequence[Node] = ()
    """The node's argument for each source."""
    block: Block | None = None
    is_picked: bool = False
    columns: np.ndarray | None = None
    """The inputs that a linear layer reads, where the others' weights are zero."""

    @property
    def width(self) -> int:
        return int(self.channels.sum())


@dataclass
class Draft:
    like: Node
    """Tokens, which give the batch, the length, the dtype and the device."""
    values: list[Value] = field(default_factory=list)
    """Each after its sources."""
    members: dict[Node, Value | None] = field(default_factory=dict)
    """The nodes that it stands for. Those inside a block have no value."""
    later: set[Node] = field(default_factory=set)
    """The members, and whatever is computed from them."""
    position: Node | int | None = None
    """Which token of each item is picked."""
    _inputs: dict[Node, Value] = field(default_factory=dict)

    @property
    def outputs(self) -> list[Node]:
        return [node for node in self.members if any(user not in self.members for user in node.users)]

    def add(self, kind: str, node: Node, sources: Sequence[Value], **others: Any) -> Value:
        others.setdefault("channels", np.ones(sizes(node)[-1], bool))
        self.values.append(Value(kind, node, sources=list(sources), **others))
        return self.values[-1]

    def can_read(self, node: Node) -> bool:
        return bool(self.members.get(node)) or (
            node not in self.later
            and is_tokens(node, self.like, broadcasts=True)
            and is_plain_fake(example(node))
            and example(node).dtype is example(self.like).dtype
        )

    def read(self, node: Node) -> Value:
        if not (value := self.members.get(node) or self._inputs.get(node)):
            value = self._inputs[node] = self.add("input", node, [])
        return value

    def part(self, value: Value, channels: np.ndarray) -> Value:
        """A linear layer's value with only these of its channels."""
        if channels.all():
            return value
        kept = value.channels.copy()
        kept[kept] = channels
        return self.add("linear", value.node, value.sources, reads=value.reads, channels=kept)


def drafts(graph: Graph) -> Iterator[tuple[Draft, list[Node]]]:
    """Each with the stretch of nodes that it lies in, which write nothing and so may be reordered."""
    writes = [node for node in graph.nodes if written_by(node)]
    for stretch in _stretches(graph):
        if any(map(block_at, stretch)):
            drop_unread(stretch)
        # Each tower changes the graph, and with it the next one's blocks.
        while blocks := _blocks(stretch := [node for node in stretch if not node._erased]):
            may_pick = not any(write > stretch[0] for write in writes)  # a pick is a view no longer
            draft, end = _scan(stretch, blocks, may_pick)
            if end < len(stretch):
                draft, _ = _scan(stretch[:end], blocks, may_pick)
            if draft and _is_whole(draft):
                yield draft, stretch[:end]
            stretch = stretch[end + 1 :]


def _blocks(stretch: list[Node]) -> dict[Node, Block]:
    found = [block for node in stretch if (block := block_at(node))]
    return {block.last: block for block in found if block.nodes.issubset(stretch)}


def _stretches(graph: Graph) -> list[list[Node]]:
    found: list[list[Node]] = [[]]
    for node in graph.nodes:
        if node.op in ("placeholder", "output") or may_write(node) or may_draw(node):
            found.append([])
        else:
            found[-1].append(node)
    return found


def _scan(stretch: list[Node], blocks: dict[Node, Block], may_pick: bool) -> tuple[Draft | None, int]:
    """And where it must end: at a node that is none of its values, and lies between one and attention."""
    own = [blocks[node] for node in stretch if node in blocks]
    if not own:
        return None, len(stretch)
    draft, inside = Draft(own[0].last), {node for block in own for node in block.nodes}
    needed = _ancestors([block.last for block in own])
    for node in stretch:
        value = None
        if node in blocks:
            value = _attention(draft, blocks[node])
        elif node not in inside:
            value = _step(draft, node) or _chunk(draft, node) or (_pick(draft, node) if may_pick else None)
        if value:
            draft.members[node] = value
        if value or any(source in draft.later for source in node.all_input_nodes):
            draft.later.add(node)
            is_pending = (node in inside and node not in blocks) or _is_chunked(draft, node)
            if not value and not is_pending and node in needed:
                return draft, stretch.index(node)
    return draft, len(stretch)


def _ancestors(nodes: list[Node]) -> set[Node]:
    found = set(nodes)
    for node in nodes:
        nodes += [source for source in node.all_input_nodes if source not in found]
        found.update(node.all_input_nodes)
    return found


def _is_whole(draft: Draft) -> bool:
    """Whether it has attention, and all that leaves it is a value that can be laid out as torch would."""
    outputs = [(node, draft.members[node]) for node in draft.outputs]
    is_plain = all(value and (value.is_picked or is_contiguous(node)) for node, value in outputs)
    return bool(outputs) and is_plain and any(value.kind == "attention" for value in draft.values)


def _step(draft: Draft, node: Node) -> Value | None:
    reads: Any
    if name_of(node) in ("view", "reshape", "contiguous") and (same := draft.members.get(node.args[0])):  # type: ignore[arg-type]
        return same if is_tokens(node, draft.like) and not same.is_picked else None
    if calls(node, operator.add) and all(is_tokens(one, draft.like, broadcasts=True) for one in node.args):
        kind, reads = "add", list(node.args) if sizes(node.args[0])[-1] == sizes(node.args[1])[-1] else None
    elif found := chains.parse(node):
        kind, reads = found[0].kind, found[1]
    else:
        return None
    if not reads or not all(map(draft.can_read, reads)):
        return None
    known = [draft.members.get(one) for one in reads]
    is_picked = any(value and value.is_picked for value in known)
    if is_picked and not all(value and value.is_picked for value in known):
        return None
    # A product with something from outside is how a mask hides padding, which `tower.py` looks for.
    if (not is_picked and not is_tokens(node, draft.like)) or (kind == "mul" and not all(known)):
        return None
    sources = [draft.read(one) for one in reads]
    return draft.add(
        "linear" if kind == "linear" else "step", node, sources, reads=reads, is_picked=is_picked
    )


def _is_chunked(draft: Draft, node: Any) -> bool:
    """Whether this cuts a linear layer's tokens into equal parts, as for a gate."""
    found = arguments(node, "input chunks dim") if name_of(node) == "chunk" else None
    value = draft.members.get(found[0]) if found else None
    if not (found and value and value.kind == "linear" and not value.is_picked and found[2] in (-1, 2)):
        return False
    return isinstance(found[1], int) and not value.width % found[1]


def _chunk(draft: Draft, node: Node) -> Value | None:
    parts: Any = node.args[0] if calls(node, operator.getitem) else None
    if not (_is_chunked(draft, parts) and isinstance(number := node.args[1], int)):
        return None
    value, count = draft.read(parts.args[0]), len(example(parts))
    draft.members[parts] = None
    return draft.part(value, np.arange(value.width) * count // value.width == number % count)


def _pick(draft: Draft, node: Node) -> Value | None:
    """`x[:, i]`, or `x[arange(batch), positions]`."""
    value = draft.members.get(node.args[0]) if name_of(node) in ("getitem", "select") else None  # type: ignore[arg-type]
    if not value or value.is_picked or node.kwargs:
        return None
    index: Any = (
        node.args[1] if name_of(node) == "getitem" else (slice(None), node.args[2]) * (node.args[1] == 1)
    )
    if isinstance(index, tuple) and len(index) == 3 and index[0] is ...:
        index = slice(None), *index[1:]
    if not isinstance(index, tuple) or len(index) < 2 or index[2:] not in ((), (slice(None),), (...,)):
        return None
    (items, position), batch = index[:2], example(draft.like).shape[0]
    if is_tensor(position):
        is_each = (
            name_of(items) == "arange"
            and len(items.args) == 1
            and is_same_size(example(items.args[0]), batch)
        )
        own = example(position)
        fits = (
            own.dim() == 1 and is_same_size(own.shape[0], batch) and own.dtype in (torch.int32, torch.int64)
        )
        is_pick = is_each and fits and position not in draft.later
    else:
        is_pick = items == slice(None) and type(position) is int
    if not is_pick or draft.position not in (None, position):
        return None
    draft.position = position
    return draft.add("pick", node, [value], is_picked=True)


def _attention(draft: Draft, block: Block) -> Value | None:
    def is_readable(heads: Heads) -> bool:
        value = draft.members.get(heads.source)
        can_split = heads.channels.all() or (value and value.kind == "linear")
        return bool(can_split) and all(map(draft.can_read, (heads.source, *heads.angles)))

    def read(heads: Heads) -> Value:
        value = draft.part(draft.read(heads.source), heads.channels)
        angles = [draft.read(node) for node in heads.angles]
        return (
            draft.add("rotary", block.last, [value, *angles], channels=np.ones(value.width, bool))
            if angles
            else value
        )

    if (
        not (is_tokens(block.last, draft.like) and all(map(is_readable, block.heads)))
        or block.mask in draft.later
    ):
        return None
    draft.members |= dict.fromkeys(block.nodes)
    return draft.add("attention", block.last, [read(heads) for heads in block.heads], block=block)


def drop_unread(nodes: Sequence[Node]) -> None:
    """Of nodes that write nothing, those whose results go nowhere."""
    for node in reversed(nodes):
        if not node.users and not node._erased and (name_of(node) or layer_of(node)):
            node.graph.erase_node(node)
