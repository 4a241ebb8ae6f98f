"""The tensors in safetensors and torch files."""

import functools
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from sparta_tune.checkpoints.folders import checkpoint_files

CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".json")


class Stored(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def tensors(path: Path) -> dict[str, Stored]:
    """Those of a model's folder, an index of shards or one file, by name. Only the headers are read now."""
    stored: dict[str, Stored] = {}
    for file, promised in checkpoint_files(path).items():
        own = _safetensors(file) if file.suffix.lower() == ".safetensors" else _torch_file(file)
        if absent := promised - own.keys():
            raise ValueError(f"{file} lacks {min(absent)}, which the index says that it holds")
        if not promised and (twice := own.keys() & stored.keys()):
            raise ValueError(
                f"{min(twice)} is in {file.name} and in another file, and no index says which counts"
            )
        stored |= own
    return stored


def held(tensor: Tensor) -> int:
    """How many values are stored for `tensor`, which may be sparse, or a view that repeats them."""
    if tensor.layout is not torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return min(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.element_size())


def _safetensors(path: Path) -> dict[str, Stored]:
    def read(name: str) -> Tensor:
        # Opened anew for each, as the pages that were read stay in memory until the file is closed.
        with safetensors.safe_open(path, "pt") as file:
            return torch.as_tensor(file.get_tensor(name))

    try:
        with safetensors.safe_open(path, "pt") as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a readable safetensors file: {error}") from None
    return {name: Stored(shape, functools.partial(read, name)) for name, shape in shapes.items()}


def _torch_file(path: Path) -> dict[str, Stored]:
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
    return {name or path.stem: Stored(tuple(tensor.shape), tensor.detach) for name, tensor in tensors}


def _flatten(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping) and "param_groups" not in value:  # an optimizer's state holds no layer
        for key, inner in value.items():
            yield from _flatten(f"{name}.{key}" if name else str(key), inner)
