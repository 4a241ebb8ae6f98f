"""Dropping what no output needs: channels that only zero weights read, and tokens that are not picked."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from sparta_tune.graph.nodes import name_of
from sparta_tune.graph.towers.finding import Value

_LEAST_DEAD = 1 / 16
"""The share of neurons that is worth a smaller layer. A chain drops fewer by itself."""
Unread = Callable[[Value], np.ndarray | None]
"""For a linear value: whether each input has only zero weights, if any has."""


def trimmed(values: list[Value], outputs: Sequence[Value], unread: Unread) -> tuple[list[Value], list[Value]]:
    """The values that are still needed, changed in place, and the linear ones whose zeros that rests on."""
    values, checked = _needed(values, outputs), []
    readers = Counter([*outputs, *(source for value in values for source in value.sources)])
    for value in values:
        if value.kind == "linear" and (dead := unread(value)) is not None:
            is_gone = dead.all() and _becomes_bias(value, values, readers)
            live = np.zeros_like(dead) if is_gone else _computable(value.sources[0], ~dead, readers)
            if not live.all():
                value.columns = live
                checked.append(value)
                if not is_gone:
                    _narrow(value.sources[0], live)
    values = _needed(values, outputs)
    _pick_early(values, outputs)
    return values, checked


def dead_columns(matrix: Tensor) -> np.ndarray | None:
    """A few rows rule out most columns."""
    dead = ~matrix[:: max(1, len(matrix) // 64)].any(0)
    dead[dead.clone()] = ~matrix[:, dead].any(0)
    return dead.cpu().numpy() if dead.any() else None


def _needed(values: list[Value], outputs: Sequence[Value]) -> list[Value]:
    needed = set(outputs)
    for value in reversed(values):
        needed.update(value.sources if value in needed else ())
    return [value for value in values if value in needed]


def _becomes_bias(value: Value, values: list[Value], readers: Counter[Value]) -> bool:
    """A sublayer with nothing left adds its bias to the residual, and the sum then reads only that."""
    total = next((other for other in values if value in other.sources), None)
    if not (total and readers[value] == 1 and name_of(total.node) == "add" and len(total.sources) == 2):
        return False
    if total.kind != "step" or not value.channels.all():
        return False
    total.kind, total.node, total.sources = "bias", value.node, [s for s in total.sources if s is not value]
    return True


def _can_narrow(value: Value, readers: Counter[Value]) -> bool:
    if readers[value] > 1:
        return False
    if value.kind == "step":
        has_vector = len(value.node.all_input_nodes) > len(set(value.reads))
        is_pointwise = name_of(value.node) != "norm" and not has_vector
        return is_pointwise and all(_can_narrow(source, readers) for source in value.sources)
    if value.kind in ("rotary", "attention"):
        return all(
            _can_narrow(source, readers) for source in value.sources[: 1 if value.kind == "rotary" else 3]
        )
    return value.kind == "linear"


def _computable(value: Value, live: np.ndarray, readers: Counter[Value]) -> np.ndarray:
    """The fewest channels of `value` that can be computed alone, and that include the `live` ones."""
    if not _can_narrow(value, readers):
        return np.ones_like(live)
    live = live | (np.arange(len(live)) == 0) * (not live.any())
    if value.block:
        heads, kv_heads = value.block.region.settings.head_sizes[:2]
        groups = live.reshape(heads if kv_heads == 1 else kv_heads, -1)  # those with one key go together
        return np.repeat(groups.any(1), groups.shape[1])
    is_worth_it = not _has_attention(value) and 1 - live.mean() >= _LEAST_DEAD
    return live if is_worth_it else np.ones_like(live)


def _has_attention(value: Value) -> bool:
    return value.kind == "attention" or (value.kind == "step" and any(map(_has_attention, value.sources)))


def _narrow(value: Value, live: np.ndarray) -> None:
    if value.block:
        heads, kv_heads, dim, value_dim = value.block.region.settings.head_sizes
        kept = live.reshape(heads, -1).any(1)
        shared = kept.reshape(kv_heads, -1).any(1)
        for source, own, size in zip(
            value.sources, (kept, shared, shared), (dim, dim, value_dim), strict=True
        ):
            _narrow(source, np.repeat(own, size))
    elif value.kind != "linear":
        for source in value.sources[: 1 if value.kind == "rotary" else None]:
            _narrow(source, live)
    value.channels = value.channels.copy()
    value.channels[value.channels] = live


def _pick_early(values: list[Value], outputs: Sequence[Value]) -> None:
    """A value that only picked ones read is picked itself. Attention reads every token's keys and values."""
    whole = {value for value in outputs if not value.is_picked}
    for value in reversed(values):
        value.is_picked = value not in whole and value.kind != "input"
        whole.update(
            value.sources[1:] if value.block and value.is_picked else () if value.is_picked else value.sources
        )
