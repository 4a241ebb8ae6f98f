"""Where one call's tokens go in a packed matrix, from its attention's masks.

A token is padding if no query sees it and no output shows it. The others are packed, as in PIT (arXiv
2301.10936), and each attends within its own item.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_OUT_OF_SIGHT = 5000.0
"""A key gets no weight in float32 if its mask is this far below another's."""
_ROUNDED_FROM, _ROUNDING = 64, 16
"""Many rows are rounded up, which costs a kernel nothing and leaves fewer shapes to plan for."""


class Sight(NamedTuple):
    """How an attention uses one of the tower's masks. Many share one."""

    mask: int | None
    fill: float | None
    """What replaces a score where the mask is true, if that is how it applies."""
    causal: bool
    is_picked: bool
    heads: tuple[int, ...]
    """Those that are computed, where the mask has an axis of heads."""


class Masks(NamedTuple):
    attention: Sequence[Tensor]
    shown: Sequence[Tensor] | None
    """For each reader of an output, the tokens that it reads. With None, all are computed."""
    position: Tensor | int | None
    """That of each item's picked token."""

    def plain(self, sights: Sequence[Sight], like: Tensor) -> dict[tuple[int | None, float | None], Tensor]:
        """By a sight's first two fields."""
        keys = dict.fromkeys((s.mask, s.fill) for s in sights if s.mask is not None)
        return {(mask, fill): _plain(self.attention[mask], fill, like) for mask, fill in keys}

    def positions(self, like: Tensor) -> Tensor | None:
        """Indexing checks them, and counts negative ones from the end."""
        if self.position is None:
            return None
        return torch.arange(like.shape[1], device=like.device)[self.position].expand(like.shape[0])

    def tell_padding(self, sights: Sequence[Sight]) -> bool:
        return self.shown is not None and bool(sights) and all(sight.mask is not None for sight in sights)


class Layout:
    """`operands` has the spans and the mask of each sight: see `PackedAttention`."""

    def __init__(self, like: Tensor, sights: Sequence[Sight], masks: Masks) -> None:
        self.shape = batch, length = like.shape[:2]
        self._device, self.rows = like.device, batch * length
        plain, at = (
            {key: _by_keys(own) for key, own in masks.plain(sights, like).items()},
            masks.positions(like),
        )
        kept, self._blank = np.ones((batch, length), bool), None
        if like.is_cpu and masks.tell_padding(sights):
            kept, self._blank = _kept(list(plain.values()), masks.shown or (), at, kept.shape)
        self._counts, self._kept = kept.sum(1), kept
        self._index, self._places, self.picks = None, None, None
        if not kept.all():
            index = np.flatnonzero(kept)
            self.rows = len(index) + -len(index) % _ROUNDING * (len(index) > _ROUNDED_FROM)
            self._index = torch.from_numpy(np.resize(index, self.rows))
            self._places = torch.from_numpy(np.maximum(kept.ravel().cumsum() - 1, 0))
        if at is not None:
            flat = torch.arange(0, batch * length, length, device=like.device) + at
            self.picks = flat if self._places is None else self._places[flat]
        self.operands = [
            operand for sight in sights for operand in self._operands(sight, plain.get(sight[:2]), at)
        ]

    @property
    def is_whole(self) -> bool:
        """Whether there is no padding."""
        return self._index is None and not any(mask.dim() for mask in self.operands[1::2])

    def pack(self, x: Tensor) -> Tensor:
        """From `(batch, length, width)`, where the batch may be broadcast."""
        if self._index is None:
            return x.expand(*self.shape, -1).flatten(0, 1).contiguous()
        return x.flatten(0, 1).index_select(0, self._index if len(x) > 1 else self._index % self.shape[1])

    def unpack(self, y: Tensor) -> Tensor:
        """With zeros for padding."""
        if self._blank is not None:
            y = y.clone() if self._places is None else y.index_select(0, self._places)
            y.index_fill_(0, self._blank, 0)
        return y.view(*self.shape, -1)

    def _operands(self, sight: Sight, mask: Tensor | None, at: Tensor | None) -> tuple[Tensor, Tensor]:
        (batch, length), counts = self.shape, self._counts
        mask = mask_of(sight, mask, at, length)
        if self._index is None:
            spans, keys = torch.zeros(batch, 1, dtype=torch.int64, device=self._device), length
            mask = None if mask is None or (mask.is_cpu and _is_open(mask).all()) else mask
        else:
            starts, keys = counts.cumsum() - counts, int(counts.max())
            queries = (np.arange(batch), np.ones_like(counts)) if sight.is_picked else (starts, counts)
            spans = torch.from_numpy(np.stack([*queries, starts, counts], 1))
            mask = None if mask is None else self._packed(mask, keys)
            keys += -keys % _ROUNDING * (mask is None)
        if mask is None:
            mask = torch.ones((), dtype=torch.bool, device=self._device)
        elif mask.is_cpu:  # A copy, since the layout may be kept, and the caller's mask written again.
            mask = mask.to(torch.float32 if mask.is_floating_point() else torch.bool, copy=True).contiguous()
        return spans.expand(1 if sight.is_picked else keys, keys, -1, -1), mask

    def _packed(self, mask: Tensor, longest: int) -> Tensor | None:
        """Between each item's kept tokens, or None if that hides nothing."""
        order = torch.from_numpy(np.argsort(~self._kept, 1, kind="stable")[:, None, None, :longest])
        spare = torch.from_numpy(np.arange(longest) >= self._counts[:, None, None, None])
        mask = mask.expand(len(order), -1, -1, -1).take_along_dim(order, 3)
        if mask.shape[2] > 1:
            mask, spare = mask.take_along_dim(order.mT, 2), spare | spare.mT
        return None if (_is_open(mask) | spare).all() else mask


