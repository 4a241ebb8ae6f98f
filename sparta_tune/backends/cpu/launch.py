"""One call of a kernel, as data."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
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


def replay(run: Callable[..., Any]) -> Callable[[], None]:
    """The launches that `run(launch=...)` makes, without the Python around them, as a plan has them."""
    launches: list[Launch] = []
    run(launch=launches.append)
    size = max(
        (a.size for one in launches for a in one.arguments.values() if isinstance(a, Scratch)), default=0
    )
    own = torch.empty(size, dtype=torch.uint8, device="cpu")
    calls = [
        functools.partial(
            one.kernel,
            *(
                own.data_ptr() + a.offset if isinstance(a, Scratch) else _number(a)
                for a in one.arguments.values()
            ),
        )
        for one in launches
    ]

    def again(held: Any = (launches, own)) -> None:
        for call in calls:
            call()

    return again


def _number(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return read_address(argument)
    if isinstance(argument, Scratch):
        return scratch(argument.size) + argument.offset
    return argument.ctypes.data if isinstance(argument, np.ndarray) else argument
