"""The one answer to whether what was made from some tensors is still valid: a packed copy, or a plan.

It is while they hold the same values. One does if its storage still has the mark that it had then: see
`marks.py`. Without the mark, a checksum decides on the CPU, and on a GPU the tensor counts as changed.
Torch's version counter would not do: it misses writes through `.data`, fused optimizers and edits of
inference tensors.
"""

import ctypes
import itertools
import threading
import time
from typing import Any, NamedTuple

from torch import Tensor

from sparta_tune.runtime.marks import MARK, Mark, leave_to_graph, marked
from sparta_tune.runtime.tensors import has_memory, is_capturing, is_queued, span
from sparta_tune.torch_internals import (
    is_copy_on_write,
    likeness_test,
    read_address,
    version_counter,
)

_LONGEST_WRITE = 0.5
"""Seconds for which a write that no counter showed may still be going on in another thread."""


class _Look(NamedTuple):
    """What was found of one tensor."""

    view: tuple[Any, ...]
    mark: Mark | None
    """None where the tensor may change without losing one."""
    checksum: bytes | None


class Watcher:
    """Tells whether some tensors hold what they held at the last look."""

    def __init__(self) -> None:
        self._seen = object(), list[_Look]()
        self._quick: tuple[object, Any, list[int], object] = None, None, [], None
        self._settled_at, self.rereads = 0.0, False
        """Whether each look reads a whole tensor, as it must in shared memory."""
        self.expects_write = False
        """Set by a backward pass, after which a checksum would only confirm the optimizer's step."""

    def expect_write(self, tensor: Tensor) -> None:
        """For a backward pass that computes the tensor's gradient."""
        self.expects_write = True
        if is_capturing(tensor):
            leave_to_graph(tensor)

    def look(self, *tensors: Tensor) -> object:
        """A token that stays the same object for as long as the values do."""
        era, are_like, addresses, token = self._quick
        # A mark that came off is either still off, or was put again in a new era.
        is_marked = all(map(is_copy_on_write, tensors)) and era is Mark.era
        if is_marked and are_like(*tensors) and list(map(read_address, tensors)) == addresses:
            return token
        era, self.rereads = Mark.era, False
        token, before = self._seen
        found = [self._look(tensor, seen) for tensor, seen in itertools.zip_longest(tensors, before)]
        looks, token = [look for look, _ in found], token if all(same for _, same in found) else object()
        era, self.expects_write = era if all(look.mark for look in looks) else None, False
        self._seen = token, looks
        self._quick = era, likeness_test(*tensors), list(map(read_address, tensors)), token
        return token

    def _look(self, tensor: Tensor, seen: _Look | None) -> tuple[_Look, bool]:
        """And whether its values are those that were `seen`."""
        place = tensor.storage_offset(), version_counter(tensor)
        view = place, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg()
        seen = seen if seen and seen.view == view else None
        # The mark is asked for before its name: another thread may be putting a new one.
        if (
            seen
            and seen.mark
            and is_copy_on_write(tensor)
            and vars(tensor.untyped_storage()).get(MARK) is seen.mark
        ):
            return seen, True
        mark, checksum = marked(tensor, self.expects_write), None
        if tensor.is_cpu and not is_queued(tensor) and (not mark or (seen and not self.expects_write)):
            checksum = checksum_of(tensor)
        is_same = bool(seen and checksum and checksum == seen.checksum)
        if seen and checksum and not is_same and threading.active_count() > 1:
            self._settled_at = time.monotonic() + _LONGEST_WRITE
        self.rereads |= mark is None
        return _Look(view, mark if time.monotonic() > self._settled_at else None, checksum), is_same

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, ()


def checksum_of(tensor: Tensor) -> bytes:
    import xxhash

    start, stop = span(tensor)
    size = stop - start if has_memory(tensor) and tensor.numel() else 0
    return xxhash.xxh3_128_digest((ctypes.c_char * size).from_address(read_address(tensor)))
