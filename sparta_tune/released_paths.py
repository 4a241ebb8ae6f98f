"""Where the classes that a pickle of format 1 names are now. Nothing is imported until one is asked for."""

import functools
import importlib
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

_MOVED = {
    "functional": {},
    "functional.attention": {"MaskedAttention": "runtime.attention:MaskedAttention"},
    "functional.conv": {"MaskedConv2d": "runtime.format1:MaskedConv2d"},
    "functional.csr": {"CsrOperator": "runtime.format1:CsrOperator"},
    "functional.linear": {"MaskedLinear": "runtime.format1:MaskedLinear"},
    "functional.matmul": {name: f"runtime.matmul:{name}" for name in ("SampledProduct", "SparseProduct")},
    "functional.slot": {"Slot": "runtime.dispatch:Slot"},
    "functional.softmax": {name: f"runtime.softmax:{name}" for name in ("MaskedSoftmax", "_Axis")},
    "model.adapters": {
        "LinearAdapter": "model.layer_patches:LinearPatch",
        "_after_load": "runtime.format1:after_load",
    },
    "model.conv": {"ConvAdapter": "model.layer_patches:ConvPatch"},
    "model.derived": {"RememberedProduct": "model.pruning_tools:RememberedProduct"},
    "model.transformer": {
        "AttentionAdapter": "model.transformer_patches:AttentionPatch",
        "EncoderLayerAdapter": "model.transformer_patches:EncoderLayerPatch",
    },
}


def _moved(old: str, name: str) -> Any:
    if name not in _MOVED[old]:
        raise AttributeError(f"module 'sparta_tune.{old}' has no attribute {name!r}")
    module, _, member = _MOVED[old][name].partition(":")
    return getattr(importlib.import_module(f"sparta_tune.{module}"), member)


for _old in _MOVED:
    _stand_in = sys.modules[f"sparta_tune.{_old}"] = types.ModuleType(f"sparta_tune.{_old}")
    vars(_stand_in).update(
        __spec__=ModuleSpec(_stand_in.__name__, None), __getattr__=functools.partial(_moved, _old)
    )
