"""`kernels.so`: the kernels' object files, linked with the glue that ONNX Runtime calls."""

import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import torch

from sparta_tune.backends.cpu.features import unmarked
from sparta_tune.backends.cpu.isa import instruction_sets, named
from sparta_tune.exporting.custom import Operator

_TYPES = {torch.float32: 1, torch.uint8: 2, torch.int64: 7, torch.bool: 9}
"""ONNX's numbers."""


def render(name: str, **values: Any) -> str:
    source = resources.files("sparta_tune.templates").joinpath(name).read_text("utf-8")
    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    return jinja2.Template(source, undefined=jinja2.StrictUndefined, **options).render(**values)


class Library:
    """It has no name of the user's. The tools are looked for as it is made."""

    def __init__(self) -> None:
        self._compiler = _tool("CC", "cc", "a C compiler, such as gcc or clang")
        self._objcopy = _tool("OBJCOPY", "objcopy", "objcopy, from binutils")
        self._operators: dict[str, Operator] = {}

    def add(self, operator: Operator) -> str:
        """Gives its type, which stands for its code and its weights."""
        digest = hashlib.sha256(repr([operator.inputs, operator.outputs, operator.sets]).encode())
        digest.update(operator.constants)
        self._operators[kind := f"{operator.kind}_{digest.hexdigest()[:16]}"] = operator
        return kind

    @property
    def domain(self) -> str:
        """ONNX Runtime names it where a file's operators are missing, so it is also the message for that."""
        digest = hashlib.sha256(" ".join(sorted(self._operators)).encode()).hexdigest()[:16]
        return f"sparta_tune.needs_the_kernels_library_of_the_same_export.{digest}"

    @property
    def targets(self) -> list[str]:
        """The least that a processor must have, for each choice that an operator makes."""
        return sorted(
            {target for one in self._operators.values() for needs, _ in one.sets for target in needs}
        )

    def build(self, path: Path) -> None:
        kernels = {key: binary for one in self._operators.values() for key, binary in one.kernels.items()}
        sets = {target: named(target) for target in self.targets}
        wider = {
            target: [one.name for one in instruction_sets().values() if isa.name in (one.name, *one.narrower)]
            for target, isa in sets.items()
        }
        known: dict[str, Any] = {
            "operators": self._operators,
            "kernels": kernels,
            "sets": sets,
            "wider": wider,
        }
        known |= {"types": _TYPES, "float": _TYPES[torch.float32], "bytes": _TYPES[torch.uint8]}
        with tempfile.TemporaryDirectory() as folder:
            run = functools.partial(_run, folder)
            Path(folder, "glue.c").write_text(render("library.c.j2", domain=self.domain, **known))
            for key, binary in kernels.items():  # They all have the same symbols.
                Path(folder, f"{key}.o").write_bytes(unmarked(binary)[0])
                renaming = (
                    f"--redefine-sym=__tvm_ffi_kernel=kernel_{key}",
                    f"--keep-global-symbol=kernel_{key}",
                )
                run(*self._objcopy, *renaming, f"{key}.o")
            Path(folder, "symbols").write_text("{ global: RegisterCustomOps; local: *; };")
            options = "-std=gnu11 -O1 -fPIC -shared -s -Wl,--version-script=symbols,-z,defs,-z,noexecstack"
            run(
                *self._compiler,
                *options.split(),
                "glue.c",
                *(f"{key}.o" for key in kernels),
                "-lm",
                "-o",
                "out",
            )
            shutil.move(Path(folder, "out"), path)


def _tool(variable: str, usual: str, what: str) -> list[str]:
    command = shlex.split(os.environ.get(variable, "")) or [usual]
    if not (found := shutil.which(command[0])):
        raise FileNotFoundError(
            f"export needs {what}, and {command[0]!r} is not found: install it, or set ${variable}"
        )
    return [os.path.abspath(found), *command[1:]]


def _run(folder: str, *command: str) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(f"{Path(command[0]).name} could not build the library: {done.stderr.strip()[:2000]}")
