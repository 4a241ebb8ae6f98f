"""Following optimizers' steps on a GPU, where counting a weight's non-zeros would mean waiting for it.

A step that updates each entry from its own gradient leaves pruned entries at zero, since their gradient is.
After a few steps that were counted, such a step is presumed to leave a weight as it found it, and the GPU
itself asserts that. Any write outside a step is counted.
"""

import functools
import weakref
from typing import Any, Protocol

from torch import Tensor, optim
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sparta_tune.runtime.tensors import is_capturing
from sparta_tune.runtime.writes import give_up_on
from sparta_tune.torch_internals import has_step_hooks

COUNTED_STEPS = 3
_ENTRYWISE = frozenset(
    getattr(optim, name)
    for name in (
        *("SGD", "ASGD", "Rprop", "RMSprop", "Adagrad", "Adadelta", "Adafactor"),
        *("Adam", "AdamW", "Adamax", "NAdam", "RAdam"),
    )
)


class Trained(Protocol):
    parameter_id: int

    def before_step(self, parameter: Tensor) -> None: ...

    def after_step(self, parameter: Tensor, keeps_zeros: bool) -> None: ...


_followed: "weakref.WeakSet[Trained]" = weakref.WeakSet()
_taken: "weakref.WeakKeyDictionary[optim.Optimizer, int]" = weakref.WeakKeyDictionary()


def follow(weight: Trained) -> None:
    """Tell `weight` of each step that an optimizer takes on its parameter."""
    _install()
    _followed.add(weight)


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)


def _weights_of(optimizer: optim.Optimizer) -> list[tuple[Trained, Tensor]]:
    own = {id(tensor): tensor for group in optimizer.param_groups for tensor in group["params"]}
    return [(weight, own[weight.parameter_id]) for weight in list(_followed) if weight.parameter_id in own]


def _before(optimizer: optim.Optimizer, *arguments: Any) -> None:
    if not is_compiling():
        for weight, parameter in _weights_of(optimizer):
            weight.before_step(parameter)


def _after(optimizer: optim.Optimizer, *arguments: Any) -> None:
    if is_compiling() or not _followed:
        return
    taken = _taken[optimizer] = _taken.get(optimizer, 0) + 1
    keeps_zeros = taken > COUNTED_STEPS and type(optimizer) in _ENTRYWISE and not has_step_hooks(optimizer)
    for weight, parameter in _weights_of(optimizer):
        weight.after_step(parameter, keeps_zeros)
    parameters = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    if parameters and is_capturing(parameters[0]):
        for parameter in parameters:
            give_up_on(parameter)
