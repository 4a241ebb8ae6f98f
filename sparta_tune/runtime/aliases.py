"""Whether code outside torch may hold the address of a tensor's memory.

A NumPy or DLPack view keeps a tensor alive: either another one on the same storage, or this one from C++.
"""

import collections
import gc
import itertools
from collections.abc import Collection

from torch import Tensor, UntypedStorage

from sparta_tune.runtime.tensors import PLAIN, is_ordinary
from sparta_tune.torch_internals import has_storage, is_held_from_cpp, storage_key, tensors_on

_CONTAINERS = frozenset([dict, collections.OrderedDict, list])


def may_be_lent(tensor: Tensor) -> bool:
    """Quick, and also true of a harmless alias, such as that in a `state_dict`."""
    return tensors_on(tensor.untyped_storage()) != 1 or _may_be_exported(tensor)


def not_lent(storages: Collection[UntypedStorage]) -> list[Tensor]:
    """A tensor on each of the storages whose tensors all lie in dicts and lists, as no view's does.

    It goes through all of Python's objects, so it is for many storages at once, and seldom.
    """
    objects = gc.get_objects()
    held = gc.get_referents(*itertools.compress(objects, map(_CONTAINERS.__contains__, map(type, objects))))
    found: dict[int, dict[int, Tensor]] = collections.defaultdict(dict)
    for tensor in itertools.compress(held, map(PLAIN.__contains__, map(type, held))):
        if is_ordinary(tensor) and has_storage(tensor) and not _may_be_exported(tensor):
            found[storage_key(tensor)][id(tensor)] = tensor
    groups = [(list(found[storage_key(storage)].values()), tensors_on(storage)) for storage in storages]
    return [tensors[0] for tensors, count in groups if tensors and len(tensors) == count]


def _may_be_exported(tensor: Tensor) -> bool:
    """DLPack refuses a tensor that requires a gradient, which autograd holds from C++ all the time."""
    return not tensor.requires_grad and is_held_from_cpp(tensor)
