"""Exact int8 on a product that adds two neighbours in 16 bits, as x86 does without VNNI.

That cannot overflow where two weights add up to within 128 of zero, and in a trained layer nearly all do.
A step with only such pairs is mild, and any other is wild. Integer sums are the same in any order, so each
slice takes its mild steps first, and then its wild ones with a slower instruction.
"""

import numpy as np

from .slices import Slices

_MOST = 128


def sizes(sliced: Slices) -> dict[str, int]:
    """The bytes of each array that `put_in_order` fills."""
    return {
        "moved_offsets": 2 * len(sliced.offsets),
        "mild_ends": 4 * (len(sliced.starts) - 1),
        "lifts": 4 * len(sliced.targets),
    }


def put_in_order(sliced: Slices, steps: np.ndarray, arrays: dict[str, np.ndarray]) -> None:
    """`steps` has a row of levels for each step, and is moved in place.

    A member's lift is what its wild steps leave out, since they take 128 from each activation.
    """
    firsts, lengths = sliced.starts[:-1], np.diff(sliced.starts)
    is_wild = (np.abs(steps[:, ::2].astype(np.int16) + steps[:, 1::2]) > _MOST).any(1)
    totals = np.add.reduceat(steps * is_wild[:, None], firsts, dtype=np.int32)
    arrays["lifts"].view(np.int32)[:] = _MOST * totals.reshape(-1, 4).sum(1)
    arrays["mild_ends"].view(np.int32)[:] = firsts + np.add.reduceat(~is_wild, firsts, dtype=np.int32)
    order = np.argsort(2 * np.repeat(firsts, lengths) + is_wild, kind="stable")
    steps[:], arrays["moved_offsets"].view(np.uint16)[:] = steps[order], sliced.offsets[order]
