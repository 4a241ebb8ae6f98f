"""Finding the layers of a model that are pruned, and saying why others are left alone."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.masks import Mask
from sparta_tune.model.layers import pruning_tools
from sparta_tune.model.layers.layer_patches import ConvPatch, LinearPatch
from sparta_tune.model.layers.patch import Operators, Patch, is_patchable, patch_of, weight_name
from sparta_tune.model.layers.precision import Precisions
from sparta_tune.model.layers.transformer_patches import AttentionPatch, EncoderLayerPatch
from sparta_tune.model.layers.unserved import is_pruned, unserved
from sparta_tune.nn.bitmap import BitmapLinear
from sparta_tune.nn.conv import SparseConv
from sparta_tune.nn.linear import SparseLinear, full_mask, weight_mask_of, zeros_mask
from sparta_tune.runtime.operator import Operator
from sparta_tune.runtime.tensors import has_memory

KINDS: list[type[Patch]] = [LinearPatch, AttentionPatch, ConvPatch]

Given = dict[tuple[nn.Module, str], Mask]


@dataclass
class Findings:
    patches: dict[nn.Module, tuple[Patch, Operators | None]] = field(default_factory=dict)
    """What the patch of each plain layer should run from now on. None switches it off."""
    masks: dict[SparseLinear | SparseConv, Mask | None] = field(default_factory=dict)
    """New masks for sparse modules. None stands for the weight's zeros."""
    skipped: dict[str, tuple[float, str]] = field(default_factory=dict)
    """The sparsity of each pruned weight that is left alone, and the reason."""

    def is_patched(self, module: nn.Module) -> bool:
        return self.patches[module][1] is not None if module in self.patches else bool(patch_of(module))


@dataclass(frozen=True)
class Site:
    """An operator's place in a model."""

    name: str
    module: nn.Module
    operator: Operator
    attribute: str = "weight"

    @property
    def weight(self) -> Tensor:
        """Only a `Layer` has one."""
        return pruning_tools.effective_weight(self.module, self.attribute)

    @property
    def input_dtype(self) -> torch.dtype:
        """What a `Layer` expects outside autocast."""
        return self.module.input_dtype if isinstance(self.module, BitmapLinear) else self.weight.dtype


def sites(model: nn.Module) -> list[Site]:
    """Every sparse operator in the model."""
    found: dict[Operator, Site] = {}
    for name, module in model.named_modules():
        here = [Site(name, module, value) for value in vars(module).values() if isinstance(value, Operator)]
        if patch := patch_of(module):
            for attribute, operator in patch.each():
                # The layer may have had another name when it was patched. What follows that names a part.
                part = operator.weight.name.removeprefix(weight_name(patch.name, attribute))
                here.append(Site(weight_name(name, attribute) + part, module, operator, attribute))
        for site in here:
            found.setdefault(site.operator, site)
    return list(found.values())


def kind_of(module: nn.Module) -> type[Patch] | None:
    return next((kind for kind in KINDS if kind.weights(module)), None)


def examine(model: nn.Module, masks: Mapping[str, Any] | None, precisions: Precisions) -> Findings:
    """Check `masks` and `precisions`, and work out what to change. Changes nothing."""
    given = _by_weight(model, masks)
    precisions.require_matches(_layer_names(model))
    findings = Findings()
    bypassed = {layer: why for parent in model.modules() for layer, why in _bypassed(parent).items()}
    for name, module in model.named_modules():
        if isinstance(module, SparseLinear | SparseConv):
            _examine_sparse(findings, module, given.get((module, "weight")))
        elif kind := kind_of(module):
            blocked = bypassed.get(module) or obstacle(kind, module)
            _examine(findings, kind.of(module, name), name, given, precisions, blocked)
    for name, module in model.named_modules():
        parent = _parent_kind(module)
        if parent and not findings.patches.get(module, (None, None))[1] and not obstacle(parent, module):
            # It has no pruned weight of its own, but must be kept from reading those of its layers.
            inside = [m for m in module.modules() if m is not module and not _parent_kind(m)]
            inside += [m for m in module.children() if findings.patches.get(m, (None, None))[1]]
            needed = any(findings.is_patched(m) or isinstance(m, SparseLinear) for m in inside)
            if needed or patch_of(module):
                findings.patches[module] = parent.of(module, name), {} if needed else None
    _list_the_rest(findings, model)
    return findings


def obstacle(kind: type[Patch], module: nn.Module) -> str:
    """Why `kind` cannot stand in for the module's `forward`, if so."""
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    if not kind.stands_for(owner):
        return f"{owner.__name__} has its own forward"
    if not is_patchable(module):
        return "its forward has been replaced"
    return kind.obstacle(module)


def pruned_mask(module: nn.Module, attribute: str, weight: Tensor) -> Mask | None:
    """The mask that a pruning tool has left, or that of the weight's zeros if there are enough."""
    left = pruning_tools.tool_mask(module, attribute)
    if left is not None:
        return Mask.from_nonzeros(left.detach().expand_as(weight))
    return Mask.from_nonzeros(weight) if is_pruned(weight) else None


def _parent_kind(module: nn.Module) -> type[Patch] | None:
    if isinstance(module, nn.MultiheadAttention):
        return AttentionPatch
    return EncoderLayerPatch if isinstance(module, nn.TransformerEncoderLayer) else None


