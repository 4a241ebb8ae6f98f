"""From what became of a survey's tasks to the entries, notes and advice of a report."""

import math
from dataclasses import replace

import torch

from sparta_tune.families import DENSE, families
from sparta_tune.graph.search import UNFUSED
from sparta_tune.model.binding.survey import Survey, Task
from sparta_tune.model.binding.winners import Outcomes
from sparta_tune.model.fusion.fusing import Fusion
from sparta_tune.model.layers.precision import is_offered
from sparta_tune.model.report import LayerReport, Report
from sparta_tune.model.reports.time_split import DENSE_LAYERS, KERNELS, THE_REST
from sparta_tune.ops import PRECISIONS
from sparta_tune.tuning import Outcome

_MOST_NAMED = 5
_WORTH_A_STEP = 0.25
"""The share of the time from which a part is worth advice."""


def entries(survey: Survey, outcomes: Outcomes) -> list[LayerReport]:
    return [_entry(task, outcome) for task, outcome in outcomes.items()] + survey.untuned


def regions(fusion: Fusion) -> list[LayerReport]:
    """A region's sparsity is that of its tuned layers together."""
    found = []
    for task, outcome in fusion.outcomes.items():
        entry, masks = _entry(task, outcome), [layer.weight.mask for layer in fusion.regions[task].layers]
        sparsity = 1 - sum(m.nnz for m in masks) / sum(math.prod(m.shape) for m in masks) if masks else 0.0
        found.append(
            replace(entry, kernel=UNFUSED if entry.kernel == DENSE else entry.kernel, sparsity=sparsity)
        )
    return found


def _entry(task: Task, outcome: Outcome) -> LayerReport:
    winner, problem = outcome.winner, task.problem
    is_dense = winner is None or winner.family == DENSE
    family = None if winner is None or is_dense else families(problem.op, task.device.type)[winner.family]
    reasons = [winner.reason if winner else outcome.reason, outcome.borrowed, task.note]
    return LayerReport(
        task.name,
        problem.rows,
        task.slot.direction,
        problem.mask.sparsity,
        kernel=winner.family if winner else DENSE,
        config=dict(winner.config) if winner else {},
        dense_ms=winner.dense_ms if winner else None,
        tuned_ms=winner.tuned_ms if winner else None,
        cached=outcome.cached,
        reason="; ".join(filter(None, reasons)),
        op=problem.op,
        precision=_stored_precision(task) or (family.precision_for(problem) if family else None),
        shape=problem.mask.shape,
    )


def _stored_precision(task: Task) -> str | None:
    """What `compress` rounded the weight to, whichever kernel runs."""
    storage = dict(task.problem.params).get("storage")
    return (
        str(storage)
        if storage in PRECISIONS and getattr(torch, str(storage)) is not task.problem.dtype
        else None
    )


def notes(survey: Survey, outcomes: Outcomes) -> list[str]:
    found = []
    if left := [task for task, outcome in outcomes.items() if not outcome.winner]:
        found.append(f"Left to tune: {_named(left)}")
    for loan in dict.fromkeys(outcome.borrowed for outcome in outcomes.values() if outcome.borrowed):
        tasks = [task for task, outcome in outcomes.items() if outcome.borrowed == loan]
        found.append(
            f"The nearest winners are bound, {loan}, and their times are from there: {_named(tasks)}"
        )
    if any(task.problem.op == "bitmap_spmm" and outcome.winner for task, outcome in outcomes.items()):
        found.append(
            "A bitmap layer's dense time is its untuned one, which is far slower than a dense layer's"
        )
    kinds: dict[tuple[object, ...], list[Task]] = {}
    for task in outcomes:
        if task.slot.precision and task.slot.precision != _stored_precision(task):
            kinds.setdefault(
                (task.slot.precision, task.problem.op, task.problem.dtype, task.device), []
            ).append(task)
    for tasks in kinds.values():
        problem, device, asked = tasks[0].problem, tasks[0].device, str(tasks[0].slot.precision)
        if not is_offered(problem, device, asked):
            where = (
                f"{problem.op} in {str(problem.dtype).removeprefix('torch.')} on this {device.type.upper()}"
            )
            found.append(f"No {asked} kernel serves {where}, so a higher precision runs: {_named(tasks)}")
    return found


def advice(survey: Survey, report: Report, is_fused: bool) -> list[str]:
    share, steps = report.time_split, []
    on_cpu = all(task.device.type == "cpu" for task in survey.tasks)
    has_linear = any(task.problem.op == "spmm" for task in survey.tasks)
    products = share.get(KERNELS, 0) + share.get(DENSE_LAYERS, 0)
    has_bitmaps = any(task.problem.op == "bitmap_spmm" for task in survey.tasks)  # which no region takes
    if on_cpu and not (is_fused or has_bitmaps) and share.get(THE_REST, 0) > _WORTH_A_STEP:
        steps.append("fuse=True runs activations, norms and attention inside the kernels.")
    if on_cpu and has_linear and products > _WORTH_A_STEP and not survey.precisions:
        also = ", the unpruned ones too" if share[DENSE_LAYERS] > _WORTH_A_STEP else ""
        steps.append(
            f'precision="int8" speeds up linear layers{also}, at an error that max_error= can bound.'
        )
    elif share.get(DENSE_LAYERS, 0) > _WORTH_A_STEP and not survey.precisions:
        steps.append(
            "prune the dense layers too, or further: sparta_tune.sweep shows what each sparsity gains."
        )
    return steps


def _named(tasks: list[Task]) -> str:
    names = list(dict.fromkeys(task.name or "(model)" for task in tasks))
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
