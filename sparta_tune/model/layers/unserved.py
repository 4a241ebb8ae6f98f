"""Pruned weights that no kind of patch takes, so that the report can list them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sparta_tune.model.layers import pruning_tools
from sparta_tune.runtime.tensors import PLAIN, has_memory, nonzeros

LEAST_SPARSITY = 0.3


def is_pruned(weight: Tensor) -> bool:
    """Whether enough of its entries are zero. All zeros is how some layers start."""
    most = (1 - LEAST_SPARSITY) * weight.numel() + 1  # a tool that prunes 30% may round its count down
    return 0 < nonzeros(weight) < min(most, weight.numel())


def unserved(module: nn.Module, attributes: Any = None) -> Iterator[tuple[str, float, str]]:
    """Each of the module's own weights that is or may be pruned: its attribute, sparsity and why it stays."""
    for attribute in _weights(module) if attributes is None else attributes:
        weight = pruning_tools.effective_weight(module, attribute)
        weight = weight() if callable(weight) else weight
        if (
            isinstance(weight, Tensor)
            and not nn.parameter.is_lazy(weight)
            and weight.dim() > 1
            and weight.numel()
        ):
            yield from _examined(module, attribute, weight)
    if (
        attributes is None
        and type(module).__module__.startswith("torch.ao.")
        and hasattr(module, "get_weight")
    ):
        for attribute, weight in module.get_weight().items():  # type: ignore[operator]
            yield from _examined(module, attribute, weight)


def _weights(module: nn.Module) -> list[str]:
    if isinstance(module, parametrize.ParametrizationList):
        return []
    names = [
        name.removesuffix("_orig") if pruning_tools.pruning_hook(module, name[:-5]) else name
        for name in module._parameters
    ]
    names += [name for name in module._buffers if "weight" in name and not name.endswith("_mask")]
    names += list(getattr(module, "parametrizations", ()))
    is_quantised = type(module).__module__.startswith("torch.ao.") and callable(
        getattr(module, "weight", None)
    )
    return names + ["weight"] * is_quantised


def _examined(module: nn.Module, attribute: str, weight: Tensor) -> Iterator[tuple[str, float, str]]:
    why = f"there is no sparse kernel for a {weight.dim()}-D weight of {type(module).__name__}"
    unknown = "so there is no telling whether it is pruned"
    if weight.is_quantized:
        weight, why = weight.dequantize(), "its weight is quantised, which no sparse kernel reads"
    elif type(weight) not in PLAIN:
        why = f"its weight is a {type(weight).__name__}, which no sparse kernel reads"
        try:
            weight = weight.dequantize().as_subclass(Tensor)
        except Exception:  # a subclass may raise anything for what it does not implement
            yield attribute, 0.0, f"{why}, {unknown}"
            return
    if weight.layout is not torch.strided:
        stored = weight.to_sparse_coo().coalesce().values().numel()
        yield (
            attribute,
            1 - stored / weight.numel(),
            "its weight is a sparse tensor; nn.CsrLinear of sparta_tune takes one",
        )
    elif not has_memory(weight):
        yield attribute, 0.0, f"its weight is offloaded or on the meta device, {unknown}"
    elif weight.dtype in (torch.uint8, torch.int32) and "weight" in attribute and not is_pruned(weight):
        yield attribute, 0.0, f"its weight is quantised and packed into {weight.dtype}, {unknown}"
    elif is_pruned(weight):
        is_wide = weight.is_complex() or (weight.is_floating_point() and weight.itemsize > 1)
        why = why if is_wide else f"its weight is quantised to {weight.dtype}, which no sparse kernel reads"
        yield attribute, 1 - nonzeros(weight) / weight.numel(), why
