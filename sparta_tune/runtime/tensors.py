"""Which tensors a kernel may be given."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor, strided

from sparta_tune.torch_internals import has_storage, is_zero_tensor

PLAIN = frozenset([Tensor, torch.nn.Parameter])
_HANDS_ON = re.compile(
    r"(\w*View|Alias|AsStrided|Broadcast|Clone|Permute|Select|Slice|Split\w*|T|ToCopy|Transpose|_Product)Backward\d?"
)


def is_ordinary(tensor: Any) -> bool:
    """Whether this is a dense tensor of no subclass. torch.compile can tell that much."""
    return type(tensor) in PLAIN and tensor.layout is strided and not (tensor.is_nested or tensor.is_meta)


def has_memory(tensor: Any) -> bool:
    """Whether an ordinary tensor's values are there: it is no batch of vmap's, and has not been freed."""
    return (
        is_ordinary(tensor)
        and has_storage(tensor)
        and (tensor.untyped_storage().nbytes() >= span(tensor)[1] or not tensor.numel())
    )


def span(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage that a tensor starts and stops at."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + last + 1) * tensor.itemsize


def resolved(tensor: Tensor) -> Tensor:
    """With its values in memory. Torch negates some views lazily, and gives some zeros no memory."""
    return tensor.clone() if tensor.is_neg() or is_zero_tensor(tensor) else tensor


def nonzeros(tensor: Tensor) -> int:
    """On the CPU, NumPy counts booleans several times faster than torch counts floats."""
    kept = tensor.detach().to(torch.bool, copy=True)
    return int(np.count_nonzero(kept.numpy()) if kept.is_cpu else kept.count_nonzero())


def is_computed(tensor: Tensor) -> bool:
    """Whether autograd shows more than a view, copy or fixed masking of a parameter, as for a LoRA's sum."""
    node = tensor.grad_fn
    while node is not None and _HANDS_ON.fullmatch(type(node).__name__):
        node = node.next_functions[0][0]
    return node is not None and not hasattr(node, "variable")


def is_queued(tensor: Tensor) -> bool:
    """Whether work on `tensor` runs later, on a GPU, so that reading a result means waiting for it."""
    return tensor.is_cuda


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on `tensor` is being recorded into a CUDA graph, and not run."""
    return is_queued(tensor) and torch.cuda.is_current_stream_capturing()
