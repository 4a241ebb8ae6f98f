"""The problems that checkpoints and mask files pose, read one weight at a time."""

import fnmatch
import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from sparta_tune import checkpoints
from sparta_tune.jobs.precision import forward_problems
from sparta_tune.jobs.results import Item, Result, one_line
from sparta_tune.jobs.spec import FilesTask, OperatorTask
from sparta_tune.masks import BitmapMask, Mask
from sparta_tune.masks.files import SUFFIXES
from sparta_tune.model.compressing.compact import compact
from sparta_tune.model.layers.precision import Precisions
from sparta_tune.model.layers.unserved import LEAST_SPARSITY
from sparta_tune.nn.linear import full_mask
from sparta_tune.ops import Problem
from sparta_tune.ops.bitmap import storage_params
from sparta_tune.runtime.tensors import nonzeros


class _Part(NamedTuple):
    """A weight, or a part that has its own winner."""

    suffix: str
    mask: Mask
    dtype: torch.dtype
    storage: torch.dtype | None = None
    """That of its values, where the model holds it as a bitmap."""


_ALWAYS_TUNED = 1 << 24
"""Entries in the largest matrix that is tuned however little of it a file holds."""
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")
"""In those models of transformers, these store `(in, out)`. Others have linear layers of the same names."""


class _Skipped(ValueError):
    """The weight is pruned, but poses no problem that can be tuned from a file."""


def of_files(task: FilesTask, label: str) -> Iterator[Item | Result]:
    device, precisions = device_of(task), Precisions(task.precision)
    if isinstance(task.precision, dict):
        names = [name for path in task.files for name in _layers(path, task)]
        precisions.require_matches([_layer_name(name) + part for name in names for part in _suffixes(name)])
    for index, path in enumerate(task.files):
        try:
            layers = _layers(path, task)
            size = sum(file.stat().st_size for file in checkpoints.checkpoint_files(path))
        except (ValueError, OSError) as error:
            yield Result(label, str(path), "failed", one_line(error))
            continue
        mentioned = False
        for position, (name, read) in enumerate(layers.items()):
            layers_left = (len(layers) - position) * (len(task.files) - index)
            try:
                posed = [
                    (name + part.suffix, problem)
                    for part in read()
                    for problem in _linear(part, task, precisions.of(_layer_name(name) + part.suffix))
                ]
            except Exception as error:  # one damaged or unsupported tensor does not stop the others
                mentioned = True
                yield Result(
                    label, name, "skipped" if isinstance(error, _Skipped) else "failed", one_line(error)
                )
                continue
            for done, (part, problem) in enumerate(posed):
                mentioned = True
                yield Item(label, part, problem, device, 1 / (layers_left * len(posed) - done), size)
        if not mentioned:
            why = f"none of its {len(layers)} chosen weights is pruned by {LEAST_SPARSITY:.0%} or more"
            yield Result(label, str(path), "skipped", why)


def _layers(path: Path, task: FilesTask) -> Mapping[str, Callable[[], list[_Part]]]:
    dtype = getattr(torch, task.dtype) if task.dtype else None
    if path.name.lower().endswith(SUFFIXES) and not path.is_dir():
        return {str(path): lambda: [_Part("", _oriented(Mask.load(path), task), dtype or torch.float32)]}
    found = {name: entry for name, entry in checkpoints.entries(path).items() if entry.ndim >= 2}
    # torch.nn.utils.prune stores a weight as <name>_orig and <name>_mask.
    by_tool = {name[:-5] for name in found if name.endswith("_mask") and f"{name[:-5]}_orig" in found}
    for name in by_tool:
        found[name] = found.pop(f"{name}_mask")
        del found[f"{name}_orig"]
    has_bitmasks = any(entry.layout == "bitmask" for entry in found.values())
    has_conv1d, turned = _model_type(path) in _CONV1D_MODELS, task.model_copy(update={"transposed": True})

    def task_of(name: str) -> FilesTask:
        return turned if has_conv1d and _layer_name(name).rpartition(".")[2] in _CONV1D_LAYERS else task

    chosen = {
        name: functools.partial(_as_bitmap, name, found[name], task_of(name))
        if has_bitmasks and found[name].layout != "compressed"
        else functools.partial(_parts, name, found[name], task_of(name), name in by_tool)
        for name in sorted(found)
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in task.include)
        and not any(fnmatch.fnmatchcase(name, pattern) for pattern in task.exclude)
    }
    if not found:
        raise ValueError(f"{path} holds no matrix")
    if not chosen:
        raise ValueError(
            f"include and exclude leave none of its weights, which have names like {min(found)!r}"
        )
    return chosen


def _model_type(path: Path) -> object:
    """By the transformers config beside a checkpoint, if there is one."""
    try:
        return json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())[
            "model_type"
        ]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _layer_name(tensor: str) -> str:
    """What `precision` calls the layer that this tensor is the weight of."""
    return "" if tensor == "weight" else tensor.removesuffix(".weight")


def _suffixes(tensor: str) -> list[str]:
    """nn.MultiheadAttention stacks three projections, and each has its own winner."""
    return ["[q]", "[k]", "[v]"] if tensor.endswith("in_proj_weight") else [""]


