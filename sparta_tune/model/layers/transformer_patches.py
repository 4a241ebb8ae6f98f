"""Patches for torch's own transformer modules, which read their layers' weights and never call them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from sparta_tune.masks import Mask
from sparta_tune.model.layers import pruning_tools
from sparta_tune.model.layers.patch import Operators, Patch, is_unchanged, patch_of
from sparta_tune.nn.linear import SparseLinear, weight_and_bias
from sparta_tune.runtime.layer import Layer
from sparta_tune.runtime.linear import Linear
from sparta_tune.torch_internals import nested_like, nested_rows, nested_sizes

_STACKED = "in_proj_weight"
_FUSED = ("linear1", "linear2", "self_attn")
_SEPARATE = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


def _is_bypassable(module: Any, x: Any = None) -> bool:
    """Whether a fused dense kernel may read the weights in `module`, at any depth. None has a gradient.

    With an input `x`, that also holds where every layer would run dense at its rows.
    """
    if isinstance(module, SparseLinear):
        return module.operator is not None and module.operator.is_bypassable(module.weight, x)
    if (patch := patch_of(module)) is not None:
        for attribute, operators in patch.operators.items():
            weight = getattr(module, attribute) if operators[0].weight.imposed else None
            for operator in operators:
                if not (isinstance(operator, Linear) and operator.is_bypassable(weight, x)):
                    return False
    return all(_is_bypassable(child, x) for child in module._modules.values() if child is not None)


class AttentionPatch(Patch):
    """For nn.MultiheadAttention. Query, key and value are projected apart, as their inputs may differ."""

    @staticmethod
    def weights(module: nn.Module) -> Sequence[str]:
        if not isinstance(module, nn.MultiheadAttention):
            return []
        return [_STACKED] if module._qkv_same_embed_dim else _SEPARATE

    @staticmethod
    def stands_for(owner: type) -> bool:
        return owner is nn.MultiheadAttention

    def build(self, attribute: str, mask: Mask, imposed: bool, name: str) -> Sequence[Layer]:
        if attribute == _STACKED:
            height = mask.shape[0] // 3
            strips = [Mask(mask.strip(i * height, (i + 1) * height)) for i in range(3)]
            return [
                Linear.on_dense(strip, imposed=imposed, part=(i, 3), name=f"{name}[{'qkv'[i]}]")
                for i, strip in enumerate(strips)
            ]
        return [Linear.on_dense(mask, imposed=imposed, name=name)]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        module = self.module
        if "parametrizations" in module._modules and torch.is_grad_enabled():
            self.follow_tools()
        options = (key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
        if not (self.is_on and is_unchanged(type(module).forward)):
            return type(module).forward(self.as_masked(), query, key, value, *options)
        if hook := pruning_tools.pruning_hook(module.out_proj, "weight"):
            hook(module.out_proj, ())  # out_proj is never called, so its weight would stay stale
        if not torch.is_grad_enabled() and _is_bypassable(module, query if query is key is value else None):
            return nn.MultiheadAttention.forward(module, query, key, value, *options)
        if query.is_nested or key.is_nested or value.is_nested:
            masked = key_padding_mask is not None or attn_mask is not None
            if masked or module.training or query is not key or key is not value:
                raise ValueError("nested tensors are only for self-attention in eval mode, with no mask")
            return self._attend_nested(query, need_weights, average_attn_weights)

        if query.dim() not in (2, 3) or not query.dim() == key.dim() == value.dim():
            raise ValueError(f"{_shapes(query, key, value)}, expected all 2-D or all 3-D")
        q, k, v = (self._batch_first(self._project(i, x)) for i, x in enumerate((query, key, value)))
        if k.shape != v.shape or q.shape[0] != k.shape[0]:
            raise ValueError(f"{_shapes(query, key, value)}, whose batches or lengths differ")
        if is_causal and attn_mask is None:
            raise ValueError("is_causal is a hint about attn_mask, but attn_mask is None")
        causal = is_causal and key_padding_mask is None and not need_weights
        added = None if causal else self._additive(q, k, attn_mask, key_padding_mask, query.dim() == 3)
        y, weights = self._attend(q, k, v, added, causal, need_weights)
        if weights is not None and average_attn_weights:
            weights = weights.mean(1)
        if query.dim() == 2:
            return self._project_out(y[0]), None if weights is None else weights[0]
        return self._project_out(y if module.batch_first else y.transpose(0, 1)), weights

    def _batch_first(self, x: Tensor) -> Tensor:
        return x[None] if x.dim() == 2 else x if self.module.batch_first else x.transpose(0, 1)

    def _project(self, index: int, x: Tensor) -> Tensor:
        stacked = self.module._qkv_same_embed_dim
        attribute = _STACKED if stacked else _SEPARATE[index]
        weight, bias = weight_and_bias(self.module, attribute, "in_proj_bias")
        bias = None if bias is None else bias.chunk(3)[index]
        if attribute not in self.operators:
            return functional.linear(x, weight.chunk(3)[index] if stacked else weight, bias)
        operator: Linear = self.operators[attribute][index if stacked else 0]
        return operator.call(x, weight, bias, self.module.training)

    def _project_out(self, x: Tensor) -> Tensor:
        layer = self.module.out_proj
        if patch_of(layer) or isinstance(layer, SparseLinear):
            y: Tensor = layer.forward(x)  # as in torch, its hooks do not run
            return y
        return functional.linear(x, layer.weight, layer.bias)

    def _additive(
        self, q: Tensor, k: Tensor, attn_mask: Tensor | None, padding: Tensor | None, batched: bool
    ) -> Tensor | None:
        """Both masks as one that is added to `(batch, heads, queries, keys)` scores."""
        (batch, queries, _), keys, heads = q.shape, k.shape[1], self.module.num_heads
        added = None
        if attn_mask is not None:
            shapes = [(queries, keys), (batch * heads, queries, keys)]
            added = _to_add("attn_mask", attn_mask, shapes, q.dtype)
            added = added if added.dim() == 2 else added.reshape(batch, heads, queries, keys)
        if padding is not None:
            dropped = _to_add("key_padding_mask", padding, [(batch, keys) if batched else (keys,)], q.dtype)
            dropped = dropped.reshape(batch, 1, 1, keys)
            added = dropped if added is None else added + dropped
        return added

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, added: Tensor | None, causal: bool, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """From and to `(batch, length, width)`."""
        module, keys = self.module, k.shape[1]
        if module.bias_k is not None:
            k = torch.cat([k, module.bias_k.to(k.dtype).expand(len(k), 1, -1)], 1)
            v = torch.cat([v, module.bias_v.to(v.dtype).expand(len(v), 1, -1)], 1)
        if module.add_zero_attn:
            k, v = (functional.pad(t, (0, 0, 0, 1)) for t in (k, v))
        if added is not None and k.shape[1] > keys:
            added = functional.pad(added, (0, k.shape[1] - keys))
        q, k, v = (t.unflatten(-1, (module.num_heads, module.head_dim)).transpose(1, 2) for t in (q, k, v))
        dropout, weights = module.dropout if module.training else 0.0, None
        if need_weights:
            scores = q / math.sqrt(module.head_dim) @ k.mT
            weights = functional.dropout((scores if added is None else scores + added).softmax(-1), dropout)
            y = weights @ v
        else:
            y = functional.scaled_dot_product_attention(q, k, v, added, dropout, causal)
        return y.transpose(1, 2).flatten(2), weights

    def _attend_nested(self, x: Tensor, need_weights: bool, average: bool) -> tuple[Tensor, Tensor | None]:
        rows, lengths = nested_rows(x), nested_sizes(x)[:, 0].tolist()
        sequences = zip(*(self._project(i, rows)[None].split(lengths, 1) for i in range(3)), strict=True)
        found = [self._attend(q, k, v, None, False, need_weights) for q, k, v in sequences]
        y = nested_like(x, self._project_out(torch.cat([part for part, _ in found], 1)[0]))
        if not need_weights:
            return y, None
        squares = [square for _, square in found if square is not None]
        weights = torch.cat([functional.pad(w, (0, max(lengths) - w.shape[-1]) * 2) for w in squares])
        return y, weights.mean(1) if average else weights


def _shapes(query: Tensor, key: Tensor, value: Tensor) -> str:
    return (
        f"query, key and value have shapes {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
    )


def _to_add(name: str, mask: Tensor, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> Tensor:
    """In torch's own masks, True means drop."""
    if tuple(mask.shape) not in shapes:
        raise ValueError(f"{name} has shape {tuple(mask.shape)}, expected {' or '.join(map(str, shapes))}")
    if mask.dtype is torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -math.inf)
    if not mask.is_floating_point():
        raise TypeError(f"{name} is {mask.dtype}, expected bool or floating point")
    return mask.to(dtype)


class EncoderLayerPatch(Patch):
    """Switches off nn.TransformerEncoderLayer's fused path for as long as one of its layers must be called.

    `activation_relu_or_gelu` serves only to choose that path, so it is the switch. Threads share it, so it
    must not depend on their own state, such as their input or whether gradients are enabled.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module, name)
        self.activation = module.activation_relu_or_gelu

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if self.is_on and not module.training:
            wanted = self.activation if self._may_fuse(None) else 0
            if module.activation_relu_or_gelu != wanted:
                module.activation_relu_or_gelu = wanted
            is_torchs = type(module).forward is nn.TransformerEncoderLayer.forward
            if not wanted and args and is_torchs and not is_compiling() and self._may_fuse(args[0]):
                module = object.__new__(type(module))  # a view of it, for this call alone
                vars(module).update(vars(self.module), activation_relu_or_gelu=self.activation)
        return type(module).forward(module, *args, **kwargs)

    def _may_fuse(self, x: Any) -> bool:
        layers = self.module._modules
        return all(_is_bypassable(layers[name], x) for name in _FUSED if layers.get(name) is not None)

    def switch(self, operators: Operators | None) -> None:
        super().switch(operators)
        self.module.activation_relu_or_gelu = 0 if self.is_on else self.activation
