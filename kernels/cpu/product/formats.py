"""How a weight is packed and walked. A format knows nothing of precisions or instructions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sparta_tune.masks import Mask

from . import blocks, patterns, slices


class Format(NamedTuple):
    name: str
    cut: Callable[[Mask, np.ndarray, int, int, int], slices.Slices]
    """Takes the mask, the chunks' bounds, a tile's depth, a slice's members, and the stride of offsets."""
    shared: bool
    """Whether a step has one column for all its members, and not one for each."""
    pads: bool = False
    """Whether it multiplies zeros to make it so."""
    loops: Callable[[int], list[list[int]]] = lambda members: [list(range(members))]
    """The members in each of a slice's loops. With several, its `starts` open with its first value."""


def _subsets(members: int) -> list[list[int]]:
    return [[m for m in range(members) if pattern >> m & 1] for pattern in range(1, 1 << members)]


SCATTERED = Format("scattered", slices.by_rows, shared=False)
BLOCKS = Format("blocks", blocks.by_blocks, shared=True, pads=True)
ACROSS = BLOCKS._replace(name="across")
"""Blocks so tall that their members fill vectors: see `across_kernel.py`."""
PATTERNS = Format("patterns", patterns.by_patterns, shared=True, loops=_subsets)
