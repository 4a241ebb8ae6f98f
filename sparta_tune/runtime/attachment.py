"""What lives in a module's attributes and refers back to it. A shallow copy of the module needs its own."""

import copyreg
import functools
import types
from abc import ABC, abstractmethod
from typing import Any

from torch import nn

_METHODS = {"__reduce_ex__": "_reduce", "_replicate_for_data_parallel": "_replicate_for_data_parallel"}
"""All that `copy.copy` and nn.DataParallel ask of the instance, and the methods that answer."""


class Attachment(ABC):
    module: Any

    @abstractmethod
    def move_to(self, replica: nn.Module) -> None:
        """Put one like this in its place, in a module that has copied its module's attributes."""

    def follow_copies(self) -> None:
        for attribute, method in _METHODS.items():
            vars(self.module).setdefault(attribute, getattr(self, method))

    def leave(self, module: nn.Module) -> None:
        """Take out each attribute that is this or one of its methods."""
        own = vars(module)
        for name in [name for name, value in own.items() if _owner(value) is self]:
            del own[name]

    def _replicate_for_data_parallel(self) -> nn.Module:
        replica: nn.Module = type(self.module)._replicate_for_data_parallel(self.module)
        give_own_attachments(replica)
        return replica

    def _reduce(self, protocol: int) -> Any:
        cls: Any = type(self.module)
        reduced = cls.__reduce_ex__(self.module, protocol)
        is_usual = reduced[0] is vars(copyreg)["__newobj__"] and len(reduced[1]) == 1
        return (_blank, *reduced[1:]) if is_usual else reduced


def give_own_attachments(replica: nn.Module) -> None:
    for name in ["forward", *vars(replica)]:
        owner = _owner(vars(replica).get(name))
        if isinstance(owner, Attachment) and getattr(owner, "module", replica) is not replica:
            owner.move_to(replica)


def _owner(value: Any) -> Any:
    return value.__self__ if isinstance(value, types.MethodType) else value


def _blank(cls: type[nn.Module]) -> nn.Module:
    """A module that awaits its state. Pickles name this function."""
    module = cls.__new__(cls)
    vars(module)["__setstate__"] = functools.partial(_fill, module)
    return module


def _fill(module: nn.Module, state: Any) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    give_own_attachments(module)
