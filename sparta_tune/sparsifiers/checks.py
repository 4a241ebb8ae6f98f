"""Checks on settings and weights that the three families share."""

import numbers
from fractions import Fraction
from typing import Any

import numpy as np
import torch


def proportion(value: Any, name: str) -> Fraction:
    """A number in [0, 1] as the decimal that was typed: the shortest that rounds to it in its own dtype.

    In binary, 1 - 0.8 is just under 0.2, which would keep 19 of 100.
    """
    if isinstance(value, np.ndarray | np.floating):
        value = torch.tensor(value)
    is_tensor = isinstance(value, torch.Tensor)
    if not (value.ndim == 0 if is_tensor else isinstance(value, numbers.Real)):
        found = f"a tensor of shape {tuple(value.shape)}" if is_tensor else repr(value)
        raise ValueError(f"{name} must be a number or a 0-d tensor in [0, 1], got {found}")
    number = float(value.detach() if is_tensor else value)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must be in [0, 1], got {number:.10g}")
    if isinstance(value, Fraction):
        return value
    if is_tensor:
        for digits in range(1, 17):
            decimal = f"{number:.{digits}g}"
            if torch.tensor(float(decimal), dtype=value.dtype, device="cpu").item() == number:
                return Fraction(decimal)
    return Fraction(repr(number))


def require_count(value: Any, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")


def require_values(tensor: torch.Tensor, name: str, *, finite: bool = False) -> None:
    """Refuse NaN, which has no rank, and with `finite` also infinity, which would spread through sums."""
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values to read")
    if tensor.numel() == 0 or not tensor.is_floating_point():
        return
    # One pass, and no temporary of the tensor's size.
    bounds = torch.stack(computable(tensor.detach()).aminmax())
    if bounds.isnan().any():
        raise ValueError(f"{name} holds NaN in {int(tensor.isnan().sum())} of {tensor.numel()} entries")
    if finite and bounds.isinf().any():
        raise ValueError(f"{name} holds infinity in {int(tensor.isinf().sum())} of {tensor.numel()} entries")


def computable(tensor: torch.Tensor) -> torch.Tensor:
    """Torch stores 8-bit floats but has almost no operators for them. bfloat16 holds them exactly."""
    return tensor.bfloat16() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
