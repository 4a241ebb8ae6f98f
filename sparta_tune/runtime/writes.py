"""Noticing every write to a tensor that goes through torch.

Torch's version counter misses writes through `.data`, fused optimizers and edits of inference tensors. So a
watched storage is marked copy-on-write, with nothing to share it: that costs no memory, and torch takes the
mark off before it lets anything write. Where a mark is gone, or cannot be put, a checksum decides.
"""

import contextlib
import ctypes
import functools
import os
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from sparta_tune.runtime.tensors import has_memory, span
from sparta_tune.torch_internals import (
    is_copy_on_write,
    lazy_clone,
    read_address,
    swap_memory,
    version_counter,
)

_MARK = "_sparta_tune_mark"
"""On a storage: a new object each time that it is marked, since several watchers may share it."""
_MAPPING = "_sparta_tune_mapping"
"""On a storage that has left a file: its old memory, which a NumPy view or another thread may still read."""
_UNMARKABLE = object()
_LONGEST_WRITE = 0.5
"""Seconds for which a write that no counter showed may still be going on in another thread."""
_marking = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_marking.acquire, after_in_parent=_marking.release, after_in_child=_marking.release
    )


class Watcher:
    """Tells whether a tensor holds what it held at the last look."""

    def __init__(self) -> None:
        self._seen: tuple[object, tuple[Any, ...], bytes | None, object] = (None, (), None, None)
        self._settled_at, self.rereads = 0.0, False
        """Whether each look reads the whole tensor, as it must in shared memory."""
        self.expects_write = False
        """Set by a backward pass, after which a checksum would only confirm the optimizer's step."""

    def look(self, tensor: Tensor) -> object:
        """A token that stays the same object for as long as the values do."""
        seen_mark, seen_view, seen_checksum, token = self._seen
        view = (
            tensor.shape,
            tensor.is_contiguous() or tensor.stride(),
            tensor.storage_offset(),
            tensor.dtype,
            tensor.is_neg(),
            version_counter(tensor),
        )
        same_view = view == seen_view
        # The mark is asked for first: another thread may be putting a new one.
        if same_view and is_copy_on_write(tensor) and vars(tensor.untyped_storage()).get(_MARK) is seen_mark:
            return token
        mark, checksum = _marked(tensor), None
        if tensor.is_cpu and (mark is None or (same_view and not self.expects_write)):
            checksum = _checksum(tensor)
        elif mark is None:  # a GPU's memory that torch does not own: the counter is all that there is
            checksum = b"%d" % read_address(tensor)
        if not same_view or checksum is None or checksum != seen_checksum:
            token = object()
            if same_view and checksum and threading.active_count() > 1:
                self._settled_at = time.monotonic() + _LONGEST_WRITE
        trusted = mark if mark and time.monotonic() > self._settled_at else object()
        self._seen, self.expects_write = (trusted, view, checksum, token), False
        self.rereads = tensor.is_cpu and mark is None
        return token

    @property
    def is_settled(self) -> bool:
        """Whether the tensor can change only by losing its mark."""
        return isinstance(self._seen[0], _Mark)

    def forget(self) -> None:
        self._seen = (None, (), None, None)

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
        is_unwritten = all(map(is_copy_on_write, tensors)) and era is _Mark.era
        if is_unwritten and list(map(read_address, tensors)) == addresses:
            return token
        self._watchers = self._watchers or [Watcher() for _ in tensors]
        era = _Mark.era
        found = [watcher.look(tensor) for watcher, tensor in zip(self._watchers, tensors, strict=True)]
        token = token if found == tokens else object()
        era = era if all(watcher.is_settled for watcher in self._watchers) else None
        self._seen = era, list(map(read_address, tensors)), found, token
        return token


class _Mark:
    __slots__ = ()
    era = object()
    """A new object whenever any storage is marked."""


def unmark(tensor: Tensor) -> None:
    """Leave the tensor's storage as torch made it."""
    storage = tensor.untyped_storage()
    if vars(storage).pop(_MARK, None) is not None:
        vars(storage).pop("resize_", None)
        _take_mark_off(storage)


def _marked(tensor: Tensor) -> _Mark | None:
    storage = tensor.untyped_storage()
    own = vars(storage)
    with _marking:
        if own.get(_MARK) is not _UNMARKABLE and not (
            isinstance(own.get(_MARK), _Mark) and is_copy_on_write(tensor)
        ):
            own[_MARK], _Mark.era = _Mark(), object()
            if _mark(tensor) or (_move_out_of_file(tensor) and _mark(tensor)):
                own["resize_"] = functools.partial(_resize, weakref.ref(storage))
            else:
                own[_MARK] = _UNMARKABLE
        mark = own[_MARK]
    return mark if isinstance(mark, _Mark) else None


def _mark(tensor: Tensor) -> bool:
    with contextlib.suppress(RuntimeError):  # memory that torch's allocator does not own
        lazy_clone(tensor.detach())
    return is_copy_on_write(tensor)


def _resize(reference: "weakref.ref[UntypedStorage]", size: int) -> Any:
    """Torch resizes a storage without taking the mark off, and then fails an assertion at the next write."""
    storage = reference()
    assert storage is not None
    _take_mark_off(storage)
    return UntypedStorage.resize_(storage, size)


def _take_mark_off(storage: UntypedStorage) -> None:
    """Marking first mends a storage that was resized beneath its mark."""
    with _marking:
        _mark(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
        storage.data_ptr()


def _move_out_of_file(tensor: Tensor) -> bool:
    """Give a storage that is mapped privately from a checkpoint memory of its own. Its views all follow."""
    if swap_memory is None or not tensor.is_cpu or not _is_private_file_mapping(read_address(tensor)):
        return False
    storage = tensor.untyped_storage()
    with torch.inference_mode(False):
        mapped = vars(storage)[_MAPPING] = storage.clone()
        swap_memory(storage, mapped)
    return True


def _is_private_file_mapping(address: int) -> bool:
    with contextlib.suppress(FileNotFoundError), Path("/proc/self/maps").open("rb") as mappings:
        for line in mappings:
            bounds, permissions, _, _, inode = line.split()[:5]
            start, stop = (int(bound, 16) for bound in bounds.split(b"-"))
            if address < stop:
                return start <= address and permissions.endswith(b"p") and inode != b"0"
    return False


def _checksum(tensor: Tensor) -> bytes:
    import xxhash

    start, stop = span(tensor)
    size = stop - start if has_memory(tensor) and tensor.numel() else 0
    return xxhash.xxh3_128_digest((ctypes.c_char * size).from_address(read_address(tensor)))
