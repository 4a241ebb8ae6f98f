"""`CsrLinear`: a linear layer that stores only its kept weights."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparta_tune.masks import Mask
from sparta_tune.nn.compressed import CompressedLinear, check_bias, check_saved_bias, resize
from sparta_tune.runtime.linear import Linear
from sparta_tune.runtime.weights import CsrWeight

PATTERN_KEYS = ("header", "crow_indices", "col_indices")
"""What a state_dict holds besides `weight` and `bias`. The header is the format, out and in."""
_FORMAT = 1


class CsrLinear(CompressedLinear):
    """A linear layer from a sparse `(out, in)` tensor of any layout, whose stored entries are the pattern.

    `weight` is the 1-D vector of stored values, row by row. The pattern changes only by `load_state_dict`.
    """

    pattern_keys = PATTERN_KEYS
    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        if not isinstance(weight, Tensor) or weight.layout is torch.strided:
            found = (
                "a dense tensor; pass weight.to_sparse()"
                if torch.is_tensor(weight)
                else type(weight).__name__
            )
            raise TypeError(f"CsrLinear takes a sparse tensor, not {found}")
        if weight.dim() != 2 or weight.dense_dim() or not weight.is_floating_point():
            raise ValueError(
                f"CsrLinear takes a floating-point matrix that is sparse along both axes, not {weight.dtype} "
                f"of shape {tuple(weight.shape)} with {weight.dense_dim()} dense axes"
            )
        entries = weight.detach().to_sparse_coo().coalesce()
        rows, columns = entries.indices().cpu().numpy()
        mask = Mask.from_coo(rows, columns, weight.shape)
        self._assemble(mask, nn.Parameter(entries.values().clone()), bias)

    @classmethod
    def from_values(cls, mask: Mask, values: nn.Parameter, bias: Tensor | None = None) -> "CsrLinear":
        """From an `(out, in)` mask and the parameter that holds its values, in row-major order."""
        if mask.ndim != 2 or values.shape != (mask.nnz,):
            raise ValueError(
                f"CsrLinear needs a 2-D mask and its values, not {mask} and {tuple(values.shape)}"
            )
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        layer._assemble(mask, values, bias)
        return layer

    def _assemble(self, mask: Mask, values: nn.Parameter, bias: Tensor | None) -> None:
        self.out_features, self.in_features = mask.shape
        if bias is not None:
            check_bias(bias, self.out_features)
            if (bias.dtype, bias.device) != (values.dtype, values.device):
                raise ValueError(
                    f"the bias is {bias.dtype} on {bias.device}, "
                    f"but the weight is {values.dtype} on {values.device}"
                )
            bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias.detach().clone())
        self.weight = values
        self.register_parameter("bias", bias)
        self.operator = _operator(mask)
        self._identify()

    def sparse_weight(self) -> Tensor:
        """The `(out, in)` matrix in CSR layout. It shares the values' memory, and is outside autograd."""
        _, offsets, columns = (part.to(self.weight.device, torch.int64) for part in self._pattern())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            return torch.sparse_csr_tensor(
                offsets, columns, self.weight.detach(), self.mask.shape, check_invariants=False
            )

    def _matrix(self) -> Tensor:
        return self.sparse_weight().to_dense()

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"nnz={self.nnz}, bias={self.bias is not None}"
        )

    def _pattern(self) -> tuple[Tensor, Tensor, Tensor]:
        offsets = torch.tensor(self.mask.indptr, dtype=torch.int32 if self.nnz < 2**31 else torch.int64)
        return torch.tensor([_FORMAT, *self.mask.shape]), offsets, torch.tensor(self.mask.indices)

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
        keys = [prefix + key for key in PATTERN_KEYS]
        if any(key in state for key in [*keys, prefix + "weight"]):
            try:
                mask = read_pattern(state, prefix, self.mask.shape, self.bias is not None)
            except (TypeError, ValueError) as error:
                errors.append(f"CsrLinear {prefix.removesuffix('.')!r} is unchanged: {error}")
                return
            self._take_pattern(mask)
        else:
            missing += keys
        others = {key: value for key, value in state.items() if key not in keys}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)
        self._identify()

    def _take_pattern(self, mask: Mask) -> None:
        if mask == self.mask:
            return
        operator = _operator(mask)
        operator.start_from(self.operator)
        self.operator = operator
        resize(self.weight, self.weight.detach().new_empty(mask.nnz))


def _operator(mask: Mask) -> Linear:
    return Linear(CsrWeight(mask))


def read_pattern(state: Mapping[str, Any], prefix: str, shape: tuple[int, ...], has_bias: bool) -> Mask:
    """The pattern of a saved CsrLinear, once everything that it saved has been checked."""
    wanted = [prefix + key for key in (*PATTERN_KEYS, "weight")]
    if absent := [key for key in wanted if key not in state]:
        raise ValueError(f"the checkpoint lacks {', '.join(absent)}; was it saved before compress()?")
    for key in wanted:
        part, integral = state[key], key != wanted[-1]
        if (
            not isinstance(part, Tensor)
            or part.layout is not torch.strided
            or part.is_meta
            or part.dim() != 1
        ):
            found = f"of shape {tuple(part.shape)}" if torch.is_tensor(part) else f"a {type(part).__name__}"
            raise ValueError(f"{key} is {found}, expected an ordinary 1-D tensor")
        if part.dtype not in (torch.int32, torch.int64) if integral else not part.is_floating_point():
            raise ValueError(f"{key} is {part.dtype}, expected {'int32 or int64' if integral else 'floats'}")
    header, offsets, columns = (state[key].cpu().numpy().astype(np.int64) for key in wanted[:3])
    if header[:1].tolist() != [_FORMAT]:
        raise ValueError(f"its format is {header[:1].tolist()}, and this sparta_tune reads {_FORMAT}")
    if tuple(header[1:].tolist()) != shape:
        raise ValueError(f"the saved matrix has shape {tuple(header[1:].tolist())}, expected {shape}")
    if len(offsets) != shape[0] + 1:
        raise ValueError(f"crow_indices has {len(offsets)} offsets, expected {shape[0] + 1}")
    if offsets[0] or offsets[-1] != len(columns) or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"crow_indices must rise from 0 to the number of col_indices, {len(columns)}")
    if len(columns) and not 0 <= columns.min() <= columns.max() < shape[1]:
        raise ValueError(
            f"col_indices runs from {columns.min()} to {columns.max()}, beyond 0 to {shape[1] - 1}"
        )
    mask = Mask.from_csr(offsets, columns, shape)
    if not np.array_equal(mask.indices, columns):
        raise ValueError("col_indices must rise within each row, with no repeats")
    if len(state[wanted[-1]]) != mask.nnz:
        raise ValueError(
            f"weight has {len(state[wanted[-1]])} values, but the pattern has {mask.nnz} entries"
        )
    check_saved_bias(state.get(prefix + "bias"), shape[0], has_bias)
    return mask
