"""The model as it would be without `tune` or `compress`, for as long as it is measured."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from sparta_tune.graph.capture import unfused
from sparta_tune.model.discovery import Site
from sparta_tune.model.patch import patch_of
from sparta_tune.model.survey import Survey
from sparta_tune.runtime.dispatch import Slot
from sparta_tune.runtime.layer import Layer


@contextlib.contextmanager
def without_kernels(slots: Iterable[Slot]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for slot in slots:
            stack.callback(slot.set_bindings, slot.bindings)
            slot.set_bindings(())
        yield


class Baseline:
    """Made and run inside `survey.sample.undisturbed()`. It holds a dense copy of each compressed weight."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        compressed = [
            site for site in survey.sites if isinstance(site.operator, Layer) and site.operator.compressed
        ]
        _require_room(compressed)
        self._dense = {site.module: _dense_weight(site) for site in compressed}
        # A mask over non-zero weights is part of what the model computes, so there the patches must stay.
        self._patches = [] if survey.hides else list(filter(None, map(patch_of, survey.model.modules())))
        self.outputs: list[Tensor] = []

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
        self.outputs = self._survey.sample.outputs
        return seconds


class _Dense:
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def call(self, x: Tensor, values: Any, bias: Tensor | None) -> Tensor:
        return linear(x, self._weight, bias)


def _dense_weight(site: Site) -> Tensor:
    assert isinstance(site.operator, Layer)
    return site.operator.weight.operand(site.weight)


def _require_room(sites: list[Site]) -> None:
    weights = [(site.operator.slots[0].mask.shape, site.weight) for site in sites]
    size = sum(outs * ins * weight.itemsize for (outs, ins), weight in weights)
    if size and size > _memory(weights[0][1].device) / 4:
        raise MemoryError(f"its dense weights would take {size / 1e9:.1f} GB")


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
