"""A model as a function from named tensors to named tensors."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.model.pretrained import origin
from sparta_tune.model.samples.calls import Call, foreign_type, plain
from sparta_tune.model.samples.sample import Sample, tensors_in
from sparta_tune.optimizing.subject import Subject
from sparta_tune.torch_internals import map_tensors

_OF_SENTENCE_MODELS = "sentence_embedding", "scores"


class Caller(nn.Module):
    """Calls the model with its hooks. A sentence model gives only what its `encode` or `predict` would."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training, self._pools = model, False, origin.is_sentence_model(type(model))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._pools:
            return self.model(*args, **kwargs)
        found = self.model(dict(args[0]))
        return {key: found[key] for key in _OF_SENTENCE_MODELS if key in found}


class Interface:
    """Made and used in eval mode, without gradients. `tensors` are the sample's."""

    def __init__(self, subject: Subject, sample_inputs: Any) -> None:
        self.model, self.caller = subject.model, Caller(subject.model)
        call = _call(subject, sample_inputs)
        if foreign := foreign_type(call.arguments):
            raise ValueError(f"sample_inputs holds a {foreign.__name__}, and ONNX takes only tensors")
        self._arguments = args, kwargs = map_tensors(_own_copy, plain(call.arguments))
        given = [*zip(_parameters(self.model, len(args)), args, strict=True), *kwargs.items()]
        inputs = [pair for name, value in given for pair in named_tensors(value, name)]
        if not inputs or not all(tensor.numel() for _, tensor in inputs):
            raise ValueError("sample_inputs must hold a tensor, and no empty one")
        self.tensors = [tensor for _, tensor in inputs]
        self._sample = Sample(self.model, ())
        try:
            outputs = self._outputs(self.tensors)
        except Exception as error:
            raise self._sample.rejection(error) from error
        if not outputs:
            raise ValueError("the model returns no tensor")
        names = _distinct([name for name, _ in (*inputs, *outputs)])
        self.inputs, self.outputs = names[: len(inputs)], names[len(inputs) :]
        tokens = [x.shape[:2] for x in self.tensors if x.dim() > 1 and not x.is_floating_point()]
        self.axes = [2 if x.dim() == 3 or x.shape[:2] in tokens else min(1, x.dim()) for x in self.tensors]
        """How many of each input's first axes may have other sizes."""

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = dict(zip(map(id, self.tensors), tensors, strict=True))
        found: tuple[tuple[Any, ...], dict[str, Any]] = map_tensors(lambda x: given[id(x)], self._arguments)
        return found

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """None where the model takes no such inputs."""
        try:
            return [tensor for _, tensor in self._outputs(tensors)]
        except Exception:
            return None

    def size(self, axis: int) -> int:
        """The batch or the length: that of the first input which has one."""
        return next((x.shape[axis] for x, n in zip(self.tensors, self.axes, strict=True) if axis < n), 1)

    def resized(self, batch: int, length: int) -> list[Tensor]:
        """The sample, cut short or repeated."""
        return self.stretched(self.stretched(self.tensors, 0, self.size(0), batch), 1, self.size(1), length)

    def stretched(self, tensors: Sequence[Tensor], axis: int, old: int, new: int) -> list[Tensor]:
        """With a `new` size wherever that axis may have another than the `old`."""
        return [
            x.index_select(axis, torch.arange(new) % old) if axis < axes and x.shape[axis] == old else x
            for x, axes in zip(tensors, self.axes, strict=True)
        ]

    def padded(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """With the first row's last token unlike its first, in each mask of tokens."""
        found = [x.clone() for x in tensors]
        for name, x in zip(self.inputs, found, strict=True):
            if x.dim() == 2 and x.shape[1] > 1 and (x.dtype is torch.bool or name.endswith("mask")):
                x[0, -1] = x[0, -1] if x.is_floating_point() else x[0, 0] == 0
        return found

    def _outputs(self, tensors: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
        args, kwargs = self.arguments([x.clone() for x in tensors])
        with self._sample.undisturbed(), self._sample.isolated():
            return [(name, y.clone()) for name, y in named_tensors(self.caller(*args, **kwargs), "output")]


def _call(subject: Subject, inputs: Any) -> Call:
    """Of a function's calls, the largest."""
    model, is_sentence = subject.model, origin.is_sentence_model(type(subject.model))
    texts = [inputs] if isinstance(inputs, str) else inputs
    if isinstance(texts, list | tuple) and texts and all(map(_is_text, texts)):
        return subject.tokenised(texts)[0]
    sample = Sample(model, [inputs] if is_sentence and isinstance(inputs, Mapping) else inputs)
    if sample.is_function:
        with sample.undisturbed():
            sample.run()
    if not (calls := [call for call in sample.calls if not call.module]):
        raise ValueError(
            "sample_inputs never calls the model itself: give its arguments, or export the part that it calls"
        )
    return max(calls, key=lambda call: sum(map(Tensor.numel, tensors_in(call.arguments))))


def _is_text(thing: Any) -> bool:
    parts = thing if isinstance(thing, list | tuple) and len(thing) == 2 else [thing]
    return all(isinstance(part, str) for part in parts)


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _parameters(model: nn.Module, count: int) -> list[str]:
    """The names of so many positional arguments."""
    names: list[str] = []
    for one in inspect.signature(model.forward).parameters.values():
        names += [f"{one.name}_{at}" for at in range(count)] if one.kind is one.VAR_POSITIONAL else [one.name]
    return [*names, *["input"] * count][:count]


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for key, part in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from named_tensors(part, str(key))
    elif isinstance(value, list | tuple):
        for at, part in enumerate(value):
            yield from named_tensors(part, f"{name}_{at}")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from named_tensors(getattr(value, field.name), field.name)


def _distinct(names: Sequence[str]) -> list[str]:
    found: list[str] = []
    for name in names:
        while not name or name in found:
            name += "_"
        found.append(name)
    return found
