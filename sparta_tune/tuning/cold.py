"""Timing weights from memory, as a model reads them when they do not all fit in the processor's cache."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

import torch

from sparta_tune.ops import Problem, all_ops

_CPUS = Path("/sys/devices/system/cpu")
_USUAL_BYTES = 32 << 20
_MOST_ROWS = 64
"""With more, the arithmetic hides the time that the weight takes to arrive."""
_LARGEST_FILLER = 512 << 20


def outgrows_cache(size: int, device: torch.device) -> bool:
    """Whether a model with `size` bytes of weights should be tuned with `cold=True`.

    Never on a GPU, where every timing starts from a cold cache as it is.
    """
    return device.type == "cpu" and size > cache_bytes()


def feels_cold(problem: Problem, device: torch.device) -> bool:
    """Whether the problem's time depends on where its weight comes from."""
    op = all_ops()[problem.op]
    return device.type == "cpu" and op.packs_first and bool(op.probe_rows) and problem.rows <= _MOST_ROWS


@functools.cache
def cache_bytes() -> int:
    """The last-level caches of the cores that this process may use, together."""
    sizes = {}
    for cpu in os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ():
        if last := max(_CPUS.glob(f"cpu{cpu}/cache/index*/size"), default=None):
            kilobytes = int(last.read_text("ascii").strip().removesuffix("K"))
            sizes[last.with_name("shared_cpu_list").read_bytes()] = kilobytes << 10
    return sum(sizes.values()) or _USUAL_BYTES


def evictor() -> Callable[[], object]:
    """A function that empties the caches, by reading twice their size on all of torch's threads."""
    return torch.ones(min(2 * cache_bytes(), _LARGEST_FILLER) // 4, dtype=torch.float32).sum
