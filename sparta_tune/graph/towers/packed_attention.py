"""Attention between matrices of packed tokens."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from sparta_tune.families import Empty
from sparta_tune.graph.attention import AttentionRegion, Form
from sparta_tune.ops import Params
from sparta_tune.ops.dense_attention import attend, mask_params


def _operands(form: Form, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, mask: Tensor) -> tuple[Any, ...]:
    """Those of the primitive."""
    is_ragged, (heads, kv_heads, _, _) = spans.shape[-1] > 1, form.head_sizes
    batch = 1 if is_ragged else spans.shape[2]
    split = (
        x.view(batch, len(x) // batch, n, -1).transpose(1, 2)
        for x, n in [(q, heads), (k, kv_heads), (v, kv_heads)]
    )
    return (
        *split,
        mask if mask.dim() else None,
        form.scale,
        form.causal,
        form.zeros,
        spans if is_ragged else None,
    )


class PackedAttention(AttentionRegion):
    """Its inputs are the queries, keys and values as matrices, the primitive's `spans`, and a mask.

    Where all items are as long, the last axis of `spans` has size 1. A mask with no axes hides nothing.
    """

    @property
    def key(self) -> Hashable:
        return super().key, "packed"

    def sizes(self, *inputs: Tensor) -> tuple[Params, int]:
        (queries, keys, rows, columns), mask = inputs[3].shape, inputs[4]
        own = ("queries", queries), ("keys", keys), *mask_params(mask if mask.dim() else None)
        return (
            *self._fixed,
            *own,
            ("causal", self.settings.causal),
            *[("ragged", True)] * (columns > 1),
        ), rows

    def launch(self, run: Callable[..., Any], empty: Empty, packed: Any, *inputs: Tensor) -> Sequence[Tensor]:
        return (run(empty, *_operands(self.settings, *inputs)).view(len(inputs[0]), -1),)


class AttentionCall:
    """The target of its node, which is the same in plain torch."""

    __name__ = "packed_attention"

    def __init__(self, region: PackedAttention) -> None:
        self.region = region

    def __call__(self, *inputs: Tensor) -> Tensor:
        return attend(*_operands(self.region.settings, *inputs)).view(len(inputs[0]), -1)
