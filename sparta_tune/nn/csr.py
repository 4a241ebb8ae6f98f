"""`CsrLinear`: a linear layer that stores only its kept weights."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparta_tune.masks import Mask
from sparta_tune.nn.linear import weight_and_bias
from sparta_tune.runtime.linear import Linear
from sparta_tune.runtime.storage import Csr
from sparta_tune.runtime.weight import SparseWeight

PATTERN_KEYS = ("header", "crow_indices", "col_indices")
"""What a state_dict holds besides `weight` and `bias`. The header is the format, out and in."""
_FORMAT = 1


class CsrLinear(nn.Module):
    """A linear layer from a sparse `(out, in)` tensor of any layout, whose stored entries are the pattern.

    `weight` is the 1-D vector of stored values, row by row. The pattern changes only by `load_state_dict`.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    _fingerprint: Tensor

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
        self._set_pattern(_operator(mask))

    def _set_pattern(self, operator: Linear) -> None:
        self.operator = operator
        # DistributedDataParallel copies values and buffers from rank 0, but cannot copy a pattern.
        self._digest = int(operator.weight.mask.digest[:15], 16)
        with torch.inference_mode(False):
            self.register_buffer("_fingerprint", torch.tensor(self._digest, device=self.weight.device), False)
        self._ranks_agree = False

    @property
    def mask(self) -> Mask:
        return self.operator.weight.mask

    @property
    def nnz(self) -> int:
        return self.mask.nnz

    def sparse_weight(self) -> Tensor:
        """The `(out, in)` matrix in CSR layout. It shares the values' memory, and is outside autograd."""
        _, offsets, columns = (part.to(self.weight.device, torch.int64) for part in self._pattern())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            return torch.sparse_csr_tensor(
                offsets, columns, self.weight.detach(), self.mask.shape, check_invariants=False
            )

    def forward(self, input: Tensor) -> Tensor:
        if self.training and not torch.compiler.is_compiling() and not self._ranks_agree:
            self._compare_ranks()
        return self.operator.call(input, *weight_and_bias(self), self.training)

    def _compare_ranks(self) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            if int(self._fingerprint) != self._digest:
                raise RuntimeError(
                    "this CsrLinear has rank 0's values but another pattern; "
                    "load one checkpoint on every rank before wrapping the model in DistributedDataParallel"
                )
            self._ranks_agree = not self._fingerprint.is_inference() and self._fingerprint._version > 0

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"nnz={self.nnz}, bias={self.bias is not None}"
        )

    def _pattern(self) -> tuple[Tensor, Tensor, Tensor]:
        offsets = torch.tensor(self.mask.indptr, dtype=torch.int32 if self.nnz < 2**31 else torch.int64)
        return torch.tensor([_FORMAT, *self.mask.shape]), offsets, torch.tensor(self.mask.indices)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(
            {prefix + key: part for key, part in zip(PATTERN_KEYS, self._pattern(), strict=True)}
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
        self._set_pattern(self.operator)

    def _take_pattern(self, mask: Mask) -> None:
        if mask == self.mask:
            return
        operator = _operator(mask)
        operator.start_from(self.operator)
        self.operator = operator
        # The parameter keeps its identity, for an optimizer that holds it. Autograd forgets its old length
        # only when its dtype changes.
        weight, values = self.weight, self.weight.detach().new_empty(mask.nnz)
        weight.grad = None
        weight.data = values.new_empty(0, dtype=torch.complex64)
        weight.data = values


def _operator(mask: Mask) -> Linear:
    return Linear(SparseWeight(mask, Csr((mask.nnz,)), imposed=True, name="a CsrLinear"))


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
    if prefix + "bias" in state:
        if not has_bias:
            raise ValueError("the checkpoint has a bias, and the layer has none")
        check_bias(state[prefix + "bias"], shape[0])
    return mask


def check_bias(bias: Any, outs: int) -> None:
    if not isinstance(bias, Tensor) or bias.layout is not torch.strided:
        raise TypeError(f"the bias must be a dense tensor or None, not {getattr(bias, 'layout', type(bias))}")
    if bias.shape != (outs,):
        raise ValueError(f"the bias has shape {tuple(bias.shape)}, expected ({outs},)")
