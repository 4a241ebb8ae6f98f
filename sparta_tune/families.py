"""What a kernel family provides, and how families are found."""

import functools
import importlib
import os
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Generic, TypeVar

from torch import Tensor

from sparta_tune.backends import Device, Source, Work
from sparta_tune.ops import Operands, Problem, all_ops

Config = dict[str, Any]
"""Knob names and their values: integers, booleans or strings."""
Empty = Callable[..., Tensor]
"""`torch.empty`, or a stand-in that recycles memory or fills the tensor with NaN."""
DeviceT = TypeVar("DeviceT", bound=Device)

DENSE = "dense"
"""Every primitive has a family of this name: plain torch, with the one config `{}`. It runs for any
dtype, size and device, is planned with `device=None`, and is what an untuned module runs."""


@dataclass(frozen=True)
class Plan:
    """A kernel made ready for one mask.

    `run(empty, *operands)` returns the output, or a tuple of them, allocated with
    `empty(shape, dtype=..., device=...)`. It takes the number of rows from its operands, leaves them
    unchanged, and may be called from several threads at once. Operands are contiguous and of the
    problem's dtype and sizes, but aligned only to their element.

    Where the op `packs_first`, `run` receives `pack(values)` as its first operand. Arrays that only
    `pack` refers to are freed once the weights are packed.
    """

    run: Callable[..., Any]
    pack: Callable[..., Any] = lambda values: values
    any_rank: bool = False
    """For `spmm`: `run` also takes `x (..., in)` and gives `(..., out)`, which saves a layer two views."""
    any_strides: bool = False
    """For `attention`: `q`, `k` and `v` may have any strides, and hold anything at padded keys."""
    smooths: bool = False
    """Whether `pack` also takes a factor for each input channel, by which it is rounded more finely."""
    records: bool = False
    """Whether `run` also takes `launch`, and hands that each `Launch` in place of running it. Its operands
    may then be meta tensors, as for a fused model's plan, or an export's `formula.Operand`s."""


class Family(ABC, Generic[DeviceT]):
    """One way to compute a primitive, with knobs. Only `Device.compile` imports a compiler."""

    name: str
    op: str
    precision: str | None = None
    """Which of `PRECISIONS` the family rounds its operands to, if any. Callers ask `precision_for`."""
    layout_version: int | None = None
    """Saved binaries run for as long as this stays the same. Raise it when they no longer may: the kernel's
    arguments or what `plan` passes in them have changed, or it gave wrong results. With None, a binary is
    dropped on any change to its source."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.layout_version = vars(cls).get("layout_version")  # a subclass's kernel is not its parent's

    @abstractmethod
    def configs(self, problem: Problem, device: DeviceT) -> Iterable[Config]:
        """The legal configs: none if the family does not serve this problem."""

    @abstractmethod
    def work(self, problem: Problem, config: Config, device: DeviceT) -> Work:
        """Called for every config, so what it reads off the mask should be cached."""

    def source(self, problem: Problem, config: Config, device: DeviceT) -> Source | None:
        """What to compile, or None for plain torch. The mask is run-time data, and never part of it."""
        return None

    @abstractmethod
    def plan(self, problem: Problem, config: Config, device: DeviceT, kernel: Any) -> Plan:
        """Lay out the mask for `kernel`, which is `device.load` of the compiled source."""

    def plan_key(self, problem: Problem, config: Config, device: DeviceT) -> Hashable:
        """What the plan takes from `problem.rows`. Buckets with one config and key share the plan."""
        return problem.rows

    def precision_for(self, problem: Problem) -> str | None:
        """What the family computes this problem in, or None where its operands lose nothing."""
        return None if self.precision == str(problem.dtype).removeprefix("torch.") else self.precision

    def reference(self, problem: Problem, config: Config, operands: Operands) -> tuple[Tensor, ...]:
        """The outputs in float64. A family of lower precision rounds the operands as its kernel does."""
        return all_ops()[problem.op].reference(problem, operands)

    def rounding(self, problem: Problem, config: Config) -> Hashable:
        """A key that candidates share only if their `reference` is the same, so that it is computed once.

        A family whose knobs change how it rounds adds those knobs.
        """
        return type(self).reference, self.precision_for(problem)

    def tolerance(self, problem: Problem) -> float:
        """The largest error against `reference`. It is wider only where a kernel rounds its own results."""
        return problem.tolerance

    def row_tolerance(self, problem: Problem) -> float | None:
        """Where `tolerance` is wide for the sake of a few rows: the error that the best must be within."""
        return None


def families(op: str, kind: str) -> dict[str, Family]:
    """The families for a primitive on `kind` ("cpu" or "cuda") devices, by name.

    They are the `FAMILIES` of the modules under `kernels/aten` and `kernels/<kind>`, and of the modules
    that `$SPARTA_TUNE_FAMILIES` names, separated by commas.
    """
    plugins = [name for name in os.environ.get("SPARTA_TUNE_FAMILIES", "").split(",") if name]
    found = [*_package_families("aten"), *_package_families(kind)]
    found += [family for name in plugins for family in importlib.import_module(name).FAMILIES]
    return {family.name: family for family in found if family.op == op}


@functools.cache
def dense_family(op: str) -> Family:
    return next(f for f in _package_families("aten") if (f.op, f.name) == (op, DENSE))


@functools.cache
def _package_families(folder: str) -> list[Family]:
    modules = _modules(f"sparta_tune.kernels.{folder}")
    return [family for module in modules for family in getattr(module, "FAMILIES", ())]


def _modules(name: str) -> Iterator[ModuleType]:
    """A package and all that it holds."""
    module = importlib.import_module(name)
    yield module
    for found in pkgutil.iter_modules(getattr(module, "__path__", [])):
        yield from _modules(f"{name}.{found.name}")
