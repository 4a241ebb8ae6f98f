"""What a layer asks of its weight, however that is stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from sparta_tune.masks import Mask
from sparta_tune.ops import Params
from sparta_tune.runtime.dispatch import KEEP_MAPS_AFTER, Kernel, Slot
from sparta_tune.runtime.saved import require_readable, versioned
from sparta_tune.runtime.tensors import has_memory, is_capturing, is_queued
from sparta_tune.runtime.validity import Watcher


@dataclass(eq=False)
class Derived:
    """What holds for one state of the parameter. A write replaces all of it at once."""

    token: object = None
    conforms: bool | None = None
    packed: dict[Kernel, Any] = field(default_factory=dict)
    masked: Tensor | None = None
    """A copy that is zero outside an imposed mask, where the parameter is not."""
    is_queued: bool = True
    """False once the parameter is known to be on no GPU, which spares each call the question."""


class Weight(ABC):
    """Reads a parameter of `shape`, which each call passes in, at an `(out, in)` mask.

    A convolution's taps are flattened into `in`. A mask that is `imposed` always applies. One that was read
    from the parameter's zeros holds only as long as they stay zero: otherwise the layer runs dense.
    """

    op: ClassVar[str] = "spmm"
    """The primitive that a linear layer poses, with `params`."""
    params: Params = ()
    is_compressed: ClassVar[bool] = True
    """Whether the parameter holds only the kept entries."""
    is_packed: ClassVar[bool] = True
    """Whether kernels read a copy. If not, there is none for gradients, for smoothing or for a region."""
    _SAVED: ClassVar[tuple[str, ...]] = ()
    """What `__init__` takes."""

    def __init__(self, mask: Mask, shape: tuple[int, ...], imposed: bool, name: str) -> None:
        self.mask, self.shape, self.imposed, self.name = mask, shape, imposed, name
        self.dense_grad = False
        """Set where other code computes the parameter, and may learn from the gradient of pruned entries."""
        self.smoothing: Tensor | None = None
        """A factor for each input channel, for int8 kernels. It changes only how they round."""
        self.watcher, self._derived, self._changes = Watcher(), Derived(), -1
        self._maps: dict[tuple[Any, torch.device], Tensor | None] = {}

    def settings(self) -> tuple[Any, ...]:
        """What decides a layer's result, besides the mask and the tensors."""
        return type(self).__name__, self.shape, self.imposed, self.params

    @property
    def stored_mask(self) -> Mask:
        """The mask in the shape that users give it."""
        return self.mask

    def _now(self, tensor: Tensor) -> Derived:
        derived = self._derived
        if derived.is_queued and is_capturing(tensor):
            return Derived(conforms=False)  # A CUDA graph is replayed on any later values.
        if derived.token is not (token := self.watcher.look(tensor)):
            derived = self._derived = Derived(token, is_queued=is_queued(tensor))
            self._changes += 1
        return derived

    def forget(self) -> None:
        """Drop all that was derived, so that the next call reads the parameter again."""
        self.watcher, self._derived, self._maps = Watcher(), Derived(), {}

    def smooth(self, factors: Tensor | None) -> None:
        if factors is not None or self.smoothing is not None:
            self.smoothing = factors
            self.forget()

    # For kernels

    def dtype_for(self, tensor: Tensor, x: Tensor) -> torch.dtype:
        """That in which the weight meets `x`."""
        return tensor.dtype

    def wants_dense_plan(self) -> bool:
        """Whether a tuned layer packs a dense copy for where dense is the winner."""
        return False

    def packed(self, kernel: Kernel, tensor: Tensor) -> Any:
        """The kept values as `kernel` reads them, or None where the layer must run dense."""
        derived = self._now(tensor)
        packed = derived.packed.get(kernel)
        if packed is None and (values := self.kept(tensor, kernel.transposed)) is not None:
            packed = derived.packed[kernel] = kernel.pack(
                values, self.smoothing, self._packs_in_graphs(tensor)
            )
        return packed

    def kept(self, tensor: Tensor, transposed: bool = False) -> Tensor | None:
        """The values in the order of the mask or its transpose, or None where the layer must run dense."""
        return self._values(tensor, transposed) if tensor.shape == self.shape and has_memory(tensor) else None

    def keep_only(self, kernels: Iterable[Kernel]) -> None:
        packed = self._derived.packed
        self._derived.packed = {kernel: packed[kernel] for kernel in kernels if kernel in packed}

    def _packs_in_graphs(self, tensor: Tensor) -> bool:
        """If so, what packing needs must stay on the GPU, since a capture cannot upload it."""
        return is_queued(tensor)

    def _values(self, tensor: Tensor, transposed: bool) -> Tensor:
        tensor, at = tensor.detach().resolve_neg(), self._places(transposed, tensor)
        return tensor.reshape(-1).contiguous() if at is None else tensor.take(at)

    def _places(self, transposed: bool, tensor: Tensor) -> Tensor | None:
        if (transposed, device := tensor.device) in self._maps:
            return self._maps[transposed, device]
        found = self._positions(transposed)
        with torch.inference_mode(False):
            at = None if found is None else torch.from_numpy(found).to(device)
        if self.watcher.expects_write or self._packs_in_graphs(tensor) or self._changes >= KEEP_MAPS_AFTER:
            self._maps[transposed, device] = at
        return at

    def _positions(self, transposed: bool) -> np.ndarray | None:
        """Where in the flattened parameter each entry of the mask, or its transpose, is. None: in order."""
        return self.mask.transposed_order() if transposed else None

    def conforms(self, tensor: Tensor) -> bool:
        """Whether `tensor` is known to be zero outside the mask."""
        return True

    # For gradients

    def masks_gradient(self, tensor: Tensor) -> bool:
        """Whether the gradient is known to be needed at the kept entries alone."""
        return True

    @abstractmethod
    def gradient(self, slot: Slot, grad: Tensor, x: Tensor, tensor: Tensor) -> Tensor:
        """The parameter's, in a linear layer whose `weight_grad` is `slot`."""

    # For plain torch

    def is_readable_as_is(self, tensor: Tensor) -> bool:
        """Whether torch's own code may read the parameter as the weight."""
        return False

    @abstractmethod
    def linear(self, tensor: Tensor, x: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        """`x @ weight.T + bias`, or `x @ weight` if `transposed`, outside autograd."""

    @abstractmethod
    def operand(self, tensor: Any, x: Any = None) -> Tensor:
        """The weight for torch's own dense function. Pruned entries count as zero, and get no gradient."""

    def _require_shape(self, tensor: Tensor) -> None:
        if tensor.shape != self.shape:
            raise ValueError(
                f"{self.name or 'the layer'} has a weight of shape {tuple(tensor.shape)}, "
                f"but its mask needs shape {self.shape}"
            )

    def __getstate__(self) -> dict[str, Any]:
        own = {
            name: vars(self)[name]
            for name in ("dense_grad", "smoothing", "_should_warn")
            if name in vars(self)
        }
        return versioned(options={name: getattr(self, name) for name in self._SAVED}, own=own)

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_readable(state["format"])
        type(self).__init__(self, **state["options"])
        vars(self).update(state["own"])
