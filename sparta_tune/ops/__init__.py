"""Each primitive's meaning: its operands, its float64 reference and its tolerance."""

import functools
import importlib
import pkgutil

from sparta_tune.ops.base import (
    PRECISIONS,
    STRIP_ELEMENTS,
    Operands,
    Params,
    Primitive,
    Problem,
    mismatch,
    randn,
    strips,
)

__all__ = [
    "PRECISIONS",
    "STRIP_ELEMENTS",
    "Operands",
    "Params",
    "Primitive",
    "Problem",
    "all_ops",
    "mismatch",
    "randn",
    "strips",
]


@functools.cache
def all_ops() -> dict[str, Primitive]:
    """The primitives by name: the `OPS` of every module in this package."""
    modules = [
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    ]
    return {op.name: op for module in modules for op in getattr(module, "OPS", ())}
