"""One call of a kernel, as data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sparta_tune.backends.cpu.memory import scratch
from sparta_tune.torch_internals import read_address


class Scratch(NamedTuple):
    """A place among `size` bytes of the thread's, which keep their values from one launch to the next."""

    size: int
    offset: int = 0


class Launch(NamedTuple):
    kernel: Callable[..., None]
    arguments: dict[str, Any]
    """In order: numbers, and for addresses a tensor, an array or a `Scratch`."""

    def run(self) -> None:
        self.kernel(*[one if type(one) is int else _number(one) for one in self.arguments.values()])


def _number(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return read_address(argument)
    if isinstance(argument, Scratch):
        return scratch(argument.size) + argument.offset
    return argument.ctypes.data if isinstance(argument, np.ndarray) else argument
