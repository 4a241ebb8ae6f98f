"""`fuse` in a job. A race needs the model itself, so regions are tuned last, where the command runs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sparta_tune.graph.capture import captures
from sparta_tune.jobs.results import Item, Result, one_line, result_of
from sparta_tune.jobs.spec import Job, WholeTask
from sparta_tune.jobs.tasks import built, model_name, verdicts
from sparta_tune.model.binding import winners
from sparta_tune.model.binding.survey import Survey, Task
from sparta_tune.model.binding.winners import Outcomes
from sparta_tune.model.fusion import fusing
from sparta_tune.model.judging import accuracy
from sparta_tune.model.layers.precision import Precision
from sparta_tune.tuning import Outcome, Tuner


def finish(job: Job, folder: Path, tuner: Tuner, failed: set[str]) -> Iterator[Result]:
    """What follows the job's layers: each `max_error`'s verdict, and each fused model's regions."""
    judged = {}
    for verdict in verdicts(job, folder, tuner, failed):
        judged[verdict.task] = verdict.precisions
        yield verdict
    for label, task, precision in _fused_tasks(job, judged):
        if label not in failed:
            trials = tuner.trials
            try:
                found, notes = _regions(task, label, precision, folder, tuner, search=True)
            except (Exception, SystemExit) as error:  # a factory may raise anything
                is_late = isinstance(error, LookupError) and tuner.seconds_left <= 0
                yield Result(label, model_name(task), "left" if is_late else "failed", one_line(error))
                continue
            for item, outcome in found:
                yield result_of(item, outcome, tuner.trials - trials)
                trials = tuner.trials
            yield from (Result(label, model_name(task), "skipped", note) for note in notes)


def region_items(job: Job, folder: Path, tuner: Tuner) -> Iterator[Item]:
    """The problems of the regions of a job that has been run."""
    fuses = any(isinstance(task, WholeTask) and task.fuse for task in job.task)
    judged = (
        {verdict.task: verdict.precisions for verdict in verdicts(job, folder, tuner, ())} if fuses else {}
    )
    for label, task, precision in _fused_tasks(job, judged):
        yield from (item for item, _ in _regions(task, label, precision, folder, tuner, search=False)[0])


def _fused_tasks(job: Job, judged: dict[str, Any]) -> Iterator[tuple[str, WholeTask, Precision]]:
    for index, task in enumerate(job.task):
        label = task.name or f"task {index + 1}"
        if isinstance(task, WholeTask) and task.fuse:
            yield label, task, judged.get(label) or task.precision


def _regions(
    task: WholeTask, label: str, precision: Precision, folder: Path, tuner: Tuner, search: bool
) -> tuple[list[tuple[Item, Outcome]], list[str]]:
    def look_up(tasks: list[Task]) -> Outcomes:
        return {each: tuner.lookup(each.problem, each.device) for each in tasks}

    def is_cached(task: Task) -> bool:
        return bool(look_up([task])[task].winner)

    def solve(tasks: list[Task]) -> Outcomes:
        outcomes = winners.solve(tuner, tasks, survey.weight_bytes, progress=False)
        if tuner.deadline == winners.AT_ONCE:
            raise KeyboardInterrupt
        return outcomes

    with built(task, folder) as (model, inputs):
        with Survey(
            model, inputs, None, task.rows, task.backward, precision, skip_padding=task.skip_padding
        ) as survey:
            outcomes = look_up(survey.tasks)
            for each, outcome in outcomes.items():
                if not outcome.winner and search:
                    raise LookupError(f"fuse needs a winner here for {each.name}: {outcome.reason}")
            winners.bind(outcomes)
            bound = accuracy.checked_bound(task.max_error)
            with survey.sample.undisturbed():
                if survey.precisions:
                    accuracy.limit_error(survey, outcomes, bound, solve if search else look_up)
            fusion = (
                fusing.tune(survey, solve, tuner, bound)
                if search
                else fusing.load(survey, look_up, is_cached, bound)
            )
        for capture in captures(model):
            capture.detach()
        survey.undo()
    found = [
        (Item(label, f"{model_name(task)}/{each.name}", each.problem, each.device), outcome)
        for each, outcome in fusion.outcomes.items()
    ]
    return found, [note for note in fusion.notes if note != fusing.UNFUSED_CALLS]
