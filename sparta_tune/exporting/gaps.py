"""What stands for a tower or a region while torch exports the graph around it.

A gap is first called on the sample, and notes the stored tensors that it is given. Under export it becomes
one node on matrices or planar images, and leaves the reshaping and the layout of tokens to torch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting

from sparta_tune.graph.nodes import LayerCall
from sparta_tune.graph.rewrite import Fused
from sparta_tune.graph.towers.layout import Masks, Sight, mask_of, sightings
from sparta_tune.graph.towers.tower import Tower

DOMAIN = "sparta_tune.gap"


class Gap:
    __name__ = "gap"

    def __init__(self, target: Callable[..., Any], number: int) -> None:
        self.target: Any = target
        self._number = number
        self.arguments: Sequence[Any] = ()
        """Those of its call on the sample, whose results are `_results`."""
        self.names: list[Any] = []
        """Of its node's inputs."""

    def __call__(self, *arguments: Any) -> Any:
        if not is_exporting():
            self.arguments, self._results = arguments, self.target(*arguments)
            return self._results
        if isinstance(self.target, Tower):
            return self._tower(arguments)
        if isinstance(self.target, LayerCall):
            return self._rows(arguments[:1], [self._results])[0]
        assert isinstance(self.target, Fused)
        inputs = arguments[: self.target.inputs]
        return (
            self._rows(inputs, self._results)
            if self.target.region.slot.op == "chain"
            else self._images(inputs)
        )

    def _node(self, inputs: dict[Any, Tensor], shapes: Sequence[Sequence[Any]]) -> Sequence[Tensor]:
        self.names = list(inputs)
        return torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::Gap",
            list(inputs.values()),
            {"number": self._number},
            dtypes=[torch.float32] * len(shapes),
            shapes=shapes,
            version=1,
        )

    def _rows(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        matrices, leading = [x.reshape(-1, x.shape[-1]) for x in inputs], inputs[0].shape[:-1]
        found = self._node(dict(enumerate(matrices)), [[math.prod(leading), y.shape[-1]] for y in results])
        return [y.view(*leading, y.shape[-1]) for y in found]

    def _images(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        is_row, (_, *sizes) = inputs[0].dim() == 3, self._results[0].shape
        images = [x.unsqueeze(2) if is_row else x for x in inputs]
        (y,) = self._node(
            dict(enumerate(images)), [[images[0].shape[0], sizes[0], *[1] * is_row, *sizes[1:]]]
        )
        return [y.squeeze(2) if is_row else y]

    def _tower(self, arguments: Sequence[Any]) -> list[Tensor]:
        like, (tokens, masks, _) = arguments[0], self.target.operands(arguments)
        batch, length = like.shape[:2]
        matrices = [x.expand(batch, length, -1).reshape(-1, x.shape[-1]) for x in tokens]
        kinds = list(zip(self.target.is_picked, (y.shape[-1] for y in self._results), strict=True))
        found = self._node(
            dict(enumerate(matrices)) | _layout(like, self.target.sights, masks),
            [[batch if is_picked else batch * length, width] for is_picked, width in kinds],
        )
        pairs = zip(found, kinds, strict=True)
        return [y if is_picked else y.view(batch, length, width) for y, (is_picked, width) in pairs]


def _layout(like: Tensor, sights: Sequence[Sight], masks: Masks) -> dict[Any, Tensor]:
    """Both for all the tokens and for packed ones. Each file drops what it does not read.

    Only the padding at an item's end is left out, so that the masks hold for packed tokens as they are.
    """
    (batch, length), plain, at = like.shape[:2], masks.plain(sights, like), masks.positions(like)
    places, items = torch.arange(length), torch.arange(batch)
    found: dict[Any, Tensor] = {"like": like}
    counts = torch.full((batch,), length)
    if masks.tell_padding(sights):
        real, blind = sightings(list(plain.values()), masks.shown or ())
        counts = (real * places).amax(-1).expand(batch)
        counts = (counts if at is None else torch.maximum(counts, at)) + 1
        counts = torch.where((blind & (places < counts[:, None])).any(-1), length, counts)
        inside = (places < counts[:, None]).flatten()
        real = real.expand(batch, length).flatten()
        found |= {"inside": inside, "packed places": inside.cumsum(0) * real}
        found["places"] = torch.arange(1, batch * length + 1) * real
    starts = counts.cumsum(0) - counts
    found["spans", False] = torch.stack([starts, counts, starts, counts], 1)
    if at is not None:
        found |= {"picks": items * length + at, "packed picks": starts + at}
        found["spans", True] = torch.stack([items, torch.ones_like(items), starts, counts], 1)
    for number, sight in enumerate(sights):
        if (mask := mask_of(sight, plain.get(sight[:2]), at, length)) is not None:
            found["mask", number] = mask
        elif sight.causal:
            mask = (places <= places[:, None])[None, None]
        if mask is not None:
            bias = mask if mask.is_floating_point() else torch.where(mask, 0.0, -math.inf)
            sees = bias.amax(-1, keepdim=True) > -math.inf
            found |= {("bias", number): bias, ("finite bias", number): torch.where(sees, bias, 0.0)}
            found["sees", number] = sees.float()
    return found
