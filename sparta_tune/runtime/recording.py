"""Learning which problems a model's operators meet in a run."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from sparta_tune.ops import Problem
from sparta_tune.runtime import dispatch
from sparta_tune.runtime.dispatch import Slot
from sparta_tune.runtime.operator import Operator

Calls = dict[Slot, Counter[tuple[Problem, torch.device]]]


@contextlib.contextmanager
def recording(
    operators: Sequence[Operator],
    backward: bool,
    on_first: Callable[[Slot, Problem, torch.device], None] | None = None,
) -> Iterator[Calls]:
    """Counts each slot's problems. With `backward`, a forward pass also poses those of its gradients."""
    calls: Calls = defaultdict(Counter)

    def observer(slot: Slot, problem: Problem, device: torch.device) -> None:
        call = replace(problem, precision=None), device
        calls[slot][call] += 1
        if on_first and slot.is_observed and calls[slot][call] == 1:
            on_first(slot, *call)

    with contextlib.ExitStack() as stack:
        dispatch.observers.append(observer)
        stack.callback(dispatch.observers.remove, observer)
        for operator in operators:
            for slot in operator.slots:
                _observe(slot, True)
                stack.callback(_observe, slot, False)
            if backward:
                vars(operator)["forward"] = functools.partial(_with_backward, operator)
                stack.callback(vars(operator).pop, "forward")
        yield calls


def _observe(slot: Slot, is_observed: bool) -> None:
    slot.is_observed = is_observed
    slot.set_bindings(slot.bindings)


def _with_backward(operator: Operator, *arguments: Any) -> Any:
    outputs = type(operator).forward(operator, *arguments)
    operator.rehearse_backward(arguments, outputs)
    return outputs
