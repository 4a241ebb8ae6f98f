"""Pieces of TensorIR that the CPU families share.

A family's `build` function emits its kernel inside `with function() as f`, names the blocks that it wants
to schedule, and returns `f.schedule()` after scheduling them. Integers are int64, and values are float32
whatever the dtype in memory.
"""

from .builder import (
    Arguments,
    Array,
    Expr,
    T,
    block,
    broadcast,
    ceildiv,
    function,
    integer,
    let,
    loop,
    otherwise,
    registers,
    sweep,
    vectorize,
    when,
    workers,
)
from .vectors import transpose

__all__ = [
    "Arguments",
    "Array",
    "Expr",
    "T",
    "block",
    "broadcast",
    "ceildiv",
    "function",
    "integer",
    "let",
    "loop",
    "otherwise",
    "registers",
    "sweep",
    "transpose",
    "vectorize",
    "when",
    "workers",
]
