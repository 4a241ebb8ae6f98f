"""Keeping the methods of a transformers model right, where its layers are no longer the ones they expect."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

from sparta_tune.nn.compressed import CompressedLinear

_INITIALISED = "_is_hf_initialized"


def prepare_for(model: nn.Module, swaps: Mapping[nn.Module, Any]) -> None:
    """Before each layer in `swaps` is exchanged for its compressed one."""
    for old, new in swaps.items():
        if getattr(old, _INITIALISED, False):  # or `init_weights` would draw the values anew
            setattr(new, _INITIALISED, True)
        if getattr(old._parameters.get("weight"), _INITIALISED, False):
            setattr(new.weight, _INITIALISED, True)
    for module in model.modules():
        _untie(module, swaps)
        if hasattr(module, "save_pretrained") and any(layer in swaps for layer in module.modules()):
            # Saving would join or reorder stored vectors as it does the first checkpoint's matrices.
            vars(module)["_weight_conversions"] = []
            if hasattr(type(module), "resize_token_embeddings"):
                vars(module)["resize_token_embeddings"] = _Resize(module)


def _untie(module: Any, swaps: Mapping[nn.Module, Any]) -> None:
    """Keep a transformers model from tying a head that has its own weight now, as `tie_weights` would."""
    if not getattr(module, "all_tied_weights_keys", None):
        return
    gone = {f"{name}.weight" for name, layer in module.named_modules() if layer in swaps}
    if gone & module.all_tied_weights_keys.keys():
        own = module.get_expanded_tied_weights_keys()
        module._tied_weights_keys = {name: source for name, source in own.items() if name not in gone}
        for name in gone:
            module.all_tied_weights_keys.pop(name, None)


class _Resize:
    """A model's `resize_token_embeddings`. A compressed head becomes dense first, so its new rows can learn.

    Unlike a bound method it makes no cycle, so a large model is freed as soon as it is dropped.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __call__(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        model: Any = self._model()
        if model is None:
            raise ReferenceError("the model that resize_token_embeddings belongs to no longer exists")
        head = model.get_output_embeddings()
        if isinstance(head, CompressedLinear) and (new_num_tokens or pad_to_multiple_of):
            dense = head.to_linear()
            dense.weight.requires_grad_(model.get_input_embeddings().weight.requires_grad)
            setattr(dense, _INITIALISED, True)
            model.set_output_embeddings(dense)
        return type(model).resize_token_embeddings(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Resize, (self._model(),)
