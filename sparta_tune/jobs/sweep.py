"""How fast and how good a layer or a model would be if it were pruned, by pattern and precision."""

import functools
import numbers
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.backends import open_device
from sparta_tune.families import DENSE
from sparta_tune.jobs.sweep_results import Point as Point
from sparta_tune.jobs.sweep_results import Sweep as Sweep
from sparta_tune.model import tune
from sparta_tune.model.layers.precision import Precisions
from sparta_tune.model.samples.sample import Sample, require_module
from sparta_tune.nn.foreign import is_conv1d
from sparta_tune.pruning import prune
from sparta_tune.pruning.batches import require_batches
from sparta_tune.pruning.student import copy_of
from sparta_tune.sparsifiers.checks import proportion
from sparta_tune.sparsifiers.initialisers import InitMethod
from sparta_tune.sparsifiers.shapers import ScoreShaper, Shaped
from sparta_tune.sparsify import Blocks, Runs
from sparta_tune.tuning.timing import race

SPARSITIES = (0.5, 0.7, 0.9, 0.95)
BLOCKS = ((1, 1), (4, 1), (16, 16))
_TIMING_SECONDS = 0.5
_PRUNED = (nn.Linear, nn.MultiheadAttention, nn.Conv2d)


def sweep(
    model: nn.Module | Sequence[int],
    sample_inputs: Any = None,
    *,
    sparsities: Iterable[float] = SPARSITIES,
    blocks: Iterable[tuple[int, int] | str] = BLOCKS,
    method: str | InitMethod = "topk",
    calibration: Iterable[Any] | None = None,
    exclude: str | Iterable[str] = (),
    metric: Callable[[nn.Module], Any] | None = None,
    precision: str | Iterable[str | None] | None = None,
    max_trials: int | None = None,
    time_budget: float | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    on_point: Callable[[Point], object] = lambda point: None,
) -> Sweep:
    """Prune copies of a dense model, tune each, and time it in turn with the original.

    Args:
        model: A module, or a linear layer's shape as `(rows, in_features, out_features)`.
        sample_inputs: As for `tune`. A shape needs none.
        blocks: `(out, in)` sizes of the blocks that are kept or dropped whole. `(1, 1)` is unstructured.
            A pattern such as "2:4" is measured once, at its own sparsity.
        method, calibration, exclude: As for `sparsify.prune`.
        metric: Takes a model and returns a number. It is called without gradients, on the original and on
            each tuned copy.
        precision: One for `tune`, or a list of them. The unpruned model is measured in each too.
        time_budget: Seconds to tune each copy for.
        on_point: Called with each result as it is measured.
    """
    levels = sorted({float(proportion(sparsity, "sparsity")) for sparsity in sparsities})
    patterns, precisions = list(dict.fromkeys(map(_pattern, blocks))), _precisions(precision)
    if not levels or not patterns or not precisions:
        raise ValueError("sweep needs at least one sparsity, one block shape and one precision")
    if metric is not None and not callable(metric):
        raise TypeError(f"metric must be a function that takes the model, not {type(metric).__name__}")
    if calibration is not None:
        require_batches(calibration, "calibration")
        calibration = list(calibration)
    exclude = exclude if isinstance(exclude, str) else list(exclude)
    if isinstance(model, tuple | list):
        if sample_inputs is not None:
            raise ValueError("a layer's shape takes no sample_inputs: its first size is the number of rows")
        model, sample_inputs = random_layer(model)
    dense = require_module(model)
    weight = next(dense.parameters(), None)
    if weight is None:
        raise ValueError(f"{type(dense).__name__} has no weights to prune")
    device = open_device(weight.device)
    types = {*_PRUNED, *(type(module) for module in dense.modules() if is_conv1d(module))}
    limits = {"max_trials": max_trials, "time_budget": time_budget, "cache_dir": cache_dir}
    measure = functools.partial(_measure, dense, sample_inputs, metric, limits)
    dense_metric = _score(metric, copy_of(dense, "sweep"), dense) if metric else None

    points, unpruned = [], []
    for pattern, own in patterns:
        for sparsity in levels if own is None else [own]:
            pruned = copy_of(dense, "sweep")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "prune passed over")  # the error below says as much
                masks = prune(
                    pruned,
                    sparsity,
                    method,
                    _ragged(pattern),
                    types=types,
                    exclude=exclude,
                    calibration=calibration,
                )
            if not masks:
                raise ValueError(f"{type(dense).__name__} has no linear layer or convolution to prune")
            shape: Any = {"run": pattern.length} if isinstance(pattern, Runs) else {"block": astuple(pattern)}
            for each in precisions:
                copy = pruned if each == precisions[-1] else copy_of(pruned, "sweep")
                points.append(replace(measure(copy, masks, each), sparsity=float(sparsity), **shape))
                on_point(points[-1])
    for each in filter(None, precisions):
        unpruned.append(measure(copy_of(dense, "sweep"), None, each))
        on_point(unpruned[-1])
    count = device.signature.get("threads")
    threads = f", {count} thread{'s' * (count != 1)}" if count else ""
    dtype = str(weight.dtype).removeprefix("torch.")
    title = f"{_name(dense, sample_inputs)}, {dtype}, {device.signature['device']}{threads}"
    name = getattr(metric, "__name__", "")
    return Sweep(title, points, unpruned, dense_metric, name if name.isidentifier() else "metric")


