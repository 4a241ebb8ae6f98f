import pytest
import torch
from torch import nn


def correlated(rows, width):
    """Inputs that share a few directions and differ in scale, as activations do."""
    generator = torch.Generator().manual_seed(width)
    mix = torch.randn(3, width, generator=generator)
    return (torch.randn(rows, 3) @ mix + torch.randn(rows, width)) * (
        0.2 + torch.rand(width, generator=generator)
    )


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 24), nn.GELU(), nn.Linear(24, 8))


def tiny(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
    sizes |= {"vocab_size": 50, "initializer_range": 0.2}
    if kind == "bert":
        return transformers.BertModel(transformers.BertConfig(**sizes)).eval()
    if kind == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval()
    if kind == "gpt2":
        config = transformers.GPT2Config(n_embd=16, n_layer=3, n_head=2, vocab_size=50, initializer_range=0.2)
        return transformers.GPT2LMHeadModel(config).eval()
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    return transformers.T5Model(config).eval()


def padded(filler):
    """The same tokens for any `filler`, which stands in the padding."""
    ids = torch.randint(1, 50, (6, 12), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(12) < torch.tensor([12, 9, 3, 7, 5, 4])[:, None]
    return {"input_ids": ids.where(mask, filler), "attention_mask": mask.long()}


def same_weights(model, other, tolerance=0.0):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=tolerance)
