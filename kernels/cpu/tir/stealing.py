"""Work stealing: each worker has a run of tasks, and helps its neighbours with theirs when it is done.

Cores that share their hardware with other work, or that are of different kinds, do not finish together.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .builder import Array, Expr, Function, T, integer, let, loop, registers

STEALING_IR = """
define i64 @sparta_take(ptr %counter) alwaysinline {
  %task = atomicrmw add ptr %counter, i64 1 monotonic
  ret i64 %task
}"""
QUEUE_FLOATS = 32
"""The scratch that one queue takes: two cache lines, which are fetched together."""
_NEIGHBOURS = 3


@dataclass(frozen=True)
class Queues:
    """A next task and an end for each of `threads` workers, `stride` bytes apart from `address`."""

    address: Expr
    stride: Expr
    threads: Expr

    def fill(self, first_task: Callable[[Expr], Expr]) -> None:
        """Before the workers start. `first_task(threads)` is the number of tasks."""
        with loop(self.threads, name="queue") as worker:
            queue = self._queue(worker)
            queue[0], queue[1] = first_task(worker), first_task(worker + 1)

    @contextmanager
    def tasks(self, worker: Expr) -> Iterator[Expr]:
        with loop(T.min(self.threads, 1 + _NEIGHBOURS), name="turn") as turn:
            queue = self._queue(T.truncmod(worker + turn, self.threads))
            end, task = let(queue[1], "end"), registers(1, "task", "int64")
            task[0] = T.call_extern("int64", "sparta_take", queue.address())
            with T.While(task[0] < end):
                yield let(task[0], "task")
                task[0] = T.call_extern("int64", "sparta_take", queue.address())

    def _queue(self, worker: Expr) -> Array:
        return Function.array(self.address + integer(worker) * self.stride, "int64", "queue")
