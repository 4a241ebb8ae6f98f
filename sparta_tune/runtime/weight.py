"""`SparseWeight`: a layer's pattern, and all that is derived from its parameter's present values."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_exporting

from sparta_tune.masks import Mask
from sparta_tune.runtime.dense_forms import Whole
from sparta_tune.runtime.dispatch import KEEP_MAPS_AFTER, Kernel
from sparta_tune.runtime.saved import require_readable, versioned
from sparta_tune.runtime.storage import Bitmap, Dense, Storage
from sparta_tune.runtime.tensors import (
    has_memory,
    is_capturing,
    is_computed,
    is_ordinary,
    is_queued,
    nonzeros,
)
from sparta_tune.runtime.writes import Watcher
from sparta_tune.torch_internals import (
    has_storage,
    is_tracing,
    is_transformed,
    real_tensor,
    unwatched,
)


@dataclass(eq=False)
class _Derived:
    """What holds for one state of the parameter. A write replaces all of it at once."""

    token: object = None
    conforms: bool | None = None
    packed: dict[Kernel, Any] = field(default_factory=dict)
    masked: Tensor | None = None
    """A copy that is zero outside an imposed mask, where the parameter is not."""
    is_queued: bool = True
    """False once the parameter is known to be on no GPU, which spares each call the question."""


class SparseWeight:
    """Reads a parameter, which each call passes in, at an `(out, in)` mask. `name` is for messages.

    A mask that the user has `imposed` always applies. One that was read from the parameter's zeros holds only
    as long as they stay zero: otherwise the layer runs dense.
    """

    def __init__(self, mask: Mask, storage: Storage, *, imposed: bool, name: str) -> None:
        self.mask, self.storage, self.imposed, self.name = mask, storage, imposed, name
        self.shape, self._whole = storage.shape, Whole(mask, compressed=True)
        self.has_dropped = isinstance(storage, Dense) and mask.sparsity > 0
        """Whether the parameter has entries outside the mask."""
        self.dense_grad = False
        """Set where other code computes the parameter, and may learn from the gradient of pruned entries."""
        self.smoothing: Tensor | None = None
        """A factor for each input channel, for int8 kernels. It changes only how they round."""
        self.watcher = Watcher()
        self._derived, self._changes = _Derived(), -1
        self._should_warn: bool | None = None if imposed else True
        """About non-zeros outside the mask. None until an imposed mask has met a parameter that has none."""
        self._maps: dict[tuple[Any, torch.device], Tensor | None] = {}

    @property
    def stored_mask(self) -> Mask:
        """The mask in the shape that users give it: that of the parameter, if it is dense."""
        return self.storage.stored_mask(self.mask) if isinstance(self.storage, Dense) else self.mask

    def _now(self, tensor: Tensor) -> _Derived:
        derived = self._derived
        if derived.is_queued and is_capturing(tensor):
            # A CUDA graph is replayed on any later values. Nothing is known of those, and nothing is kept.
            return _Derived(conforms=not self.has_dropped)
        if derived.token is not (token := self.watcher.look(tensor)):
            derived = self._derived = _Derived(token, is_queued=is_queued(tensor))
            self._changes += 1
        return derived

    def forget(self) -> None:
        """Drop all that was derived, so that the next call reads the parameter again."""
        self.watcher.forget()
        self._derived, self._maps = _Derived(), {}

    def smooth(self, factors: Tensor | None) -> None:
        if factors is not None or self.smoothing is not None:
            self.smoothing = factors
            self.forget()

    # For kernels

    def packed(self, kernel: Kernel, tensor: Tensor) -> Any:
        """The kept values as `kernel` reads them, or None where the layer must run dense."""
        if type(storage := self.storage) is Bitmap:
            return storage.readable(tensor)
        derived = self._now(tensor)
        packed = derived.packed.get(kernel)
        if packed is None and (self.imposed or derived.conforms is not False) and has_memory(tensor):
            values = self._values(tensor, kernel.transposed)
            has_nothing_to_tell = self.imposed and not self._should_warn and self._changes > 0
            if has_nothing_to_tell or self.conforms(tensor, values) or self.imposed:
                packed = kernel.pack(values, self.smoothing, self._packs_in_graphs(tensor))
                derived.packed[kernel] = packed
        return packed

    def kept(self, tensor: Tensor) -> Tensor | None:
        """The kept values in the mask's order, or None where the layer must run dense."""
        if tensor.shape != self.shape:
            return None
        values = self._values(tensor, False)
        return values if self.conforms(tensor, values) or self.imposed else None

    def keep_only(self, kernels: Iterable[Kernel]) -> None:
        packed = self._derived.packed
        self._derived.packed = {kernel: packed[kernel] for kernel in kernels if kernel in packed}

    def scattered(self, values: Tensor, tensor: Tensor) -> Tensor:
        """A gradient for the parameter, from that of its kept values."""
        values, at = values.to(tensor.dtype), self._positions(False, tensor)
        if at is None:
            return values.view(self.shape)
        return tensor.new_zeros(tensor.numel()).index_copy_(0, at, values).view(self.shape)

    def _packs_in_graphs(self, tensor: Tensor) -> bool:
        """If so, what packing needs must stay on the GPU, since a capture cannot upload it."""
        return is_queued(tensor) and (self.imposed or not self.has_dropped)

    def _values(self, tensor: Tensor, transposed: bool) -> Tensor:
        tensor, at = tensor.detach().resolve_neg(), self._positions(transposed, tensor)
        return tensor.reshape(-1).contiguous() if at is None else tensor.take(at)

    def _positions(self, transposed: bool, tensor: Tensor) -> Tensor | None:
        if (transposed, device := tensor.device) in self._maps:
            return self._maps[transposed, device]
        found = self.storage.positions(self.mask, transposed)
        with torch.inference_mode(False):
            at = None if found is None else torch.from_numpy(found).to(device)
        if self.watcher.expects_write or self._packs_in_graphs(tensor) or self._changes >= KEEP_MAPS_AFTER:
            self._maps[transposed, device] = at
        return at

    # Entries outside the mask

    def conforms(self, tensor: Tensor, values: Tensor | None = None) -> bool:
        """Whether `tensor` is known to be zero outside the mask: `is_zero_outside`, once for each write."""
        if not self.has_dropped:
            return True
        if tensor.shape != self.shape:
            return False
        derived = self._now(tensor)
        if derived.conforms is None:
            if not has_memory(tensor):
                return False
            derived.conforms = self.is_zero_outside(tensor, values)
            self._warn_once(derived.conforms)
        return derived.conforms

    def is_zero_outside(self, tensor: Tensor, values: Tensor | None = None) -> bool:
        """It counts, and so waits for a GPU. `values` are the kept ones, if the caller has them."""
        assert isinstance(self.storage, Dense)
        if ("dropped", tensor.device) in self._maps or self._packs_in_graphs(tensor):
            return not nonzeros(self._outside(tensor))
        kept = self._values(tensor, False) if values is None else values
        return nonzeros(self.storage.own(tensor.detach())) == nonzeros(kept)

    def _outside(self, tensor: Tensor) -> Tensor:
        """True at the non-zeros outside the mask."""
        assert isinstance(self.storage, Dense)
        return self.storage.own(tensor.detach()).bool().logical_and_(self.dropped(tensor.device))

    def _warn_once(self, conforms: bool) -> None:
        if conforms:
            self._should_warn = self._should_warn is not False
        elif self._should_warn:
            self._should_warn = False
            outcome = (
                "outside its given mask. They count as zero; to use them, give it another mask"
                if self.imposed
                else "where it was pruned, so it runs dense; tune it again, or give tune() its mask"
            )
            warnings.warn(f"{self.name or 'a tuned layer'} now has non-zero weights {outcome}", stacklevel=2)

    def dropped(self, device: torch.device) -> Tensor:
        """True outside the mask, in the shape of the weight's part of the parameter."""
        found = self._maps.get(("dropped", device))
        if found is None:
            with torch.inference_mode(False):
                found = self._maps["dropped", device] = ~self.stored_mask.to_dense(device)
        return found

    # Gradients

    def masks_gradient(self, tensor: Tensor) -> bool:
        """Whether the gradient is known to be needed at the kept entries alone."""
        return self.imposed or (not (self.dense_grad or is_computed(tensor)) and self.conforms(tensor))

    def frozen(self, tensor: Tensor) -> Tensor | None:
        """True at the entries that get no gradient. None if all get one."""
        if not self.has_dropped or tensor.shape != self.shape:
            return None
        if self.masks_gradient(tensor):
            return self.dropped(tensor.device)
        if is_capturing(tensor) and not (self.dense_grad or is_computed(tensor)):  # each replay decides
            return self.dropped(tensor.device) & ~self._outside(tensor).any()
        return None

    def expect_step(self, tensor: Tensor) -> None:
        """For a backward pass that computes the parameter's gradient."""
        self.watcher.expect_write(tensor)
        if self.has_dropped and is_queued(tensor):
            self.dropped(tensor.device)  # now, since a capture cannot upload it

    # For plain torch

    def is_readable_as_is(self, tensor: Tensor) -> bool:
        """Whether a dense kernel that reads the parameter itself gives the right values."""
        if not self.imposed:
            return True
        return not (is_compiling() or is_transformed()) and has_memory(tensor) and self.conforms(tensor)

    def current(self, tensor: Tensor) -> Tensor:
        """The weight's part of the parameter under the mask, outside autograd."""
        if not isinstance(self.storage, Dense):
            return tensor
        own = self.storage.own(tensor.detach())
        if not self.imposed or self.conforms(tensor):
            return own
        derived = self._now(tensor)
        if derived.masked is None:
            with torch.inference_mode(False):
                derived.masked = own.masked_fill(self.dropped(tensor.device), 0)
        return derived.masked

    def operand(self, tensor: Any) -> Tensor:
        """The weight for torch's own dense function. Pruned entries count as zero, and get no gradient."""
        storage, learns = self.storage, is_grad_enabled() and tensor.requires_grad
        if not isinstance(storage, Dense):
            self._require_shape(tensor)
            if isinstance(storage, Bitmap):
                return storage.whole(self._whole.kept(tensor.device), tensor)
            return self._whole.expand(tensor)
        if not (self.imposed or (learns and self.has_dropped and not self.dense_grad)):
            own = storage.own(tensor)
        elif is_compiling() or is_transformed() or not (is_ordinary(tensor) and has_storage(tensor)):
            own = self._traceable(storage, tensor)
        else:
            own = self._masked(storage, tensor, learns)
        return own.T if storage.transposed else own

    def _masked(self, storage: Dense, tensor: Tensor, learns: bool) -> Tensor:
        if self.imposed:
            self._require_shape(tensor)
        if learns and (frozen := self.frozen(tensor)) is not None:
            known = self.current(tensor), frozen, tensor
            masked: Tensor = _MaskedGradient.apply(storage.own(tensor), self, known)
            return masked
        return storage.own(tensor) if not self.imposed or self.conforms(tensor) else self.current(tensor)

    def _traceable(self, storage: Dense, tensor: Tensor) -> Tensor:
        """In operators that any transform or tracer can follow. An export gets none that it can spare."""
        own, exported = storage.own(tensor), is_exporting() if is_compiling() else is_tracing()
        if exported and (not self.imposed or self._really_conforms(tensor)):
            return own
        if not self.imposed and (tensor.shape != self.shape or (not is_compiling() and is_computed(tensor))):
            return own
        self._require_shape(tensor)
        keep = self._kept(own.device)
        return torch.where(keep if self.imposed else keep | (own.ne(0) & ~keep).any(), own, 0)

    def _require_shape(self, tensor: Tensor) -> None:
        if tensor.shape != self.shape:
            raise ValueError(
                f"{self.name or 'the layer'} has a weight of shape {tuple(tensor.shape)}, "
                f"but its mask needs shape {self.shape}"
            )

    @torch.compiler.assume_constant_result
    def _really_conforms(self, tensor: Tensor) -> bool:
        with unwatched():
            real = real_tensor(tensor)
            return has_memory(real) and self.conforms(real)

    @torch.compiler.assume_constant_result
    def _kept(self, device: torch.device) -> Tensor:
        return self.stored_mask.to_dense(device)

    def __getstate__(self) -> dict[str, Any]:
        options = {"mask": self.mask, "storage": self.storage, "imposed": self.imposed, "name": self.name}
        return versioned(
            options=options,
            dense_grad=self.dense_grad,
            should_warn=self._should_warn,
            smoothing=self.smoothing,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_readable(state["format"])
        SparseWeight.__init__(self, **state["options"])
        self.dense_grad, self._should_warn = state["dense_grad"], state["should_warn"]
        self.smoothing = state.get("smoothing")


class _MaskedGradient(torch.autograd.Function):
    """Gives known values their place in the graph. It saves no tensor, so it serves any number of passes."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, weight: SparseWeight, known: tuple[Tensor, ...]) -> Tensor:
        ctx.weight, (values, ctx.frozen, ctx.parameter) = weight, known
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.weight.expect_step(ctx.parameter)
        return torch.where(ctx.frozen, 0, grad), None, None
