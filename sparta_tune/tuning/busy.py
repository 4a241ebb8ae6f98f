"""Telling when other work disturbed a timing, from how long Linux kept our threads waiting for a core."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

BUSY = "The machine was busy with other work, which disturbed the timings: the next tune will redo them"

_THREADS = Path("/proc/self/task")
_SHARE = 0.25
"""Of the time. One other process takes half of it from a thread, or a third from each of two."""
_LEAST_SECONDS = 0.005
"""A shorter wait is one interruption, which a median ignores."""
_WAKING_SECONDS = 1e-4
"""Waking on an idle core counts as waiting too, but is far shorter than another's time slice."""
_PAUSES = (0.1, 0.3)
"""Seconds before each further try."""


class Waits:
    """The worker's side: adds up the waiting during timings."""

    def __init__(self) -> None:
        self._seconds = self._waited = 0.0

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        before, start = _waits(), time.perf_counter()
        yield
        self._seconds += time.perf_counter() - start
        self._waited += max((now - before.get(thread, now) for thread, now in _waits().items()), default=0)

    def disturbed(self, threads: int) -> bool:
        """Whether the timings since the last call were. With too few cores, threads wait for each other."""
        seconds, waited = self._seconds, self._waited
        self._seconds = self._waited = 0.0
        return waited > max(_LEAST_SECONDS, _SHARE * seconds) and threads <= len(os.sched_getaffinity(0))


def _waits() -> dict[str, float]:
    """Each thread's seconds on a run queue so far, less an allowance for each time that it woke."""
    found = {}
    for path in _THREADS.glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has ended
            _, nanoseconds, turns = map(int, path.read_bytes().split())
            found[path.parent.name] = nanoseconds / 1e9 - turns * _WAKING_SECONDS
    return found


class Patience:
    """The parent's side: waits for a disturbance to pass, but not again for one that has lasted."""

    def __init__(self) -> None:
        self.busy = False
        """Whether the last result is a disturbed one."""

    def measure(self, measure: Callable[[], T], disturbed: Callable[[], bool]) -> T:
        result = measure()
        if os.environ.get("SPARTA_TUNE_IGNORE_BUSY", "0") not in ("", "0"):
            return result
        pauses = [] if self.busy else list(_PAUSES)
        while (busy := disturbed()) and pauses:
            time.sleep(pauses.pop(0))
            result = measure()
        self.busy = busy
        return result
