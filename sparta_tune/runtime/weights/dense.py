"""A weight whose parameter has every entry, the pruned ones too."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_exporting
from torch.nn.functional import linear, pad

from sparta_tune.backends.cpu import recycling_empty
from sparta_tune.masks import Mask
from sparta_tune.runtime.dispatch import Slot
from sparta_tune.runtime.tensors import (
    has_memory,
    is_capturing,
    is_computed,
    is_ordinary,
    is_queued,
    nonzeros,
)
from sparta_tune.runtime.weights.base import Weight
from sparta_tune.torch_internals import has_storage, is_tracing, is_transformed, real_tensor, unwatched


class DenseWeight(Weight):
    """It is stored as `(in, out)` if `transposed`.

    With `part=(index, count)`, it is that one of `count` equal ones, stacked in one parameter.
    """

    is_compressed = False
    _SAVED = "mask", "shape", "imposed", "name", "transposed", "part"

    def __init__(
        self,
        mask: Mask,
        shape: tuple[int, ...],
        imposed: bool,
        name: str,
        transposed: bool = False,
        part: tuple[int, int] = (0, 1),
    ) -> None:
        super().__init__(mask, shape, imposed, name)
        self.transposed, self.part, self.has_dropped = transposed, part, mask.sparsity > 0
        self._should_warn: bool | None = None if imposed else True
        """About non-zeros outside the mask. None until an imposed mask has met a parameter that has none."""

    def settings(self) -> tuple[Any, ...]:
        return *super().settings(), self.transposed, self.part

    @property
    def stored_mask(self) -> Mask:
        own_shape = self.shape[0] // self.part[1], *self.shape[1:]
        return self.mask.T if self.transposed else self.mask.reshape(own_shape)

    def _own(self, tensor: Tensor) -> Tensor:
        """The weight's part of the parameter."""
        return tensor if self.part[1] == 1 else tensor.chunk(self.part[1])[self.part[0]]

    # For kernels

    def kept(self, tensor: Tensor, transposed: bool = False) -> Tensor | None:
        if self.has_dropped and not self.imposed and self._now(tensor).conforms is False:
            return None
        values = super().kept(tensor, transposed)
        has_nothing_to_tell = self.imposed and not self._should_warn and self._changes > 0
        is_usable = values is not None and (
            has_nothing_to_tell or self.conforms(tensor, values) or self.imposed
        )
        return values if is_usable else None

    def _packs_in_graphs(self, tensor: Tensor) -> bool:
        return is_queued(tensor) and (self.imposed or not self.has_dropped)

    def _positions(self, transposed: bool) -> np.ndarray | None:
        mask = self.mask
        first = self.part[0] * mask.shape[0] * mask.shape[1]
        if transposed == self.transposed and self.part[1] == 1 and not mask.sparsity:
            return None
        wanted = mask.T if transposed else mask
        if transposed == self.transposed:
            return wanted.flat_indices() + first
        return wanted.indices.astype(np.int64) * wanted.shape[0] + wanted.row_indices() + first

    # Entries outside the mask

    def conforms(self, tensor: Tensor, values: Tensor | None = None) -> bool:
        """`is_zero_outside`, once for each write."""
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
        if ("dropped", tensor.device) in self._maps or self._packs_in_graphs(tensor):
            return not nonzeros(self._outside(tensor))
        kept = self._values(tensor, False) if values is None else values
        return nonzeros(self._own(tensor.detach())) == nonzeros(kept)

    def _outside(self, tensor: Tensor) -> Tensor:
        """True at the non-zeros outside the mask."""
        return self._own(tensor.detach()).bool().logical_and_(self.dropped(tensor.device))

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
        return self.imposed or (not (self.dense_grad or is_computed(tensor)) and self.conforms(tensor))

    def gradient(self, slot: Slot, grad: Tensor, x: Tensor, tensor: Tensor) -> Tensor:
        is_masked, kernel = self.masks_gradient(tensor), slot.select((), len(x), x.dtype, x.device)
        self.expect_step(tensor)
        if is_masked and not kernel.is_dense:
            values, at = kernel.run(recycling_empty, grad, x).to(tensor.dtype), self._places(False, tensor)
            whole: Tensor = (
                values if at is None else tensor.new_zeros(tensor.numel()).index_copy_(0, at, values)
            )
            return whole.view(self.shape)
        own, (index, count) = (x.T @ grad if self.transposed else grad.T @ x).to(tensor.dtype), self.part
        own = own if (frozen := self.frozen(tensor)) is None else own.masked_fill_(frozen, 0)
        return own if count == 1 else pad(own, (0, 0, index * len(own), (count - 1 - index) * len(own)))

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
        if not self.imposed:
            return True
        return not (is_compiling() or is_transformed()) and has_memory(tensor) and self.conforms(tensor)

    def current(self, tensor: Tensor) -> Tensor:
        """The weight's part of the parameter under the mask, outside autograd."""
        own = self._own(tensor.detach())
        if not self.imposed or self.conforms(tensor):
            return own
        derived = self._now(tensor)
        if derived.masked is None:
            with torch.inference_mode(False):
                derived.masked = own.masked_fill(self.dropped(tensor.device), 0)
        return derived.masked

    def linear(self, tensor: Tensor, x: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        matrix = self.current(tensor).to(x.dtype)
        return linear(x, matrix if transposed == self.transposed else matrix.T, bias)

    def operand(self, tensor: Any, x: Any = None) -> Tensor:
        learns = is_grad_enabled() and tensor.requires_grad
        if not (self.imposed or (learns and self.has_dropped and not self.dense_grad)):
            own = self._own(tensor)
        elif is_compiling() or is_transformed() or not (is_ordinary(tensor) and has_storage(tensor)):
            own = self._traceable(tensor)
        else:
            own = self._masked(tensor, learns)
        return own.T if self.transposed else own

    def _masked(self, tensor: Tensor, learns: bool) -> Tensor:
        if self.imposed:
            self._require_shape(tensor)
        if learns and (frozen := self.frozen(tensor)) is not None:
            known = self.current(tensor), frozen, tensor
            masked: Tensor = _MaskedGradient.apply(self._own(tensor), self, known)
            return masked
        return self._own(tensor) if not self.imposed or self.conforms(tensor) else self.current(tensor)

    def _traceable(self, tensor: Tensor) -> Tensor:
        """In operators that any transform or tracer can follow. An export gets none that it can spare."""
        own, exported = self._own(tensor), is_exporting() if is_compiling() else is_tracing()
        if exported and (not self.imposed or self._really_conforms(tensor)):
            return own
        if not self.imposed and (tensor.shape != self.shape or (not is_compiling() and is_computed(tensor))):
            return own
        self._require_shape(tensor)
        keep = self._kept(own.device)
        return torch.where(keep if self.imposed else keep | (own.ne(0) & ~keep).any(), own, 0)

    @torch.compiler.assume_constant_result
    def _really_conforms(self, tensor: Tensor) -> bool:
        with unwatched():
            real = real_tensor(tensor)
            return has_memory(real) and self.conforms(real)

    @torch.compiler.assume_constant_result
    def _kept(self, device: torch.device) -> Tensor:
        return self.stored_mask.to_dense(device)


class _MaskedGradient(torch.autograd.Function):
    """Gives known values their place in the graph. It saves no tensor, so it serves any number of passes."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, weight: DenseWeight, known: tuple[Tensor, ...]) -> Tensor:
        ctx.weight, (values, ctx.frozen, ctx.parameter) = weight, known
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.weight.expect_step(ctx.parameter)
        return torch.where(ctx.frozen, 0, grad), None, None
