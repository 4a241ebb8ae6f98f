"""Marking a storage so that any write through torch takes the mark off.

The mark is torch's copy-on-write, with nothing to share it. That costs no memory, and torch undoes it before
it gives anyone an address to write to. So no mark is put while someone may have the address already: a NumPy
or DLPack view, another process, or a CUDA graph.
"""

import contextlib
import functools
import math
import os
import threading
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.optim.optimizer import register_optimizer_step_post_hook

from sparta_tune.runtime.aliases import may_be_lent, not_lent
from sparta_tune.runtime.tensors import has_memory, is_capturing, is_queued
from sparta_tune.torch_internals import (
    is_copy_on_write,
    lazy_clone,
    read_address,
    swap_memory,
)

MARK = "_sparta_tune_mark"
"""On a storage: a new object each time that it is marked, since several watchers may share it."""
_MAPPING = "_sparta_tune_mapping"
"""On a storage that has left a file: its old memory, which another thread may still be reading."""
_UNMARKABLE, _REPLAYED = object(), object()
_lent: "weakref.WeakKeyDictionary[UntypedStorage, float]" = weakref.WeakKeyDictionary()
"""Storages that have aliases, and the looks that are left until it is worth finding out whose those are."""
_SEARCH_AFTER = 16
_marking = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_marking.acquire, after_in_parent=_marking.release, after_in_child=_marking.release
    )


class Mark:
    __slots__ = ()
    era = object()
    """A new object whenever any storage is marked."""


def unmark(tensor: Tensor) -> None:
    """Leave the tensor's storage as torch made it."""
    storage = tensor.untyped_storage()
    if vars(storage).get(MARK) is not _REPLAYED:
        vars(storage).pop(MARK, None)
    if vars(storage).pop("resize_", None):
        _take_mark_off(storage)


def leave_to_graph(tensor: Tensor) -> None:
    """A replayed CUDA graph writes with no trace, and nothing says when the graph is gone."""
    unmark(tensor)
    with _marking:
        vars(tensor.untyped_storage())[MARK] = _REPLAYED


def _after_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    if not torch.compiler.is_compiling() and tensors and is_capturing(tensors[0]):
        for tensor in filter(has_memory, tensors):
            leave_to_graph(tensor)


@functools.cache
def _follow_captured_steps() -> None:
    register_optimizer_step_post_hook(_after_step)


def marked(tensor: Tensor, is_training: bool) -> Mark | None:
    """The storage's mark, which is put now if it may be."""
    storage = tensor.untyped_storage()
    with _marking:
        mark = vars(storage).get(MARK)
        if mark in (_UNMARKABLE, _REPLAYED):
            return None
        if mark and is_copy_on_write(tensor):
            return mark
        vars(storage).pop(MARK, None)
        if not may_be_lent(tensor):
            _put_new_mark(tensor)
        elif is_training or _lent.setdefault(storage, _SEARCH_AFTER) > 0:
            _lent[storage] = _SEARCH_AFTER if is_training else _lent[storage] - 1
        else:
            _search()
        mark = vars(storage).get(MARK)
    return mark if isinstance(mark, Mark) else None


def settle() -> None:
    """Find out now whose the aliases are, so that no later call has to."""
    with _marking:
        if any(map(math.isfinite, _lent.values())):
            _search()


def _search() -> None:
    _lent.update(dict.fromkeys(_lent, math.inf))  # one search serves them all, and is not repeated
    for alias in not_lent(list(_lent)):
        _put_new_mark(alias)


def _put_new_mark(tensor: Tensor) -> None:
    storage = tensor.untyped_storage()
    own = vars(storage)
    _lent.pop(storage, None)
    if own.setdefault(MARK, Mark()) is _REPLAYED:
        return
    Mark.era = object()
    if not (_mark(tensor) or (_move_out_of_file(tensor) and _mark(tensor))):
        own[MARK] = _UNMARKABLE
    elif "resize_" not in own:
        own["resize_"] = functools.partial(_resize, weakref.ref(storage))
        if is_queued(tensor) and isinstance(tensor, torch.nn.Parameter):
            weakref.finalize(storage, _wait_for_readers, tensor.device).atexit = False
            _follow_captured_steps()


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
