"""What the tuner needs from a kind of hardware."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch


class Unavailable(RuntimeError):
    """Sparse kernels cannot run, or cannot be compiled, here. The message says what is missing."""


@dataclass(frozen=True)
class Source:
    """Everything that decides a kernel's binary, apart from the target and the compiler."""

    text: str
    options: tuple[str, ...] = ()
    features: frozenset[str] = frozenset()
    """Those of `Device.features` that it is compiled for, and cannot run without."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.text, self.options, *sorted(self.features))).encode()).hexdigest()


@dataclass(frozen=True)
class Work:
    """One call's work, in the same terms for every family."""

    flops: float
    """Arithmetic done, padding included."""
    bytes: float
    """Traffic to memory beyond the core's own caches."""
    fill: float = 1.0
    """The share of `flops` spent on kept entries."""
    imbalance: float = 1.0
    """The busiest thread's or multiprocessor's work over the mean."""
    efficiency: float = 1.0
    """The share of the device's peak arithmetic rate that the inner loops can reach."""


class Device(ABC):
    """One CPU or GPU. Only `compile` may import a compiler."""

    torch_device: torch.device
    features: frozenset[str] = frozenset()
    """The instructions that it has beyond those of its `target`."""

    @property
    @abstractmethod
    def signature(self) -> dict[str, str | int]:
        """What a timing depends on, as part of a winner's key. `"device"` holds the model's name."""

    @property
    @abstractmethod
    def target(self) -> str:
        """What a binary depends on: devices with one target and its source's features run it."""

    @property
    def targets(self) -> list[str]:
        """All whose binaries it runs, the best first."""
        return [self.target]

    @property
    def instructions(self) -> str:
        """The instruction set and the features that its kernels are for, where there is a choice."""
        return ""

    def with_instructions(self, instructions: str, features: Iterable[str] = ()) -> Self:
        """The same device, to build kernels for other `instructions`, which it need not be able to run.

        It also has those of `features` that go with them.
        """
        return self

    def runs(self, other: "Device") -> bool:
        return other.target in self.targets and other.features <= self.features

    def environment(self) -> dict[str, str]:
        """The variables that narrow another process's torch to its `instructions`."""
        return {}

    @abstractmethod
    def compiler(self) -> str:
        """The compiler's name and version. Raises `Unavailable` if it is not installed."""

    @abstractmethod
    def compile(self, source: Source) -> bytes: ...

    @abstractmethod
    def load(self, binary: bytes) -> Any:
        """The kernel, as this backend's families launch it. Raises `Unavailable` if it cannot run here."""

    @abstractmethod
    def show(self, source: Source) -> str:
        """The kernel as people would read it."""

    @abstractmethod
    def time(self, call: Callable[[], object], repeats: int) -> list[float]:
        """Milliseconds for each of `repeats` whole calls. The caller has already run `call` once."""

    def lap(self, call: Callable[[], object]) -> float:
        return self.time(call, 1)[0]

    @abstractmethod
    def estimate(self, work: Work, dtype: torch.dtype) -> float:
        """Milliseconds for `work`, from peak rates. It orders trials, and is never reported."""

    def healthy(self) -> bool:
        """Whether this process can still use the device after a candidate failed."""
        return True
