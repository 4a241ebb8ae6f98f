"""A name for a CPU kernel's source that takes no TVM to work out."""

import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Iterable
from importlib import resources
from pathlib import Path
from typing import Any

from sparta_tune.backends.base import Source
from sparta_tune.backends.cpu.isa import InstructionSet


def tir_source(
    build: Callable[..., Any],
    *features: Iterable[str],
    isa: InstructionSet | None = None,
    **constants: int | bool | str,
) -> Source:
    """The source of the kernel that `build(**constants)` returns as a TVM schedule.

    `build` is a module-level function. Rendering its TensorIR would need
    TVM, so the text is a recipe: the call, and a digest of all the code that takes part in it.
    `features` are those of the device's that the kernel uses: LLVM is told of no others. With `isa`, `build`
    gets that too, and its features count.
    """
    recipe: dict[str, Any] = {
        "module": build.__module__,
        "function": build.__name__,
        "constants": constants,
        "code": _code_digest(inspect.getfile(build)),
    }
    if isa:
        recipe["isa"], features = str(isa), (*features, isa.features)
    return Source(json.dumps(recipe, sort_keys=True), features=frozenset().union(*features))


@functools.cache
def _code_digest(family_file: str) -> str:
    shared = Path(str(resources.files("sparta_tune.kernels.cpu")))
    here = Path(__file__).parent
    files = [
        Path(family_file),
        *sorted(shared.rglob("*.py")),
        here / "compiler.py",
        *sorted(here.glob("*.ll")),
        *sorted(here.glob("isa/*.py")),
    ]
    return hashlib.sha256("".join(file.read_text("utf-8") for file in files).encode()).hexdigest()
