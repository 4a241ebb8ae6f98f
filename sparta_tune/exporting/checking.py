"""Comparing an exported file with the model, on the sample and at other shapes."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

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
_COSTLY_PROBES = [2049, 4097, 8193]
_MASKED = 5000
_FEWEST_LABELS = 20
"""A call with fewer counts as if it had so many, so that one near tie does not refuse a rounded model."""
_MOST_PROBED = 1 << 24
"""Entries of the inputs."""


_BRANCHES = ". Code that branches on a size cannot be exported"
_NESTED = (
    ". If it reads the zeros that nn.TransformerEncoder gives for padding, set its use_nested_tensor to False"
)


class Mismatch(ValueError):
    """A file does not compute what the model does."""


class Checker:
    """Errors are against the model with no kernels, and `noise` is the tuned model's own."""

    def __init__(self, interface: Interface, outline: Outline, skip_padding: bool) -> None:
        model, self._skips = interface.model, skip_padding
        self._drops = any(getattr(module, "use_nested_tensor", False) for module in model.modules())
        slots = [slot for site in discovery.sites(model) for slot in site.operator.slots]
        with unfused(model), without_kernels(slots):
            found = [(tensors, interface.run(tensors)) for tensors in _calls(interface, outline)]
        self._calls = [(tensors, exact) for tensors, exact in found if exact]
        tuned = [interface.run(interface.tensors)]
        with unfused(model):  # Other shapes would use up its traces.
            tuned += [interface.run(tensors) for tensors, _ in self._calls[1:]]
        pairs = zip(tuned, self._calls, strict=True)
        self.noise = max(self._error(ours or exact, exact) for ours, (_, exact) in pairs)

    def error(self, file: Path, library: Path | None, target: str, usual: float, most: float) -> float:
        """The largest, with the library narrowed to `target`.

        It is a `Mismatch` if that is over `most`, or if the median is over `usual`.
        """
        what = file.name + f" on {target}" * bool(target)
        outputs = iter(self._run(file, library, target, what))
        errors = [self._error([next(outputs) for _ in exact], exact) for _, exact in self._calls]
        limit = usual if statistics.median_low(errors) > usual else most
        for error, (tensors, _) in zip(errors, self._calls, strict=True):
            if not error <= limit:
                shapes = ", ".join(str(list(x.shape)) for x in tensors)
                hint = _BRANCHES * (errors[0] <= limit) + _NESTED * self._drops
                raise Mismatch(
                    f"{what} differs from the model by {error:.1e} for inputs of {shapes}, and the limit is "
                    f"{limit:.1e}{hint * (usual == most)}"
                )
        return max(errors)

    def _error(self, found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
        """An output that happens to be small, as one row's scores may be, is judged by the sample's size."""
        errors = []
        for ours, theirs, usual in zip(found, exact, self._calls[0][1], strict=True):
            if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
                return math.inf
            if self._drops and theirs.dim() == 3:  # Torch's own encoder may give zeros for padding.
                ours = ours * theirs.bool().any(-1, keepdim=True)
            error = relative_error([ours], [theirs], self._skips and bool(ours.any())) or 0.0
            if not theirs.is_floating_point():
                error *= min(1.0, theirs.numel() / _FEWEST_LABELS)
            elif (beside := float((ours - theirs).double().square().mean().sqrt()) / _size(usual)) < error:
                error = beside
            errors.append(error)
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
    """Of its usual entry, which masked ones do not change."""
    sizes = tensor[tensor != 0].abs()
    return float(sizes[sizes < _MASKED].median().nan_to_num(1e-30))


def _calls(interface: Interface, outline: Outline) -> Iterator[list[Tensor]]:
    """The sample, one short row, other sizes, padding, and the sizes at which the trace may not hold."""
    sizes = batch, length = interface.size(0), interface.size(1)
    shapes = [(1, -(-length // 2)), (batch + 1, length), (3, length + 3), (2, 1)]
    kept = [tuple(own[a] if outline.is_dynamic(a) else sizes[a] for a in range(2)) for own in shapes]
    yield interface.tensors
    yield from (interface.resized(*own) for own in dict.fromkeys(kept) if own != sizes)
    free, few = outline.free_sizes(), outline.tensors
    for axis, size in free:
        few = few if axis else interface.stretched(few, 0, size, 2)
    if not all(map(torch.equal, padded := interface.padded(few), few)):
        yield padded
    for axis, size in free:
        base, was_served = few if axis else outline.tensors, True
        most = _MOST_PROBED * size // sum(map(Tensor.numel, base))
        for probe in (probe for probe in (*_PROBES, *_COSTLY_PROBES) if probe <= most):
            is_served = outline.serves(tensors := interface.stretched(base, axis, size, probe))
            if not is_served and (was_served or probe in _PROBES):
                yield tensors
            was_served = is_served
