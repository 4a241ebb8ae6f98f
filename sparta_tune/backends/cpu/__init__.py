"""The CPU backend: TVM and LLVM compile a kernel, and it runs on torch's own threads."""

from sparta_tune.backends.cpu.device import Cpu, open_device
from sparta_tune.backends.cpu.fork import release_threads_before_each_fork
from sparta_tune.backends.cpu.isa import InstructionSet
from sparta_tune.backends.cpu.launch import Launch, Scratch, replay
from sparta_tune.backends.cpu.memory import recycling_empty, release_freed_memory, scratch
from sparta_tune.backends.cpu.source import tir_source

__all__ = [
    "Cpu",
    "InstructionSet",
    "Launch",
    "Scratch",
    "open_device",
    "recycling_empty",
    "release_freed_memory",
    "replay",
    "scratch",
    "tir_source",
]

release_threads_before_each_fork()
