"""Batches of tokens, taken apart into rows, so that they can be regrouped with no padding and varied."""

import inspect
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from sparta_tune.model.samples.calls import Call
from sparta_tune.pruning.structure.answers import Batch
from sparta_tune.torch_internals import map_tensors

_IDS, _TYPES, _MASK = "input_ids", "token_type_ids", "attention_mask"
_LABELS = {"labels", "label", "start_positions", "end_positions", "special_tokens_mask", "offset_mapping"}
_BATCH_TOKENS, _GPU_BATCH_TOKENS = 768, 4096
_VARIED = 0.7
"""The share of training rows that take some tokens from elsewhere."""
_SWAPPED, _INVENTED = 0.12, 0.03


class Layout:
    """Where a model's call holds its tokens. A row is `(fields, length)`: their ids, and any types."""

    def __init__(self, features: Mapping[str, Any], is_nested: bool) -> None:
        self._fields = [name for name in (_IDS, _TYPES) if name in features]
        self._is_nested, self._device = is_nested, features[_IDS].device
        self._others = {k: v for k, v in features.items() if not isinstance(v, Tensor)}
        self._dtypes = {k: v.dtype for k, v in features.items() if isinstance(v, Tensor)}
        self.tokens = _BATCH_TOKENS if self._device.type == "cpu" else _GPU_BATCH_TOKENS

    @classmethod
    def of(cls, model: nn.Module, call: Call) -> "tuple[Self, list[Tensor]] | None":
        """With its rows. None for a call that has more than tokens."""
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False) and "labels" in call.kwargs:
            return None  # those are its decoder's input
        features, is_nested = _features(model, without_labels(call)), _is_nested(call)
        tensors = {k: v for k, v in features.items() if not isinstance(v, bool | int | str | None)}
        if _IDS not in tensors or tensors.keys() - {_IDS, _TYPES, _MASK}:
            return None
        ids = tensors[_IDS]
        if not all(isinstance(t, Tensor) and t.ndim == 2 and t.shape == ids.shape for t in tensors.values()):
            return None
        layout, real = cls(features, is_nested), tensors.get(_MASK, torch.ones_like(ids)).cpu() != 0
        rows = torch.stack([tensors[name].cpu().int() for name in layout._fields], 1)
        return layout, [row[:, kept] for row, kept in zip(rows, real, strict=True) if kept.any()]

    def __eq__(self, other: object) -> bool:
        return vars(self) == getattr(other, "__dict__", None)

    def call(self, rows: Tensor) -> Call:
        """For `(count, fields, length)`."""
        values = dict(zip(self._fields, rows.unbind(1), strict=True)) | {_MASK: torch.ones_like(rows[:, 0])}
        features = {k: values[k].to(self._device, dtype).contiguous() for k, dtype in self._dtypes.items()}
        features |= self._others
        return Call("", (features,), {}) if self._is_nested else Call("", (), features)

    def batch(self, rows: Tensor) -> Batch:
        return Batch(self.call(rows), f"a batch of {rows.shape[-1]} tokens a row", may_be_padded=False)


def without_labels(call: Call) -> Call:
    features = {
        k: v for k, v in (call.args[0] if _is_nested(call) else call.kwargs).items() if k not in _LABELS
    }
    return replace(call, args=(features,)) if _is_nested(call) else replace(call, kwargs=features)


def middling_row(model: nn.Module, call: Call) -> Call:
    """The same call for the row of the median length alone, without its padding."""
    features = _features(model, call)
    real = features.get(_MASK, torch.ones_like(features[_IDS])) != 0
    row = int(real.sum(1).argsort()[len(real) // 2])
    return Call("", *map_tensors(lambda tensor: tensor[row, real[row]][None], call.arguments))


def _is_nested(call: Call) -> bool:
    """Whether its one argument is a dict of features, as a sentence model's is."""
    return len(call.args) == 1 and isinstance(call.args[0], Mapping) and not call.kwargs


def _features(model: nn.Module, call: Call) -> dict[str, Any]:
    """Its arguments by name, or none where they cannot be given that way."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
    if call.module or len(names) < len(call.args):
        return {}
    return dict(call.args[0]) if _is_nested(call) else dict(zip(names, call.args, strict=False)) | call.kwargs


def whole_batches(layout: Layout, rows: Iterable[Tensor]) -> list[Batch]:
    """Each row as it is, with others of its length. The batches are in a random order."""
    found = [
        layout.batch(batch)
        for length, group in itertools.groupby(sorted(rows, key=_length), _length)
        for batch in torch.stack(list(group)).split(max(1, layout.tokens // length))
    ]
    return random.Random(0).sample(found, len(found))


def epoch(layout: Layout, rows: list[Tensor], chance: random.Random) -> list[Tensor]:
    """Batches in a random order. Rows are cut to the shortest of theirs, and keep their last token."""
    groups, most = [list[Tensor]()], layout.tokens
    for row in sorted(chance.sample(rows, len(rows)), key=_length):
        if groups[-1] and (len(groups[-1]) + 1) * _length(groups[-1][0]) > most:
            groups.append([])
        groups[-1].append(row)
    chance.shuffle(groups)
    return [
        torch.stack([torch.cat([row[:, : _length(group[0]) - 1], row[:, -1:]], 1) for row in group])
        for group in groups
    ]


def endless(layout: Layout, rows: list[Tensor]) -> Iterator[Batch]:
    """A few thousand rows would soon be learnt by heart, but the dense model can answer for any new one."""
    chance, generator = random.Random(1), torch.Generator().manual_seed(0)
    words = torch.cat([row[0] for row in rows])
    ends = torch.stack([row[0, [0, -1]] for row in rows])
    marks = torch.tensor([ids.mode().values for ids in ends.T if (ids == ids.mode().values).all()])
    words = words[~torch.isin(words, marks)]
    while True:
        for batch in epoch(layout, rows, chance):
            if len(words):
                batch[:, 0] = _varied(batch[:, 0], words, marks, generator)
            yield layout.batch(batch)


def _varied(ids: Tensor, words: Tensor, marks: Tensor, generator: torch.Generator) -> Tensor:
    """Rows go on as their neighbours do, or have words swapped. Marks of a start or an end stay."""
    count, length = ids.shape
    kind, chances = (torch.rand(shape, generator=generator) for shape in ((count, 1), ids.shape))
    neighbours, cuts = ids.roll(1, 0), torch.randint(length, (count, 1), generator=generator)
    spliced = neighbours.where((torch.arange(length) >= cuts) & ~torch.isin(neighbours, marks), ids)
    common = words[torch.randint(len(words), ids.shape, generator=generator)]
    rare = torch.randint(int(words.min()), int(words.max()) + 1, ids.shape, generator=generator).to(ids)
    swapped = rare.where(
        (chances < _INVENTED) & ~torch.isin(rare, marks), common.where(chances < _INVENTED + _SWAPPED, ids)
    )
    found = spliced.where(kind < _VARIED / 2, swapped)
    return found.where((kind < _VARIED) & ~torch.isin(ids, marks), ids)


def _length(row: Tensor) -> int:
    return row.shape[1]
