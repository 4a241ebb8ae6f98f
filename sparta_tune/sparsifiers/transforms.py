"""The transforms behind signal sparsity, as differentiable functions.

A `dim` of None means the flattened tensor, and the result keeps the input's shape. Floats narrower than
float32 are transformed in float32 and returned so, because torch has no general 16-bit FFT.
"""

import enum
import math
from collections.abc import Callable

import torch


class Algo(enum.Enum):
    FFT = "fft"
    """The full, unnormalised discrete Fourier transform, with complex coefficients."""
    DCT = "dct"
    """The orthonormal DCT-II, with real coefficients."""


def widen(x: torch.Tensor) -> torch.Tensor:
    return x if x.dtype in (torch.float32, torch.float64) or x.is_complex() else x.float()


def _along(
    function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, dim: int | None
) -> torch.Tensor:
    x = widen(x)
    if x.numel() == 0:  # The FFT libraries refuse an empty batch.
        return x.new_zeros(x.shape, dtype=function(x.new_zeros(1)).dtype)
    if dim is None or x.ndim == 0:
        return function(x.reshape(-1)).reshape(x.shape)
    return function(x.movedim(dim, -1)).movedim(-1, dim)


def dct_parts(n: int, dtype: torch.dtype, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Makhoul's reduction of the DCT-II to one FFT of the same length: a reordering and a twiddle."""
    index = torch.arange(n, device=device)
    order = torch.cat([index[::2], index[1::2].flip(0)])
    scale = torch.full((n,), math.sqrt(2 / n), dtype=dtype, device=device)
    scale[0] = math.sqrt(1 / n)
    return order, torch.polar(scale, index.to(dtype) * (-math.pi / (2 * n)))


def _dct(x: torch.Tensor) -> torch.Tensor:
    order, twiddle = dct_parts(x.shape[-1], x.dtype, x.device)
    return (torch.fft.fft(x[..., order]) * twiddle).real.contiguous()


def _idct(coefficients: torch.Tensor) -> torch.Tensor:
    # An orthonormal transform's inverse is its transpose: the same steps in reverse.
    order, twiddle = dct_parts(coefficients.shape[-1], coefficients.dtype, coefficients.device)
    return torch.fft.fft(coefficients * twiddle).real[..., order.argsort()]


def dct(x: torch.Tensor, dim: int | None = -1) -> torch.Tensor:
    """The orthonormal DCT-II: `scipy.fft.dct(x, norm="ortho")`."""
    return _along(_dct, x, dim)


def idct(coefficients: torch.Tensor, dim: int | None = -1) -> torch.Tensor:
    """The inverse of `dct`."""
    return _along(_idct, coefficients, dim)


def transform(x: torch.Tensor, algo: Algo, dim: int | None = -1) -> torch.Tensor:
    """The coefficients of `x`, in its shape."""
    return dct(x, dim) if Algo(algo) is Algo.DCT else _along(torch.fft.fft, x, dim)


def inverse_transform(coefficients: torch.Tensor, algo: Algo, dim: int | None = -1) -> torch.Tensor:
    """The real part of the inverse of `transform`."""
    if Algo(algo) is Algo.DCT:
        return idct(coefficients, dim)
    return _along(torch.fft.ifft, coefficients, dim).real.contiguous()