def _measure(
    dense: nn.Module,
    sample_inputs: Any,
    metric: Callable[[nn.Module], Any] | None,
    limits: dict[str, Any],
    copy: nn.Module,
    masks: dict[str, Tensor] | None,
    precision: str | None,
) -> Point:
    report = tune(copy, sample_inputs, masks=masks, precision=precision, **limits)
    if report.interrupted:  # a half-tuned copy's time would mislead
        raise KeyboardInterrupt
    samples = [Sample(each, sample_inputs) for each in (dense, copy)]
    with samples[0].undisturbed(), samples[1].undisturbed():
        times = race([sample.time for sample in samples], _TIMING_SECONDS, 5, warms_up=True)
    dense_ms, tuned_ms = (1e3 * seconds for seconds in times)
    kernels = tuple(sorted({layer.kernel for layer in report.layers} - {DENSE}))
    untuned = sum(layer.rows is not None and layer.tuned_ms is None for layer in report.layers)
    score = _score(metric, copy, dense) if metric else None
    return Point(0.0, (1, 1), dense_ms, tuned_ms, kernels, untuned, precision, score)


def _score(metric: Callable[[nn.Module], Any], model: nn.Module, dense: nn.Module) -> float:
    """A metric may run the original too, to compare with. Each call gets the same random numbers."""
    original, copy = Sample(dense, metric), Sample(model, metric)
    with original.undisturbed(), original.isolated(), copy.undisturbed():
        value = metric(model)
    if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)):
        raise ValueError(f"metric must return one number, not {value!r:.80}")
    return float(value)


def random_layer(
    shape: Sequence[int], dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
) -> tuple[nn.Module, Tensor]:
    """A linear layer and its input. They are the same each time, so that a second sweep finds its winners."""
    if len(shape) != 3 or not all(isinstance(size, numbers.Integral) and size > 0 for size in shape):
        raise ValueError(f"a layer's shape is (rows, in_features, out_features), all positive, not {shape!r}")
    rows, ins, outs = shape
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return nn.Linear(ins, outs).to(device, dtype), torch.randn(rows, ins).to(device, dtype)


def _precisions(precision: str | Iterable[str | None] | None) -> list[str | None]:
    if isinstance(precision, Mapping):
        raise TypeError("sweep's precision is a name such as 'int8', or a list of names, not a mapping")
    found = [precision] if precision is None or isinstance(precision, str) else list(precision)
    for each in found:
        Precisions(each)
    return list(dict.fromkeys(found))


def _pattern(block: Any) -> tuple[Blocks | Runs, Any]:
    """With its sparsity, if that is part of it."""
    if isinstance(block, str) and (found := re.fullmatch("([0-9]{1,3}):([0-9]{1,3})", block)):
        kept, length = map(int, found.groups())
        if 0 < kept < length:
            return Runs(length), Fraction(length - kept, length)
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise ValueError(
            f"each of blocks must be a pair such as (4, 1), or a run such as '2:4', not {block!r}"
        )
    return Blocks(*block), None


def _ragged(pattern: Blocks | Runs) -> ScoreShaper | None:
    """`pattern` for any shape: its blocks or runs at the edges may be partial."""

    def shaper(score: Tensor) -> Shaped:
        rows, columns = score.shape
        if isinstance(pattern, Runs):
            sums, restore = pattern(nn.functional.pad(score, (0, -columns % pattern.length)))
        else:
            fitted = Blocks(min(pattern.height, max(rows, 1)), min(pattern.width, max(columns, 1)))
            padded = nn.functional.pad(score, (0, -columns % fitted.width, 0, -rows % fitted.height))
            sums, restore = fitted(padded)
        return sums, lambda mask: restore(mask)[:rows, :columns]

    return None if pattern == Blocks(1, 1) else shaper


def _name(model: nn.Module, sample_inputs: Any) -> str:
    if type(model) is nn.Linear and isinstance(sample_inputs, Tensor):
        return f"{model.in_features} to {model.out_features}, {sample_inputs[..., 0].numel()} rows"
    return type(model).__name__
