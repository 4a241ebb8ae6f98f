"""Putting `SparseAttention` into a Hugging Face encoder, through transformers' attention interface."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from sparta_tune.masks import MaskLike, as_mask
from sparta_tune.nn import SparseAttention

IMPLEMENTATION = "sparta_tune"
_UNSUPPORTED = ("position_bias", "softcap", "s_aux", "sliding_window", "head_mask")
"""Arguments by which some models change the scores."""


def use_sparse_attention(model: Any, mask: MaskLike) -> Any:
    """Make every self-attention of a transformers encoder attend only where `mask` is True, and return it.

    `mask` is `(length, length)` or `(heads, length, length)`, and inputs must be padded to that length. The
    model's `attention_mask` still drops padding. `tune` then finds the new modules, and
    `model.set_attn_implementation("sdpa")` switches them off.
    """
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"use_sparse_attention takes a transformers model, not {type(model).__name__}")
    name = type(model).__name__
    pattern = as_mask(mask, what="the attention mask", allow_float=False)
    layers = [module for module in model.modules() if _uses_interface(module)]
    if not layers:
        raise ValueError(f"{name} does not compute its attention through transformers' attention interface")
    decodes = getattr(model.config, "is_encoder_decoder", False) or getattr(model.config, "is_decoder", False)
    if decodes or any(getattr(layer, "is_causal", False) for layer in layers):
        raise ValueError(f"use_sparse_attention takes an encoder, but {name} has a decoder's attention")
    modules = [EncoderAttention(pattern, scale=getattr(layer, "scaling", None)) for layer in layers]

    _register()
    model.set_attn_implementation(IMPLEMENTATION)
    if model.config._attn_implementation != IMPLEMENTATION:
        raise ValueError(f"{name} does not let its attention implementation be changed")
    for layer, module in zip(layers, modules, strict=True):
        if earlier := layer._modules.get("sparse_attention"):
            module.operator.start_from(earlier.operator)
        layer.sparse_attention = module.train(layer.training)
    return model


class EncoderAttention(SparseAttention):
    """A process that unpickles one gets the functions registered too."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        _register()
        super().__setstate__(state)


def _uses_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(IMPLEMENTATION, _attend)
    # Without a mask function of the same name, transformers passes no mask, and padding would be attended to.
    AttentionMaskInterface.register(IMPLEMENTATION, _key_mask)


def _key_mask(*, mask_function: Any, attention_mask: Tensor | None = None, **others: Any) -> Tensor | None:
    from transformers.masking_utils import bidirectional_mask_function

    if mask_function is not bidirectional_mask_function:
        raise NotImplementedError(
            "sparse attention takes only padding, but the model asks for a causal, windowed or packed mask"
        )
    return attention_mask


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            raise NotImplementedError(f"sparse attention cannot apply {type(module).__name__}'s {name}")
    if attention_mask is not None and attention_mask.dim() != 2:
        raise ValueError(
            f"sparse attention takes an attention_mask of (batch, length), not {tuple(attention_mask.shape)}"
        )
    sparse: Any = module._modules.get("sparse_attention")
    if sparse is None or dropout:  # another model that shares the config; or dropout, which no kernel applies
        keep = None if sparse is None else _dense(sparse, query.device)
        if attention_mask is not None:
            keys = attention_mask[:, None, None]
            keep = keys if keep is None else keep & keys
        grouped = key.shape[1] != query.shape[1]
        y = scaled_dot_product_attention(query, key, value, keep, dropout, scale=scaling, enable_gqa=grouped)
    else:
        usual = query.shape[-1] ** -0.5
        wanted, built = (usual if scale is None else scale for scale in (scaling, sparse.scale))
        y = sparse(query if wanted == built else query * (wanted / built), key, value, attention_mask)
    return y.transpose(1, 2).contiguous(), None


@torch.compiler.assume_constant_result
def _dense(sparse: SparseAttention, device: torch.device) -> Tensor:
    return sparse.mask.to_dense(device)
