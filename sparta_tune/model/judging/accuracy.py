"""A tuned model's error on its sample, and what is done to keep that within a bound."""

import contextlib
import math
import numbers
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from torch import Tensor

from sparta_tune.model.binding.survey import Survey, Task
from sparta_tune.model.binding.winners import Outcomes, bind, unbind, with_kernels
from sparta_tune.model.judging.baseline import without_kernels
from sparta_tune.model.judging.smoothing import smoothed
from sparta_tune.model.samples.sample import floating
from sparta_tune.ops import PRECISIONS
from sparta_tune.runtime.dispatch import Slot

DEFAULT_MAX_ERROR = 0.1
"""About twice what int8 does to the hidden states of pretrained encoders and language models."""
_MASKED = -9000
"""Scores below this stand for forbidden choices, and their size would hide the others' error."""
_MARGIN = 0.9
_WORST = 1e6
"""Stands for any larger error, so that errors can be added up."""
_FEWEST_GROUPS, _PROBING_WORK = 12, 1e12
"""Layers are probed in groups where a run for each would take more multiply-adds than this."""


def checked_bound(max_error: float | None) -> float:
    if max_error is not None and not (isinstance(max_error, numbers.Real) and max_error >= 0):
        raise ValueError(f"max_error must be a number, 0 or more, or None, not {max_error!r}")
    return DEFAULT_MAX_ERROR if max_error is None else max_error


def require_output(survey: Survey, max_error: float | None) -> None:
    if max_error is not None and max_error < math.inf and not survey.has_output:
        raise ValueError(
            "max_error needs an output to judge, and neither the sample nor the model gives a tensor"
        )


def relative_error(found: list[Tensor], expected: list[Tensor], skips_zeros: bool = False) -> float | None:
    """That of the worst floating output, by norm. With none, the share of labels that differ, if any.

    With `skips_zeros`, an entry that is found to be zero is padding, and does not count.
    """
    if floating(expected):
        found, expected = floating(found), floating(expected)
        if skips_zeros and [t.shape for t in found] == [t.shape for t in expected]:
            expected = [
                theirs.masked_fill(ours == 0, 0) for ours, theirs in zip(found, expected, strict=True)
            ]
    errors = [_error(ours, theirs) for ours, theirs in zip(found, expected, strict=False) if theirs.numel()]
    return max(errors, default=math.inf if any(map(Tensor.numel, expected)) else None)


def _error(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return float((ours != theirs).double().mean())
    skipped = ~theirs.isfinite()
    if theirs.is_floating_point() and not (forbidden := (theirs < _MASKED) & (ours < _MASKED)).all():
        skipped |= forbidden
    error, size = (float(t.masked_fill(skipped, 0).abs().double().norm()) for t in (ours - theirs, theirs))
    return 0.0 if error == 0 else error / size if size and math.isfinite(error) else math.inf


def limit_error(
    survey: Survey,
    outcomes: Outcomes,
    max_error: float,
    solve: Callable[[list[Task]], Outcomes],
    has_time: Callable[[], bool] = lambda: True,
) -> None:
    """Smooth the int8 layers, then raise those that add most to the error. Updates `outcomes`."""
    with without_kernels(survey.slots), smoothed(survey.sites):
        survey.exact = survey.sample.run()

    def error(slots: Collection[Slot]) -> float:
        with without_kernels(slot for slot in survey.slots if slot not in slots), _at_their_lowest(survey):
            try:
                return min(_WORST, relative_error(survey.sample.run(), survey.exact) or 0.0)
            except Exception:  # the model's own checks refuse the rounded values
                return _WORST

    squares: dict[Slot, float] = {}
    while (lowest := _lowest_precisions(survey)) and (whole := error(set(survey.slots))) > max_error:
        for group in _groups(survey, [slot for slot in lowest if slot not in squares]):
            square = (error(group) if has_time() else max_error) ** 2 / len(group)
            squares |= dict.fromkeys(group, square + 1e-30)
        # Errors add roughly in squares. Their sum is scaled to what the whole model shows.
        excess = sum(squares.values()) * (1 - _MARGIN * (max_error / whole) ** 2)
        raised: dict[Slot, str | None] = {}
        for slot in sorted(squares, key=squares.__getitem__, reverse=True):
            if excess > 0 and (whole < _WORST or not raised or squares[slot] >= _WORST):
                excess -= squares.pop(slot)
                higher = (None, *PRECISIONS)[PRECISIONS.index(lowest[slot])]
                raised[slot] = None if _rounds_input(slot) else higher
        stored = [task for task in with_kernels(outcomes) if task.slot in raised and _rounds_input(task.slot)]
        unbind(outcomes, stored, "rounding its input takes the model past max_error")
        survey.set_precisions(raised)
        known = outcomes | solve([task for task in survey.tasks if task not in outcomes])
        outcomes.clear()
        outcomes.update({task: known[task] for task in survey.tasks})
        bind({task: outcome for task, outcome in outcomes.items() if task.slot in raised})


def _groups(survey: Survey, slots: list[Slot]) -> list[list[Slot]]:
    work = sum(task.importance for task in survey.tasks if task.is_sampled)
    size = -(-len(slots) // max(_FEWEST_GROUPS, int(_PROBING_WORK / max(1, work))))
    return [slots[start : start + size] for start in range(0, len(slots), max(1, size))]


def _lowest_precisions(survey: Survey) -> dict[Slot, str]:
    used = {
        slot: [binding.precision for binding in slot.bindings if binding.precision] for slot in survey.slots
    }
    used |= {slot: ["int8"] for slot in survey.slots if _rounds_input(slot)}
    return {slot: max(found, key=PRECISIONS.index) for slot, found in used.items() if found}


def is_rounded(survey: Survey) -> bool:
    return bool(survey.precisions) or any(map(_rounds_input, survey.slots))


def _rounds_input(slot: Slot) -> bool:
    """A weight that is stored in int8 has no kernel of a higher precision, only plain torch."""
    return any(("storage", "int8") in b.problem.params and not b.kernel.is_dense for b in slot.bindings)


@contextlib.contextmanager
def _at_their_lowest(survey: Survey) -> Iterator[None]:
    """The sample runs on each layer's least precise kernel, though that may have won only at other rows."""
    lowest = _lowest_precisions(survey)
    with contextlib.ExitStack() as stack:
        for task in survey.tasks:
            slot, (problem, device) = task.slot, task.identity
            alike = [b for b in slot.bindings if (b.problem.params, b.device) == (problem.params, device)]
            alike = [
                b for b in alike if b.problem.dtype is problem.dtype and b.precision == lowest.get(slot, "")
            ]
            if task.is_sampled and alike and all(b.problem.bucket != problem.bucket for b in alike):
                stack.callback(slot.set_bindings, slot.bindings)
                slot.set_bindings([*slot.bindings, replace(alike[0], problem=task.problem)])
        yield
