"""The folder of `save`: a model's weights, tokenizer, kernels and settings."""
