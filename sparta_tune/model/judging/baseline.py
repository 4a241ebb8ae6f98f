"""The model as it would be without `tune` or `compress`, for as long as it is measured."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from sparta_tune.graph.capture import unfused
from sparta_tune.model.binding.survey import Survey
from sparta_tune.model.layers.discovery import Site
from sparta_tune.model.layers.patch import patch_of
from sparta_tune.nn import BitmapLinear
from sparta_tune.runtime.dispatch import Slot
from sparta_tune.runtime.layer import Layer
from sparta_tune.tuning.cold import cache_bytes

_MOST_POOLED, _NOISE = 512 << 20, 1 << 16


@contextlib.contextmanager
def without_kernels(slots: Iterable[Slot]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for slot in slots:
            stack.callback(slot.set_bindings, slot.bindings)
            slot.set_bindings(())
        yield


class Baseline:
    """Made and run inside `survey.sample.undisturbed()`.

    It holds a dense copy of each compressed weight where they are small. A larger model was compressed so as
    not to hold them, and is timed on stand-ins of the same shapes, which share the memory of about one layer.
    """

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        compressed = [
            site for site in survey.sites if isinstance(site.operator, Layer) and site.operator.compressed
        ]
        sizes = [_dense_bytes(site) for site in compressed]
        room = max([min(2 * cache_bytes(), _MOST_POOLED), *sizes])
        self._is_exact = sum(sizes) <= room
        if self._is_exact:
            self._dense = {site.module: _dense_weight(site) for site in compressed}
        else:
            self._dense = _stand_ins(compressed, room)
        # A mask over non-zero weights is part of what the model computes, so there the patches must stay.
        self._patches = [] if survey.hides else list(filter(None, map(patch_of, survey.model.modules())))
        self._outputs: list[Tensor] = []

    def outputs(self) -> list[Tensor]:
        """Those of the last `time`, or where that ran on stand-ins, those of a run in plain torch."""
        if self._is_exact or not self._survey.has_output:
            return self._outputs
        with without_kernels(self._survey.slots):
            return self._survey.sample.run()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(unfused(self._survey.model))
            stack.enter_context(without_kernels(self._survey.slots))
            for patch in self._patches:
                stack.callback(patch.switch, patch.operators)
                patch.switch(None)
            for module, weight in self._dense.items():
                own = vars(module)
                stack.callback(own.__setitem__, "operator", own["operator"])
                own["operator"] = _Dense(weight)
            yield

    def time(self) -> float:
        with self.applied():
            seconds = self._survey.sample.time()
        self._outputs = self._survey.sample.outputs
        return seconds


class _Dense:
    def __init__(self, weight: Tensor) -> None:
        # As a dense layer has it. For some inputs, torch copies a weight that requires no gradient.
        self._weight = nn.Parameter(weight.detach())

    def call(self, x: Tensor, values: Any, bias: Tensor | None, training: bool) -> Tensor:
        return linear(x, self._weight, bias)


def _dense_weight(site: Site) -> Tensor:
    assert isinstance(site.operator, Layer)
    if isinstance(site.module, BitmapLinear):
        return site.module.to_linear().weight.detach()
    return site.operator.weight.operand(site.weight)


def _stand_ins(sites: list[Site], size: int) -> dict[nn.Module, Tensor]:
    """Windows that follow one another round `size` bytes of random values, so that none is in a cache."""
    pools: dict[tuple[torch.dtype, torch.device], Tensor] = {}
    windows, at = {}, 0
    for site in sites:
        dtype, device, (outs, ins) = site.input_dtype, site.weight.device, site.operator.slots[0].mask.shape
        if (dtype, device) not in pools:
            noise = (
                torch.randn(_NOISE, generator=torch.Generator().manual_seed(0)).mul(0.01).to(device, dtype)
            )
            pools[dtype, device] = noise.repeat(-(-size // noise.nbytes))
        pool = pools[dtype, device]
        at = at if at + outs * ins <= len(pool) else 0
        windows[site.module] = pool[at : at + outs * ins].view(outs, ins)
        at += -(-outs * ins // 64) * 64
    return windows


def _dense_bytes(site: Site) -> int:
    return math.prod(site.operator.slots[0].mask.shape) * site.input_dtype.itemsize
