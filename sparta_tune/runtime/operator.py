"""An operator: a differentiable function whose passes run on slots."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_exporting

from sparta_tune.runtime import library
from sparta_tune.runtime.autograd import Differentiable, differentiable, run
from sparta_tune.runtime.dense_forms import Whole
from sparta_tune.runtime.dispatch import Slot
from sparta_tune.runtime.tensors import PLAIN, resolved
from sparta_tune.torch_internals import (
    has_storage,
    has_tangent,
    is_inference,
    is_tracing,
    is_transformed,
    is_under_functorch,
)


class Operator(Differentiable):
    """`tune` finds those that a module holds as attributes. One can be compiled, copied and pickled."""

    name: ClassVar[str]
    """Of its registered op."""
    lowers: ClassVar[bool] = False
    """Whether `forward` takes, after the tensors, a flag for inference, which may use a lower precision."""
    compressed = False
    """Whether its masked tensor holds only the kept entries."""

    @property
    def slots(self) -> list[Slot]:
        return [value for value in vars(self).values() if isinstance(value, Slot)]

    def settings(self) -> tuple[Any, ...]:
        """What decides its result, besides its mask and the tensors."""
        return ()

    def register(self) -> None:
        """The last step of making one."""
        self.id = library.register(self, self.name, self.slots[0].mask.digest, self.settings())
        self.whole = Whole(self.slots[0].mask, self.compressed)

    def start_from(self, old: "Operator") -> None:
        """Let the next search start from the winners of the operator for an earlier mask.

        That one is left as it is, since a backward pass may still be waiting for it.
        """
        for slot in self.slots:
            for before in old.slots:
                if (before.op, before.direction) == (slot.op, slot.direction):
                    slot.earlier = before.winners or before.earlier

    def rehearse_backward(self, tensors: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        """Ask the slots for what a backward pass of this call would."""
        tensors = [t for t in tensors if not isinstance(t, bool)]
        needs = [t is not None and t.is_floating_point() for t in tensors]
        self.backward(torch.zeros_like(outputs[0]), tensors, self.keep(outputs), needs)

    def __call__(self, *tensors: Any, training: bool = True) -> Tensor:
        """`training` is the mode of the module that calls."""
        options = (
            (is_inference() or (not training and self.slots[0].is_for_inference),) if self.lowers else ()
        )
        if is_compiling():
            return self.exported(*tensors) if is_exporting() else self.registered(*tensors, *options)
        present = [t for t in tensors if t is not None]
        if is_transformed() or not all(type(t) in PLAIN and has_storage(t) for t in present):
            if is_tracing():
                return self.exported(*tensors)
            if is_under_functorch() or any(has_tangent(t) or not has_storage(t) for t in present):
                return self.plain(*tensors)
            return self.registered(*tensors, *options)
        tensors = tuple(t if t is None else resolved(t) for t in tensors)
        if is_grad_enabled() and any(t.requires_grad for t in present):
            return differentiable(self, options, *tensors)
        return run(self.forward, *tensors, *options)[0]

    def registered(self, *arguments: Any) -> Tensor:
        found = getattr(torch.ops.sparta_tune, self.name)(self.id, *arguments)
        result: Tensor = found[0] if isinstance(found, tuple) else found
        return result

    def exported(self, *tensors: Any) -> Tensor:
        self._warn_of_export()
        return self.plain(*tensors)

    @torch.compiler.assume_constant_result
    def _warn_of_export(self) -> bool:
        if any(slot.active for slot in self.slots):
            warnings.warn(
                "sparta_tune's kernels are left behind: an exported or traced graph computes densely. "
                "To keep them, save the model itself, or use torch.compile",
                stacklevel=2,
            )
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("id", "whole")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({key: value for key, value in state.items() if key != "handle"})  # of format 1
        self.register()
