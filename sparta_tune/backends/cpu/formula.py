"""Sizes that are known only when an exported library runs.

A plan's `run` does the same arithmetic on them as on integers, and so writes its own launches in C. It may
not branch on one: `choose`, `least` and `turns` take either kind.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

Size = Any
"""An integer or a `Formula`."""


def _operator(text: str) -> Callable[..., "Formula"]:
    return lambda *operands: Formula(text, operands)


@dataclass(frozen=True, eq=False)
class Formula:
    text: str
    """An int64 in C, with `{0}` and so on for the operands, which are any arguments of a launch."""
    operands: tuple[Any, ...] = ()

    __add__ = __radd__ = _operator("({0} + {1})")
    __mul__ = __rmul__ = _operator("({0} * {1})")
    __sub__, __rsub__, __neg__ = _operator("({0} - {1})"), _operator("({1} - {0})"), _operator("(-{0})")
    __floordiv__, __rfloordiv__ = _operator("quotient({0}, {1})"), _operator("quotient({1}, {0})")
    __lt__, __le__ = _operator("({0} < {1})"), _operator("({0} <= {1})")
    __gt__, __ge__ = _operator("({0} > {1})"), _operator("({0} >= {1})")
    __and__ = __rand__ = _operator("({0} && {1})")
    __or__ = __ror__ = _operator("({0} || {1})")

    def __bool__(self) -> bool:
        raise TypeError("a formula has no value yet: use `choose`")


class Turn(Formula):
    """The counter of a loop around a run's launches. Its operands are the stop and the step."""


@dataclass(frozen=True, eq=False)
class Operand:
    """Stands for a tensor at `address`."""

    address: Formula
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    device = torch.device("cpu")

    @classmethod
    def contiguous(cls, address: Formula, dtype: torch.dtype, shape: Iterable[Size]) -> Self:
        sizes = tuple(shape)
        return cls(address, dtype, sizes, tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))))

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def expand(self, *shape: Size) -> Self:
        strides = (choose(own > 1, stride, 0) for own, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=tuple(strides))

    def __getitem__(self, index: Size) -> Self:
        address = self.address + index * self.strides[0] * self.dtype.itemsize
        return replace(self, address=address, shape=self.shape[1:], strides=self.strides[1:])


def choose(condition: Any, one: Any, other: Any) -> Any:
    if isinstance(condition, Formula):
        return one if one is other else Formula("({0} ? {1} : {2})", (condition, one, other))
    return one if condition else other


def least(one: Size, other: Size) -> Size:
    return choose(one < other, one, other)


def turns(stop: Size, step: Size) -> Iterable[Size]:
    return [Turn("turn", (stop, step))] if isinstance(stop, Formula) else range(0, stop, step)


def threads_for(x: Any) -> Size:
    """Those that a launch on this tensor may use."""
    return Formula("threads") if isinstance(x, Operand) else torch.get_num_threads()
