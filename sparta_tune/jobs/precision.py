"""Lower precision in a job: the problems that `load` will pose, and what `max_error` makes of a model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from sparta_tune.jobs.results import Result
from sparta_tune.jobs.spec import WholeTask
from sparta_tune.model.binding import winners
from sparta_tune.model.binding.survey import Survey, Task
from sparta_tune.model.judging import accuracy
from sparta_tune.model.layers.precision import lowered
from sparta_tune.ops import PRECISIONS, Problem
from sparta_tune.tuning import Tuner


def forward_problems(
    problem: Problem, device: torch.device, precision: str | None, backward: bool
) -> Iterator[Problem]:
    """What a linear layer's forward pass poses, as in a `Survey`. Training needs full precision."""
    low = lowered(problem, device, precision)
    if backward and low.precision:
        yield problem
    yield low


def at_each_precision(survey: Survey) -> list[Task]:
    """The survey's tasks, and those of every higher precision that `max_error` may raise a layer to."""
    tasks, order = list(survey.tasks), (None, *PRECISIONS)
    for _ in PRECISIONS:
        survey.set_precisions({s: order[order.index(s.precision) - 1] for s in survey.slots if s.precision})
        tasks += survey.tasks
    return list(dict.fromkeys(tasks))


def judge(tuner: Tuner, model: nn.Module, inputs: Any, task: WholeTask, result: Result) -> Result:
    """Run the model on its cached winners, and raise layers until its error is within `task.max_error`."""
    assert task.max_error is not None

    def look_up(tasks: list[Task]) -> winners.Outcomes:
        outcomes = {each: tuner.lookup(each.problem, each.device) for each in tasks}
        for each, outcome in outcomes.items():
            if not outcome.winner:
                raise LookupError(f"max_error needs a winner here for {each.name}: {outcome.reason}")
        return outcomes

    survey = Survey(model, inputs, None, task.rows, task.backward, task.precision)
    try:
        winners.bind(outcomes := look_up(survey.tasks))
        with survey.sample.undisturbed():
            accuracy.limit_error(survey, outcomes, task.max_error, look_up)
            error = accuracy.relative_error(survey.sample.run(), survey.exact) or 0.0
        chosen = survey.chosen_precisions
    except LookupError as miss:
        return replace(result, status="left" if tuner.seconds_left <= 0 else "failed", reason=str(miss))
    finally:
        survey.undo()
    if not error <= task.max_error:
        return replace(result, status="failed", reason=f"rounding alone gives an error of {error:.1e}")
    raised = [f"{n} to {p or 'full'}" for n, p in chosen.items() if p != survey.precisions.of(n)]
    reason = f"the error is {error:.1e}" + f", after raising {', '.join(raised)}" * bool(raised)
    return replace(result, reason=reason, error=error, precisions=chosen)
