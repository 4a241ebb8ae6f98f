"""A kernel's arguments, declared once for its TensorIR and for the call. Both refer to them by name."""

from collections.abc import Callable
from typing import Any

import numpy as np

REAL = "real"


class Signature:
    """Arguments in order, as words: `name` is an integer or an address, and `name:real` a float32.

    `name:int32`, or any other dtype, is the address of an array that the plan makes.
    """

    def __init__(self, *declarations: str) -> None:
        words = (word.partition(":") for line in declarations for word in line.split())
        self.kinds = {name: kind for name, _, kind in words}

    def bind(self, kernel: Callable[..., None], **fixed: np.ndarray | int) -> Callable[..., None]:
        """`kernel` as a function of the arguments that are not `fixed`. It keeps the arrays alive.

        Arrays take their declared dtypes. As in `dataclasses`, the function is made from text, which makes it
        as quick as one written by hand.
        """
        if unknown := fixed.keys() - self.kinds.keys():
            raise TypeError(f"the kernel has no argument named {', '.join(sorted(unknown))}")
        arrays = {
            name: np.ascontiguousarray(value, dtype=self.kinds[name])
            for name, value in fixed.items()
            if isinstance(value, np.ndarray)
        }
        numbers = {name: arrays[name].ctypes.data if name in arrays else int(fixed[name]) for name in fixed}
        keywords = ", ".join(name for name in self.kinds if name not in fixed)
        passed = ", ".join(str(numbers.get(name, name)) for name in self.kinds)
        scope: dict[str, Any] = {"_kernel": kernel, "_arrays": arrays}
        call: Callable[..., None] = eval(f"lambda {keywords}: _kernel({passed})", scope)
        return call
