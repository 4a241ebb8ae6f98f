"""Noticing every write to a tensor that goes through torch.

Torch's version counter misses writes through `.data`, fused optimizers and edits of inference tensors. So a
watched storage is marked copy-on-write, with nothing to share it: that costs no memory, and torch takes the
mark off before it lets anything write. Where a mark is gone, or cannot be put, a checksum decides.

On a GPU there is no checksum, which would mean a wait. A replayed CUDA graph writes with no trace at all, so
a storage that one may write to counts as changed at every look.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from sparta_tune.runtime.tensors import has_memory, is_capturing, is_queued, span
from sparta_tune.torch_internals import (
    is_copy_on_write,
    lazy_clone,
    likeness_test,
    read_address,
    swap_memory,
    version_counter,
)

_MARK = "_sparta_tune_mark"
"""On a storage: a new object each time that it is marked, since several watchers may share it."""
_MAPPING = "_sparta_tune_mapping"
"""On a storage that has left a file: its old memory, which a NumPy view or another thread may still read."""
_LONGEST_WRITE = 0.5
"""Seconds for which a write that no counter showed may still be going on in another thread."""
_UNMARKABLE, _REPLAYED = object(), object()
_NUMBER = "_sparta_tune_number"
"""On a GPU's storage: tells it from an earlier one at the same address."""
_numbers = itertools.count()
_marking = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_marking.acquire, after_in_parent=_marking.release, after_in_child=_marking.release
    )
_UNSEEN = object(), (), None, None, None


class Watcher:
    """Tells whether a tensor holds what it held at the last look."""

    def __init__(self) -> None:
        self._seen: tuple[object, tuple[Any, ...], bytes | None, object, Any] = _UNSEEN
        self._settled_at, self.rereads = 0.0, False
        """Whether each look reads the whole tensor, as it must in shared memory."""
        self.expects_write = False
        """Set by a backward pass, after which a checksum would only confirm the optimizer's step."""
        self.followed_backward = False
        """Whether the last change was expected."""
        self.trains_on_gpu = False

    def expect_write(self, grad: Tensor) -> None:
        """For a backward pass that computes the tensor's gradient."""
        self.expects_write = True
        if is_queued(grad) and not self.trains_on_gpu:
            if is_capturing(grad):
                raise RuntimeError("a tuned model needs three warm-up steps before its training is captured")
            self.trains_on_gpu = True
            self.forget()  # so that the warm-up packs again, as a capture will

    def look(self, tensor: Tensor) -> object:
        """A token that stays the same object for as long as the values do."""
        if self.trains_on_gpu and is_capturing(tensor):
            give_up_on(tensor)
        seen_mark, seen_view, seen_checksum, token, is_like = self._seen
        # The mark is asked for before its name: another thread may be putting a new one.
        is_marked = is_copy_on_write(tensor) and vars(tensor.untyped_storage()).get(_MARK) is seen_mark
        place = tensor.storage_offset(), version_counter(tensor)
        if is_marked and is_like(tensor) and place == seen_view[0]:
            return token
        view = place, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg()
        same_view, is_like = view == seen_view, likeness_test(tensor)
        if is_marked and same_view:  # that quick test also fails where only torch's modes have changed
            self._seen = seen_mark, view, seen_checksum, token, is_like
            return token
        mark, checksum = _marked(tensor), None
        if not is_queued(tensor):
            if tensor.is_cpu and (mark is None or (same_view and not self.expects_write)):
                checksum = _checksum(tensor)
        elif (own := vars(tensor.untyped_storage()))[_MARK] is _UNMARKABLE:  # only the counter is left
            checksum = b"%d %d" % (own.setdefault(_NUMBER, next(_numbers)), read_address(tensor))
        self.followed_backward = self.expects_write
        if not same_view or checksum is None or checksum != seen_checksum:
            token = object()
            if same_view and checksum and tensor.is_cpu and threading.active_count() > 1:
                self._settled_at = time.monotonic() + _LONGEST_WRITE
        trusted = mark if mark and time.monotonic() > self._settled_at else object()
        self._seen, self.expects_write = (trusted, view, checksum, token, is_like), False
        self.rereads = tensor.is_cpu and mark is None
        return token

    @property
    def is_settled(self) -> bool:
        """Whether the tensor can change only by losing its mark."""
        return isinstance(self._seen[0], _Mark)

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
    if vars(storage).get(_MARK) is not _REPLAYED and vars(storage).pop(_MARK, None) is not None:
        vars(storage).pop("resize_", None)
        _take_mark_off(storage)


def give_up_on(tensor: Tensor) -> None:
    """From now on a CUDA graph may write to the tensor, and nothing says when the graph is gone."""
    unmark(tensor)
    with _marking:
        vars(tensor.untyped_storage())[_MARK] = _REPLAYED


def _marked(tensor: Tensor) -> _Mark | None:
    storage = tensor.untyped_storage()
    own = vars(storage)
    with _marking:
        if own.get(_MARK) not in (_UNMARKABLE, _REPLAYED) and not (
            isinstance(own.get(_MARK), _Mark) and is_copy_on_write(tensor)
        ):
            own[_MARK], _Mark.era = _Mark(), object()
            if _mark(tensor) or (_move_out_of_file(tensor) and _mark(tensor)):
                own["resize_"] = functools.partial(_resize, weakref.ref(storage))
                if is_queued(tensor) and isinstance(tensor, torch.nn.Parameter) and _NUMBER not in own:
                    own[_NUMBER] = next(_numbers)
                    weakref.finalize(storage, _wait_for_readers, tensor.device).atexit = False
            else:
                own[_MARK] = _UNMARKABLE
        mark = own[_MARK]
    return mark if isinstance(mark, _Mark) else None


def _mark(tensor: Tensor) -> bool:
    if is_queued(tensor) and not _writes_in_place(tensor.device):
        return False
    with contextlib.suppress(RuntimeError):  # memory that torch's allocator does not own
        lazy_clone(tensor.detach())
    return is_copy_on_write(tensor)


@functools.cache
def _writes_in_place(device: torch.device) -> bool:
    """Torch's later sources copy a GPU's marked storage at its next write, and refuse that in a capture."""
    probe = torch.empty(1, device=device)
    address = probe.data_ptr()
    with contextlib.suppress(RuntimeError):
        lazy_clone(probe)
        return is_copy_on_write(probe) and probe.data_ptr() == address
    return False


def _wait_for_readers(device: torch.device) -> None:
    """The caching allocator ignores `record_stream` on a marked storage, and would reuse it too early."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        with contextlib.suppress(RuntimeError):  # a failed context has no readers, and is reported elsewhere
            torch.cuda.synchronize(device)


def _resize(reference: "weakref.ref[UntypedStorage]", size: int) -> Any:
    """Torch resizes a storage without taking the mark off, and then fails an assertion at the next write."""
    storage = reference()
    assert storage is not None
    _wait_for_readers(storage.device)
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
