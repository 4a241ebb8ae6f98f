"""Comparing an exported file with the model, on the sample and at other shapes."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sparta_tune.backends.cpu.device import NARROWING
from sparta_tune.exporting import engine
from sparta_tune.exporting.interface import Interface
from sparta_tune.exporting.outline import Outline
from sparta_tune.graph.capture import unfused
from sparta_tune.model.judging.accuracy import relative_error
from sparta_tune.model.judging.baseline import without_kernels
from sparta_tune.model.layers import discovery

_PROBES = [2, 3, 5, 9, 17, 33, 65, 129, 257, 513, 1025]
"""The sizes at which the model's code may take another path."""
_MOST_PROBED = 1 << 24
"""Entries of the inputs."""


class Mismatch(ValueError):
    """A file does not compute what the model does."""


class Checker:
    """Errors are against the model with no kernels, and `noise` is the tuned model's own."""

    def __init__(self, interface: Interface, outline: Outline, skip_padding: bool) -> None:
        model, self._skips = interface.model, skip_padding
        self._drops = any(isinstance(module, nn.TransformerEncoder) for module in model.modules())
        slots = [slot for site in discovery.sites(model) for slot in site.operator.slots]
        with unfused(model), without_kernels(slots):
            found = [(tensors, interface.run(tensors)) for tensors in _calls(interface, outline)]
        self._calls = [(tensors, exact) for tensors, exact in found if exact]
        self.noise = max(
            self._error(interface.run(tensors) or exact, exact) for tensors, exact in self._calls
        )

    def error(self, file: Path, library: Path | None, target: str, limit: float) -> float:
        """The largest, with the library narrowed to `target`. One over `limit` is a `Mismatch`."""
        what, worst = file.name + f" on {target}" * bool(target), 0.0
        outputs = iter(self._run(file, library, target, what))
        for tensors, exact in self._calls:
            if not (error := self._error([next(outputs) for _ in exact], exact)) <= limit:
                shapes = ", ".join(str(list(x.shape)) for x in tensors)
                hint = ". Code that branches on a size cannot be exported" * (
                    tensors is not self._calls[0][0]
                )
                raise Mismatch(
                    f"{what} differs from the model by {error:.1e} for inputs of {shapes}, and the limit is "
                    f"{limit:.1e}{hint}"
                )
            worst = max(worst, error)
        return worst

    def _error(self, found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
        """An output that happens to be small, as one row's scores may be, is judged by the sample's size."""
        errors = []
        for ours, theirs, usual in zip(found, exact, self._calls[0][1], strict=True):
            if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
                return math.inf
            if self._drops and theirs.dim() == 3:  # Torch's own encoder may give zeros for padding.
                ours = ours * theirs.bool().any(-1, keepdim=True)
            error = relative_error([ours], [theirs], self._skips and bool(ours.any())) or 0.0
            errors.append(error * min(1.0, _size(theirs) / _size(usual)) if math.isfinite(error) else error)
        return max(errors)

    def _run(self, file: Path, library: Path | None, target: str, what: str) -> list[Tensor]:
        with tempfile.TemporaryDirectory() as folder:
            calls, results = Path(folder, "calls.npz"), Path(folder, "results.npz")
            np.savez(calls, *(x.clone().numpy() for tensors, _ in self._calls for x in tensors))
            paths = [file, library.absolute() if library else "", calls, results]
            environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            environment["ORT_DISABLE_TELEMETRY"] = "1"
            done = subprocess.run(
                [sys.executable, "-P", engine.__file__, *map(str, paths)],
                env=os.environ | environment | ({NARROWING: target} if target else {}),
                capture_output=True,
                text=True,
                errors="replace",
            )
            if done.returncode:
                why = "".join(done.stderr.strip().splitlines()[-1:]) or f"status {done.returncode}"
                raise ValueError(f"ONNX Runtime cannot run {what}: {why:.600}")
            with np.load(results) as arrays:
                return list(map(torch.from_numpy, arrays.values()))


def _size(tensor: Tensor) -> float:
    if not tensor.is_floating_point() or not tensor.numel():
        return 1.0
    return max(1e-30, float(tensor.nan_to_num(0, 0, 0).abs().median()))


def _calls(interface: Interface, outline: Outline) -> Iterator[list[Tensor]]:
    """The sample, one short row, a larger call, and the first sizes at which the trace may not hold."""
    sizes = batch, length = interface.size(0), interface.size(1)
    entries = sum(map(Tensor.numel, interface.tensors))
    shapes = [sizes, (1, -(-length // 2)), (batch + 1, length), (3, length + 3), (2, 1)]
    for probes in [(size, max(2, length)) for size in _PROBES], [(2, size) for size in _PROBES]:
        affordable = [own for own in probes if entries * math.prod(own) <= _MOST_PROBED * batch * length]
        shapes += [own for own in affordable if not outline.serves(interface.resized(*own))][:1]
    kept = [tuple(own[a] if outline.is_dynamic(a) else sizes[a] for a in range(2)) for own in shapes]
    yield interface.tensors
    yield from (interface.resized(*own) for own in dict.fromkeys(kept) if own != sizes)
