"""`BitmapLinear`: a linear layer that stores a bit for each weight, and its kept values."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from sparta_tune.masks import BitmapMask, MaskLike
from sparta_tune.nn.csr import check_bias
from sparta_tune.nn.linear import weight_and_bias, weight_mask_of
from sparta_tune.ops import PRECISIONS, bitmap
from sparta_tune.runtime.linear import Linear
from sparta_tune.runtime.storage import Bitmap
from sparta_tune.runtime.tensors import has_memory
from sparta_tune.runtime.weight import SparseWeight

PATTERN_KEYS = ("header", "bitmap")
"""What a state_dict holds besides `weight` and `bias`. The header is the format, out, in, and the place
of the inputs' dtype in `_INPUTS`. The bitmap is as `BitmapMask` takes it, with no rows if all is kept."""
_FORMAT = 1
_INPUTS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class BitmapLinear(nn.Linear):
    """A linear layer from a dense `(out, in)` weight, which it keeps at `mask`, or else at its non-zeros.

    `weight` is a 1-D vector that starts with the kept values, row by row: `ops/bitmap.py` has its layout. It
    is the only copy, and tuned kernels read it in place. With `precision` it is of that dtype, whatever the
    input's is; in int8 it cannot be trained, and kernels round the input to int8 as well.

    It is an `nn.Linear` so that adapters such as LoRA wrap it. Code that reads the matrix needs `to_linear`.
    """

    _like_input: Tensor

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        mask: MaskLike = None,
        precision: str | None = None,
    ) -> None:
        if not has_memory(weight) or weight.dim() != 2 or weight.dtype not in _INPUTS or not weight.numel():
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
        if dtype is torch.int8 and not bitmap.scales_of(pattern, stored).isfinite().all():
            raise ValueError("the weight holds NaN or infinity, which int8 cannot")
        self._assemble(pattern, stored, bias, weight.dtype)

    @classmethod
    def from_stored(cls, mask: BitmapMask, stored: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Self:
        """From a stored vector, which it does not copy. `dtype` is that of the inputs."""
        if stored.shape != (length := bitmap.stored_length(mask, stored.dtype),):
            raise ValueError(f"the stored vector has shape {tuple(stored.shape)}, but {mask} needs {length}")
        layer = cls.__new__(cls)
        layer._assemble(mask, stored, bias, dtype)
        return layer

    def _assemble(self, mask: BitmapMask, stored: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = mask.shape
        if bias is not None:
            check_bias(bias, self.out_features)
            bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias.detach().clone())
        self.weight = nn.Parameter(stored, stored.is_floating_point())
        self.register_parameter("bias", bias)
        self.register_buffer("_like_input", stored.new_empty(0, dtype=dtype), persistent=False)
        self.operator = _operator(mask, stored)

    @property
    def mask(self) -> BitmapMask:
        return BitmapMask.of(self.operator.weight.mask)

    @property
    def nnz(self) -> int:
        return self.mask.nnz

    @property
    def input_dtype(self) -> torch.dtype:
        return self._like_input.dtype

    def forward(self, input: Tensor) -> Tensor:
        return self.operator.call(input, *weight_and_bias(self), self.training)

    def to_linear(self) -> nn.Linear:
        """A new dense layer with this weight, which shares the bias."""
        layer = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        layer.weight, layer.bias = (
            nn.Parameter(bitmap.dense(self.mask, self.weight, self.input_dtype)),
            self.bias,
        )
        return layer.train(self.training)

    def reset_parameters(self) -> None:
        raise NotImplementedError("a BitmapLinear has no initial weight of its own; reset its to_linear()")

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, nnz={self.nnz}, storage={str(self.weight.dtype).removeprefix('torch.')}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def sparing_levels(tensor: Tensor) -> Tensor:
            """`Module.type` casts integers too, which would lose the scales."""
            found = fn(tensor)
            is_cast = tensor.dtype is torch.int8 and found.dtype is not torch.int8
            return tensor.to(found.device) if is_cast else found

        super()._apply(sparing_levels, recurse)
        self._follow(self.mask)
        return self

    def _follow(self, mask: BitmapMask) -> None:
        """Kernels are for one pattern and one dtype."""
        if (mask, _storage(self.weight)) != (self.mask, self.operator.weight.storage):
            operator = _operator(mask, self.weight)
            operator.start_from(self.operator)
            self.operator = operator

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        mask = self.mask
        destination[prefix + "header"] = torch.tensor(
            [_FORMAT, *mask.shape, _INPUTS.index(self.input_dtype)], device="cpu"
        )
        destination[prefix + "bitmap"] = torch.tensor(
            mask.bitmap[: 0 if mask.is_full else None], device="cpu"
        )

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
        keys, mask = [prefix + key for key in PATTERN_KEYS], self.mask
        if any(key in state for key in [*keys, prefix + "weight"]):
            try:
                mask = read_pattern(state, prefix, self.mask.shape, self.bias is not None)
                if (saved := state[prefix + "weight"]).is_floating_point() != self.weight.is_floating_point():
                    raise ValueError(f"its weight is {self.weight.dtype}, and the saved one {saved.dtype}")
            except (TypeError, ValueError) as error:
                errors.append(f"BitmapLinear {prefix.removesuffix('.')!r} is unchanged: {error}")
                return
            if saved.shape != (weight := self.weight).shape:
                # The parameter keeps its identity. Autograd forgets its length only when its dtype changes.
                dtype, weight.grad = weight.dtype, None
                weight.data = weight.new_empty(0, dtype=torch.complex64)
                weight.data = bitmap.new_stored(mask, dtype, weight.device)
        else:
            missing += keys
        others = {key: value for key, value in state.items() if key not in keys}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)
        self._follow(mask)


