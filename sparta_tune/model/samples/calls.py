"""One call of a model or of one of its parts, as data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sparta_tune.runtime.tensors import has_memory

_SIMPLE = (bool, int, float, str, type(None))


@dataclass(frozen=True, eq=False)
class Call:
    module: str
    """Its name in the model."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    method: str = "__call__"

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.args, self.kwargs

    def __call__(self, model: nn.Module) -> Any:
        """The model gets copies, as it may write to its arguments."""
        args, kwargs = plain(self.arguments)
        return getattr(model.get_submodule(self.module), self.method)(*args, **kwargs)


def plain(value: Any, copies: dict[int, Tensor] | None = None) -> Any:
    """A copy made of tensors, simple values, lists, tuples and dicts. A tensor that comes twice stays one."""
    copies = {} if copies is None else copies
    if isinstance(value, Tensor):
        return copies.setdefault(id(value), value.detach().clone() if has_memory(value) else value)
    if isinstance(value, Mapping):
        return {key: plain(part, copies) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(plain(part, copies) for part in value)
    return value


def foreign_type(value: Any) -> type | None:
    """That of the first thing in it which `plain` cannot copy."""
    if isinstance(value, Mapping) or type(value) in (list, tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return next(filter(None, map(foreign_type, parts)), None)
    is_plain = has_memory(value) if isinstance(value, Tensor) else isinstance(value, _SIMPLE)
    return None if is_plain else type(value)
