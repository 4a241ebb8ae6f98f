"""The optimizer that trains a pruned model."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

_LEAST_SIZE = 0.02
"""Stands for the size of a parameter that is nearly zero, such as a new bias."""


class MaskedAdam:
    """Zeros of `keep` stay zero. `learning_rate` is the peak, as a share of each parameter's typical size."""

    def __init__(
        self, parameters: Iterable[Tensor], keep: Mapping[Tensor, Tensor], learning_rate: float
    ) -> None:
        self._parameters, self._keep = list(parameters), keep
        groups = [{"params": [p], "peak": learning_rate * _size(p)} for p in self._parameters]
        self._optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), eps=1e-10, fused=True)
        self.state = self._optimizer.state

    def step(self, loss: Tensor, rate: float) -> None:
        """`rate` is a share of the peak."""
        if not loss.requires_grad:
            raise ValueError(
                "the model's outputs have no gradient: a batch that is a function must call the model that "
                "it is given, outside of no_grad, and not through generate or a pipeline"
            )
        loss.backward(inputs=self._parameters)
        with torch.no_grad():
            for weight, keep in self._keep.items():
                if weight.grad is not None:
                    weight.grad.mul_(keep)
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["peak"]
        self._optimizer.step()
        self._optimizer.zero_grad()


def _size(parameter: Tensor) -> float:
    """The non-zeros' root mean square. That of a norm's gains, near 1, would make steps far too long."""
    size = float(parameter.detach().norm() / parameter.count_nonzero().clamp(min=1).sqrt())
    return max(size, _LEAST_SIZE) if parameter.ndim > 1 else min(max(size, _LEAST_SIZE), 5 * _LEAST_SIZE)
