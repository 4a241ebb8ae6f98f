"""Putting `SparseAttention` into a Hugging Face encoder, through transformers' attention interface."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from sparta_tune.masks import Mask, MaskLike, as_mask
from sparta_tune.model.pretrained import saved_attention
from sparta_tune.model.pretrained.inputs import guesses
from sparta_tune.nn import SparseAttention

IMPLEMENTATION = "sparta_tune"
_UNSUPPORTED = ("position_bias", "softcap", "s_aux", "sliding_window", "head_mask")
"""Arguments by which some models change the scores."""


def use_sparse_attention(model: Any, mask: MaskLike) -> Any:
    """Make every self-attention of a transformers encoder attend only where `mask` is True, and return it.

    `mask` is `(length, length)` or `(heads, length, length)`, and inputs must be padded to that length. The
    model's `attention_mask` still drops padding. `tune` then finds the new modules, and
    `model.set_attn_implementation("sdpa")` switches them off. `save_pretrained` saves the patterns, and
    `sparta_tune.from_pretrained` puts them back.

    The model runs once on a small input, and one that cannot be served raises `ValueError`, unchanged.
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
    if obstacle := _obstacle(model, pattern):
        raise ValueError(f"use_sparse_attention cannot serve {name}: {obstacle}")
    model.set_attn_implementation(IMPLEMENTATION)
    for layer, module in zip(layers, modules, strict=True):
        if earlier := layer._modules.get("sparse_attention"):
            module.operator.start_from(earlier.operator)
        layer.sparse_attention = module.train(layer.training)
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and _layers(part):
            setattr(part.config, saved_attention.FIELD, True)
            vars(part)["save_pretrained"] = functools.partial(_save_pretrained, part)
    return model


def use_saved_patterns(model: Any, patterns: Mapping[str, Mask]) -> None:
    """`patterns` are by the names of `_layers`."""
    layers = _layers(model)
    if odd := sorted(layers.keys() ^ patterns.keys()):
        raise ValueError(
            f"the saved patterns of sparse attention do not fit {type(model).__name__}: "
            f"{odd[0]} is only in the {'model' if odd[0] in layers else 'checkpoint'}"
        )
    use_sparse_attention(model, first := next(iter(patterns.values())))
    for name, pattern in patterns.items():
        if pattern != first:
            layers[name].sparse_attention.set_mask(pattern)


def _layers(model: Any) -> dict[str, Any]:
    """The attention layers, by names that are the same under any head."""
    prefix = f"{model.base_model_prefix}."
    return {
        name.removeprefix(prefix): module for name, module in model.named_modules() if _uses_interface(module)
    }


def _save_pretrained(
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """With the patterns that the model runs now, which are none once it has been switched off."""
    patterns = {
        name: layer.sparse_attention.mask
        for name, layer in _layers(model).items()
        if getattr(layer, "config", model.config)._attn_implementation == IMPLEMENTATION
    }
    numbers, tensors = saved_attention.written(patterns)
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if saved_attention.FIELD in (fields := getattr(getattr(module, "config", 0), "__dict__", {})):
                undo.callback(fields.__setitem__, saved_attention.FIELD, fields.pop(saved_attention.FIELD))
        if patterns:
            setattr(model.config, saved_attention.FIELD, numbers)
            state_dict = {**(model.state_dict() if state_dict is None else state_dict), **tensors}
        return type(model).save_pretrained(
            model, save_directory, is_main_process, state_dict, *args, **kwargs
        )


class EncoderAttention(SparseAttention):
    """A process that unpickles one gets the functions registered too."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        _register()
        super().__setstate__(state)


class _Probe(nn.Module):
    """Stands in for `SparseAttention`, and notes the heads, queries and keys of each call."""

    scale = None

    def __init__(self) -> None:
        super().__init__()
        self.sizes: set[tuple[int, ...]] = set()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None) -> Tensor:
        _, heads, queries, _ = query.shape
        if key_mask is not None and (key_mask.is_floating_point() or key_mask.shape[1] != key.shape[2]):
            raise ValueError("its attention is given a mask that is not the keys' padding")
        self.sizes.add((heads, queries, key.shape[2]))
        return value.new_zeros(*query.shape[:-1], value.shape[-1])


def _obstacle(model: Any, pattern: Mask) -> str:
    """Why the model cannot be served, or "". Only a call shows what it asks of its attention."""
    with _probed(model):
        configs = [
            getattr(layer, "config", model.config) for layer in model.modules() if _uses_interface(layer)
        ]
        if any(config._attn_implementation != IMPLEMENTATION for config in configs):
            return "it does not let its attention implementation be changed"
    for inputs in guesses(model):
        with _probed(model) as probe:
            error = _error_from(model, inputs)
        if error is None:
            if probe.sizes:
                return _misfit(probe.sizes, pattern)
        elif _error_from(model, inputs) is None:  # so the guess was not at fault
            return str(error) or repr(error)
    return next(filter(None, (_obstacle(part, pattern) for part in _inner_models(model))), "")


def _misfit(sizes: set[tuple[int, ...]], pattern: Mask) -> str:
    if len(lengths := {length for _, *both in sizes for length in both}) > 1:
        return f"its attention runs at several lengths, such as {min(lengths)} and {max(lengths)}"
    heads = sorted({heads for heads, *_ in sizes})
    if pattern.ndim > 2 and pattern.shape[-3] != 1 and heads != [pattern.shape[-3]]:
        return f"the mask has {pattern.shape[-3]} heads, and its attention has {heads[-1]}"
    return ""


def _inner_models(module: nn.Module) -> Iterator[Any]:
    from transformers import PreTrainedModel

    for child in module.children():
        if not isinstance(child, PreTrainedModel):
            yield from _inner_models(child)
        elif any(map(_uses_interface, child.modules())):
            yield child


@contextlib.contextmanager
def _probed(model: Any) -> Iterator[_Probe]:
    probe = _Probe()
    with contextlib.ExitStack() as undo:
        owned = [
            module.config
            for module in model.modules()
            if hasattr(getattr(module, "config", 0), "sub_configs")
        ]
        for config in owned:  # which grows, as the loop finds those within
            owned += filter(None, (getattr(config, key, None) for key in config.sub_configs))
            undo.callback(setattr, config, "_attn_implementation_internal", config._attn_implementation)
        for layer in filter(_uses_interface, list(model.modules())):
            undo.callback(setattr, layer, "_modules", layer._modules)
            layer._modules = {**layer._modules, "sparse_attention": probe}
        model.set_attn_implementation(IMPLEMENTATION)
        yield probe


def _error_from(model: Any, inputs: dict[str, Tensor]) -> Exception | None:
    """What a call raises. It leaves no trace in the model's modes or buffers, or in torch's random state."""
    modes = {module: module.training for module in model.modules()}
    devices = [model.device] if model.device.type == "cuda" else []
    try:
        with torch.no_grad(), torch.random.fork_rng(devices), warnings.catch_warnings(action="ignore"):
            model.eval()(**inputs)
    except Exception as error:
        return error
    finally:
        for module, mode in modes.items():
            module.training = mode
    return None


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
    if others.get("is_causal"):
        raise NotImplementedError(f"sparse attention cannot make {type(module).__name__} causal")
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
