"""Recognising layers from libraries that are not imported here."""

from torch import nn


def is_conv1d(module: nn.Module) -> bool:
    """Whether `module` is Hugging Face's `Conv1D`, or a subclass: a linear layer that stores `(in, out)`."""
    return any(
        cls.__name__ == "Conv1D" and cls.__module__.partition(".")[0] == "transformers"
        for cls in type(module).__mro__
    )
