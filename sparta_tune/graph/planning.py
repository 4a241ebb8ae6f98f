"""Making a plan: a run's nodes are given meta tensors, and its regions say what they would launch."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends.cpu import Launch, Scratch, open_device
from sparta_tune.graph.rewrite import Fused
from sparta_tune.runtime.dispatch import Kernel, Slot
from sparta_tune.runtime.plan import WORKSPACE, Address, FusedPlan, Step, View

_PAGE = 4096


class NoPlan(Exception):
    """Something between the kernels needs torch: a copy, or a region that runs unfused."""


class Planner:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.chosen: list[tuple[Slot, Kernel]] = []
        self._made: dict[str, Tensor] = {}
        self._constants: dict[int, tuple[str, Tensor]] = {}
        self._steps: list[Step] = []
        self._kernels: dict[str, bytes] = {}
        self._scratch = 0
        self.inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in inputs]
        self._names = {x.untyped_storage(): (f"input_{at}", x.dtype) for at, x in enumerate(self.inputs)}

    def add(self, fused: Fused, *arguments: Any) -> Sequence[Tensor]:
        """In place of `fused(*arguments)`."""
        kernel = fused.choose(arguments)
        if not (kernel and kernel.records and kernel.binary):
            raise NoPlan
        self._kernels[key := _key(kernel.family, kernel.binary)] = kernel.binary

        def note(launch: Launch) -> None:
            own = {
                name: one if type(one) is int else self._argument(one)
                for name, one in launch.arguments.items()
            }
            self._steps.append(Step(fused.region.name, key, own))

        if (outputs := fused.run(kernel, arguments, self._empty, launch=note)) is None:
            raise NoPlan
        self.chosen.append((fused.region.slot, kernel))
        return outputs

    def finish(self, results: Sequence[Tensor]) -> FusedPlan:
        views = tuple(map(self._view, results))
        kept = dict.fromkeys(view.buffer for view in views if view.buffer in self._made)
        places, size = self._places([name for name in self._made if name not in kept])
        for step in self._steps:
            for name, one in step.arguments.items():
                if type(one) is Address and one.buffer in places:
                    step.arguments[name] = Address(WORKSPACE, places[one.buffer] + one.offset)  # type: ignore[index]
        return FusedPlan(
            target=open_device(torch.device("cpu")).target,
            inputs=tuple(map(self._view, self.inputs)),
            outputs=tuple(self._view(self._made[name]) for name in kept),
            results=views,
            workspace=size,
            steps=tuple(self._steps),
            constants=dict(self._constants.values()),
            kernels=self._kernels,
        )

    def _empty(self, shape: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        tensor = self._made[name := f"value_{len(self._made)}"] = torch.empty(
            shape, dtype=dtype, device="meta"
        )
        self._names[tensor.untyped_storage()] = name, dtype
        return tensor

    def _view(self, x: Tensor) -> View:
        name, dtype = self._names.get(x.untyped_storage(), ("", None))
        if dtype is not x.dtype:
            raise NoPlan
        return View(name, x.dtype, tuple(x.shape), x.stride(), int(x.storage_offset()))

    def _argument(self, one: Any) -> Any:
        if isinstance(one, Scratch):
            self._scratch = max(self._scratch, one.size)
            return Address(WORKSPACE, one.offset)
        if isinstance(one, Tensor) and one.is_meta:
            view = self._view(one)
            return Address(view.buffer, view.offset * one.itemsize)
        if not isinstance(one, Tensor | np.ndarray):
            return one
        constant = (
            f"constant_{len(self._constants)}",
            torch.from_numpy(one) if isinstance(one, np.ndarray) else one,
        )
        return Address(self._constants.setdefault(id(one), constant)[0], 0)

    def _places(self, names: list[str]) -> tuple[dict[str, int], int]:
        """Where each value lies in the workspace, and the size of that. Values take turns in one place."""
        uses: dict[str, list[int]] = {name: [] for name in names}
        for number, step in enumerate(self._steps):
            for one in step.arguments.values():
                if type(one) is Address and one.buffer in uses:
                    uses[one.buffer].append(number)
        places, live, size = {}, list[tuple[int, int, int]](), self._scratch
        for name, steps in uses.items():
            live, start, room = (
                sorted(one for one in live if one[2] >= steps[0]),
                self._scratch,
                self._made[name].nbytes,
            )
            for first, end, _ in [*live, (1 << 62, 0, 0)]:
                if (start := -(-start // _PAGE) * _PAGE) + room <= first:
                    break
                start = end
            places[name], size = start, max(size, start + room)
            live.append((start, start + room, steps[-1]))
        return places, size


@functools.cache
def _key(family: str, binary: bytes) -> str:
    return f"{family}_{hashlib.sha256(binary).hexdigest()[:8]}"
