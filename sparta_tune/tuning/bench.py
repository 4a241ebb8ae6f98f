"""What runs in the worker: `python -m sparta_tune.tuning.bench PIPE`."""

import dataclasses
import functools
import gc
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from sparta_tune.backends import Device, Source, open_device
from sparta_tune.backends.cpu import release_freed_memory, replay
from sparta_tune.families import Family, families
from sparta_tune.ops import Operands, Problem, all_ops
from sparta_tune.store import Trial
from sparta_tune.tuning.busy import Waits
from sparta_tune.tuning.candidate import Built
from sparta_tune.tuning.check import Check, WrongResult
from sparta_tune.tuning.cold import cache_bytes, evictor, feels_cold
from sparta_tune.tuning.timing import race

_TRIAL_MS = 24
_PLAYOFF_MS = 150
_PROBE_MS = 3
_PLANS_KEPT = 6


class Bench:
    """One problem at a time: its random operands, its float64 reference, and the plans made for it."""

    def __init__(self) -> None:
        self.device: Device | None = None
        self._model: Any = None
        self._evict: Callable[[], object] | None = None
        self.close()

    def open(
        self, problem: Problem, device: torch.device, threads: int, instructions: str, cold: bool = False
    ) -> None:
        evict = self._evict
        self.close()
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.backends.cuda.matmul.fp32_precision = "tf32" if problem.tf32 else "ieee"
        self.device = open_device(device).with_instructions(instructions)
        if all_ops()[problem.op].reads_in_place:
            release_freed_memory()  # the last problem's weight
        self._problem, self._op = problem, all_ops()[problem.op]
        self._evict = (evict or evictor()) if cold else None

    def close(self) -> None:
        self._evict = None
        self._own_check: Check | None = None
        self._timed: Operands = ()
        self._waits = Waits()
        self._plans: dict[str, Callable[..., Any]] = {}
        self._twins: dict[str, Callable[..., Any]] = {}
        self._recording: set[str] = set()
        if self.device and self.device.torch_device.type == "cuda":
            torch.cuda.empty_cache()

    def compile(self, source: Source) -> bytes:
        assert self.device
        return self.device.compile(source)

    def check(self, candidate: Built, rows: int) -> None:
        """Plan a candidate for the problem, and check it on so many rows."""
        problem = dataclasses.replace(self._problem, rows=rows)
        Check(problem, self._sample(problem))(
            self._plan(candidate), self._family(candidate), candidate.config
        )

    def trial(self, candidate: Built, pacer: Built | None) -> list[float]:
        """Check a candidate, then time it in turn with the pacer, so that drift affects both alike."""
        if pacer is None:
            return self._race([candidate], _TRIAL_MS / 2, least=1)
        return self._race([candidate, pacer], _TRIAL_MS, least=3)

    def playoff(self, finalists: list[Built], effort: float) -> list[float]:
        return self._race(finalists, _PLAYOFF_MS * effort, least=max(3, round(7 * effort)))

    def rematch(self, finalists: list[Built], effort: float) -> list[float]:
        """A playoff on new plans and operands. The old are held meanwhile, so that these lie elsewhere."""
        held = self._plans, self._timed
        self._plans, self._timed = {}, ()
        times = self.playoff(finalists, effort)
        del held
        return times

    def profile(self, winner: Built, dense: Built) -> list[list[float]]:
        """`[rows, winner's ms, dense ms]` at each of the op's probe rows, where the winner is checked too."""
        points = []
        for rows in self._op.probe_rows:
            problem = dataclasses.replace(self._problem, rows=rows)
            operands = self._sample(problem, self._check.operands[0] if self._op.packs_first else None)
            Check(problem, operands)(self._checked(winner), self._family(winner), winner.config)
            self._checked(dense)(torch.empty, *operands)
            points.append([rows, *self._race_on(problem, operands, [winner, dense], _PROBE_MS, least=1)])
        return points

    def disturbed(self) -> bool:
        """Whether other work disturbed the timings since this was last asked."""
        assert self.device
        # A GPU's calls are queued by one thread.
        return self._waits.disturbed(int(self.device.signature.get("threads", 1)))

    def predict(self, candidates: list[Trial]) -> tuple[list[float], set[str]]:
        from sparta_tune.tuning.cost_model import CostModel

        self._model = self._model or CostModel()
        return self._model.predict(candidates), self._model.unknown(candidates)

    @property
    def _check(self) -> Check:
        self._own_check = self._own_check or Check(self._problem, self._sample(self._problem))
        return self._own_check

    def _sample(self, problem: Problem, weight: torch.Tensor | None = None) -> Operands:
        assert self.device
        generator = torch.Generator(self.device.torch_device).manual_seed(problem.rows)
        if weight is None:
            return self._op.sample(problem, generator)
        return self._op.sample_with(problem, generator, weight)

    def _race(self, entrants: list[Built], budget_ms: float, least: int) -> list[float]:
        self._timed = self._timed or _other_values(self._check.operands, self._op.reads_in_place)
        return self._race_on(self._problem, self._timed, entrants, budget_ms, least)

    def _race_on(
        self, problem: Problem, operands: Operands, entrants: list[Built], budget_ms: float, least: int
    ) -> list[float]:
        assert self.device
        calls = [self._timed_call(built, operands) for built in entrants]
        laps = [functools.partial(self.device.lap, call) for call in calls]
        if self._evict and feels_cold(problem, self.device.torch_device):
            prepare, least = self._chiller(self._evict, operands, entrants), max(least, 3)
            with self._waits.timing():
                return race(laps, budget_ms, least, prepare=prepare)
        with self._waits.timing():
            return race(laps, budget_ms, least)

    def _timed_call(self, built: Built, operands: Operands) -> Callable[[], Any]:
        call = functools.partial(self._checked(built), torch.empty, *operands)
        return replay(call) if built.identity in self._recording else call

    def _chiller(
        self, evict: Callable[[], object], operands: Operands, entrants: list[Built]
    ) -> Callable[[list[int]], float]:
        """Leaves the caches as a large model does: with the code and the activations, and not the weight.

        That is all evicted, and then a twin of each plan runs, which has its own weight and indices.
        """
        # Beside reading a weight that fills the cache, cold code costs nothing.
        small = math.prod(self._problem.mask.shape) * self._problem.dtype.itemsize < cache_bytes()
        small = small and not self._op.reads_in_place  # its twin would warm the very same weight
        self._twins = {b.identity: self._twins.get(b.identity) or self._plan(b) for b in entrants if small}
        twins = [
            functools.partial(self._twins[b.identity], torch.empty, *operands) for b in entrants if small
        ]
        for twin in twins:
            twin()  # packs its weight

        def chill(running: list[int]) -> float:
            start = time.perf_counter()
            evict()
            for index in running if twins else []:
                twins[index]()
            return 1e3 * (time.perf_counter() - start)

        return chill

    def _family(self, built: Built) -> Family:
        assert self.device
        return families(self._problem.op, self.device.torch_device.type)[built.family]

    def _plan(self, built: Built) -> Callable[..., Any]:
        """The candidate's `run`. A weight is packed once, on the first call."""
        assert self.device
        kernel = None if built.binary is None else self.device.load(built.binary)
        plan = self._family(built).plan(self._problem, built.config, self.device, kernel)
        self._recording.update([built.identity] * plan.records)
        return _Packing(plan.run, plan.pack) if self._op.packs_first else plan.run

    def _checked(self, built: Built) -> Callable[..., Any]:
        """The candidate's `run`, which has passed the check."""
        run = self._plans.pop(built.identity, None)
        if run is None:
            run = self._plan(built)
            self._check(run, self._family(built), built.config)
        self._plans[built.identity] = run
        while len(self._plans) > _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]
        return run


