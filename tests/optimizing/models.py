"""Small text models with much that they can do without."""

import pytest
import torch

from tests.pruning.models import saved_text_model


def saved(kind="AutoModel", **options):
    """In the folder "saved", with a tokenizer. Half of its heads and most of its neurons barely count."""
    transformers = pytest.importorskip("transformers")
    base, _ = saved_text_model("bert", num_hidden_layers=2, intermediate_size=64, max_position_embeddings=64)
    with torch.no_grad():
        for layer in base.encoder.layer:
            layer.attention.output.dense.weight[:, 8:] *= 1e-3
            layer.output.dense.weight[:, 16:] *= 1e-3
    base.save_pretrained("saved")
    model = getattr(transformers, kind).from_pretrained("saved", **options)
    if kind == "AutoModelForSequenceClassification":
        with torch.no_grad():  # so that it gives each label as often
            model.classifier.bias -= model(torch.randint(1, 50, (256, 6))).logits.mean(0)
    model.save_pretrained("saved")
    return model, transformers.AutoTokenizer.from_pretrained("saved")


def zeros(model):
    return sum(int((weight == 0).all(0).sum()) for weight in model.parameters() if weight.ndim == 2)
