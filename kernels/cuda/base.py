"""What the CUDA families share: rendering, estimates of work, and operands that suit vector loads."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cuda import CudaDevice, render
from sparta_tune.backends.cuda.gpu import MOST_REGISTERS, REGISTER_FILE
from sparta_tune.families import Config, Family
from sparta_tune.ops import Problem
from sparta_tune.torch_internals import read_address

CHUNK_BYTES = 16
"""The widest access, and the alignment that it needs."""
HALVES = (torch.float16, torch.bfloat16)
MMA_SHARE = 0.6
"""About the share of the tensor cores' peak that `mma.sync` reaches on Hopper."""
SHARED_BYTES_PER_CLOCK = 128
_MOST_RESIDENT_BLOCKS = 16


@dataclass(frozen=True)
class Block:
    """What one thread block needs."""

    threads: int
    shared_bytes: int = 0
    registers: int = 40
    """For each thread, roughly. The compiler has the last word: one that spills much is refused."""
    min_blocks: int = 1
    """How many the compiler is told to leave registers for on one multiprocessor."""


def budgeted(threads: int, shared_bytes: int, registers: int, lean: bool) -> Block:
    """A block that needs `registers`. Left alone the compiler takes more; `lean` trades those for blocks."""
    if lean:
        return Block(threads, shared_bytes, registers, max(1, REGISTER_FILE // (threads * registers)))
    return Block(threads, shared_bytes, max(registers, min(MOST_REGISTERS, registers + 32)))


class CudaFamily(Family[CudaDevice]):
    template: str

    @abstractmethod
    def space(self, problem: Problem) -> Iterable[Config]:
        """The configs that suit the problem, whatever the GPU."""

    @abstractmethod
    def block(self, problem: Problem, config: Config) -> Block: ...

    def constants(self, problem: Problem, config: Config) -> dict[str, Any]:
        """What the template is rendered with."""
        return config

    def configs(self, problem: Problem, device: CudaDevice) -> Iterable[Config]:
        if problem.dtype not in (torch.float32, *HALVES) or not all(problem.mask.shape):
            return []
        return [config for config in self.space(problem) if self._suits(problem, config, device)]

    def _suits(self, problem: Problem, config: Config, device: CudaDevice) -> bool:
        gpu, block = device.gpu, self.block(problem, config)
        if not gpu.fits(block.threads, block.shared_bytes, block.registers):
            return False
        if not config.get("lean"):
            return True
        free = self.block(problem, {**config, "lean": False})
        lean, other = (gpu.resident_warps(b.threads, b.shared_bytes, b.registers) for b in (block, free))
        return lean > other and block.min_blocks <= _MOST_RESIDENT_BLOCKS

    def source(self, problem: Problem, config: Config, device: CudaDevice) -> Source:
        min_blocks = self.block(problem, config).min_blocks
        return render(self.template, problem.dtype, **self.constants(problem, config), min_blocks=min_blocks)


def grid(**knobs: Iterable[Any]) -> Iterator[Config]:
    return (dict(zip(knobs, values, strict=True)) for values in itertools.product(*knobs.values()))


def ceil_div(size: Any, step: int) -> Any:
    return -(-size // step)


def up_to(choices: Iterable[int], size: float) -> list[int]:
    """The rising `choices` as far as the first that covers `size`."""
    choices = list(choices)
    return choices[: 1 + sum(choice < size for choice in choices)]


def chunk_size(problem: Problem) -> int:
    return CHUNK_BYTES // problem.dtype.itemsize


def has_tensor_cores(problem: Problem) -> bool:
    return problem.dtype in HALVES or problem.tf32


def chunked(tensor: Tensor) -> Tensor:
    """`tensor` if each of its rows is whole, aligned chunks, else a copy that is, padded with zeros."""
    width, size = tensor.shape[-1], tensor.element_size()
    if width * size % CHUNK_BYTES:
        padded = tensor.new_zeros(*tensor.shape[:-1], width + -width % (CHUNK_BYTES // size))
        padded[..., :width] = tensor
        return padded
    if read_address(tensor) % CHUNK_BYTES or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def item_stride(operand: Tensor) -> int:
    """The elements from one batch item to the next: none for an operand that all items share."""
    return 0 if len(operand) == 1 else operand.numel() // len(operand)


def block_work(
    problem: Problem,
    device: CudaDevice,
    block: Block,
    *,
    loads: np.ndarray,
    copies: float,
    flops: float,
    useful: float,
    traffic: float,
    rate: float,
    warps_needed: int,
) -> Work:
    """The work of `copies` of a set of blocks whose relative costs are `loads`.

    `rate` is the flops in a clock of one multiprocessor, once `warps_needed` warps hide its latencies.
    """
    gpu = device.gpu
    share = max(1.0, float(loads.sum())) * copies / gpu.multiprocessors
    heaviest = max(1.0, float(loads.max(initial=0)))
    launched = max(1.0, len(loads) * copies / gpu.multiprocessors) * block.threads / 32
    warps = min(launched, gpu.resident_warps(block.threads, block.shared_bytes, block.registers))
    return Work(
        flops=max(1.0, flops),
        bytes=traffic,
        fill=useful / max(1.0, flops),
        imbalance=max(share + heaviest / 2, heaviest) / share,
        efficiency=rate * min(1.0, warps / warps_needed) / gpu.peak_rate(problem.dtype),
    )