def _is_open(mask: Tensor) -> Tensor:
    return mask == 0 if mask.is_floating_point() else mask


def _plain(mask: Tensor, fill: float | None, like: Tensor) -> Tensor:
    """Boolean or additive, with four axes. One that was broadcast has size 1, but for the last."""
    mask = mask[(None,) * (4 - mask.dim())]
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    if fill is not None:
        mask = ~mask if fill == -math.inf else mask.to(like.dtype) * torch.finfo(like.dtype).min
    return mask.expand(-1, -1, -1, like.shape[1])


def _by_keys(mask: Tensor) -> Tensor:
    """With one query for all, if they are alike."""
    is_same = mask.is_cpu and mask.shape[2] > 1 and torch.equal(mask, mask[:, :, :1].expand_as(mask))
    return mask[:, :, :1] if is_same else mask


def mask_of(sight: Sight, mask: Tensor | None, at: Tensor | None, length: int) -> Tensor | None:
    """A plain mask, for the heads and the queries that are computed."""
    if sight.causal and sight.is_picked and at is not None:
        mask = torch.arange(length, device=at.device) <= at.view(-1, 1, 1, 1)
    if mask is not None and mask.shape[1] > 1:
        mask = mask[:, list(sight.heads)] if len(sight.heads) < mask.shape[1] else mask
    if mask is not None and mask.shape[2] > 1 and sight.is_picked and at is not None:
        rows = at.view(-1, 1, 1, 1).expand(-1, mask.shape[1], 1, length)
        mask = mask.expand(at.shape[0], -1, -1, -1).gather(2, rows)
    return mask


def sightings(masks: Sequence[Tensor], shown: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Whether each token is seen or shown, and whether it has no key in sight. Both may be broadcast."""
    real, blind = [reads.bool().any(-1) for reads in shown], []
    for mask in masks:
        if mask.is_floating_point():
            top = mask.amax(-1, keepdim=True).float()
            mask = (mask > top - _OUT_OF_SIGHT) & (top > -_OUT_OF_SIGHT)
        real.append(mask.any((1, 2)))
        blind.append(~mask.any(-1).all(1))
    return functools.reduce(operator.or_, real), functools.reduce(operator.or_, blind)


def _kept(
    masks: Sequence[Tensor], shown: Sequence[Tensor], at: Tensor | None, shape: tuple[int, ...]
) -> tuple[np.ndarray, Tensor | None]:
    """The tokens to compute, and the flat positions of the padding.

    What a query with no key in sight gives may depend on every token of its item, so that is kept whole.
    """
    real, blind = (np.broadcast_to(flags.numpy(), shape) for flags in sightings(masks, shown))
    kept = real.copy()
    if at is not None:
        kept[np.arange(len(kept)), at.numpy()] = True
    kept[0, 0] |= not kept.any()
    kept[(kept & blind).any(1)] = True
    return kept, None if real.all() else torch.from_numpy(np.flatnonzero(~real))
