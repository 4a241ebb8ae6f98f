"""Running a job. Each winner goes into the cache as it is found, and that is all that resuming needs."""

import contextlib
import os
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path

from sparta_tune.jobs import optimizing
from sparta_tune.jobs.cluster import solve_remotely
from sparta_tune.jobs.fusion import finish
from sparta_tune.jobs.results import Item, Result, one_line, result_of
from sparta_tune.jobs.spec import Job
from sparta_tune.jobs.tasks import items
from sparta_tune.jobs.threads import use_threads
from sparta_tune.store import Cache
from sparta_tune.tuning import Outcome, Settings, Tuner


def run_job(job: Job, folder: Path, scheduler: str | None = None) -> Iterator[Result]:
    """Results as they come. `folder` holds the job's factories; `scheduler` is a Dask cluster's address."""
    cache = Cache(job.cache_dir)
    settings = Settings(job.algo, job.max_trials, job.time_budget, job.force)
    # Unlike `tune`, a job leaves no tuned model behind, so what it cannot store is lost.
    _require_writable(cache.folder, "the cache")
    _require_writable(job.logs, "the folder for logs")
    with use_threads(job.threads), Tuner(cache, settings, job.logs) as tuner:
        failed = set()
        with contextlib.closing(_results(tuner, items(job, folder), scheduler)) as results:
            for result in results:
                if result.status == "failed":
                    failed.add(result.task)
                yield result
        yield from finish(job, folder, tuner, failed)
        yield from optimizing.results(job, tuner)
    yield from (Result("", "", "skipped", note) for note in tuner.notes)
    if cache.unwritten:
        yield Result("", "", "failed", f"{cache.unwritten} entries could not be written to {cache.folder}")


def _results(
    tuner: Tuner, found: Iterator[Item | Result], scheduler: str | None
) -> Generator[Result, None, None]:
    if scheduler is None:
        yield from (_solve(tuner, x) if isinstance(x, Item) else x for x in found)
    else:
        yield from solve_remotely(scheduler, tuner, found)


def _solve(tuner: Tuner, item: Item) -> Result:
    before = tuner.trials
    try:
        outcome = tuner.solve(item.problem, item.device, item.name, share=item.share, cold=item.cold)
    except Exception as error:  # one problem, such as one too large for memory, must not end the night's work
        outcome = Outcome(reason=one_line(error))
    return result_of(item, outcome, tuner.trials - before)


def _require_writable(folder: Path, what: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"cannot write to {what}, {folder}: {os.strerror(error.errno or 0)}") from None
