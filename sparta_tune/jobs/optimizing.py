"""`optimize` as a command and as a job's task: from a model's name and text files to a saved folder."""

import contextlib
import itertools
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sparta_tune.jobs.examples import Example, read_examples
from sparta_tune.jobs.label_metrics import metric_of, texts_of
from sparta_tune.jobs.results import Result, one_line
from sparta_tune.jobs.spec import Job, OptimizeTask
from sparta_tune.jobs.text_models import class_of
from sparta_tune.model import save
from sparta_tune.model.folders import manifest, staging
from sparta_tune.model.pretrained.sentence_modules import SentenceModules
from sparta_tune.optimizing import OptimizeReport, optimize
from sparta_tune.optimizing.subject import Subject
from sparta_tune.store import digest
from sparta_tune.store.cache import write_atomically
from sparta_tune.tuning import Tuner

REPORT, FORMAT = "report.json", 1
_LEAST_LABELLED, _MOST_LABELLED = 50, 2000
_MOST_CHARACTERS, _READ = 200_000, 2500
"""In all the labelled texts, which are run for each candidate, and about what a model reads of one."""
_LEAST_SECONDS = 60


def optimized(task: OptimizeTask, cache_dir: Path | None, progress: bool | None) -> OptimizeReport:
    """The folder and the files are checked before any work."""
    _require_writable(task.out)
    label = None if task.label == "none" else task.label
    examples = [example for path in task.text for example in read_examples(path, task.columns, label)]
    learnt, judged = _split(examples) if task.label != "none" else (examples, [])
    with contextlib.redirect_stdout(sys.stderr):
        model, takes_pairs = _model(task.optimize, task.device)
        if takes_pairs and len({len(example.texts) for example in examples}) > 1:
            raise ValueError("some of the files hold pairs and some single texts, and a model reads one kind")
        report = optimize(
            model,
            texts_of(learnt, takes_pairs),
            keep=task.keep,
            metric=metric_of(Subject(model), judged, takes_pairs) if judged else None,
            time_budget=task.time_budget,
            precision=task.precision,
            skip_padding=task.skip_padding,
            cache_dir=cache_dir,
            progress=progress,
        )
        save(model, task.out, cache_dir=cache_dir, progress=progress)
    record = {"format": FORMAT, "stamp": _stamp(task), **report.to_dict()}
    write_atomically(task.out / REPORT, json.dumps(record, indent=1).encode())
    return report


def results(job: Job, tuner: Tuner) -> Iterator[Result]:
    """Of the job's tasks of this kind, which share what is left of its time. One that is done is passed."""
    tasks = [(index, task) for index, task in enumerate(job.task) if isinstance(task, OptimizeTask)]
    for done, (index, task) in enumerate(tasks):
        result = Result(task.name or f"task {index + 1}", task.optimize, "tuned")
        seconds = min(task.time_budget, tuner.seconds_left / (len(tasks) - done))
        try:
            if not job.force and _is_done(task):
                yield replace(result, status="cached", reason=f"it is in {task.out}")
            elif seconds < min(task.time_budget, _LEAST_SECONDS):
                yield replace(result, status="left", reason="the job's time budget ran out")
            else:
                report = optimized(task.model_copy(update={"time_budget": seconds}), job.cache_dir, False)
                reason = f"{report.speedup:.2f}x dense at a quality of {report.quality:.4f}, in {task.out}"
                yield replace(result, reason=reason, trials=report.trials, quality=report.quality)
        except Exception as error:  # transformers has many kinds
            yield replace(result, status="failed", reason=one_line(error))


def _require_writable(folder: Path) -> None:
    staging.require_room(folder)
    try:
        tempfile.TemporaryFile(
            dir=next(one for one in (folder, *folder.absolute().parents) if one.exists())
        ).close()
    except OSError as error:
        raise OSError(f"cannot write to {folder}: {error.strerror}") from None


def _stamp(task: OptimizeTask) -> str:
    """Of what was asked for, and of the weights that were saved for it."""
    saved = manifest.read(task.out)
    files = [(path.name, path.stat().st_size, path.stat().st_mtime) for path in task.text]
    asked = task.model_dump(mode="json", exclude={"name", "text", "out", "time_budget"})
    return digest([asked, files, saved and saved.files])


def _is_done(task: OptimizeTask) -> bool:
    try:
        return bool(json.loads((task.out / REPORT).read_bytes())["stamp"] == _stamp(task))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _split(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Those to learn from, and labelled ones to judge by: all of them, or half where there is little else."""
    labelled = [example for example in examples if example.label]
    random.Random(0).shuffle(labelled)
    sizes = itertools.accumulate(min(len(text), _READ) for text in ("".join(one.texts) for one in labelled))
    affordable = max(4 * _LEAST_LABELLED, sum(size <= _MOST_CHARACTERS for size in sizes))
    judged = labelled[: min(affordable, _MOST_LABELLED, len(examples) // 2)]
    if labelled and len(judged) < _LEAST_LABELLED:
        raise ValueError(
            f"too little data: {len(judged)} labelled rows can be held out, and judging takes at least "
            f"{_LEAST_LABELLED}. Give more, or --label none"
        )
    seen = {text for example in judged for text in example.texts}
    return [example for example in examples if not seen.issuperset(example.texts)], judged


def _model(name: str, device: str) -> tuple[Any, bool]:
    """And whether it reads a pair of texts as one input. Code from its repository is never run."""
    try:
        modules = SentenceModules(name)
        if not modules.is_plain:
            return modules.whole(device), False
        kind = class_of(name, modules)
        model = kind.from_pretrained(name, dtype=torch.float32, trust_remote_code=False).to(device).eval()
    except Exception as error:  # transformers has many kinds
        raise ValueError(f"{name}: {one_line(error)}") from None
    return model, model.base_model is not model
