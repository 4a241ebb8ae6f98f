"""`tune` and `run`."""

import json
import os
import re
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from sparta_tune.cli import options
from sparta_tune.cli.options import complain, given, printable

if TYPE_CHECKING:
    from sparta_tune.jobs.results import Result
    from sparta_tune.jobs.spec import Job

_JSON_FORMAT = 1
_STATUSES = ("tuned", "cached", "skipped", "left", "failed")
Patterns = list[str] | None


def tune(
    files: Annotated[
        list[Path],
        Argument(help="Mask files, checkpoints, folders that hold one, or hub names such as org/name."),
    ],
    rows: Annotated[str, Option(help="Row counts (batch x tokens) to tune for, such as 1,128.")],
    dtype: Annotated[str | None, Option(help="Default: each tensor's own, and float32 for a mask.")] = None,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    transposed: Annotated[
        bool, Option("--transposed", "--conv1d", help="Matrices are (in, out), as Conv1D stores them.")
    ] = False,
    include: Annotated[Patterns, Option(metavar="GLOB", help="Only tensors with such a name.")] = None,
    exclude: Annotated[Patterns, Option(metavar="GLOB", help="No tensor with such a name.")] = None,
    backward: Annotated[bool, Option("--backward", help="Tune the backward passes too.")] = False,
    tf32: Annotated[bool, Option("--tf32", help="The model runs on a GPU with TF32 allowed.")] = False,
    threads: options.Threads = None,
    time_budget: options.TimeBudget = None,
    max_trials: options.MaxTrials = None,
    algo: options.Algo = None,
    force: options.Force = False,
    cache_dir: options.CacheDir = None,
    logs: options.Logs = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
    precision: options.Precision = None,
    fuse: Annotated[
        bool, Option("--fuse", help="Build each Hugging Face text model, and fuse it across its layers too.")
    ] = False,
    tokens: Annotated[int | None, Option(help="With --fuse: the length of a sequence. Default: 128.")] = None,
) -> None:
    """Tune the pruned linear layers in mask files and checkpoints."""
    try:
        counts = [int(count) for count in rows.split(",")]
    except ValueError:
        raise ValueError(f"--rows: expected whole numbers such as 1,128, found {rows!r}") from None
    from sparta_tune.jobs.spec import make_job

    task = given(rows=counts, dtype=dtype, device=device, backward=backward, precision=precision)
    of_files = given(transposed=transposed, include=include, exclude=exclude, tf32=tf32)
    if fuse and of_files:
        raise ValueError(f"--{min(of_files)} does not go with --fuse, which takes the model as it is")
    if tokens is not None and not fuse:
        raise ValueError("--tokens needs --fuse")
    if fuse:
        tasks = [task | given(model=str(path), fuse=True, tokens=tokens) for path in files]
    else:
        tasks = [task | of_files | {"files": list(map(_fetched, files))}]
    settings = _settings(threads, time_budget, max_trials, algo, force, cache_dir, logs)
    _run(make_job({"task": tasks, **settings}, Path()), Path(), scheduler, as_json)


def run(
    job: Annotated[Path, Argument(help="A TOML file of tasks.")],
    check: Annotated[bool, Option("--check", help="Only validate the file, and print it as read.")] = False,
    threads: options.Threads = None,
    time_budget: options.TimeBudget = None,
    max_trials: options.MaxTrials = None,
    algo: options.Algo = None,
    force: options.Force = False,
    cache_dir: options.CacheDir = None,
    logs: options.Logs = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
    precision: options.Precision = None,
    max_error: options.MaxError = None,
    fuse: options.Fuse = None,
) -> None:
    """Run a job file, or resume it. Options override the file's settings."""
    from sparta_tune.jobs.spec import read_job

    settings = _settings(threads, time_budget, max_trials, algo, force, cache_dir, logs)
    checked = read_job(job, given(precision=precision, max_error=max_error, fuse=fuse), **settings)
    if check:
        print(json.dumps(checked.model_dump(mode="json", exclude_defaults=True), indent=1))
    else:
        _run(checked, job.parent, scheduler, as_json)


def _fetched(path: Path) -> Path:
    """What looks like `org/name`, and like no path, is downloaded."""
    from sparta_tune.checkpoints import CHECKPOINT_SUFFIXES
    from sparta_tune.masks.files import SUFFIXES

    is_file = path.name.lower().endswith(SUFFIXES + CHECKPOINT_SUFFIXES)
    if is_file or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path.as_posix()) or path.parent.exists():
        return path
    from sparta_tune.jobs.results import one_line
    from sparta_tune.model.folders.manifest import NAME
    from sparta_tune.model.pretrained.loading import folder_of

    try:
        return folder_of(path.as_posix(), {}, NAME)
    except Exception as error:  # the hub has many kinds
        raise ValueError(f"there is no folder {str(path)!r}, and the hub gives {one_line(error)}") from None


def _settings(
    threads: int | None,
    time_budget: float | None,
    max_trials: int | None,
    algo: str | None,
    force: bool,
    cache_dir: Path | None,
    logs: Path | None,
) -> dict[str, Any]:
    folders = given(cache_dir=cache_dir, logs=logs)
    search = given(threads=threads, time_budget=time_budget, max_trials=max_trials, algo=algo, force=force)
    return search | {name: Path(os.path.expanduser(path)).absolute() for name, path in folders.items()}


def _run(job: "Job", folder: Path, scheduler: str | None, as_json: bool) -> None:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from sparta_tune.jobs.run import run_job

    results: list[Result] = []
    interrupted = False
    console = Console(stderr=True, soft_wrap=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    shown: dict[str, Any] = {"disable": not console.is_terminal, "transient": True}
    shown["redirect_stdout"] = sys.stdout.isatty() and not as_json
    try:
        # Drawing rarely leaves the cores to the measurements.
        with Progress(*columns, console=console, refresh_per_second=1, **shown) as bar:
            line = bar.add_task("starting")
            for result in run_job(job, folder, scheduler):
                results.append(result)
                if result.status == "failed":
                    complain(_line(result))
                elif not as_json:
                    print(printable(_line(result)), flush=True)
                bar.update(line, description=_summary(results))
    except KeyboardInterrupt:
        interrupted = True
    counts = Counter(result.status for result in results)
    if as_json:
        totals = {status: counts[status] for status in _STATUSES}
        totals |= {"trials": sum(result.trials for result in results), "interrupted": interrupted}
        print(json.dumps({"format": _JSON_FORMAT, **totals, "results": list(map(asdict, results))}, indent=1))
    elif counts["failed"] < len(results):
        print(_summary(results))
    if interrupted:
        complain("interrupted; run the same command to resume")
    raise typer.Exit(130 if interrupted else bool(counts["failed"]))


def _line(result: "Result") -> str:
    where = result.name or result.task
    if result.rows:
        allowed = f", {result.allowed_precision} allowed" * bool(result.allowed_precision)
        where += f" ({result.op}, {result.rows} row{'s' * (result.rows != 1)}{allowed})"
    parts = ["" if result.reason.startswith((f"{where} ", f"{where}:")) else where]
    if result.tuned_ms and result.dense_ms:
        parts.append(
            f"{result.kernel}, {result.tuned_ms:.3g} ms, {result.dense_ms / result.tuned_ms:.1f}x dense"
        )
    return f"{result.status} " + ": ".join(filter(None, [*parts, result.reason]))


def _summary(results: "list[Result]") -> str:
    counts = Counter(result.status for result in results)
    parts = [f"{counts[status]} {status}" for status in _STATUSES if counts[status]]
    return ", ".join([*parts, f"{sum(result.trials for result in results)} trials"])
