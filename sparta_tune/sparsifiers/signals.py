"""Signal sparsity: a tensor as its strongest frequencies (the SST) plus the largest of the rest (the DST)."""

import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch

from sparta_tune.sparsifiers.checks import require_count, require_values
from sparta_tune.sparsifiers.selection import largest
from sparta_tune.sparsifiers.transforms import Algo, inverse_transform, transform, widen


@dataclass(frozen=True)
class _TopK:
    """How many entries of each slice along `dim` to keep. `prefix` names the settings in errors."""

    prefix: str
    dim: int | None
    element: int | None
    percent: float | None

    def __post_init__(self) -> None:
        if self.dim is not None and not _is_number(self.dim, numbers.Integral):
            raise ValueError(f"{self.prefix}dim must be an integer or None, got {self.dim!r}")
        if self.element is not None and self.percent is not None:
            raise ValueError(
                f"set {self.prefix}element or {self.prefix}percent, not both: "
                f"got {self.element} and {self.percent}"
            )
        if self.element is not None:
            require_count(self.element, f"{self.prefix}element")
        if self.percent is not None and not (
            _is_number(self.percent, numbers.Real) and 0 < self.percent <= 100
        ):
            raise ValueError(f"{self.prefix}percent must be in (0, 100], got {self.percent!r}")

    @property
    def off(self) -> bool:
        return self.element is None and self.percent is None

    def length(self, shape: torch.Size) -> int:
        if self.dim is None:
            return shape.numel()
        if not -len(shape) <= self.dim < len(shape):
            raise ValueError(f"{self.prefix}dim is {self.dim}, which shape {tuple(shape)} does not have")
        return shape[self.dim]

    def count(self, shape: torch.Size) -> int:
        length = self.length(shape)
        count = (self.element or 0) if self.percent is None else max(1, round(length * self.percent / 100))
        if self.element is not None and count > length:
            raise ValueError(
                f"{self.prefix}element is {count}, but shape {tuple(shape)} has only {length} entries "
                f"along dim {self.dim}"
            )
        return count

    def keeps_all(self, shape: torch.Size) -> bool:
        return not self.off and self.count(shape) == self.length(shape)


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _checked(dense: torch.Tensor) -> torch.Tensor:
    if not isinstance(dense, torch.Tensor) or not dense.is_floating_point():
        found = dense.dtype if isinstance(dense, torch.Tensor) else type(dense).__name__
        raise TypeError(f"dense must be a floating tensor, got {found}")
    require_values(dense, "dense", finite=True)
    return widen(dense.detach())


@dataclass(frozen=True)
class SignalSparsity:
    """Settings for the two parts, and the conversions between them and a dense tensor.

    Each part takes a count (`element`) or a percentage of each slice along its `dim`, which is None for the
    flattened tensor. With neither, the part is off and is None. Coefficients are ranked by the magnitude
    of their real part, or with `score="magnitude"` by their complex modulus.
    """

    algo: Algo = Algo.FFT
    sst_top_k_dim: int | None = -1
    sst_top_k_element: int | None = None
    sst_top_k_percent: float | None = None
    dst_top_k_dim: int | None = -1
    dst_top_k_element: int | None = None
    dst_top_k_percent: float | None = None
    _: KW_ONLY
    score: Literal["real", "magnitude"] = "real"

    def __post_init__(self) -> None:
        if not isinstance(self.algo, Algo):
            raise ValueError(f"algo must be Algo.FFT or Algo.DCT, got {self.algo!r}")
        if self.score not in ("real", "magnitude"):
            raise ValueError(f"score must be 'real' or 'magnitude', got {self.score!r}")
        self._parts()

    def _parts(self) -> tuple[_TopK, _TopK]:
        return (
            _TopK("sst_top_k_", self.sst_top_k_dim, self.sst_top_k_element, self.sst_top_k_percent),
            _TopK("dst_top_k_", self.dst_top_k_dim, self.dst_top_k_element, self.dst_top_k_percent),
        )

    def dense_to_sst(self, dense: torch.Tensor) -> torch.Tensor | None:
        """The strongest coefficients, with zeros elsewhere, in at least single precision."""
        part, _ = self._parts()
        if part.off:
            return None
        values = _checked(dense)
        count = part.count(dense.shape)
        coefficients = transform(values, self.algo, part.dim)
        score = coefficients.abs() if self.score == "magnitude" else coefficients.real.abs()
        require_values(score, "the transform of dense, which overflowed,", finite=True)
        return coefficients.where(largest(score, count, part.dim), 0)

    def dense_sst_to_dst(self, dense: torch.Tensor, sst: torch.Tensor | None) -> torch.Tensor | None:
        """The largest entries of what the SST misses, with zeros elsewhere, in `dense`'s dtype."""
        _, part = self._parts()
        if part.off:
            return None
        residual = _checked(dense)
        count = part.count(dense.shape)
        if sst is not None:
            residual = residual - self._reconstruct(sst, dense.shape, "dense")
        return residual.where(largest(residual.abs(), count, part.dim), 0).to(dense.dtype)

    def sst_dst_to_dense(self, sst: torch.Tensor | None, dst: torch.Tensor | None = None) -> torch.Tensor:
        """The real part of the SST's inverse transform plus the DST, in the DST's dtype if there is one."""
        if sst is None:
            if dst is None:
                raise ValueError("sst and dst are both None: give at least one part a count or a percentage")
            return dst.clone()
        if dst is None:
            return self._reconstruct(sst, sst.shape, "sst")
        return (self._reconstruct(sst, dst.shape, "dst") + widen(dst)).to(dst.dtype)

    def lossy_compress(
        self, dense: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """`(reconstruction, sst, dst)`, or `(dense, None, dense)` when both parts keep everything."""
        _checked(dense)
        if all(part.keeps_all(dense.shape) for part in self._parts()):
            return dense, None, dense
        sst = self.dense_to_sst(dense)
        dst = self.dense_sst_to_dst(dense, sst)
        return self.sst_dst_to_dense(sst, dst).to(dense.dtype), sst, dst

    def _reconstruct(self, sst: torch.Tensor, shape: torch.Size, other: str) -> torch.Tensor:
        if sst.shape != shape:
            raise ValueError(f"sst has shape {tuple(sst.shape)}, but {other} has shape {tuple(shape)}")
        if self.algo is Algo.DCT and sst.is_complex():
            raise ValueError(f"DCT coefficients are real, but sst is {sst.dtype}: was it made with Algo.FFT?")
        return inverse_transform(sst, self.algo, self.sst_top_k_dim)


def random_sparse_mask(dense: torch.Tensor, percent: float, dim: int | None) -> torch.Tensor:
    """Ones and zeros in `dense`'s dtype, with `percent`% ones at random in every slice along `dim`."""
    part = _TopK("", dim, None, percent)
    if part.off:
        raise ValueError("percent must be in (0, 100], got None")
    count = part.count(dense.shape)
    if dense.is_meta:
        return torch.empty_like(dense)
    score = torch.rand(dense.shape, dtype=torch.float32, device=dense.device)
    return largest(score, count, dim).to(dense.dtype)
