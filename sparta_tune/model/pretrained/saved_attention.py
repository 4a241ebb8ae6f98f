"""The patterns of `use_sparse_attention` in a folder that `save_pretrained` writes.

The config gives each layer's pattern a number, and the checkpoint has a tensor for each number: the bytes of
the mask's .npz file, deflated. Plain transformers has no use for those, and so reports them by their names.
"""

import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparta_tune.checkpoints import Entry
from sparta_tune.masks import Mask

FIELD = "sparta_tune_attention"
"""In the config. It is True in memory, and so wherever a model was saved without its patterns."""
PREFIX = "sparse_attention_is_lost_without_sparta_tune_from_pretrained_"


def written(patterns: Mapping[str, Mask]) -> tuple[dict[str, int], dict[str, Tensor]]:
    """The config's field and the tensors, for these layers' patterns."""
    numbers = {mask: number for number, mask in enumerate(dict.fromkeys(patterns.values()))}
    tensors = {}
    with tempfile.TemporaryDirectory() as folder:
        for mask, number in numbers.items():
            mask.save(path := Path(folder, "mask.npz"))
            deflated = bytearray(zlib.compress(path.read_bytes(), 1))
            tensors[f"{PREFIX}{number}"] = torch.frombuffer(deflated, dtype=torch.uint8)
    return {name: numbers[mask] for name, mask in patterns.items()}, tensors


def taken(config: Any, entries: dict[str, Entry]) -> dict[str, Mask]:
    """Each layer's pattern. They are removed from the config and the entries."""
    numbers = vars(config).pop(FIELD, None) or {}
    tensors = {name: entries.pop(name) for name in list(entries) if name.startswith(PREFIX)}
    inner = (vars(getattr(config, key) or config).get(FIELD) for key in config.sub_configs)
    if not isinstance(numbers, dict) or (not numbers and (tensors or any(inner))):
        raise ValueError(
            "the model had sparse attention, and its config does not say which patterns: call "
            "use_sparse_attention on the very model that is saved, not on a part of it. To load it with "
            "dense attention, use transformers' own from_pretrained"
        )
    masks = {number: _read(f"{PREFIX}{number}", tensors) for number in set(numbers.values())}
    return {name: masks[number] for name, number in numbers.items()}


def _read(name: str, tensors: Mapping[str, Entry]) -> Mask:
    if name not in tensors:
        raise ValueError(f"the model had sparse attention, and the checkpoint lacks its pattern, {name}")
    with tempfile.TemporaryDirectory() as folder:
        try:
            deflated: Any = tensors[name].read()
            (path := Path(folder, "mask.npz")).write_bytes(zlib.decompress(deflated.numpy()))
            return Mask.load(path)
        except (ValueError, TypeError, zlib.error) as error:
            raise ValueError(f"the attention pattern {name} is damaged: {error}") from None
