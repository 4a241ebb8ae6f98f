"""Where the classes that earlier pickles name are now. Nothing is imported until one is asked for."""

import functools
import importlib
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

_MOVED = {
    "functional": {},
    "functional.attention": {"MaskedAttention": "runtime.attention:MaskedAttention"},
    "functional.conv": {"MaskedConv2d": "runtime.earlier_formats:MaskedConv2d"},
    "functional.csr": {"CsrOperator": "runtime.earlier_formats:CsrOperator"},
    "functional.linear": {"MaskedLinear": "runtime.earlier_formats:MaskedLinear"},
    "functional.matmul": {name: f"runtime.matmul:{name}" for name in ("SampledProduct", "SparseProduct")},
    "functional.slot": {"Slot": "runtime.dispatch:Slot"},
    "functional.softmax": {name: f"runtime.softmax:{name}" for name in ("MaskedSoftmax", "_Axis")},
    "runtime.weight": {"SparseWeight": "runtime.earlier_formats:SparseWeight"},
    "runtime.storage": dict.fromkeys(("Dense", "Csr", "Bitmap"), "runtime.earlier_formats:Storage"),
    "model.adapters": {
        "LinearAdapter": "model.layers.layer_patches:LinearPatch",
        "_after_load": "runtime.earlier_formats:after_load",
    },
    "model.conv": {"ConvAdapter": "model.layers.layer_patches:ConvPatch"},
    "model.derived": {"RememberedProduct": "model.layers.pruning_tools:RememberedProduct"},
    "model.transformer": {
        "AttentionAdapter": "model.layers.transformer_patches:AttentionPatch",
        "EncoderLayerAdapter": "model.layers.transformer_patches:EncoderLayerPatch",
    },
}
_RENAMED = {
    **{
        f"model.{name}": f"model.layers.{name}"
        for name in ("layer_patches", "transformer_patches", "pruning_tools")
    },
    **{
        f"sparsify.{name}": f"sparsifiers.{name}"
        for name in ("compressors", "initialisers", "shapers", "signals", "transforms")
    },
    "calibration.recovery": "pruning.recovery",
    "model.huggingface": "model.pretrained.attention",
    "runtime.writes": "runtime.validity",
}


def _moved(old: str, name: str) -> Any:
    if old in _RENAMED and not name.startswith("__"):
        return getattr(importlib.import_module(f"sparta_tune.{_RENAMED[old]}"), name)
    if name not in _MOVED.get(old, ()):
        raise AttributeError(f"module 'sparta_tune.{old}' has no attribute {name!r}")
    module, _, member = _MOVED[old][name].partition(":")
    return getattr(importlib.import_module(f"sparta_tune.{module}"), member)


for _old in (*_MOVED, *_RENAMED):
    _stand_in = sys.modules[f"sparta_tune.{_old}"] = types.ModuleType(f"sparta_tune.{_old}")
    vars(_stand_in).update(
        __spec__=ModuleSpec(_stand_in.__name__, None), __getattr__=functools.partial(_moved, _old)
    )
