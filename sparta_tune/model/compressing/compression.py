"""`compress`: swapping linear layers for `CsrLinear` and `BitmapLinear`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.checkpoints import Compressed
from sparta_tune.masks import BitmapMask, Mask
from sparta_tune.model.compressing import huggingface_methods
from sparta_tune.model.compressing.compact import Compact, compact, lowers, require_layout, warn_of_left
from sparta_tune.model.layers import discovery, pruning_tools
from sparta_tune.model.layers.layer_patches import LinearPatch
from sparta_tune.model.layers.patch import patch_of
from sparta_tune.model.layers.precision import Precision, Precisions
from sparta_tune.model.layers.unserved import LEAST_SPARSITY, unserved
from sparta_tune.model.layers.weight_reads import read_by_parents
from sparta_tune.model.samples.sample import require_module
from sparta_tune.nn import bitmap_state, csr
from sparta_tune.nn.bitmap import BitmapLinear
from sparta_tune.nn.csr import CsrLinear
from sparta_tune.nn.foreign import is_conv1d
from sparta_tune.nn.linear import SparseLinear
from sparta_tune.ops.bitmap import new_values, parts
from sparta_tune.runtime.dispatch import Slot
from sparta_tune.runtime.linear import Linear
from sparta_tune.runtime.tensors import has_memory
from sparta_tune.torch_internals import read_address

_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_is_full_backward_hook",
)


def compress(
    model: nn.Module,
    *,
    layout: str | None = None,
    precision: Precision = None,
    like: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Swap linear layers for ones that store less, in place, and warn of each pruned one that stays dense.

    Weights that are tied, or that a parent's code reads, stay as they are. Returns the model, or the new
    layer if the model is itself one. Optimizers must be made afterwards. On an error, nothing has changed.

    Args:
        layout: "csr" for `CsrLinear`, which keeps a layer's winners, "bitmap" for `BitmapLinear`, or
            "smallest" for whichever is. The default is "csr", and with a precision "smallest".
        precision: "bfloat16" or "int8" to store values in, or a mapping as `tune` takes it. Unpruned layers
            take part too, and an output head that is tied to an embedding gets a copy of its own.
        like: The state_dict of a compressed model. Exactly the layers that it holds compressed are swapped,
            with its patterns and values, so that it then loads into this model.
    """
    modules, precisions = (
        dict(require_module(model).named_modules(remove_duplicate=False)),
        Precisions(precision),
    )
    if like is not None and (layout or precisions):
        raise ValueError("like gives each layer's layout and precision, so it takes neither")
    layout = ("smallest" if precisions else "csr") if layout is None else layout
    require_layout(layout, bool(precisions))
    precisions.require_matches([name for name, module in modules.items() if is_linear(module)])
    with torch.no_grad():
        if like is not None:
            return swap(model, _as_saved(modules, like))
        compressor = Compressor(model, layout, precisions)
        compressor.add_the_rest()
    warn_of_left("compress", compressor.left)
    return swap(model, compressor.swaps)


def swap(model: nn.Module, swaps: Mapping[nn.Module, Compact]) -> nn.Module:
    for old, new in swaps.items():
        new.train(old.training)
        _take_hooks(old, new)
    huggingface_methods.prepare_for(model, swaps)
    for module in list(model.modules()):
        for name, child in module._modules.items():
            if child is not None and child in swaps:
                module._modules[name] = swaps[child]
    return swaps.get(model, model)


