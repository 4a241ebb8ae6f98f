"""Learning which problems a model's operators meet in a run."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from sparta_tune.ops import Problem
from sparta_tune.runtime import dispatch
from sparta_tune.runtime.dispatch import Slot
from sparta_tune.runtime.operator import Operator

Calls = dict[Slot, Counter[tuple[Problem, torch.device]]]


@contextlib.contextmanager
def recording(operators: Sequence[Operator], backward: bool) -> Iterator[Calls]:
    """Counts each slot's problems. With `backward`, a forward pass also poses those of its gradients."""
    calls: Calls = defaultdict(Counter)

    def observer(slot: Slot, problem: Problem, device: torch.device) -> None:
        calls[slot][replace(problem, precision=None), device] += 1

    with contextlib.ExitStack() as stack:
        dispatch.observers.append(observer)
        stack.callback(dispatch.observers.remove, observer)
        for operator in operators:
            for slot in operator.slots:
                slot.set_bindings(slot.bindings)
                slot.active = True
                stack.callback(slot.set_bindings, slot.bindings)
            if backward:
                vars(operator)["forward"] = functools.partial(_with_backward, operator)
                stack.callback(vars(operator).pop, "forward")
        yield calls


def _with_backward(operator: Operator, *arguments: Any) -> Any:
    outputs = type(operator).forward(operator, *arguments)
    operator.rehearse_backward(arguments, outputs)
    return outputs
