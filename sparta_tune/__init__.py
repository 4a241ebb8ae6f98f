"""An autotuning sparse operator compiler for PyTorch."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparta_tune import released_paths as released_paths

__version__ = "0.3.0"

# A wheel holds kernels/, templates/ and tuning_logs/ inside this package; a checkout holds them beside it.
if not (Path(__file__).parent / "kernels").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

if TYPE_CHECKING:
    from sparta_tune import nn, sparsify
    from sparta_tune.exporting import export
    from sparta_tune.jobs.sweep import sweep
    from sparta_tune.masks import Mask
    from sparta_tune.model import (
        Report,
        compress,
        from_pretrained,
        last_call,
        load,
        refresh,
        restore,
        save,
        tune,
        use_sparse_attention,
    )
    from sparta_tune.optimizing import optimize
    from sparta_tune.runtime.plan import FusedPlan

__all__ = [
    "FusedPlan",
    "Mask",
    "Report",
    "compress",
    "export",
    "from_pretrained",
    "last_call",
    "load",
    "nn",
    "optimize",
    "refresh",
    "restore",
    "save",
    "sparsify",
    "sweep",
    "tune",
    "use_sparse_attention",
]


def __getattr__(name: str) -> Any:
    """Import torch on first use, so that the command starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'sparta_tune' has no attribute {name!r}")
    if name in ("nn", "sparsify"):
        return importlib.import_module(f"sparta_tune.{name}")
    homes = {"FusedPlan": "runtime.plan", "Mask": "masks", "optimize": "optimizing", "sweep": "jobs.sweep"}
    home = (homes | {"export": "exporting"}).get(name, "model")
    return getattr(importlib.import_module(f"sparta_tune.{home}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