class Compressor:
    """Builds the new layers of a model, and changes nothing."""

    def __init__(self, model: nn.Module, layout: str, precisions: Precisions) -> None:
        self.swaps: dict[nn.Module, Compact] = {}
        self.left: dict[str, str] = {}
        """Why each layer stays dense that is pruned, or that `precision` names."""
        self._layout, self._precisions, self._seen = layout, precisions, set[nn.Module]()
        self._names = {module: name for name, module in model.named_modules()}
        self._read, self._owners = read_by_parents(model), defaultdict(list)
        for module in self._names:
            for parameter in module.parameters(recurse=False):
                self._owners[_memory(parameter)].append(module)

    def add_the_rest(self) -> None:
        for module, name in self._names.items():
            if module in self._seen or module in self.swaps:
                continue
            if LinearPatch.weights(module) or is_linear(module):
                self.add(module, pruning_tools.effective_weight(module, "weight"))
            elif discovery.kind_of(module):
                for attribute, sparsity, _ in unserved(module):
                    if sparsity:
                        self.left[f"{name}.{attribute}".lstrip(".")] = (
                            "only a linear layer has a compressed form"
                        )

    def leave(self, module: nn.Module, reason: str) -> None:
        """Keep a linear layer dense."""
        self._seen.add(module)
        if self._precisions.of(name := self._names[module]):
            self.left[name] = reason

    def add(self, module: nn.Module, weight: Tensor) -> bool:
        """Whether a linear layer with this weight has been given a new one."""
        self._seen.add(module)
        name = self._names[module]
        if not has_memory(weight) or not weight.is_floating_point() or weight.itemsize == 1:
            self.left[name] = "its weight is not an ordinary floating-point tensor with values"
            return False
        if not weight.numel():
            return False
        precision = self._precisions.of(name) if lowers(weight, self._precisions.of(name)) else None
        matrix = weight.T if _is_transposed(module) else weight
        mask, operator = _pattern(module, weight, matrix)
        if mask is None or not (precision or mask.sparsity):
            return False
        sources = [p for name, p in module.named_parameters() if "bias" not in name]
        layer = self._obstacle(module, sources, precision)
        trainable = any(p.requires_grad for p in sources)
        try:
            found = layer or compact(matrix, mask, _bias(module), self._layout, precision, trainable)
        except ValueError as error:
            raise ValueError(f"layer {name!r}: {error}") from error
        if isinstance(found, str):
            if precision or mask.sparsity >= LEAST_SPARSITY - 1 / weight.numel():
                self.left[name] = found
            return False
        if operator and isinstance(found, CsrLinear):
            vars(found.operator).update({n: s for n, s in vars(operator).items() if isinstance(s, Slot)})
            found.operator.pack(found.weight)
        self.swaps[module] = found
        return True

    def _obstacle(self, module: nn.Module, sources: list[nn.Parameter], precision: str | None) -> str:
        if not is_linear(module):
            return discovery.obstacle(LinearPatch, module)
        if module in self._read:
            return "its parent reads its weight"
        if pruning_tools.is_opaque(module, "weight"):
            return "its weight is computed by other code"
        others = [owner for p in sources if len(owners := self._owners[_memory(p)]) > 1 for owner in owners]
        is_head = precision and all(owner is module or isinstance(owner, nn.Embedding) for owner in others)
        return "its weight is tied to another's" if others and not is_head else ""


def _pattern(module: Any, weight: Tensor, matrix: Tensor) -> tuple[Mask | None, Linear | None]:
    """The `(out, in)` mask, and the operator that already runs it. All zeros is how some layers start."""
    patch = patch_of(module)
    operator: Linear | None = patch.operators["weight"][0] if patch else vars(module).get("operator")
    if (
        operator
        and operator.weight.mask.sparsity
        and (operator.weight.imposed or operator.weight.conforms(weight))
    ):
        return operator.weight.mask, operator
    if (left := pruning_tools.tool_mask(module, "weight")) is not None:
        kept = left.detach().expand_as(weight)
        return BitmapMask.from_nonzeros(kept.T if _is_transposed(module) else kept), None
    found = BitmapMask.from_nonzeros(matrix)
    return found if found.nnz else None, None


def is_linear(module: nn.Module) -> bool:
    if isinstance(module, SparseLinear):
        return module.operator is not None and type(module).forward is SparseLinear.forward
    return bool(LinearPatch.weights(module)) and not discovery.obstacle(LinearPatch, module)