def _storage(stored: Tensor) -> Bitmap:
    return Bitmap(tuple(stored.shape), stored.dtype)


def _operator(mask: BitmapMask, stored: Tensor) -> Linear:
    return Linear(SparseWeight(mask, _storage(stored), imposed=True, name="a BitmapLinear"))


def saved_input_dtype(state: Mapping[str, Any], prefix: str) -> torch.dtype:
    """Once `read_pattern` has passed."""
    return _INPUTS[int(state[prefix + "header"][3])]


def read_pattern(state: Mapping[str, Any], prefix: str, shape: tuple[int, ...], has_bias: bool) -> BitmapMask:
    """The pattern of a saved BitmapLinear, once everything that it saved has been checked."""
    keys = [prefix + key for key in (*PATTERN_KEYS, "weight")]
    if absent := [key for key in keys if key not in state]:
        raise ValueError(f"the checkpoint lacks {', '.join(absent)}; was it saved before compress()?")
    if odd := [key for key in keys if not has_memory(state[key])]:
        raise ValueError(f"{odd[0]} is not an ordinary tensor")
    header, bits, stored = (state[key].detach() for key in keys)
    if header.flatten()[:1].tolist() != [_FORMAT]:
        raise ValueError(
            f"{keys[0]} gives format {header.flatten()[:1].tolist()}, and this sparta_tune reads {_FORMAT}"
        )
    if header.is_floating_point() or header.tolist() not in [
        [_FORMAT, *shape, i] for i in range(len(_INPUTS))
    ]:
        raise ValueError(
            f"{keys[0]} is {header.flatten()[:8].tolist()}, expected the shape {shape} and a dtype's code"
        )
    if bits.dtype is not torch.uint8:
        raise ValueError(f"{keys[1]} is {bits.dtype}, expected torch.uint8")
    try:
        mask = BitmapMask(bits.cpu().numpy(), shape) if bits.numel() else BitmapMask.full(shape)
    except ValueError as error:
        raise ValueError(f"{keys[1]}: {error}") from None
    if stored.dtype not in (*_INPUTS, torch.int8):
        raise ValueError(f"{keys[2]} is {stored.dtype}, expected one of {', '.join(bitmap.STORAGES)}")
    if stored.shape != (length := bitmap.stored_length(mask, stored.dtype),):
        raise ValueError(f"{keys[2]} has shape {tuple(stored.shape)}, but its bitmap needs ({length},)")
    if stored.dtype is torch.int8:
        scales = stored[bitmap.scales_at(mask) :].clone().view(torch.float32)
        if stored[: mask.nnz + 1].min() < -bitmap.LARGEST_LEVEL or not scales.isfinite().all():
            raise ValueError(f"{keys[2]} holds a level of -128, or a scale that is not finite")
    if prefix + "bias" in state:
        if not has_bias:
            raise ValueError("the checkpoint has a bias, and the layer has none")
        check_bias(state[prefix + "bias"], shape[0])
    return mask
