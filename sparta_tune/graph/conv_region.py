"""What serves a chain of convolutions that `convolutions.py` has found."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparta_tune.families import Empty
from sparta_tune.graph.region import Region
from sparta_tune.masks import Mask
from sparta_tune.ops import Params
from sparta_tune.ops.chain import stacked
from sparta_tune.ops.conv_chain import Stages, layout
from sparta_tune.runtime.conv import Conv2d


class Reader(NamedTuple):
    """What a stage has among the stored tensors, after its weight."""

    has: tuple[bool, ...]
    """Its bias, and its batch norm's mean, variance, weight and bias."""
    eps: float


class ConvRegion(Region):
    def __init__(
        self,
        name: str,
        stages: Stages,
        members: Sequence[Conv2d | None],
        readers: Sequence[Reader],
        overwrites: bool,
    ) -> None:
        """`members` has each stage's layer, or None where it is not tuned.

        If it `overwrites`, nothing else reads the residual afterwards, and the result takes its memory.
        """
        masks = [
            layer.weight.mask
            if layer
            else Mask(np.ones((stage.outs, stage.ins * stage.window.taps), dtype=bool))
            for stage, layer in zip(stages.stages, members, strict=True)
        ]
        super().__init__(
            "conv_chain", name, stacked(masks), list(filter(None, members)), (stages, overwrites, *readers)
        )
        self._stages, self._members, self._readers = stages, tuple(members), tuple(readers)
        self._overwrites = overwrites

    def sizes(self, *inputs: Tensor) -> tuple[Params, int] | None:
        shapes = [x.shape for x in inputs]
        x, *added = ((*shape[:2], 1, shape[2]) if len(shape) == 3 else tuple(shape) for shape in shapes)
        stages, images = self._stages.stages, self._stages.images(*x[2:])
        fits = x[1] == stages[0].ins and all(shape == (x[0], stages[-1].outs, *images[-1]) for shape in added)
        return (self._stages.params(*x[2:]), x[0]) if fits and x[0] and min(map(min, images)) > 0 else None

    def values(self, *stored: Tensor) -> Tensor | None:
        tensors, parts = iter(stored), []
        for layer, reader in zip(self._members, self._readers, strict=True):
            weight = next(tensors)
            if (kept := layer.weight.kept(weight) if layer else weight.detach().reshape(-1)) is None:
                return None
            bias, mean, variance, scale, shift = (
                next(tensors).detach().float()
                if has
                else kept.new_full((len(weight),), absent, dtype=torch.float32)
                for has, absent in zip(reader.has, (0, 0, 1, 1, 0), strict=True)
            )
            scale = scale * (variance + reader.eps).rsqrt()
            parts += [kept.float(), scale, (bias - mean) * scale + shift]
        return torch.cat(parts)

    def expendable(self, *inputs: Tensor) -> Sequence[Tensor]:
        return (inputs[0], inputs[1].clone()) if self._overwrites else inputs

    def launch(self, run: Callable[..., Any], empty: Empty, packed: Any, *inputs: Tensor) -> Sequence[Tensor]:
        is_row = inputs[0].dim() == 3
        x, *added = (image.unsqueeze(2) if is_row else image for image in self.resized(0, *inputs))
        if self._overwrites and x.dtype is torch.float32:
            memory = added[0].permute(0, 2, 3, 1) if self._stages.last_out else added[0]
            y = run(lambda *_, **__: memory, packed, x, added[0])
        else:
            y = run(empty, packed, x, added[0] if added else None)
        return (y.squeeze(2) if is_row else y,)

    def resized(self, rows: int, *inputs: Tensor) -> Sequence[Tensor]:
        """In the layouts that regions before it give. With no probes, `rows` are always their own."""
        formats = layout(self._stages.last_in), layout(self._stages.last_out)
        return [x.contiguous(memory_format=own) for x, own in zip(inputs, formats, strict=False)]
