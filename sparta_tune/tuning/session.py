"""One problem's requests to the worker, with binaries taken from the cache or compiled into it."""

import importlib.util
import os
from dataclasses import replace
from typing import Any

import torch

from sparta_tune.backends import Device, Source
from sparta_tune.families import Config, Family, families
from sparta_tune.ops import Problem
from sparta_tune.store import Cache, Trial, Winner, binary_name
from sparta_tune.tuning.busy import Patience
from sparta_tune.tuning.candidate import Built
from sparta_tune.tuning.worker import CandidateError, Worker

_FEW = 3
"""Candidates, which are not worth fitting a cost model for."""
_SLOW_STEP_SECONDS = 600
"""For compiling, and for the float64 reference."""


class Session:
    def __init__(
        self, worker: Worker, cache: Cache, problem: Problem, device: Device, patience: Patience | None = None
    ) -> None:
        self.problem, self.device = problem, device
        self.deadline: float | None = None
        """The `time.monotonic` at which requests raise `TimeoutError`."""
        self.dense_ms: float | None = None
        self.cold = False
        """Whether to time weights from memory. Set it before the first request."""
        self.disturbed = False
        """Whether any result of `time` was, for all the waiting."""
        self.notes: list[str] = []
        self._worker, self._cache, self._patience = worker, cache, patience or Patience()
        self._uncompilable: dict[str, CandidateError] = {}
        self._setup = (problem, device.torch_device, torch.get_num_threads(), device.instructions)

    def source(self, family: str, config: Config) -> Source | None:
        return self._family(family).source(self.problem, config, self.device)

    def with_kernel(self, winner: Winner) -> Winner:
        """`winner`, with the record of the binary that `build` gives for it."""
        source = self.source(winner.family, winner.config)
        return replace(
            winner,
            source=source.digest if source else None,
            binary=binary_name(source, self.device) if source else None,
            features=sorted(source.features) if source else [],
            layout_version=self._family(winner.family).layout_version,
        )

    def _family(self, name: str) -> Family:
        return families(self.problem.op, self.device.torch_device.type)[name]

    def build(self, family: str, config: Config) -> Built:
        try:
            source = self.source(family, config)
        except Exception as error:
            raise CandidateError("failed", f"{type(error).__name__}: {error}") from error
        if source is None:
            return Built(family, config)
        name = binary_name(source, self.device)
        binary = self._cache.binary(name)
        if binary is None:
            if name in self._uncompilable:
                raise self._uncompilable[name]
            try:
                binary = self.ask("compile", source, slow=True)
            except CandidateError as error:
                self._uncompilable[name] = error  # many configs share one source
                raise
            self._cache.put_binary(name, binary)
        return Built(family, config, binary)

    def predict(self, trials: list[Trial]) -> tuple[list[float], set[str]]:
        """The time to expect of each candidate, and the families that the cost model knows nothing of."""
        if importlib.util.find_spec("xgboost") is None:
            self.notes = ["XGBoost is not installed, so candidates were tried in the analytic order"]
        elif len(trials) > _FEW:
            try:
                expected, unknown = self.ask("predict", trials, slow=True)
                return expected, unknown
            except CandidateError as error:
                self.notes = [f"the cost model failed, so the analytic order was used: {error}"]
        return [trial.estimate_ms for trial in trials], {trial.family for trial in trials}

    def time(self, method: str, *args: Any) -> Any:
        """`ask` for timings, again if other work disturbed them."""
        times = self._patience.measure(lambda: self.ask(method, *args), lambda: self.ask("disturbed"))
        self.disturbed |= self._patience.busy
        return times

    def ask(self, method: str, *args: Any, slow: bool = False) -> Any:
        if not self._worker.running or self._worker.problem is not self._setup:
            self._worker.call(
                "open", *self._setup, self.cold, limit=_SLOW_STEP_SECONDS, deadline=self.deadline
            )
            self._worker.problem = self._setup
        limit: float = _SLOW_STEP_SECONDS
        if self.dense_ms is not None and not slow:
            limit = float(os.environ.get("SPARTA_TUNE_HANG_SECONDS", 20)) + 0.2 * self.dense_ms
        return self._worker.call(method, *args, limit=limit, deadline=self.deadline)
