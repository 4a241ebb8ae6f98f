"""A region: nodes of a graph that one kernel can stand for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from sparta_tune.backends.cpu import release_freed_memory
from sparta_tune.families import Empty
from sparta_tune.masks import Mask
from sparta_tune.ops import Params
from sparta_tune.runtime.dispatch import Kernel, Slot
from sparta_tune.runtime.layer import Layer
from sparta_tune.runtime.tensors import has_memory, is_capturing
from sparta_tune.runtime.validity import Watcher


class Region(ABC):
    """What is the same in every trace: the problem that the nodes pose, and its winners. It is pickled.

    `op` is a primitive whose `dense` family is plain torch. `layers` are the tuned ones among the nodes.
    Where that family wins, or the unfused nodes are as fast as the winner, those nodes run.
    """

    devices: tuple[str, ...] = ("cpu",)

    def __init__(self, op: str, name: str, mask: Mask, layers: Sequence[Layer], settings: Hashable) -> None:
        self.name, self.layers, self.settings = name, tuple(layers), settings
        self.slot = Slot(op, mask)
        self.forget()

    def forget(self) -> None:
        """Drop the packed copies, so that the next call reads the stored tensors again."""
        self._watcher, self._packed = Watcher(), (object(), dict[Kernel, Any]())
        self.slot.set_bindings(self.slot.bindings)  # which ends the plans that hold them

    def packed(self, kernel: Kernel, stored: Sequence[Tensor]) -> Any:
        """`values` as the kernel reads them."""
        if is_capturing(stored[0]):
            return None  # a CUDA graph must follow the weights, as the unfused layers do
        seen, copies = self._packed
        if (token := self._watcher.look(*stored)) is not seen:
            self._packed = _, copies = token, {}
        if kernel not in copies:
            values = self.values(*stored) if all(map(has_memory, stored)) else None
            copies[kernel] = None if values is None else kernel.pack(values, self.smoothing())
            del values
            release_freed_memory()  # packing takes several times the memory of its result
        return copies[kernel]

    @property
    def key(self) -> Hashable:
        """Equal for the regions of two traces that are one. `settings` has whatever else decides that."""
        return self.slot.op, self.name, self.layers, self.settings, self.slot.precision

    @abstractmethod
    def sizes(self, *inputs: Tensor) -> tuple[Params, int] | None:
        """The params and rows of this call's problem, or None if a kernel cannot take these shapes.

        Dynamo's guards hold the inputs to their traced types, dtypes, devices and ranks, but not to their
        sizes.
        """

    def values(self, *stored: Tensor) -> Tensor | None:
        """What `Plan.pack` takes, made again after each write to `stored`. None: run unfused."""
        return None

    def smoothing(self) -> Tensor | None:
        """What goes with `values` to a plan that `smooths`."""
        return None

    def expendable(self, *inputs: Tensor) -> Sequence[Tensor]:
        """The inputs, with a copy of any that `launch` writes over."""
        return inputs

    @abstractmethod
    def launch(self, run: Callable[..., Any], empty: Empty, packed: Any, *inputs: Tensor) -> Sequence[Tensor]:
        """The values of `Match.outputs`, by a plan's `run`. `packed` is None where nothing is stored."""

    def resized(self, rows: int, *inputs: Tensor) -> Sequence[Tensor] | None:
        """Inputs like these with other rows, for a primitive that has `probe_rows`."""
        return None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_watcher", "_packed")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.forget()


@dataclass(frozen=True)
class Match:
    """`nodes` compute `outputs` from `inputs`, `stored` and constants. Their other values are theirs alone.

    The first input gives the problem its dtype and device. Any other node that `nodes` read, such as a size,
    goes to the unfused form alone.
    """

    region: Region
    nodes: Sequence[Node]
    inputs: Sequence[Node]
    stored: Sequence[Node]
    outputs: Sequence[Node]


Pattern = Callable[[Graph], Iterator[Match]]
"""Each match is replaced before the next is asked for. One that cannot run in one place is left as it is."""

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
