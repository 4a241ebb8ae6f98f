"""`compress`: swapping pruned linear layers for `CsrLinear`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.masks import Mask
from sparta_tune.model import discovery, pruning_tools
from sparta_tune.model.layer_patches import LinearPatch
from sparta_tune.model.patch import patch_of
from sparta_tune.model.sample import require_module
from sparta_tune.model.weight_reads import read_by_parents
from sparta_tune.nn.csr import CsrLinear, read_pattern
from sparta_tune.nn.linear import SparseLinear
from sparta_tune.runtime.dispatch import Slot
from sparta_tune.runtime.linear import Linear
from sparta_tune.runtime.tensors import has_memory
from sparta_tune.sparsify.layers import is_conv1d
from sparta_tune.torch_internals import read_address

_INDEX_BYTES = 4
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


def compress(model: nn.Module, *, like: Mapping[str, Any] | None = None) -> nn.Module:
    """Swap linear layers for `CsrLinear` wherever that is smaller, in place, and keep their winners.

    Weights that are tied, or that a parent's code reads, stay as they are. Returns the model, or the new
    layer if the model is itself one. Optimizers must be made afterwards. On an error, nothing has changed.

    Args:
        like: The state_dict of a compressed model. Exactly the layers that it holds as `CsrLinear` are
            swapped, with its patterns and values, so that it then loads into this model.
    """
    modules = dict(require_module(model).named_modules(remove_duplicate=False))
    with torch.no_grad():
        swaps = _smaller(model) if like is None else _as_saved(modules, like)
    for old, new in swaps.items():
        new.train(old.training)
        _take_hooks(old, new)
    for module in modules.values():
        for name, child in module._modules.items():
            if child in swaps:
                module._modules[name] = swaps[child]
    return swaps.get(model, model)


def _is_linear(module: nn.Module) -> bool:
    if isinstance(module, SparseLinear):
        return module.operator is not None and type(module).forward is SparseLinear.forward
    return bool(LinearPatch.weights(module)) and not discovery.obstacle(LinearPatch, module)


def _is_transposed(module: nn.Module) -> bool:
    return module.transposed if isinstance(module, SparseLinear) else is_conv1d(module)


def _smaller(model: nn.Module) -> dict[nn.Module, CsrLinear]:
    owners = Counter(_memory(p) for module in model.modules() for p in module.parameters(recurse=False))
    read = read_by_parents(model)
    swaps = {}
    for module in filter(_is_linear, model.modules()):
        sources = [p for name, p in module.named_parameters() if "bias" not in name]
        if (
            module in read
            or pruning_tools.is_opaque(module, "weight")
            or any(owners[_memory(p)] > 1 for p in sources)
        ):
            continue
        trainable = any(p.requires_grad for p in sources)
        if layer := _compressed(module, pruning_tools.effective_weight(module, "weight"), trainable):
            swaps[module] = layer
    return swaps


def _memory(parameter: Tensor) -> Any:
    """Equal for tied weights, including those tied through `.data`."""
    return (parameter.device, read_address(parameter)) if has_memory(parameter) else id(parameter)


def _compressed(module: Any, weight: Tensor, trainable: bool) -> CsrLinear | None:
    if not has_memory(weight) or not weight.is_floating_point():
        return None
    patch = patch_of(module)
    operator: Linear | None = patch.operators["weight"][0] if patch else vars(module).get("operator")
    transposed = _is_transposed(module)
    if operator and (operator.weight.imposed or operator.weight.conforms(weight)):
        mask = operator.weight.mask
    elif found := discovery.pruned_mask(module, "weight", weight):
        mask, operator = found.T if transposed else found, None
    else:
        return None
    if mask.nnz * weight.itemsize + (mask.nnz + mask.shape[0] + 1) * _INDEX_BYTES >= weight.nbytes:
        return None
    values = (weight.T if transposed else weight).take(
        torch.from_numpy(mask.flat_indices()).to(weight.device)
    )
    layer = CsrLinear.from_values(mask, nn.Parameter(values, trainable), _bias(module))
    if operator:
        vars(layer.operator).update({n: s for n, s in vars(operator).items() if isinstance(s, Slot)})
        layer.operator.pack(layer.weight)
    return layer


def _bias(module: Any) -> Tensor | None:
    """The parameter itself, or a new one where a tool computes the bias."""
    if module.bias is None or isinstance(module.bias, nn.Parameter):
        return module.bias
    trainable = any(p.requires_grad for name, p in module.named_parameters() if "bias" in name)
    return nn.Parameter(pruning_tools.effective_weight(module, "bias").detach().clone(), trainable)


def _as_saved(modules: dict[str, Any], state: Mapping[str, Any]) -> dict[nn.Module, CsrLinear]:
    if not isinstance(state, Mapping):
        raise TypeError(f"like must be a state_dict, not {type(state).__name__}")
    swaps = {}
    for key in state:
        name, _, last = key.rpartition(".")
        module: Any = modules.get(name)
        if last != "crow_indices" or isinstance(module, CsrLinear):
            continue
        if module is None or not _is_linear(module):
            found = "no such module" if module is None else f"a {type(module).__name__} there"
            raise ValueError(f"the checkpoint holds {name!r} as a CsrLinear, but the model has {found}")
        prefix, weight = key.removesuffix(last), module.weight
        shape = tuple(weight.shape[:: -1 if _is_transposed(module) else 1])
        try:
            mask: Mask = read_pattern(state, prefix, shape, module.bias is not None)
        except ValueError as error:
            raise ValueError(f"the checkpoint's layer {name!r}: {error}") from error
        values = state[prefix + "weight"].to(weight.device, weight.dtype, copy=True)
        swaps[module] = CsrLinear.from_values(mask, nn.Parameter(values, weight.requires_grad), _bias(module))
    return swaps


def _take_hooks(old: nn.Module, new: nn.Module) -> None:
    """The same dictionaries, so that users' handles still work. A pruning tool's stay behind."""
    vars(new).update({name: vars(old)[name] for name in _HOOKS})
    pruning = [pruning_tools.pruning_hook(old, name) for name in ("weight", "bias")]
    if any(pruning):
        kept = [(key, hook) for key, hook in old._forward_pre_hooks.items() if hook not in pruning]
        new._forward_pre_hooks = type(old._forward_pre_hooks)(kept)
