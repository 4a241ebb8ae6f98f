"""A kernel's arguments, declared once for its TensorIR and for the call. Both refer to them by name."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparta_tune.backends.cpu import Launch
from sparta_tune.backends.cpu.formula import Formula, choose

REAL = "real"


class Signature:
    """Arguments in order, as words: `name` is an integer or an address, and `name:real` a float32.

    `name:int32`, or any other dtype, is the address of an array that the plan makes.
    """

    def __init__(self, *declarations: str) -> None:
        words = (word.partition(":") for line in declarations for word in line.split())
        self.kinds = {name: kind for name, _, kind in words}

    def bind(self, kernel: Callable[..., None], **fixed: np.ndarray | int) -> "Call":
        """`kernel` as a function of the arguments that are not `fixed`. Arrays take their declared dtypes."""
        if unknown := fixed.keys() - self.kinds.keys():
            raise TypeError(f"the kernel has no argument named {', '.join(sorted(unknown))}")
        given = {
            name: np.ascontiguousarray(value, self.kinds[name])
            if isinstance(value, np.ndarray)
            else int(value)
            for name, value in fixed.items()
        }
        return Call(kernel, dict.fromkeys(self.kinds) | given)


class Call:
    """It keeps its arrays alive. An argument that is left out is refused by the kernel, as None."""

    def __init__(self, kernel: Callable[..., None], fixed: dict[str, Any]) -> None:
        self._kernel, self._fixed = kernel, fixed
        self._numbers = {n: v.ctypes.data if isinstance(v, np.ndarray) else v for n, v in fixed.items()}

    def __call__(self, **numbers: float) -> None:
        self._kernel(*(self._numbers | numbers).values())

    def leading(self, *names: str, **numbers: float) -> Callable[..., None]:
        """The same call with these first arguments by position, which is two microseconds quicker."""
        found = self._numbers | numbers
        if tuple(found)[: len(names)] != names:
            raise TypeError(f"the kernel's first arguments are not {', '.join(names)}")
        others = tuple(found.values())[len(names) :]
        return lambda *first: self._kernel(*first, *others)

    def unless(self, condition: Any, other: "Call") -> "Call":
        """Or where `condition` holds, `other`, which is of the same kernel."""
        if not isinstance(condition, Formula):
            return other if condition else self
        return Call(self._kernel, {n: choose(condition, other._fixed[n], v) for n, v in self._fixed.items()})

    def launch(self, **arguments: Any) -> Launch:
        """The same call as data, which takes tensors in place of their addresses."""
        return Launch(self._kernel, self._fixed | arguments)
