"""From a job's tasks to the problems that they pose, one at a time, so that memory stays flat."""

import contextlib
import math
import sys
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

import sparta_tune.nn
from sparta_tune.jobs.file_tasks import device_of, of_files, uses_tf32
from sparta_tune.jobs.precision import at_each_precision, judge
from sparta_tune.jobs.results import Item, Result, one_line
from sparta_tune.jobs.spec import (
    FactoryTask,
    FilesTask,
    Job,
    ModelTask,
    OperatorTask,
    OptimizeTask,
    Task,
    WholeTask,
    imported,
)
from sparta_tune.jobs.text_models import TextModel, read_text
from sparta_tune.masks import Mask
from sparta_tune.model.binding.survey import Survey
from sparta_tune.model.judging.accuracy import require_output
from sparta_tune.model.layers.precision import lowered
from sparta_tune.model.samples.sample import Sample
from sparta_tune.store import digest, problem_key
from sparta_tune.tuning import Tuner


def items(job: Job, folder: Path) -> Iterator[Item | Result]:
    """Each distinct problem, and a result for whatever poses none. Tasks share the time equally."""
    first_named: dict[str, str] = {}
    for index, task in enumerate(job.task):
        label = task.name or f"task {index + 1}"
        try:
            for found in _of_task(task, label, folder):
                if isinstance(found, Result):
                    yield found
                elif (key := digest([problem_key(found.problem), str(found.device)])) in first_named:
                    why = f"the same problem as {first_named[key]}"
                    yield Result(label, found.name, "skipped", why, found.problem.op, found.problem.rows)
                else:
                    first_named[key] = found.name
                    yield replace(found, share=found.share / (len(job.task) - index))
        except (Exception, SystemExit) as error:  # a factory may raise anything
            yield Result(label, "", "failed", one_line(error))


def verdicts(job: Job, folder: Path, tuner: Tuner, failed: Container[str]) -> Iterator[Result]:
    """A result for each model that has a `max_error`, after the job, unless its task is in `failed`."""
    for index, task in enumerate(job.task):
        label = task.name or f"task {index + 1}"
        if isinstance(task, WholeTask) and task.max_error is not None and label not in failed:
            result = Result(label, model_name(task), "tuned")
            try:
                with built(task, folder) as made:
                    result = judge(tuner, *made, task, result)
            except (Exception, SystemExit) as error:
                result = replace(result, status="failed", reason=one_line(error))
            yield result


def _of_task(task: Task, label: str, folder: Path) -> Iterator[Item | Result]:
    if isinstance(task, FilesTask):
        return of_files(task, label)
    if isinstance(task, OptimizeTask):
        return iter(())  # its problems are known only once it has pruned
    return _of_whole(task, label, folder) if isinstance(task, WholeTask) else _of_operator(task, label)


def _of_operator(task: OperatorTask, label: str) -> Iterator[Item | Result]:
    dtype, device = getattr(torch, task.dtype or "float32"), device_of(task)
    # Only the shapes matter here, and the machine that submits a job to a cluster may have no GPU.
    here = device if torch.cuda.is_available() else torch.device("cpu")
    module = _module(task, Mask.load(task.mask)).to(here, dtype)
    inputs = [
        torch.zeros(shape, dtype=dtype, device=here, requires_grad=task.backward) for shape in task.shapes
    ]
    if task.key_mask:
        inputs.append(torch.ones(task.shapes[1][0], task.shapes[1][-2], dtype=torch.bool, device=here))
    for found in _of_model(module, inputs, [], task, label):
        found = replace(found, name=f"{task.operator} {task.mask.name}")
        if isinstance(found, Item):
            problem = lowered(
                replace(found.problem, tf32=uses_tf32(task, dtype)), device, found.problem.precision
            )
            found = replace(found, problem=problem, device=device)
        yield found


def _module(task: OperatorTask, mask: Mask) -> nn.Module:
    modules = sparta_tune.nn
    if task.operator == "attention":
        return modules.SparseAttention(mask, scale=task.scale)
    if task.operator == "softmax":
        softmax = nn.Softmax(task.dim)
        return modules.SparseSoftmax(softmax, mask, temperature=task.temperature, compressed=task.compressed)
    masked: dict[str, Any] = {f"{task.masked or 'weight'}_mask": mask}
    if task.operator == "matmul":
        layout = task.model_dump(include={"transpose_a", "transpose_b", "compressed"})
        return modules.SparseMatMul(**masked, **layout)
    outs = task.out_features or mask.shape[-1 if task.masked == "output" else 0]
    return modules.SparseLinear(nn.Linear(task.shapes[0][-1], outs), **masked)


def model_from(factory: Callable[[], Any], name: str) -> tuple[nn.Module, Any]:
    made = factory()
    if not (isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise ValueError(f"{name} returned a {type(made).__name__}, expected (model, sample_inputs)")
    Sample(*made)  # refuses inputs of any other form
    return made


@contextlib.contextmanager
def built(task: WholeTask, folder: Path) -> Iterator[tuple[nn.Module, Any]]:
    """The model and its sample inputs."""
    if isinstance(task, FactoryTask):
        with imported(task.factory, folder) as factory:
            yield model_from(factory, task.factory)
    else:
        assert isinstance(task, ModelTask)
        with contextlib.redirect_stdout(sys.stderr):
            text = TextModel(task.model, read_text(None), task.dtype or "auto", task.device)
        yield text.model, text.sample_of(task.rows, task.tokens)


def _of_whole(task: WholeTask, label: str, folder: Path) -> Iterator[Item | Result]:
    with built(task, folder) as made:
        found = list(_of_model(*made, task.rows, task, label))
    yield from (replace(each, name=f"{model_name(task)}/{each.name}".removesuffix("/")) for each in found)


def model_name(task: WholeTask) -> str:
    """What its layers' names start with, since layers of different models may have one name."""
    own = task.factory.partition(":")[2] if isinstance(task, FactoryTask) else vars(task)["model"]
    return task.name or str(own)


def _of_model(
    model: Any, inputs: Any, rows: list[int], asked: OperatorTask | WholeTask, label: str
) -> Iterator[Item | Result]:
    with Survey(model, inputs, None, rows, asked.backward, asked.precision) as survey:
        require_output(survey, asked.max_error if isinstance(asked, WholeTask) else None)
        is_judged = isinstance(asked, WholeTask) and asked.max_error != math.inf  # by `load`, at least
        tasks = at_each_precision(survey) if is_judged else survey.tasks
    survey.undo()
    size = survey.weight_bytes
    for index, task in enumerate(sorted(tasks, key=lambda task: -task.importance)):
        yield Item(label, task.name, task.problem, task.device, 1 / (len(tasks) - index), size)
    yield from (Result(label, layer.name, "skipped", layer.reason) for layer in survey.untuned)
    if not tasks and not survey.untuned:
        yield Result(label, "", "skipped", "the model has no pruned layer and no sparse module")
