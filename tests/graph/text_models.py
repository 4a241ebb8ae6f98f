"""Hugging Face's text models with two small blocks, whose random weights are large enough to matter."""

import torch
import transformers as hf
from torch import nn

import sparta_tune

SIZES = {"hidden_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 80}
TEXT = SIZES | {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
RELATIVE = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 16,
    "share_att_key": True,
}
BUILDERS = {
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT)),
    "eager": lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT, attn_implementation="eager")),
    "encoder": lambda: hf.BertModel(hf.BertConfig(**TEXT)),
    "mpnet": lambda: hf.MPNetForSequenceClassification(hf.MPNetConfig(**TEXT)),
    "deberta": lambda: hf.DebertaV2Model(hf.DebertaV2Config(**TEXT, **RELATIVE)),
    "modernbert": lambda: hf.ModernBertForSequenceClassification(
        hf.ModernBertConfig(**TEXT, cls_token_id=1, sep_token_id=2, local_attention=8)
    ),
    "clip": lambda: hf.CLIPTextModelWithProjection(hf.CLIPTextConfig(**TEXT, projection_dim=32)),
    "falcon": lambda: hf.FalconForSequenceClassification(hf.FalconConfig(**TEXT, bias=True, use_cache=False)),
    "llama": lambda: hf.LlamaForSequenceClassification(
        hf.LlamaConfig(**TEXT, num_key_value_heads=2, use_cache=False)
    ),
}
_AFTER_HEADS = "attention.output.dense", "attn.o", "attn.Wo", "out_proj", "attention.dense", "o_proj"
_AFTER_NEURONS = "output.dense", "mlp.Wo", "fc2", "dense_4h_to_h", "down_proj"


def text_model(name, sparsity=0.4, whole=False):
    torch.manual_seed(0)
    vision = SIZES | {"image_size": 16, "patch_size": 8}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=vision)) if whole else BUILDERS[name]()
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    if sparsity:
        sparta_tune.sparsify.prune(model, sparsity)
    return model.eval()


def with_dead_parts(model):
    """The first block loses two heads and the second one, and each a quarter of its neurons."""
    heads = iter([slice(24), slice(36, 48)])
    for name, layer in model.named_modules():
        if name.endswith(_AFTER_HEADS) and "classifier" not in name:
            layer.weight.data[:, next(heads)] = 0
        elif name.endswith(_AFTER_NEURONS):
            layer.weight.data[:, ::4] = 0
    return model


class MaskedMean(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, **inputs):
        tokens = self.encoder(**inputs)[0]
        mask = inputs["attention_mask"].unsqueeze(-1).expand(tokens.size()).float()
        return (tokens * mask).sum(1) / mask.sum(1).clamp(min=1e-9)
