"""`BitmapLinear`: a linear layer that stores a bit for each weight, and its kept values."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from sparta_tune.masks import BitmapMask, MaskLike
from sparta_tune.nn import bitmap_state
from sparta_tune.nn.compressed import CompressedLinear, check_bias, resize
from sparta_tune.nn.linear import weight_and_bias, weight_mask_of
from sparta_tune.ops import PRECISIONS, bitmap
from sparta_tune.runtime.linear import Linear
from sparta_tune.runtime.tensors import has_memory
from sparta_tune.runtime.weights import BitmapWeight

_INT8_KEYS = ("weight", "scales")


@dataclass(eq=False)
class _Int8:
    """Out of sight of code that goes through a module's tensors, or copies them."""

    weight: Tensor
    scales: Tensor


class BitmapLinear(CompressedLinear, nn.Linear):
    """A linear layer from a dense `(out, in)` weight, which it keeps at `mask`, or else at its non-zeros.

    `weight` is a 1-D vector that starts with the kept values, row by row: `ops/bitmap.py` has its layout. It
    is the only copy, and tuned kernels read it in place. With `precision` it is of that dtype, whatever the
    input's is. In int8 it has `scales`, and kernels round the input to int8 as well.

    Int8 levels and scales are in the `state_dict`, but among neither the parameters nor the buffers, since
    tools average, initialise, train and broadcast those, and arithmetic ruins levels.

    It is an `nn.Linear` so that adapters such as LoRA wrap it. Code that reads the matrix needs `to_linear`.
    """

    pattern_keys = bitmap_state.PATTERN_KEYS
    _like_input: Tensor
    _int8: _Int8 | None = None
    _stand_in: Linear | None = None
    """For other scales than the operator's, as under `functional_call`. A backward pass keeps it."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        mask: MaskLike = None,
        precision: str | None = None,
    ) -> None:
        inputs = bitmap_state.INPUTS
        if not has_memory(weight) or weight.dim() != 2 or weight.dtype not in inputs or not weight.numel():
            found = f"{weight.dtype} of shape {tuple(weight.shape)}" if has_memory(weight) else type(weight)
            raise ValueError(f"BitmapLinear takes an ordinary, non-empty floating-point matrix, not {found}")
        if precision is not None and precision not in PRECISIONS:
            raise ValueError(f"precision is {precision!r}, expected None or one of {PRECISIONS}")
        if mask is None:
            pattern = BitmapMask.from_nonzeros(weight)
        else:
            pattern = BitmapMask.of(weight_mask_of(mask, weight, "mask"))
        dtype = getattr(torch, precision) if precision else weight.dtype
        stored = bitmap.store(pattern, lambda start, stop: weight[start:stop], dtype, weight.device)
        if isinstance(stored, tuple) and not stored[1].isfinite().all():
            raise ValueError("the weight holds NaN or infinity, which int8 cannot")
        self._assemble(pattern, stored, bias, weight.dtype)

    @classmethod
    def from_stored(
        cls, mask: BitmapMask, stored: bitmap.Stored, bias: Tensor | None, dtype: torch.dtype
    ) -> Self:
        """From a stored weight, which it does not copy. `dtype` is that of the inputs."""
        values, scales = bitmap.parts(stored)
        if values.shape != (length := bitmap.stored_length(mask),):
            raise ValueError(f"the stored vector has shape {tuple(values.shape)}, but {mask} needs {length}")
        if (values.dtype is torch.int8) != (scales is not None):
            raise ValueError("int8 levels come in a pair with their scales, and other values do not")
        layer = cls.__new__(cls)
        layer._assemble(mask, stored, bias, dtype)
        return layer

    def _assemble(
        self, mask: BitmapMask, stored: bitmap.Stored, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = mask.shape
        if bias is not None:
            check_bias(bias, self.out_features)
            bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias.detach().clone())
        if isinstance(stored, tuple):
            self._int8 = _Int8(*stored)
        else:
            self.weight = nn.Parameter(stored)
        self.register_parameter("bias", bias)
        self.register_buffer("_like_input", self.weight.new_empty(0, dtype=dtype), persistent=False)
        self.operator = self._operator(mask)
        self._identify()

    @property
    def scales(self) -> Tensor | None:
        return self._int8.scales if self._int8 else None

    @property
    def mask(self) -> BitmapMask:
        return self._stored.mask

    @property
    def input_dtype(self) -> torch.dtype:
        return self._like_input.dtype

    def forward(self, input: Tensor) -> Tensor:
        if (int8 := self._int8) and "bias" in self._parameters:
            weight, bias = int8.weight, self._parameters["bias"]
        else:
            weight, bias = weight_and_bias(self)
        self._require_own(weight)
        return (self._stand_in or self.operator).call(input, weight, bias, self.training)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """With an empty int8 one, so that code which sets out to train this very layer gets torch's error."""
        yield from super().parameters(recurse)
        if self._int8:
            yield nn.Parameter(self._int8.weight.new_empty(0), requires_grad=False)

    def _matrix(self) -> Tensor:
        stored = self.weight if self.scales is None else (self.weight, self.scales)
        return bitmap.dense(self.mask, stored, self.input_dtype)

    def reset_parameters(self) -> None:
        raise NotImplementedError("a BitmapLinear has no initial weight of its own; reset its to_linear()")

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, nnz={self.nnz}, storage={str(self.weight.dtype).removeprefix('torch.')}"
        )

    def __getattr__(self, name: str) -> Any:
        return self._int8.weight if name == "weight" and self._int8 else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._int8 and name in _INT8_KEYS:
            setattr(self._int8, name, value)
            if name == "scales":
                self._stand_in = None if value is self._stored.scales else self._operator(self.mask)
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(tensor: Tensor) -> Tensor:
            """A cast would round the scales, and `Module.type` casts integers too."""
            found = fn(tensor)
            return found if found.dtype is tensor.dtype else tensor.to(found.device)

        if self._int8:
            self._int8 = _Int8(moved(self._int8.weight), moved(self._int8.scales))
        super()._apply(fn, recurse)
        self._follow(self.mask)
        return self

    @property
    def _stored(self) -> BitmapWeight:
        return cast(BitmapWeight, self.operator.weight)

    def _operator(self, mask: BitmapMask) -> Linear:
        return Linear(BitmapWeight(mask, self.weight.dtype, self.scales))

    def _follow(self, mask: BitmapMask) -> None:
        """Kernels are for one pattern and one dtype, and for any scales."""
        old, self._stand_in = self.operator, None
        if (mask, self.weight.dtype) == (self.mask, self._stored.dtype):
            self._stored.scales = self.scales
        else:
            self.operator = self._operator(mask)
            self.operator.start_from(old)

    def _digest(self) -> str:
        if self.scales is None:
            return self.mask.digest
        return hashlib.sha256(self.mask.digest.encode() + self.scales.cpu().numpy().tobytes()).hexdigest()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if (
            joined := self._parameters.get("weight")
        ) is not None and joined.dtype is torch.int8:  # of format 2
            self._int8 = _Int8(*bitmap_state.split(self.mask, joined.detach()))
            del self._parameters["weight"]
            slot, self.operator = self.operator.slot, self._operator(self.mask)
            self.operator.slot = slot
        super().__setstate__(dict(vars(self)))

    def _pattern(self) -> tuple[Tensor, ...]:
        return bitmap_state.pattern_tensors(self.mask, self.input_dtype)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for key in _INT8_KEYS * (self.scales is not None):
            destination[prefix + key] = getattr(self, key) if keep_vars else getattr(self, key).detach()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        keys = [prefix + key for key in self.pattern_keys + _INT8_KEYS * (self.scales is not None)]
        mask = self.mask
        if any(key in state for key in [*keys, prefix + "weight"]):
            try:
                mask, stored, _ = bitmap_state.read(state, prefix, mask.shape, self.bias is not None)
                if (saved := bitmap.parts(stored)[0]).is_floating_point() != self.weight.is_floating_point():
                    raise ValueError(f"its weight is {self.weight.dtype}, and the saved one {saved.dtype}")
            except (TypeError, ValueError) as error:
                errors.append(f"BitmapLinear {prefix.removesuffix('.')!r} is unchanged: {error}")
                return
            if saved.shape != (weight := self.weight).shape:
                resize(weight, bitmap.new_values(mask, weight.dtype, weight.device))
            if isinstance(stored, tuple) and metadata.get("assign_to_params_buffers"):
                self._int8 = _Int8(*stored)
            elif isinstance(stored, tuple):
                for key, tensor in zip(_INT8_KEYS, stored, strict=True):
                    getattr(self, key).copy_(tensor)
        else:
            missing += keys
        others = {key: value for key, value in state.items() if key not in keys}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)
        self._follow(mask)
        if not self.weight.is_meta:
            self._identify()
