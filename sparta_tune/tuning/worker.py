"""The child process that compiles, checks and times candidates, and the parent's handle on it."""

import atexit
import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from multiprocessing import Pipe
from typing import Any

import torch

_IDLE_SECONDS = 20
"""How long a worker waits for the next `tune` call, which then skips the imports."""
_STARTUP_SECONDS = 300
_QUIET = {
    # glibc keeps freed memory, as it does in a model's steady state, so that page faults are not timed.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
}


class CandidateError(Exception):
    """A request raised, crashed the worker or hung it. `status` is the trial's."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class Worker:
    """Calls methods of a `Bench` in a child process, which starts on demand and again after a crash."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self.context = _context(), self._environment
        self.problem: tuple[Any, ...] | None = None
        """The arguments of `Bench.open` that the running child has seen."""
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def call(self, method: str, *args: Any, limit: float, deadline: float | None) -> Any:
        """Counts as hung after `limit` seconds. Raises `TimeoutError` at the `time.monotonic` deadline."""
        try:
            if not self.running:
                self._start()
                self._receive(_STARTUP_SECONDS, deadline)
            self._pipe.send((method, args))
            error, result, healthy = self._receive(limit, deadline)
        except (EOFError, ConnectionError):
            raise CandidateError("crashed", self._last_words()) from None
        except BaseException:  # the child is in mid-request, and its answer would go to the next one
            self.stop()
            raise
        if not healthy:
            self.stop()
        if error:
            raise CandidateError(*error)
        return result

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._pipe.close()
            self._output.close()
        self._process = self.problem = None

    def _start(self) -> None:
        self.stop()
        self._pipe, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(torch.get_num_threads()))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "sparta_tune.tuning.bench", str(theirs.fileno())],
                env={**os.environ, **_QUIET, **threads, **self._environment, "PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )

    def _receive(self, limit: float, deadline: float | None) -> Any:
        wait = limit if deadline is None else min(limit, max(0, deadline - time.monotonic()))
        if self._pipe.poll(wait):
            return self._pipe.recv()
        if wait < limit:
            raise TimeoutError("the time budget ran out")
        raise CandidateError("hung", f"no answer in {limit:.0f} s")

    def _last_words(self) -> str:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        words = f"the worker ended with status {self._process.returncode}" + "".join(
            f": {x}" for x in lines[-1:]
        )
        self.stop()
        return words


def _context() -> tuple[Any, ...]:
    """What a child inherits, and so what must be unchanged for it to be used again."""
    prefixes = ("SPARTA_TUNE_FAMILIES", "SPARTA_TUNE_ISA", "CUDA_", "ATEN_", "OMP_", "MKL_", "ONEDNN_")
    return tuple(sys.path), {k: v for k, v in os.environ.items() if k.startswith(prefixes)}


_idle: dict[Worker, threading.Timer] = {}
_idle_lock = threading.Lock()


@contextlib.contextmanager
def borrow(environment: Mapping[str, str] | None = None) -> Iterator[Worker]:
    """A worker for this thread alone: the last one used, if it is still there."""
    worker = Worker(environment)
    with _idle_lock:
        for waiting in [w for w in _idle if w.context == worker.context][:1]:
            _idle.pop(waiting).cancel()
            worker = waiting
    try:
        yield worker
    finally:
        if worker.running and worker.problem is not None:
            with contextlib.suppress(CandidateError):
                worker.call("close", limit=10, deadline=None)
            worker.problem = None
        timer = threading.Timer(_IDLE_SECONDS, _retire, [worker])
        timer.daemon = True
        with _idle_lock:
            _idle[worker] = timer
        timer.start()


def _retire(worker: Worker) -> None:
    with _idle_lock:
        if _idle.pop(worker, None):
            worker.stop()


@atexit.register
def retire_all() -> None:
    """Stop the workers that are waiting for another call."""
    for worker in list(_idle):
        _retire(worker)


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_idle.clear)
