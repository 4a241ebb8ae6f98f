from pathlib import Path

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


class Growing(nn.Module):
    """Its table of positions is made anew for each longer input, and all of its values then change."""

    def __init__(self):
        super().__init__()
        self.layers, self.length = mlp(), 4
        self.register_buffer("table", torch.linspace(0, 1, 4), persistent=False)

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length = x.shape[1]
            self.table = torch.linspace(0, 1, self.length)
        return self.layers(x + 5 * self.table[: x.shape[1], None])


def tiny(kind, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
    sizes |= {"vocab_size": 50, "initializer_range": 0.2} | options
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


def saved_text_model(kind, **options):
    model, words = tiny(kind, **options), ["[UNK]", *(f"w{index}" for index in range(49))]
    import tokenizers
    import transformers

    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[UNK]").save_pretrained(
        "saved"
    )
    model.save_pretrained("saved")
    ids = torch.randint(1, 50, (5, 256))
    Path("own.txt").write_text(" ".join(words[index] for index in ids.flatten()))
    return model, ids[4:]


def same_weights(model, other, tolerance=0.0):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=tolerance)
