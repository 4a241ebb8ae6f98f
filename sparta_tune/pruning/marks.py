"""Which entries of a tensor stand for padding, followed through torch's operators.

A mark says whose place an entry is in, not what its value depends on: a padded position stays one although it
attends to tokens, and a token stays one where a convolution lets padding reach it. Marks are kept for each
entry of a storage, so views and writes through views need no rule. What no rule covers has no mark, and so
counts as real input.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.runtime.tensors import has_memory
from sparta_tune.torch_internals import leaves, named_arguments, unwatched

NONE, PADDING, MIXED, TOKEN = range(4)
"""A sum over entries takes their highest mark. `MIXED` counts as real until it meets padding."""

_SOURCES = ("src", "source", "values")
_DATA = ("self", "tensors", "out", *_SOURCES)
_MOVES = {"cat", "stack", "index", "index_select", "gather", "repeat", "roll", "flip"}
_WRITES = {"copy", "index_put", "index_copy", "scatter", "masked_scatter", "slice_scatter"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_POOLS = {"avg_pool2d", "max_pool2d_with_indices", "upsample_nearest1d"}


class Marks:
    def __init__(self) -> None:
        self._storages: Any = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._storages)

    def of(self, x: Any) -> Tensor | None:
        """In the shape of `x`."""
        if not (isinstance(x, Tensor) and has_memory(x)):
            return None
        marks = self._storages.get(storage := x.untyped_storage())
        if marks is None or len(marks) * x.itemsize != storage.nbytes():
            return None
        return marks.as_strided(x.shape, x.stride(), x.storage_offset())

    def padding(self, x: Tensor) -> Tensor | None:
        """True at padding. None if there is none."""
        with unwatched():
            marks = self.of(x)
            return found if marks is not None and (found := marks == PADDING).any() else None

    def set(self, x: Tensor, marks: Tensor) -> None:
        """A tensor that is expanded along an axis is the same for tokens and padding, and takes no marks."""
        if has_memory(x) and all(step or size == 1 for size, step in zip(x.shape, x.stride(), strict=True)):
            if self.of(x) is None:
                size = x.untyped_storage().nbytes() // x.itemsize
                self._storages[x.untyped_storage()] = torch.zeros(size, dtype=torch.uint8, device=x.device)
            if (own := self.of(x)) is not None:
                own.copy_(marks)

    def follow(self, operator: Any, args: Any, kwargs: Any, output: Any) -> None:
        """Mark what an operator has just returned."""
        inputs = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        name = operator.overloadpacket.__name__
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or name == "_unsafe_view"
        if is_view or name.endswith("_like") or name.startswith("new_"):
            return
        if all(self.of(x) is None for x in inputs):
            return
        given = named_arguments(operator, args, kwargs)
        for y in leaves(output):
            if isinstance(y, Tensor) and has_memory(y) and y.numel():
                marks = self._result(operator, name.removesuffix("_"), given, inputs, y)
                if marks is not None:
                    self.set(y, marks.clone() if y is inputs[0] else marks)

    def _result(
        self, operator: Any, name: str, given: dict[str, Any], inputs: list[Tensor], y: Tensor
    ) -> Tensor | None:
        first = self.of(inputs[0])
        if name == "where" and len(inputs) == 3:
            return _joined([first, self._or_none(inputs[1]).where(inputs[0], self._or_none(inputs[2]))])
        if name == "masked_fill":
            return _joined(map(self.of, inputs))
        if torch.Tag.pointwise in operator.tags:
            # Broadcasting pairs each place with others. Else a token meets padding only in a recurrence.
            parts = [marks for x in inputs if (marks := self.of(x)) is not None]
            is_broadcast = any(marks.shape != y.shape or 0 in marks.stride() for marks in parts)
            return _joined(parts, PADDING if is_broadcast else MIXED)
        if name in _PRODUCTS:
            rows, columns = _over(self.of(inputs[-2]), -1), _over(self.of(inputs[-1]), -2)
            return _joined([rows, columns, *map(self.of, inputs[:-2])])
        if name == "embedding" or (name == "index" and first is None):
            ids = self.of(inputs[1])
            is_lookup = ids is not None and y.shape == (*ids.shape, *inputs[0].shape[1:])
            return along(ids, y) if ids is not None and is_lookup else None
        if name in _WRITES:
            source = next((given[key] for key in _SOURCES if key in given), None)
            if self.of(source) is None or given.get("accumulate") or "reduce" in given:
                return first
        if name in _MOVES or name in _WRITES:
            moved = {key: self._copies(value) if key in _DATA else value for key, value in given.items()}
            return operator(**moved)
        if first is None or not first.numel():
            return None
        if name == "constant_pad_nd":
            return nn.functional.pad(first, given["pad"], value=PADDING if _lengthens(given) else NONE)
        if name == "convolution":
            kernel = torch.ones(1, 1, *given["weight"].shape[2:], device=first.device)
            window = given | {"weight": kernel, "bias": None, "groups": 1}
            return _windows(lambda x: operator(**window | {"input": x}), first.amax(1, keepdim=True))
        if name in _POOLS:
            return _windows(lambda x: leaves(operator(**given | {"self": x}))[0], first)
        if "dim" in given and name not in ("index_add", "scatter_add", "scatter_reduce", "index_fill"):
            summed = first.amax(given["dim"] if given["dim"] is not None else (), keepdim=True)
            if summed.numel() == y.numel():
                return summed.reshape(y.shape)
            fits = summed.ndim == y.ndim and all(
                a in (1, b) for a, b in zip(summed.shape, y.shape, strict=True)
            )
            return summed.clamp(max=MIXED) if fits else None
        # Such as casts, norms and attention: each row of the result belongs to that of the first argument.
        if first.shape == y.shape:
            return first
        return _over(first, -1) if first.ndim == y.ndim > 1 and first.shape[:-1] == y.shape[:-1] else None

    def _or_none(self, x: Tensor) -> Tensor:
        marks = self.of(x)
        return torch.zeros((), dtype=torch.uint8, device=x.device).expand(x.shape) if marks is None else marks

    def _copies(self, data: Any) -> Any:
        return self._or_none(data).clone() if isinstance(data, Tensor) else list(map(self._or_none, data))


def along(marks: Tensor, x: Tensor) -> Tensor:
    """Marks of the leading axes of `x`, such that they broadcast to all of it."""
    return marks.reshape(*marks.shape, *[1] * (x.ndim - marks.ndim))


def _joined(parts: Iterable[Tensor | None], clash: int = PADDING) -> Tensor | None:
    """Entry by entry: padding if any is, or else the highest. Padding with a token gives `clash`."""
    found = [marks for marks in parts if marks is not None]
    if len(found) < 2:
        return found[0] if found else None
    highest = functools.reduce(torch.maximum, found)
    is_padding = functools.reduce(torch.logical_or, (marks == PADDING for marks in found))
    clashes = is_padding & (highest == TOKEN)
    return highest.masked_fill_(is_padding, PADDING).masked_fill_(clashes, clash)


def _over(marks: Tensor | None, axis: int) -> Tensor | None:
    return marks.amax(axis, keepdim=True) if marks is not None and marks.numel() else None


def _windows(slide: Callable[[Tensor], Tensor], marks: Tensor) -> Tensor:
    """The mark of what each window holds."""
    has_padding, has_real = (slide(found.float()) > 0 for found in (marks == PADDING, marks > PADDING))
    return torch.where(has_real, torch.where(has_padding, MIXED, TOKEN), has_padding * PADDING)


def _lengthens(given: dict[str, Any]) -> bool:
    """Whether this pads the end of token ids or of their mask, as a model does to fill its last window."""
    x, (before, *_) = given["self"], given["pad"]
    return not x.is_floating_point() and not before and (not given.get("value") or bool((x > 1).any()))
