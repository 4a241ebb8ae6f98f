"""Users' batches: checking them, running a model on them, and telling their tokens from their padding."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, jit, nn

_KEEPS = "attention_mask"
_DROPS = ("src_key_padding_mask", "tgt_key_padding_mask")
_MEMORIES = {"encoder_hidden_states": "encoder_attention_mask", "memory": "memory_key_padding_mask"}
"""A decoder's argument that holds the encoder's output, and the one that holds its mask."""


def require_batches(batches: Any, name: str) -> None:
    if isinstance(batches, Tensor | Mapping | str | bytes) or not isinstance(batches, Iterable):
        raise TypeError(
            f"{name} must be an iterable of batches, not one {type(batches).__name__}; "
            "put a single batch in a list"
        )


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout, and with batch norms' statistics fixed."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextlib.contextmanager
def layer_by_layer() -> Iterator[None]:
    """Without torch's fused transformer, which calls no layer, packs its tokens and fails under autocast."""
    before = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


class Padding:
    """Follows the padding masks that a model's modules are called with: Hugging Face's, and torch's own."""

    def __init__(self) -> None:
        self._scopes: list[tuple[Tensor | None, bool]] = []
        """For each module now running: which of `(batch, length)` are tokens, and whether length is first."""
        self._memories: list[tuple[Tensor, Tensor | None]] = []
        self._seen: list[tuple[Tensor | None, bool]] = []

    @contextlib.contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """For one run of the model."""
        self._scopes, self._memories, self._seen = [], [], []
        with contextlib.ExitStack() as stack:
            for module in model.modules():
                if not isinstance(module, jit.ScriptModule) and _parameters(type(module).forward):
                    stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def tokens(self, x: Tensor) -> Tensor | None:
        """Which rows of a layer's input are tokens. None stands for all of them."""
        keep, length_first = self._scopes[-1] if self._scopes else self._last()
        keep = next((mask for memory, mask in self._memories if memory is x), keep)
        return _fitted(keep, length_first, x)

    def output_tokens(self, output: Tensor) -> Tensor | None:
        """The same for an output of the run that has just ended."""
        return _fitted(*self._last(), output)

    def _last(self) -> tuple[Tensor | None, bool]:
        return self._seen[-1] if self._seen else (None, False)

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        given = dict(zip(_parameters(type(module).forward), args, strict=False)) | kwargs
        masks = {name: _kept(name, given.get(name)) for name in (_KEEPS, *_DROPS, *_MEMORIES.values())}
        keep = next((masks[name] for name in (_KEEPS, *_DROPS) if masks[name] is not None), None)
        is_decoder = False
        for memory, name in _MEMORIES.items():
            if isinstance(given.get(memory), Tensor) and all(
                given[memory] is not m for m, _ in self._memories
            ):
                self._memories.append((given[memory], masks[name]))
                is_decoder = True  # so the encoder's mask, further out, is not its own
        if keep is not None or is_decoder:
            attentions = (part for part in module.modules() if isinstance(part, nn.MultiheadAttention))
            self._seen.append((keep, any(not part.batch_first for part in attentions)))
            self._scopes.append(self._seen[-1])
        else:
            self._scopes.append(self._scopes[-1] if self._scopes else (None, False))

    def _leave(self, *_: Any) -> None:
        del self._scopes[-1:]


@functools.cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    """The names of `forward`'s parameters, if one of them is a padding mask."""
    names = list(inspect.signature(forward).parameters)[1:]
    return names if {_KEEPS, *_DROPS} & set(names) else []


def _kept(name: str, mask: Any) -> Tensor | None:
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return None
    is_additive = mask.is_floating_point() and not (mask > 0).any()
    return mask > 0 if name.endswith(_KEEPS) and not is_additive else mask == 0


def _fitted(keep: Tensor | None, length_first: bool, x: Tensor) -> Tensor | None:
    if keep is None or keep.all():
        return None
    keep = keep.T if length_first else keep
    return keep.flatten().to(x.device) if x.shape[:-1] in (keep.shape, (keep.numel(),)) else None
