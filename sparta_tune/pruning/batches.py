"""Users' batches: checking them, and running a model on them."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.backends.cpu.features import host_features
from sparta_tune.model.samples.sample import Sample


def require_batches(batches: Any, name: str) -> None:
    if isinstance(batches, Tensor | Mapping | str | bytes) or not isinstance(batches, Iterable):
        raise TypeError(
            f"{name} must be an iterable of batches, not one {type(batches).__name__}; "
            "put a single batch in a list"
        )


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout, and with batch norms' statistics fixed."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextlib.contextmanager
def layer_by_layer() -> Iterator[None]:
    """Without torch's fused transformer, which calls no layer, packs its tokens and fails under autocast."""
    before = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def run(sample: Sample, gradients: bool = False) -> Any:
    """The model's output on a batch. Hooks that are to see the run go on first."""
    with sample.undisturbed(), torch.set_grad_enabled(gradients):
        return sample.call()


def has_bfloat16(device: torch.device) -> bool:
    """Whether it has instructions for products in that type."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool({"avx512_bf16", "amx_bf16"} & host_features())
