"""A chain as a program for the panel kernel: its instructions, their order, and the buffers between them.

A panel is a few vectors of rows, and a value is held transposed, as the panel's height of floats for each
channel. Values are cut into pieces of channels. A job makes one piece, or adds to one, in a few instructions.

A thread that has a panel to itself runs each job as soon as it can, so that a wide value is used up a piece
at a time, and never leaves the cache. Threads that share a panel run the jobs in stages.
"""

import graphlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

OF_WEIGHTS = "starts", "targets", "offsets", "values", "corrections", "moved_offsets", "mild_ends", "lifts"
FIELDS = (
    *("code", "target", "source", "other", "count", "first", "end", "piece", "width", "number"),
    *(*OF_WEIGHTS, "bias", "scales"),
)
"""Of an instruction. `target`, `source` and `other` are bytes into the scratch; `starts`, `targets` and
`offsets` into the plan's indices; and those after them into the packed weights."""
CODES = (
    *("load", "store", "add", "mul", "affine", "moments", "normalise", "fill", "pairs", "quads", "bytes"),
    *("mild", "load_quads", "load_bytes", "load_mild"),
    *("relu", "gelu", "gelu_tanh", "silu", "quick_gelu", "rotate", "multiply"),
)
"""A product's code is that of "multiply", plus the position of its kind."""
TURN = "first", "end", "task", "stage", "stage_end", "is_others"
"""A task's instructions, its number, and the numbers of its stage's tasks."""
_LINE = 64


@dataclass(frozen=True, eq=False)
class Buffer:
    size: int

    def at(self, offset: int) -> tuple["Buffer", int]:
        return self, offset


@dataclass(eq=False)
class Job:
    """A field of an instruction is an integer, a buffer, or a place in one."""

    instructions: list[dict[str, Any]]
    reads: Sequence[Buffer]
    writes: Buffer | None
    urgency: int
    """Of the jobs that can run, one with the most goes first."""
    is_heavy: bool = False
    overwrites: bool = False
    """Whether it may write over what it reads."""
    after: list["Job"] = field(default_factory=list)


@dataclass(frozen=True)
class Program:
    code: np.ndarray
    turns: np.ndarray
    """What each thread goes through, as `TURN` says. Tasks come twice: as its own, and as others'."""
    size: int
    """Bytes of scratch."""


def alone(jobs: Sequence[Job]) -> Program:
    """One task."""
    _link(jobs)
    order = graphlib.TopologicalSorter({job: job.after for job in jobs})
    order.prepare()
    numbers, ready, done = {job: number for number, job in enumerate(jobs)}, list[tuple[int, int]](), []
    while order.is_active():
        for job in order.get_ready():
            heapq.heappush(ready, (-job.urgency, numbers[job]))
        done.append(jobs[heapq.heappop(ready)[1]])
        order.done(done[-1])
    program = _assemble([[[job]] for job in done], 1)
    return Program(program.code, np.array([[0, len(program.code), 0, 0, 1, 0]]), program.size)


def in_stages(jobs: Sequence[Job], team: int) -> Program:
    """A light job joins the task that makes what it reads, if that is one task."""
    _link(jobs)
    stages: dict[int, list[list[Job]]] = defaultdict(list)
    places: dict[Job, tuple[int, int]] = {}
    for job in jobs:
        stage = max((places[earlier][0] for earlier in job.after), default=-1)
        latest = {places[earlier] for earlier in job.after if places[earlier][0] == stage}
        if len(latest) == 1 and not job.is_heavy:
            stage, task = latest.pop()
        else:
            stage, task = stage + 1, len(stages[stage + 1])
            stages[stage].append([])
        stages[stage][task].append(job)
        places[job] = stage, task
    return _assemble([stages[stage] for stage in sorted(stages)], team)


def _link(jobs: Sequence[Job]) -> None:
    writers: dict[Hashable, list[Job]] = defaultdict(list)
    for job in jobs:
        job.after = [earlier for buffer in job.reads for earlier in writers[buffer]]
        writers[job.writes].append(job)


def _assemble(stages: Sequence[Sequence[Sequence[Job]]], team: int) -> Program:
    """A buffer is free after the stage of its last use. The last one freed, still cached, goes first.

    It stays with the thread that wrote it, since to write what another core holds is slow.
    """
    readers = Counter(
        buffer for stage in stages for task in stage for job in task for buffer in set(job.reads)
    )
    unread, size = readers.copy(), 0
    places: dict[Buffer, int] = {}
    homes: dict[Buffer, list[int]] = {}
    free: dict[tuple[int, int], list[int]] = defaultdict(list)
    code: list[list[int]] = []
    turns: list[list[int]] = []
    for stage in stages:
        before, tasks, spent = len(turns) // 2, [], []
        for position, task in enumerate(stage):
            first = len(code)
            for job in task:
                taken = None
                if (target := job.writes) and target not in places:
                    home = homes[target] = free[target.size, position % team]
                    if job.overwrites and readers[job.reads[0]] == 1:
                        taken = job.reads[0]
                        places[target] = places[taken]
                    elif home:
                        places[target] = home.pop()
                    else:
                        places[target], size = size, size + -(-target.size // _LINE) * _LINE
                unread.subtract(set(job.reads))
                spent += [read for read in dict.fromkeys(job.reads) if not unread[read] and read is not taken]
                code += [[_number(own.get(name, 0), places) for name in FIELDS] for own in job.instructions]
            tasks.append([first, len(code), before + position, before, before + len(stage)])
        turns += [[*task, is_others] for is_others in (0, 1) for task in tasks]
        for buffer in spent:
            homes[buffer].append(places[buffer])
    return Program(np.array(code, np.int64), np.array(turns, np.int64), size)


def _number(value: Any, places: dict[Buffer, int]) -> int:
    if isinstance(value, str):
        return CODES.index(value)
    if isinstance(value, tuple):
        return int(places[value[0]] + value[1])
    return places[value] if isinstance(value, Buffer) else int(value)
