"""A linear layer that runs on its weight's strongest frequencies, without rebuilding the weight."""

import functools
import math

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sparta_tune.nn.foreign import is_conv1d
from sparta_tune.nn.linear import SparseLinear, require_linear
from sparta_tune.sparsifiers.signals import SignalSparsity
from sparta_tune.sparsifiers.transforms import Algo, dct_parts, widen
from sparta_tune.torch_internals import is_transformed


class SignalLinear(nn.Module):
    """`linear` with its `(out, in)` weight compressed by `sparsifier`, as a layer with its own parameters.

    Both transforms keep inner products, so the SST multiplies the input's spectrum and the DST the input.
    `product` is one sparse layer over the two side by side, which writes the output only once.
    """

    def __init__(self, linear: nn.Module, sparsifier: SignalSparsity) -> None:
        super().__init__()
        require_linear(linear, "SignalLinear")
        if not isinstance(sparsifier, SignalSparsity):
            raise TypeError(f"sparsifier must be a SignalSparsity, not {type(sparsifier).__name__}")
        has_sst = (sparsifier.sst_top_k_element, sparsifier.sst_top_k_percent) != (None, None)
        if has_sst and sparsifier.sst_top_k_dim not in (-1, 1):
            raise ValueError(
                f"sst_top_k_dim is {sparsifier.sst_top_k_dim}, but SignalLinear needs the SST along the "
                "input dimension, -1 or 1"
            )
        stored, bias = _current(linear, "weight"), _current(linear, "bias")
        assert stored is not None
        weight = stored.detach().T if is_conv1d(linear) else stored.detach()
        self.out_features, self.in_features = weight.shape
        _, sst, dst = sparsifier.lossy_compress(weight)
        self.algo, self.has_sst, self.has_dst = sparsifier.algo, sst is not None, dst is not None

        parts = [] if sst is None else [_spectral_weight(sst, self.algo).to(weight.dtype)]
        joined = torch.cat(parts if dst is None else [*parts, dst], dim=1)
        layer = nn.Linear(joined.shape[1], self.out_features, bias=False, device="meta")
        layer.weight = nn.Parameter(joined.contiguous(), stored.requires_grad)
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        self.product = SparseLinear(layer)
        self.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"an input of shape {tuple(input.shape)} does not fit a layer with {self.in_features} inputs"
            )
        features = input
        if self.has_sst:
            features = _spectrum(input, self.algo)
            if self.has_dst:
                features = torch.cat([features, input], dim=-1)
        output: Tensor = self.product(features)
        return output

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, algo={self.algo.name}"


@torch.enable_grad()
def _current(linear: nn.Module, name: str) -> Tensor | None:
    """The tensor that the layer's next call will use. One that a hook computes is stale until that call."""
    tensor: Tensor | None = getattr(linear, name)
    if tensor is None or isinstance(tensor, nn.Parameter) or parametrize.is_parametrized(linear, name):
        return tensor
    if hasattr(linear, f"{name}_orig") and hasattr(linear, f"{name}_mask"):  # torch.nn.utils.prune
        tensor = getattr(linear, f"{name}_orig") * getattr(linear, f"{name}_mask")
    elif linear._forward_pre_hooks:
        raise ValueError(
            f"SignalLinear reads its layer's {name} once, but a hook computes this one on each call; "
            "remove the hook first, as torch.nn.utils.remove_weight_norm and remove_spectral_norm do"
        )
    return tensor


def _spectrum(x: Tensor, algo: Algo) -> Tensor:
    """The `n // 2 + 1` complex values that determine the transform of a real row, as pairs of reals.

    For the DCT, pair `k` holds coefficient `k` and minus coefficient `n - k`.
    """
    if not x.is_floating_point():
        raise TypeError(f"SignalLinear takes a floating input, not {x.dtype}")
    n, wide = x.shape[-1], widen(x)
    if not x.numel():  # The FFT libraries refuse an empty batch.
        return x[..., :1].expand(*x.shape[:-1], n // 2 * 2 + 2)
    if algo is Algo.FFT:
        half = torch.fft.rfft(wide, norm="ortho")
    else:
        traced = torch.compiler.is_compiling() or is_transformed()
        order, twiddle = (dct_parts if traced else _kept_dct_parts)(n, wide.dtype, x.device)
        half = torch.fft.rfft(wide.gather(-1, order.expand(x.shape))).mul_(twiddle[: n // 2 + 1])
    return torch.view_as_real(half).flatten(-2).to(x.dtype)


_kept_dct_parts = functools.lru_cache(64)(torch.inference_mode(False)(dct_parts))


def _spectral_weight(sst: Tensor, algo: Algo) -> Tensor:
    """The SST with its columns arranged to multiply `_spectrum`."""
    n = sst.shape[1]
    paired = torch.arange(1, (n + 1) // 2, device=sst.device)
    if algo is Algo.FFT:
        # A real input's coefficient n - k is the conjugate of its k, so one weight serves for both.
        half = sst[:, : n // 2 + 1].clone()
        half[:, paired] += sst[:, n - paired].conj()
        return torch.view_as_real(half / math.sqrt(n)).flatten(1)
    pairs = sst.new_zeros(len(sst), n // 2 + 1, 2)
    pairs[:, :, 0] = sst[:, : n // 2 + 1]
    pairs[:, paired, 1] = -sst[:, n - paired]
    return pairs.flatten(1)
