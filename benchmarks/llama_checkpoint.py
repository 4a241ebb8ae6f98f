"""A pruned Llama with random weights, written as a sharded `sparse-bitmask` checkpoint, a block at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from sparta_tune.masks import BitmapMask

SIZES = {
    "tiny": {
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
    },
    "1b": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
    },
    "7b": {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
    },
}
_POOL = 1_000_003
"""Random values and bytes of bits repeat after this many, from a new place for each tensor."""


def write(folder: Path, size: str, blocks: int, sparsity: str, vocabulary: int = 32_000) -> None:
    """`sparsity` is a fraction or "2:4". Embedding and head are dense, and every layer has its own mask."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        **SIZES[size], num_hidden_layers=blocks, vocab_size=vocabulary, dtype="bfloat16", eos_token_id=None
    )
    with torch.device("meta"):
        shapes = {name: tuple(t.shape) for name, t in LlamaForCausalLM(config).state_dict().items()}
    config.quantization_config = {
        "quant_method": "compressed-tensors",
        "sparsity_config": {"format": "sparse-bitmask"},
    }
    config.save_pretrained(folder)
    chance = np.random.default_rng(0)
    values = torch.from_numpy(chance.normal(0, 0.02, _POOL)).bfloat16()
    if sparsity == "2:4":
        kept = chance.random((2 * _POOL, 4)).argsort(1) < 2
    else:
        kept = chance.random(8 * _POOL) >= float(sparsity)
    octets = torch.from_numpy(np.packbits(kept, bitorder="little"))

    def drawn(pool: Tensor, count: int) -> Tensor:
        return pool.roll(int(chance.integers(_POOL))).repeat(-(-count // _POOL))[:count]

    def tensors(name: str, shape: tuple[int, ...]) -> Iterator[tuple[str, Tensor]]:
        if len(shape) == 1:
            yield name, torch.ones(shape, dtype=torch.bfloat16)
        elif "_proj" not in name:
            yield name, drawn(values, shape[0] * shape[1]).view(shape)
        else:
            bits = drawn(octets, shape[0] * shape[1] // 8).view(shape[0], -1)
            mask, layer = BitmapMask(bits.numpy(), shape), name.removesuffix("weight")
            yield layer + "compressed", drawn(values, mask.nnz)
            yield layer + "bitmask", bits
            yield layer + "shape", torch.tensor(shape)
            yield layer + "row_offsets", torch.tensor(mask.indptr[:-1])

    shards: dict[str, list[str]] = {}
    for name in shapes:
        shards.setdefault("-".join(name.split(".")[:3]) + ".safetensors", []).append(name)
    index: dict[str, Any] = {}
    for file, names in shards.items():
        state = {key: tensor for name in names for key, tensor in tensors(name, shapes[name])}
        save_file(state, folder / file)
        index |= dict.fromkeys(state, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