class _Packing:
    def __init__(self, run: Callable[..., Any], pack: Callable[[torch.Tensor], Any]) -> None:
        self._run = run
        self._pack: Callable[[torch.Tensor], Any] | None = pack

    def __call__(self, empty: Any, values: torch.Tensor, *others: Any, **recording: Any) -> Any:
        if self._pack:
            self._packed, self._pack = self._pack(values), None
        return self._run(empty, self._packed, *others, **recording)


def _other_values(operands: Operands, kept: int) -> Operands:
    """Operands to time with, the first `kept` as they are. Their outputs do not answer the check."""
    halved = (t / 2 if isinstance(t, torch.Tensor) and t.is_floating_point() else t for t in operands[kept:])
    return (*operands[:kept], *halved)


def _end_with_parent(parent: int) -> None:
    """A hung candidate never reads the pipe, and would outlive a parent that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def serve(pipe: Connection) -> None:
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    torch.set_grad_enabled(False)
    gc.freeze()  # or importing the compiler would walk all of torch's objects, again and again
    bench = Bench()
    pipe.send("ready")
    while True:
        try:
            method, args = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((None, getattr(bench, method)(*args), True))
        except WrongResult as error:
            pipe.send((("wrong", str(error)), None, True))
        except Exception as error:
            detail = f"{type(error).__name__}: {' '.join(str(error).split())[-500:]}"
            pipe.send((("failed", detail), None, bench.device is None or bench.device.healthy()))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