def _is_transposed(module: nn.Module) -> bool:
    return module.transposed if isinstance(module, SparseLinear) else is_conv1d(module)


def _memory(parameter: Tensor) -> Any:
    """Equal for tied weights, including those tied through `.data`."""
    return (parameter.device, read_address(parameter)) if has_memory(parameter) else id(parameter)


def _bias(module: Any) -> Tensor | None:
    """The parameter itself, or a new one where a tool computes the bias."""
    if module.bias is None or isinstance(module.bias, nn.Parameter):
        return module.bias
    trainable = any(p.requires_grad for name, p in module.named_parameters() if "bias" in name)
    return nn.Parameter(pruning_tools.effective_weight(module, "bias").detach().clone(), trainable)


def _as_saved(modules: dict[str, Any], state: Mapping[str, Any]) -> dict[nn.Module, Compact]:
    if not isinstance(state, Mapping):
        raise TypeError(f"like must be a state_dict, not {type(state).__name__}")
    swaps: dict[nn.Module, Compact] = {}
    for key in state:
        name, _, last = key.rpartition(".")
        module: Any = modules.get(name)
        kind, prefix = {"crow_indices": CsrLinear, "bitmap": BitmapLinear}.get(last), key.removesuffix(last)
        if (
            kind is None
            or isinstance(module, kind)
            or (kind is BitmapLinear and prefix + "header" not in state)
        ):
            continue
        if module is None or not is_linear(module):
            found = "no such module" if module is None else f"a {type(module).__name__} there"
            raise ValueError(f"the checkpoint holds {name!r} as a {kind.__name__}, but the model has {found}")
        try:
            swaps[module] = _saved_layer(module, state, prefix, kind)
        except ValueError as error:
            raise ValueError(f"the checkpoint's layer {name!r}: {error}") from error
    return swaps


def _saved_layer(module: Any, state: Mapping[str, Any], prefix: str, kind: type) -> Compact:
    weight, has_bias = module.weight, module.bias is not None
    shape = tuple(weight.shape[:: -1 if _is_transposed(module) else 1])
    if kind is CsrLinear:
        mask = csr.read_pattern(state, prefix, shape, has_bias)
        return saved_layer(module, Compressed(mask, state[prefix + "weight"], state[prefix + "weight"].dtype))
    return saved_layer(module, Compressed(*bitmap_state.read(state, prefix, shape, has_bias)))


def saved_layer(module: Any, saved: Compressed) -> Compact:
    """The layer to stand in place of `module`, with a copy of the values."""
    weight, (values, scales) = module.weight, parts(saved.stored)
    dtype = saved.storage_for(weight.dtype)
    if not isinstance(saved.mask, BitmapMask):
        own = nn.Parameter(values.detach().to(weight.device, dtype, copy=True), weight.requires_grad)
        return CsrLinear.from_values(saved.mask, own, _bias(module))
    values = new_values(saved.mask, dtype, weight.device).copy_(values)
    stored = values if scales is None else (values, scales.to(weight.device, copy=True).contiguous())
    layer = BitmapLinear.from_stored(saved.mask, stored, _bias(module), weight.dtype)
    layer.weight.requires_grad_(weight.requires_grad and dtype.is_floating_point)
    return layer


def _take_hooks(old: nn.Module, new: nn.Module) -> None:
    """The same dictionaries, so that users' handles still work. A pruning tool's stay behind."""
    vars(new).update({name: vars(old)[name] for name in _HOOKS})
    pruning = [pruning_tools.pruning_hook(old, name) for name in ("weight", "bias")]
    if any(pruning):
        kept = [(key, hook) for key, hook in old._forward_pre_hooks.items() if hook not in pruning]
        new._forward_pre_hooks = type(old._forward_pre_hooks)(kept)
