"""The weights of a checkpoint, read one at a time, with no model code and no pickled code run."""

import functools
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from sparta_tune.jobs.folders import checkpoint_files
from sparta_tune.masks import Mask
from sparta_tune.nn.csr import PATTERN_KEYS, read_pattern

CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".json")


@dataclass(frozen=True)
class Compressed:
    """The weight of a layer that `compress` made. It is `(out, in)`, whatever the layer was before."""

    mask: Mask
    dtype: torch.dtype


class _Stored(NamedTuple):
    ndim: int
    read: Callable[[], Tensor]


def weights(path: Path) -> dict[str, Callable[[], Tensor | Compressed]]:
    """A function that reads each weight of two or more axes, by name. Only the headers are read now."""
    stored: dict[str, _Stored] = {}
    for file in checkpoint_files(path):
        stored |= _safetensors(file) if file.suffix.lower() == ".safetensors" else _torch_file(file)
    found: dict[str, Callable[[], Tensor | Compressed]] = {}
    for name, tensor in stored.items():
        layer, dot, key = name.rpartition(".")
        if tensor.ndim >= 2:
            found[name] = tensor.read
        elif key == "header" and all(layer + dot + other in stored for other in PATTERN_KEYS):
            found[f"{layer}{dot}weight"] = functools.partial(_compressed, stored, layer + dot)
    return found


def _compressed(stored: Mapping[str, _Stored], prefix: str) -> Compressed:
    names = [prefix + key for key in (*PATTERN_KEYS, "weight")]
    state = {name: stored[name].read() for name in names if name in stored}
    for name, part in state.items():
        if part.layout is torch.strided and part.numel() > held(part):
            raise ValueError(f"{name} claims {part.numel():,} values, and holds {held(part):,}")
    shape = tuple(state[f"{prefix}header"][1:3].tolist())
    return Compressed(read_pattern(state, prefix, shape, has_bias=False), state[f"{prefix}weight"].dtype)


def held(tensor: Tensor) -> int:
    """How many values are stored for `tensor`, which may be sparse, or a view that repeats them."""
    if tensor.layout is not torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return min(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.element_size())


def _safetensors(path: Path) -> dict[str, _Stored]:
    def read(name: str) -> Tensor:
        # Opened anew for each, as the pages that were read stay in memory until the file is closed.
        with safetensors.safe_open(path, "pt") as file:
            return torch.as_tensor(file.get_tensor(name))

    try:
        with safetensors.safe_open(path, "pt") as file:
            ranks = {name: len(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a readable safetensors file: {error}") from None
    return {name: _Stored(ndim, functools.partial(read, name)) for name, ndim in ranks.items()}


def _torch_file(path: Path) -> dict[str, _Stored]:
    try:
        with torch.sparse.check_sparse_tensor_invariants():  # or a damaged index could crash torch
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path} is damaged, or holds more than weights (its code is never run): save model.state_dict()"
        ) from None
    except Exception as error:  # the unpickler raises whatever the damage leads it to
        raise ValueError(
            f"{path} is not a readable torch file: {type(error).__name__}: {error!s:.150}"
        ) from None
    tensors = _flatten("", content)
    return {name or path.stem: _Stored(tensor.ndim, tensor.detach) for name, tensor in tensors}


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping) and "param_groups" not in value:  # an optimizer's state holds no layer
        for key, inner in value.items():
            yield from _flatten(f"{name}.{key}" if name else str(key), inner)
