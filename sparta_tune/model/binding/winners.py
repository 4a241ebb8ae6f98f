"""Getting a winner for each of a survey's tasks, and binding it."""

from collections.abc import Iterable
from dataclasses import replace

from sparta_tune.families import DENSE
from sparta_tune.model.binding.progress import progress_bar
from sparta_tune.model.binding.survey import Task
from sparta_tune.tuning import Outcome, Tuner, outgrows_cache

_INTERRUPTED = "not tuned: interrupted"
AT_ONCE = 0.0
"""The deadline of a tuner after Ctrl-C, which then compiles and measures nothing more."""

Outcomes = dict[Task, Outcome]


def solve(tuner: Tuner, tasks: list[Task], weight_bytes: int, progress: bool | None) -> Outcomes:
    """Equal problems share a search, the heaviest first. After Ctrl-C, the rest have what was cached."""
    distinct = {task.identity: task for task in sorted(tasks, key=lambda task: -task.importance)}
    cold = {task.device: outgrows_cache(weight_bytes, task.device) for task in tasks}
    solved = {}
    try:
        for key, task in distinct.items():
            if found := tuner.finished(task.problem, task.device, cold=cold[task.device]):
                solved[key] = found
        left = [task for key, task in distinct.items() if key not in solved]
        with progress_bar(progress if left else False, auto_refresh=False) as bar:
            line = bar.add_task("tuning", total=len(left))
            for index, task in enumerate(left):
                bar.update(line, description=f"tuning {task.name}", refresh=True)
                solved[task.identity] = tuner.solve(
                    task.problem,
                    task.device,
                    task.name,
                    share=1 / (len(left) - index),
                    seeds=task.slot.earlier,
                    tick=bar.refresh,
                    cold=cold[task.device],
                )
                bar.advance(line)
    except KeyboardInterrupt:
        tuner.deadline = AT_ONCE
        for key, task in distinct.items():
            if key not in solved and (earlier := tuner.lookup(task.problem, task.device)).winner:
                solved[key] = earlier
    return {task: solved.get(task.identity, Outcome(reason=_INTERRUPTED)) for task in tasks}


def bind(outcomes: Outcomes) -> None:
    for task, outcome in outcomes.items():
        if outcome.winner:
            task.slot.bind(task.problem, task.device, outcome.winner, outcome.binary)


def with_kernels(outcomes: Outcomes) -> list[Task]:
    """The forward tasks whose winner is not dense."""
    return [
        task
        for task, outcome in outcomes.items()
        if outcome.winner and outcome.winner.family != DENSE and task.slot.direction == "forward"
    ]


def unbind(outcomes: Outcomes, tasks: Iterable[Task], why: str) -> None:
    """Run dense for these tasks, in this model alone: their winners stay in the cache."""
    for task in tasks:
        winner = outcomes[task].winner
        assert winner
        reason = f"{winner.family} is {winner.dense_ms / winner.tuned_ms:.1f}x as fast by itself, but {why}"
        dense = replace(winner, family=DENSE, config={}, tuned_ms=winner.dense_ms, profile=[], reason=reason)
        outcomes[task] = replace(outcomes[task], winner=replace(dense, source=None, binary=None), binary=None)
        bind({task: outcomes[task]})
