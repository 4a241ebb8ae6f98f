"""Each sublayer's stream: its output plus the residual that the model adds to it, if it adds one."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparta_tune.pruning.structure.sublayers import Sublayer, hooked

Listener = Callable[[Sublayer, Tensor, Tensor], None]
"""Takes a sublayer, its reader's input and its stream."""
_SUMS = {"add", "add_", "__add__", "__radd__", "__iadd__"}
_PASSES = {"dropout", "to", "contiguous"}


class _Sums(TorchFunctionMode):
    """Follows the latest reader's output until something is added to it."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener
        self.followed: tuple[Sublayer, Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self.followed and any(argument is self.followed[2] for argument in args):
            (sublayer, x, y), name = self.followed, getattr(func, "__name__", "")
            if name in _PASSES:
                self.followed = sublayer, x, result
            elif name in _SUMS and not kwargs and all(getattr(a, "shape", None) == y.shape for a in args):
                self.followed = None
                self._listener(sublayer, x, result)
        return result


class Streams:
    def __init__(self, sublayers: list[Sublayer], run: Callable[[], Any]) -> None:
        found: set[Sublayer] = set()
        self.summed: Collection[Sublayer] = sublayers
        """Those that have a residual."""
        with self.watching(sublayers, lambda sublayer, *_: found.add(sublayer)):
            run()
        self.summed = found

    @contextlib.contextmanager
    def watching(self, sublayers: Collection[Sublayer], listener: Listener) -> Iterator[None]:
        by_reader, sums = {sublayer.reader: sublayer for sublayer in sublayers}, _Sums(listener)

        def after(reader: nn.Module, x: Tensor, y: Tensor) -> None:
            if by_reader[reader] in self.summed:
                sums.followed = by_reader[reader], x, y
            else:
                listener(by_reader[reader], x, y)

        with hooked(by_reader, after), sums:
            yield