def _parts(name: str, entry: checkpoints.Entry, task: FilesTask, is_mask: bool) -> list[_Part]:
    """The masks that `tune` would find in this tensor on the real model."""
    tensor, dtype = entry.read(), getattr(torch, task.dtype) if task.dtype else None
    if isinstance(tensor, checkpoints.Compressed):
        _require_substance(tensor.mask.shape, tensor.mask.nnz)
        dtype = dtype or tensor.dtype
        storage = tensor.storage_for(dtype) if isinstance(tensor.mask, BitmapMask) else None
        return [_Part("", tensor.mask, dtype, storage)]
    if tensor.layout is torch.strided and tensor.numel() > max(_ALWAYS_TUNED, checkpoints.held(tensor)):
        raise _Skipped(f"it repeats {checkpoints.held(tensor):,} values to fill {tuple(tensor.shape)}")
    _require_substance(tensor.shape, checkpoints.held(tensor))
    if tensor.is_floating_point():
        dtype = dtype or tensor.dtype
        if dtype.itemsize == 1:
            raise ValueError(f"no kernel takes {dtype}: give the dtype that the model runs in")
        tensor = tensor.to(dtype)  # a narrower dtype rounds the smallest weights to zero
    elif not is_mask and tensor.dtype not in (torch.bool, torch.int8):
        return []
    if tensor.layout is torch.strided and not is_mask:
        most = min(tensor.numel(), (1 - LEAST_SPARSITY) * tensor.numel() + 1)
        if not 0 < nonzeros(tensor) < most:
            return _unpruned_parts(name, tensor, task)
    if tensor.dtype is torch.int8 and not is_mask:
        raise _Skipped("its weights are quantised")
    if tensor.ndim != 2:
        if tensor.dtype is torch.bool or tensor.shape[:2] == (1, 1):  # an attention module's buffer
            return []
        if tensor.ndim != 4:
            raise _Skipped(f"no kernel takes a weight of {tensor.ndim} axes")
        raise _Skipped("a checkpoint lacks a convolution's stride and input size: tune it from a factory")
    parts = zip(_suffixes(name), tensor.chunk(len(_suffixes(name))), strict=True)
    return [
        _Part(suffix, _oriented(Mask.from_nonzeros(part), task), dtype or torch.float32)
        for suffix, part in parts
    ]


def _as_bitmap(name: str, entry: checkpoints.Entry, task: FilesTask) -> list[_Part]:
    """Only `from_pretrained` opens a checkpoint of bitmasks, so each weight poses its problem there."""
    tensor = entry.read()
    if not (isinstance(tensor, torch.Tensor) and tensor.ndim == 2 and tensor.is_floating_point()):
        return []
    _require_substance(tensor.shape, checkpoints.held(tensor))
    weight = tensor.to(getattr(torch, task.dtype) if task.dtype else None)
    weight = weight.T if task.transposed and entry.layout == "bitmask" else weight
    precision = Precisions(task.precision).of(_layer_name(name))
    layer = compact(weight, BitmapMask.from_nonzeros(weight), None, "bitmap", precision, trainable=False)
    return [] if isinstance(layer, str) else [_Part("", layer.mask, weight.dtype, layer.weight.dtype)]


def _unpruned_parts(name: str, tensor: torch.Tensor, task: FilesTask) -> list[_Part]:
    """A matrix takes part whole, where it may run in a lower precision."""
    if not (tensor.ndim == 2 and tensor.numel() and tensor.is_floating_point()):
        return []
    suffixes, precisions = _suffixes(name), Precisions(task.precision)
    shape = len(tensor) // len(suffixes), tensor.shape[1]
    return [
        _Part(suffix, full_mask(*(shape[::-1] if task.transposed else shape)), tensor.dtype)
        for suffix in suffixes
        if precisions.of(_layer_name(name) + suffix)
    ]


def _require_substance(shape: tuple[int, ...], stored: int) -> None:
    """Tuning takes time and memory by the shape, which a file of a few bytes can make huge."""
    if math.prod(max(1, size) for size in shape) > _ALWAYS_TUNED and stored < max(shape) // 16:
        raise _Skipped(f"its shape is {tuple(shape)}, yet it has only {stored:,} entries")


def _oriented(mask: Mask, task: FilesTask) -> Mask:
    """As `(out, in)`."""
    _require_substance(mask.shape, mask.nnz)
    return mask.T if task.transposed and mask.ndim == 2 else mask


def _linear(part: _Part, task: FilesTask, precision: str | None) -> Iterator[Problem]:
    _, mask, dtype, storage = part
    if mask.ndim != 2 or not all(mask.shape):
        raise ValueError(
            f"a linear layer's mask is a matrix with rows and columns, not of shape {mask.shape}"
        )
    if storage:
        params = storage_params(storage)
        yield from (
            Problem("bitmap_spmm", mask, dtype, rows, params, uses_tf32(task, dtype)) for rows in task.rows
        )
        return
    backward = task.backward and bool(mask.sparsity or not task.precision)
    passes = [("spmm", mask.T), ("weight_grad", mask)] if backward else []
    for rows in task.rows:
        forward = Problem("spmm", mask, dtype, rows, (), uses_tf32(task, dtype))
        yield from forward_problems(forward, device_of(task), precision, backward)
        yield from (replace(forward, op=op, mask=own) for op, own in passes)


def device_of(task: FilesTask | OperatorTask) -> torch.device:
    return torch.device("cuda:0" if task.device == "cuda" else task.device)


def uses_tf32(task: FilesTask | OperatorTask, dtype: torch.dtype) -> bool:
    return task.tf32 and task.device != "cpu" and dtype is torch.float32
