"""Where a batch says that it is padded: the masks and labels that a model's modules are called with."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, jit, nn

from sparta_tune.pruning.marks import MIXED, PADDING, TOKEN, Marks, along
from sparta_tune.torch_internals import unwatched, watching_operators

_TOKENS = ("input_ids", "inputs_embeds")
_TARGETS = ("decoder_input_ids", "decoder_inputs_embeds")
_MASKS = {
    "attention_mask": _TOKENS,
    "decoder_attention_mask": _TARGETS,
    "encoder_attention_mask": ("encoder_hidden_states",),
    "src_key_padding_mask": ("src",),
    "tgt_key_padding_mask": ("tgt",),
    "memory_key_padding_mask": ("memory",),
    "key_padding_mask": ("key", "value"),
}
"""Hugging Face's masks and torch's own, each with the arguments that it describes."""
_OF_THE_FIRST = ("attention_mask", "src_key_padding_mask", "key_padding_mask")
"""In a module that has no such arguments, these describe its first."""
_IGNORED = -100
_HIDDEN = -9000
"""An additive mask hides what is below this: -10,000 is the least in use, and bfloat16 rounds it up."""


class Padding:
    """Marks the arguments that a mask describes. From there, the marks go wherever the data does."""

    def __init__(self) -> None:
        self.marks = Marks()
        self._watch: Callable[[], Any] = lambda: None
        self._labels: Tensor | None = None
        """Which targets are real, until the decoder is called with the inputs that are made from them."""

    @contextlib.contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """For one run of the model. Its operators are watched from the first padding on."""
        with contextlib.ExitStack() as stack:
            self._watch = functools.cache(lambda: stack.enter_context(watching_operators(self.marks.follow)))
            self._labels = None
            if self.marks:
                self._watch()
            for module in model.modules():
                if not isinstance(module, jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
            yield

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        names = _parameters(type(module).forward)
        given = dict(zip(names, args, strict=False)) | kwargs
        for features in [value for value in given.values() if isinstance(value, Mapping)]:
            given = {**features, **given}
        given = {name: value for name, value in given.items() if isinstance(value, Tensor)}
        if not (given.keys() & {*_MASKS, "labels", "encoder_hidden_states"}):
            return
        with unwatched():
            self._read_labels(module, given)
            for name in [name for name in _MASKS if name in given]:
                self._read_mask(module, names, given, name)
        if self.marks:
            self._watch()

    def _read_mask(self, module: nn.Module, names: list[str], given: dict[str, Tensor], name: str) -> None:
        mask, described = given[name], [given[key] for key in _MASKS[name] if key in given]
        if not described and name in _OF_THE_FIRST and names and names[0] in given and mask.ndim <= 2:
            # Further in, as in cross-attention, a mask that is already followed need not be the first's.
            is_followed = self.marks.padding(mask) is not None and any(
                x is not mask and self.marks.padding(x) is not None for x in given.values()
            )
            described = [] if is_followed else [given[names[0]]]
        if not described:
            return
        keep = _kept(name, mask)
        if keep.ndim == 4:  # the keys that any query sees
            keep = keep.flatten(1, 2).any(1)
        attentions = [part for part in module.modules() if isinstance(part, nn.MultiheadAttention)]
        is_turned = name.endswith("key_padding_mask") and any(not part.batch_first for part in attentions)
        layouts = [keep, keep.T][:: -1 if is_turned else 1] if keep.ndim == 2 else [keep]
        for x in described:
            if any(self._mark(x, layout) for layout in layouts):
                self._mark(mask, keep, MIXED)  # a key that is kept makes no padded query real

    def _read_labels(self, module: nn.Module, given: dict[str, Tensor]) -> None:
        """Labels of -100 stand in for a mask only where a model predicts each token from those before it."""
        tokens = [given[key] for key in _TOKENS if key in given]
        if self._labels is not None and "encoder_hidden_states" in given:
            if any(self._mark(x, self._labels) for x in tokens):
                self._labels = None
        elif "labels" in given and given["labels"].ndim == 2 and _generates(module):
            is_labelled = given["labels"] != _IGNORED
            keep = is_labelled.flip(1).cumsum(1).flip(1) > 0  # a prompt, before the last label, is input
            targets = [given[key] for key in _TARGETS if key in given]
            if not getattr(getattr(module, "config", None), "is_encoder_decoder", False):
                for x in tokens * _hides_nothing(given.get("attention_mask")):
                    self._mark(x, keep | ~is_labelled.any(1, keepdim=True))
            elif _hides_nothing(given.get("decoder_attention_mask")):
                self._labels = None if targets else is_labelled
                for x in targets:
                    self._mark(x, keep)

    def _mark(self, x: Tensor, keep: Tensor, real: int = TOKEN) -> bool:
        """Whether `keep` has the shape of the leading axes of `x`."""
        fits = x.shape[: keep.ndim] == keep.shape
        if fits and not keep.all():
            self.marks.set(x, along(torch.where(keep, real, PADDING), x))
        return fits


@functools.cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _hides_nothing(mask: Tensor | None) -> bool:
    return mask is None or bool(_kept("attention_mask", mask).all())


def _generates(module: Any) -> bool:
    return bool(hasattr(module, "can_generate") and module.can_generate())


def _kept(name: str, mask: Tensor) -> Tensor:
    if mask.is_floating_point() and not (name.endswith("attention_mask") and _is_binary(mask)):
        return mask > _HIDDEN
    return mask != 0 if name.endswith("attention_mask") else mask == 0


def _is_binary(mask: Tensor) -> bool:
    return bool(mask.any() and ((mask == 0) | (mask == 1)).all())
