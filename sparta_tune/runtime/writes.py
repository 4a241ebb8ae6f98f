"""The one answer to whether a tensor still holds the values from which a copy was made.

It does if its storage still has the mark that it had then: see `marks.py`. Without the mark, a checksum
decides on the CPU, and on a GPU the tensor counts as changed. Torch's version counter would not do: it misses
writes through `.data`, fused optimizers and edits of inference tensors.
"""

import ctypes
import threading
import time
from collections.abc import Sequence
from typing import Any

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
_UNSEEN = object(), (), None, None, None


class Watcher:
    """Tells whether a tensor holds what it held at the last look."""

    def __init__(self) -> None:
        self._seen: tuple[object, tuple[Any, ...], bytes | None, object, Any] = _UNSEEN
        self._settled_at, self.rereads = 0.0, False
        """Whether each look reads the whole tensor, as it must in shared memory."""
        self.expects_write = False
        """Set by a backward pass, after which a checksum would only confirm the optimizer's step."""

    def expect_write(self, tensor: Tensor) -> None:
        """For a backward pass that computes the tensor's gradient."""
        self.expects_write = True
        if is_capturing(tensor):
            leave_to_graph(tensor)

    def look(self, tensor: Tensor) -> object:
        """A token that stays the same object for as long as the values do."""
        seen_mark, seen_view, seen_checksum, token, is_like = self._seen
        # The mark is asked for before its name: another thread may be putting a new one.
        is_marked = is_copy_on_write(tensor) and vars(tensor.untyped_storage()).get(MARK) is seen_mark
        place = tensor.storage_offset(), version_counter(tensor)
        if is_marked and is_like(tensor) and place == seen_view[0]:
            return token
        view = place, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg()
        same_view, is_like = view == seen_view, likeness_test(tensor)
        if is_marked and same_view:  # that quick test also fails where only torch's modes have changed
            self._seen = seen_mark, view, seen_checksum, token, is_like
            return token
        mark, checksum = marked(tensor, self.expects_write), None
        if tensor.is_cpu and not is_queued(tensor) and (not mark or (same_view and not self.expects_write)):
            checksum = checksum_of(tensor)
        if not same_view or checksum is None or checksum != seen_checksum:
            token = object()
            if same_view and checksum and threading.active_count() > 1:
                self._settled_at = time.monotonic() + _LONGEST_WRITE
        trusted = mark if mark and time.monotonic() > self._settled_at else object()
        self._seen, self.expects_write = (trusted, view, checksum, token, is_like), False
        self.rereads = mark is None
        return token

    @property
    def is_settled(self) -> bool:
        """Whether the tensor can change only by losing its mark."""
        return isinstance(self._seen[0], Mark)

    def forget(self) -> None:
        self._seen = _UNSEEN

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, ()


class GroupWatcher:
    """A `Watcher` for many tensors, at a fraction of the cost. Their shapes and strides must not change."""

    def __init__(self) -> None:
        self._watchers: list[Watcher] = []
        self._seen: tuple[object, list[int], list[object], object] = (None, [], [], None)

    def look(self, tensors: Sequence[Tensor]) -> object:
        era, addresses, tokens, token = self._seen
        # A mark that came off is either still off, or was put again in a new era.
        is_unwritten = all(map(is_copy_on_write, tensors)) and era is Mark.era
        if is_unwritten and list(map(read_address, tensors)) == addresses:
            return token
        self._watchers = self._watchers or [Watcher() for _ in tensors]
        era = Mark.era
        found = [watcher.look(tensor) for watcher, tensor in zip(self._watchers, tensors, strict=True)]
        token = token if found == tokens else object()
        era = era if all(watcher.is_settled for watcher in self._watchers) else None
        self._seen = era, list(map(read_address, tensors)), found, token
        return token


def checksum_of(tensor: Tensor) -> bytes:
    import xxhash

    start, stop = span(tensor)
    size = stop - start if has_memory(tensor) and tensor.numel() else 0
    return xxhash.xxh3_128_digest((ctypes.c_char * size).from_address(read_address(tensor)))
