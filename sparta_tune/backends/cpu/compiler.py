"""From a family's schedule to an object file, with TVM's own LLVM and no C compiler."""

import importlib
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm.s_tir import pipeline

from sparta_tune.backends.base import Source
from sparta_tune.backends.cpu.isa import InstructionSet, parse

_LAUNCH_POINTER = re.compile(r"^@__TVMBackendParallelLaunch = .*$", re.MULTILINE)
# The schedule has vectorised and unrolled what matters. LLVM would spend seconds on the edge loops.
_LLVM_OPTIONS = [
    "-unroll-runtime:bool=false",
    "-force-vector-width:uint=1",
    "-force-vector-interleave:uint=1",
]


def _pipeline() -> tuple[Any, Any, Any]:
    """Only the passes that lower a schedule. LLVM simplifies the indices.

    TVM's default pipeline does so too, which takes it a minute on loops whose bounds are read from memory.
    Buffers are flat already, and FlattenBuffer would turn each vector at a constant index into scalars.
    """
    blocks, loops = tvm.s_tir.transform, tvm.tirx.transform
    passes = [
        blocks.CanonicalizeLoop(),
        blocks.LowerInitBlock(),
        blocks.ConvertBlocksToOpaque(),
        blocks.LowerOpaqueBlock(),
        loops.VectorizeLoop(True),
        loops.UnrollLoop(),
        loops.AnnotateEntryFunc(),
        loops.MakePackedAPI(),
    ]
    return tvm.transform.Sequential(passes), pipeline.finalize_host_passes, pipeline.finalize_device_passes


tvm.tirx.compilation_pipeline.register_tir_pipeline("sparta_tune", _pipeline)


def schedule(source: Source) -> Any:
    recipe = json.loads(source.text)
    constants = recipe["constants"] | ({"isa": parse(recipe["isa"])} if "isa" in recipe else {})
    return getattr(importlib.import_module(recipe["module"]), recipe["function"])(**constants)


def build(source: Source, isa: InstructionSet) -> Any:
    """The kernel as TVM's LLVM module, whose `inspect_source("asm")` is the assembly."""
    target = tvm.target.Target({"kind": "llvm", "cl-opt": _LLVM_OPTIONS, **isa.llvm(source.features)})
    return tvm.tirx.build(schedule(source).mod, target=target, pipeline="sparta_tune")


def compile_object(source: Source, isa: InstructionSet, openmp: bool) -> bytes:
    # The launcher goes into the kernel's own module, so that other users of TVM keep TVM's pool.
    names = "launcher.ll" if openmp else "serial_launcher.ll", "runner.ll"
    launcher = "".join(Path(__file__).with_name(name).read_text("utf-8") for name in names)
    code = build(source, isa).inspect_source("ll")
    code = _LAUNCH_POINTER.sub("@sparta_launch_pointer = internal constant ptr @sparta_launch", code)
    code = code.replace("@__TVMBackendParallelLaunch", "@sparta_launch_pointer")
    if "@__TVMBackendAllocWorkspace" in code:
        raise ValueError("the kernel allocates through TVM's runtime, which a serving process does not load")
    with tempfile.TemporaryDirectory() as folder:
        text, binary = Path(folder, "kernel.ll"), Path(folder, "kernel.o")
        text.write_text(code + launcher, "utf-8")
        tvm.runtime.load_module(str(text)).write_to_file(str(binary))
        return binary.read_bytes()
