"""Writes the checkpoints beside it, from random weights, with compressed-tensors itself.

    pip install --no-deps --target /tmp/ct 'compressed-tensors==0.14.*' loguru
    PYTHONPATH=/tmp/ct python tests/model/bitmask/make.py

Each folder's `expected.safetensors` holds the dense weights, as compressed-tensors reads them back.
"""

from pathlib import Path

import torch
from compressed_tensors import ModelCompressor, SparsityCompressionConfig
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {"hidden_size": 32, "intermediate_size": 44, "num_attention_heads": 2, "vocab_size": 24}


def write(name, layout, bits=None):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **SIZES)).bfloat16()
    layers = {n: m for n, m in model.named_modules() if n.endswith("_proj")}
    if bits:
        scheme = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": bits, "strategy": "channel"}}
        apply_quantization_config(
            model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
        )
    for layer in layers.values():
        fours = layer.weight.data.view(-1, 4)
        kept = torch.rand(fours.shape).argsort(1) < 2 if "24" in layout else torch.rand(fours.shape) < 0.4
        fours.mul_(kept)
        if bits:
            layer.weight_scale.data = layer.weight.data.abs().amax(1, keepdim=True) / 120
    expected = {n: t.clone() for n, t in model.state_dict().items() if n.endswith(".weight")}
    structure = "2:4" if "24" in layout else "unstructured"
    sparsity = SparsityCompressionConfig.load_from_registry(
        layout, targets=["Linear"], ignore=["lm_head"], sparsity_structure=structure
    )
    compressor = ModelCompressor.from_pretrained_model(model, sparsity, bits and f"{bits}-quantized")
    folder = Path(__file__).with_name(name)
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(folder)
    compressor.update_config(folder)
    save_file(compressor.compress(model), folder / "model.safetensors", {"format": "pt"})
    if bits:
        compressor.decompress(str(folder), model)
        expected |= {f"{n}.weight": layer.weight.data for n, layer in layers.items()}
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    write("unstructured", "sparse-bitmask")
    write("two_of_four", "sparse-24-bitmask")
    write("two_of_four_int8", "sparse-24-bitmask", "int")
    write("two_of_four_float8", "sparse-24-bitmask", "float")
