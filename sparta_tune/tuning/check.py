"""The gate that every candidate passes before it is timed."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparta_tune.families import Config, Family
from sparta_tune.ops import Operands, Problem, all_ops, mismatch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MANY_ROWS = 12


class WrongResult(Exception):
    pass


class Check:
    """Random operands for a problem, and what each family's float64 reference makes of them."""

    def __init__(self, problem: Problem, operands: Operands) -> None:
        self.problem, self.operands = problem, operands
        self._references: dict[Hashable, _Reference] = {}

    def __call__(self, run: Callable[..., Any], family: Family, config: Config) -> None:
        """Raises `WrongResult` unless `run(empty, *operands)` is right and leaves its operands alone."""
        shared = all_ops()[self.problem.op].reads_in_place
        copies = [t.clone() if isinstance(t, Tensor) else t for t in self.operands[shared:]]
        copies[:0], before = self.operands[:shared], shared and _checksum(self.operands[0])
        found = run(_nan_empty, *copies)
        outputs = (found,) if isinstance(found, Tensor) else found
        reference = self._reference(family, config)
        if error := reference.mismatch(outputs, family.tolerance(self.problem)):
            raise WrongResult(error)
        tolerance = family.row_tolerance(self.problem)
        if tolerance and self.problem.rows >= _MANY_ROWS and not reference.has_close_row(outputs, tolerance):
            raise WrongResult(f"no row is within {tolerance:.0e}")
        if shared and _checksum(copies[0]) != before:
            raise WrongResult("it changed an input")
        for copy, operand in zip(copies[shared:], self.operands[shared:], strict=True):
            if isinstance(copy, Tensor) and not torch.equal(_bits(copy), _bits(operand)):
                raise WrongResult("it changed an input")
        # The allocator may hand this memory to the next candidate, which must not find the answer in it.
        for output in outputs:
            output.fill_(torch.nan)

    def _reference(self, family: Family, config: Config) -> "_Reference":
        key = family.rounding(self.problem, config)
        if key not in self._references:
            expected = family.reference(self.problem, config, self.operands)
            self._references[key] = _Reference(self.problem, expected)
        return self._references[key]


class _Reference:
    def __init__(self, problem: Problem, expected: Sequence[Tensor]) -> None:
        self._problem, self._expected = problem, expected
        self._rounded = None
        if problem.dtype is not torch.float64 and all(tensor.numel() for tensor in expected):
            self._rounded = [(single := tensor.float(), _sizes(single)) for tensor in expected]

    def mismatch(self, outputs: Sequence[Tensor], tolerance: float) -> str | None:
        if self._is_well_within(outputs, tolerance):
            return None
        return mismatch(self._problem, outputs, self._expected, tolerance)

    def has_close_row(self, outputs: Sequence[Tensor], tolerance: float) -> bool:
        """Whether each of the matrices has one."""
        pairs = zip(outputs, self._expected, strict=True)
        return all(((a - b).norm(dim=1) <= tolerance * b.norm(dim=1)).any() for a, b in pairs)

    def _is_well_within(self, outputs: Sequence[Tensor], tolerance: float) -> bool:
        """A stricter `mismatch` at a tenth of the cost: in float32, with half the tolerance.

        Rounding the reference moves it by under 1% of the tolerance, so what passes here passes there.
        """
        if self._rounded is None or len(outputs) != len(self._rounded):
            return False
        limit = tolerance / 2
        for output, (reference, (norm, largest)) in zip(outputs, self._rounded, strict=True):
            if output.shape != reference.shape:
                return False
            error, worst = _sizes(output - reference)
            if not (error <= limit * norm < torch.inf and worst <= 4 * limit * largest):
                return False
        return True


def _sizes(tensor: Tensor) -> tuple[float, float]:
    """The norm and the largest magnitude. Both are NaN where an entry is."""
    flat = tensor.reshape(-1)
    return torch.linalg.vector_norm(flat).item(), max(flat.amax().item(), -flat.amin().item())


def _nan_empty(shape: Sequence[int], **options: Any) -> Tensor:
    tensor = torch.empty(shape, **options)
    return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.itemsize])


def _checksum(tensor: Tensor | tuple[Tensor, ...]) -> bytes:
    if isinstance(tensor, tuple):
        return b"".join(map(_checksum, tensor))
    if not tensor.is_cpu:  # sums of words, in short runs, where the tensor is
        runs = _bits(tensor).split(1 << 22)
        return torch.stack([run.sum(dtype=torch.int64) for run in runs]).cpu().numpy().tobytes()
    import xxhash

    return xxhash.xxh3_128_digest(tensor.view(torch.uint8).numpy().data)