def _bypassed(parent: nn.Module) -> dict[nn.Module, str]:
    """The layers that a fused path may read, and that no patch can keep it from reading."""
    if isinstance(parent, nn.TransformerEncoderLayer) and (why := obstacle(EncoderLayerPatch, parent)):
        return dict.fromkeys(parent.modules(), f"its encoder layer reads the weight itself, and {why}")
    return {}


def _by_weight(model: nn.Module, masks: Mapping[str, Any] | None) -> Given:
    if masks is not None and not isinstance(masks, Mapping):
        raise TypeError(f"masks must map module names to masks, but is a {type(masks).__name__}")
    modules = dict(model.named_modules(remove_duplicate=False))
    weights: dict[str, tuple[nn.Module, str]] = {}
    for name, module in modules.items():
        if isinstance(module, SparseLinear | SparseConv) and module.operator:
            weights[name] = (module, "weight")
        elif kind := kind_of(module):
            weights |= {
                weight_name(name, attribute): (module, attribute) for attribute in kind.weights(module)
            }
    found: Given = {}
    for name, mask in (masks or {}).items():
        if name not in weights:
            close = difflib.get_close_matches(str(name), weights, n=1)
            inside = [other for other, (module, _) in weights.items() if module is modules.get(name)]
            hint = f"; did you mean {(inside or close)[0]!r}?" if inside or close else ""
            if name in modules:
                kind_name = type(modules[name]).__name__
                raise ValueError(f"masks names {name!r}, a {kind_name}, which takes no weight mask{hint}")
            raise ValueError(f"masks names {name!r}, which is no module of the model{hint}")
        weight = pruning_tools.effective_weight(*weights[name])
        if not (has_memory(weight) or (weight.is_meta and patch_of(weights[name][0]))):
            raise ValueError(f"masks names {name!r}, whose weight is not an ordinary tensor with values")
        checked = weight_mask_of(mask, weight, f"masks[{name!r}]")
        if found.setdefault(weights[name], checked) != checked:
            raise ValueError(f"masks gives {name!r} one mask, and the same module another by its other name")
    return found


def _examine_sparse(findings: Findings, module: SparseLinear | SparseConv, given: Mask | None) -> None:
    if (operator := module.operator) is None:
        return
    stale = isinstance(module, SparseConv) and module.is_reconfigured
    if given is not None or operator.weight.imposed:
        wanted = operator.weight.stored_mask if given is None else given
        if stale or (operator.weight.stored_mask, operator.weight.imposed) != (wanted, True):
            findings.masks[module] = wanted
    elif has_memory(module.weight) and (stale or zeros_mask(module.weight) != operator.weight.stored_mask):
        findings.masks[module] = None


def _examine(
    findings: Findings, patch: Patch, name: str, masks: Given, precisions: Precisions, blocked: str
) -> None:
    module, operators = patch.module, {}
    for attribute in patch.weights(module):
        given, label = masks.get((module, attribute)), weight_name(name, attribute)
        before = patch.operators.get(attribute, [])
        weight = pruning_tools.effective_weight(module, attribute)
        if given is None and before and (before[0].weight.imposed or weight.is_meta):
            # Rebuilt, in case a convolution's settings have changed. A stacked weight has none.
            own = before[0].weight
            operators[attribute] = (
                patch.rebuilt(attribute, own.stored_mask, own.imposed) if len(before) == 1 else before
            )
        elif given is None and not (
            has_memory(weight) and weight.is_floating_point() and weight.itemsize > 1
        ):
            for _, sparsity, why in unserved(module, [attribute]):
                findings.skipped[label] = sparsity, why
        elif mask := given or pruned_mask(module, attribute, weight):
            why = blocked or ("" if weight.is_floating_point() else f"its weight is {weight.dtype}")
            if why and given is not None and (Mask.from_nonzeros(weight) | given).nnz > given.nnz:
                raise ValueError(f"masks[{label!r}] covers non-zero weights, and cannot be applied: {why}")
            if why:
                findings.skipped[label] = (mask.sparsity, why)
            elif weight.numel():
                operators[attribute] = patch.rebuilt(attribute, mask, given is not None)
        elif weight.dim() == 2 and weight.numel() and not blocked and any(map(precisions.of, _parts(label))):
            operators[attribute] = patch.rebuilt(attribute, full_mask(*weight.shape), False)
    if operators or patch.is_on:
        findings.patches[module] = patch, operators or None


def _parts(label: str) -> list[str]:
    return [f"{label}[{part}]" for part in "qkv"] if label.endswith("in_proj_weight") else [label]


def _layer_names(model: nn.Module) -> list[str]:
    names = [site.name for site in sites(model)]
    for name, module in model.named_modules():
        for attribute in kind.weights(module) if (kind := kind_of(module)) else ():
            names += _parts(weight_name(name, attribute))
    return names


def _list_the_rest(findings: Findings, model: nn.Module) -> None:
    """The pruned weights of other kinds of module. One that is tied to a linear layer's is that layer's."""
    modules = dict(model.named_modules())
    known = {
        name: m for name, m in modules.items() if kind_of(m) or isinstance(vars(m).get("operator"), Operator)
    }
    tied = {id(parameter) for module in known.values() for parameter in module.parameters(recurse=False)}
    for name, module in modules.items():
        if name not in known and not isinstance(module, SparseLinear):
            for attribute, sparsity, why in unserved(module):
                if id(module._parameters.get(attribute)) not in tied:
                    findings.skipped[weight_name(name, attribute)] = sparsity, why
