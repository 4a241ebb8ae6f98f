"""A tuned model's error on its sample, and raising layers' precision until that is small enough."""

import math
from collections.abc import Callable

from torch import Tensor

from sparta_tune.model.baseline import without_kernels
from sparta_tune.model.binding import Outcomes, bind
from sparta_tune.model.survey import Survey, Task
from sparta_tune.ops import PRECISIONS
from sparta_tune.runtime.dispatch import Slot

_MARGIN = 0.9
_WORST = 1e6
"""Stands for any larger error, so that errors can be added up."""


def relative_error(found: list[Tensor], expected: list[Tensor]) -> float | None:
    """By norm, over all the floating outputs together. None where there are none."""
    found, expected = floating(found), floating(expected)
    if not expected:
        return None
    if [t.shape for t in found] != [t.shape for t in expected]:
        return math.inf
    error = size = 0.0
    for ours, theirs in zip(found, expected, strict=True):
        skipped = ~theirs.isfinite()  # such as the scores of forbidden tokens
        error += float((ours.double() - theirs).masked_fill_(skipped, 0).square_().sum())
        size += float(theirs.double().masked_fill(skipped, 0).square_().sum())
    return 0.0 if error == 0 else math.sqrt(error / size) if size and math.isfinite(error) else math.inf


def floating(outputs: list[Tensor]) -> list[Tensor]:
    return [t for t in outputs if t.is_floating_point() and t.numel()]


def limit_error(
    survey: Survey,
    outcomes: Outcomes,
    max_error: float,
    solve: Callable[[list[Task]], Outcomes],
    has_time: Callable[[], bool],
) -> None:
    """Raise the layers that add most to the error, a step at a time, and update `outcomes`."""
    with without_kernels(survey.slots):
        exact = survey.sample.run()

    def error() -> float:
        found = relative_error(survey.sample.run(), exact)
        return min(_WORST, found or 0.0)

    def alone(slot: Slot) -> float:
        if not has_time():
            return max_error
        with without_kernels(other for other in survey.slots if other is not slot):
            return error()

    squares: dict[Slot, float] = {}
    while (lowest := _lowest_precisions(survey)) and (whole := error()) > max_error:
        squares = {slot: squares.get(slot) or alone(slot) ** 2 + 1e-30 for slot in lowest}
        # Errors add roughly in squares. Their sum is scaled to what the whole model shows.
        excess = sum(squares.values()) * (1 - _MARGIN * (max_error / whole) ** 2)
        raised: dict[Slot, str | None] = {}
        for slot in sorted(squares, key=squares.__getitem__, reverse=True):
            if excess > 0:
                excess -= squares.pop(slot)
                raised[slot] = (None, *PRECISIONS)[PRECISIONS.index(lowest[slot])]
        survey.set_precisions(raised)
        known = outcomes | solve([task for task in survey.tasks if task not in outcomes])
        outcomes.clear()
        outcomes.update({task: known[task] for task in survey.tasks})
        bind({task: outcome for task, outcome in outcomes.items() if task.slot in raised})


def _lowest_precisions(survey: Survey) -> dict[Slot, str]:
    used = {
        slot: [binding.precision for binding in slot.bindings if binding.precision] for slot in survey.slots
    }
    return {slot: max(found, key=PRECISIONS.index) for slot, found in used.items() if found}
