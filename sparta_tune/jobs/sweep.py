"""How fast a layer or a model would run if it were pruned, by sparsity and block shape."""

import copy
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.backends import open_device
from sparta_tune.families import DENSE
from sparta_tune.model import tune
from sparta_tune.model.duel import duel
from sparta_tune.model.sample import Sample, require_module
from sparta_tune.sparsify import Blocks, prune
from sparta_tune.sparsify.checks import proportion
from sparta_tune.sparsify.shapers import ScoreShaper, Shaped

SPARSITIES = (0.5, 0.7, 0.9, 0.95)
BLOCKS = ((1, 1), (4, 1), (16, 16))
_TIMING_SECONDS = 0.5
_NOTES = {
    "*": "Every layer stayed dense.",
    "?": "Some layers were not tuned, as the time ran out or no search could run, so this may be too low.",
}


@dataclass(frozen=True)
class Point:
    sparsity: float
    block: tuple[int, int]
    dense_ms: float
    tuned_ms: float
    kernels: tuple[str, ...]
    """The sparse families that won anywhere: none if every layer stayed dense."""
    untuned: int = 0
    """Problems that ran dense for want of a search, as when the time ran out."""

    @property
    def speedup(self) -> float:
        return self.dense_ms / self.tuned_ms


@dataclass(frozen=True)
class Sweep:
    title: str
    points: list[Point]

    def to_dict(self) -> dict[str, Any]:
        points = [asdict(point) | {"speedup": point.speedup} for point in self.points]
        return {"format": 1, "title": self.title, "points": points}

    def __str__(self) -> str:
        lines = self._lines()
        rows = [["block", *(_percent(point.sparsity) for point in next(iter(lines.values())))]]
        for label, points in lines.items():
            rows.append([label, *(f"{_mark(p)}{p.speedup:.2f}x" for p in points)])
        table = ["".join([f"{first:<8}", *(f"{cell:>9}" for cell in cells)]) for first, *cells in rows]
        notes = [f"{mark} {note}" for mark, note in _NOTES.items() if mark in map(_mark, self.points)]
        return "\n".join([f"Speed-up over dense, by sparsity: {self.title}", *table, *notes])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw a line for each block shape, in the format that the suffix names."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4.5), dpi=150, layout="constrained")
        axes = figure.subplots()
        for label, points in self._lines().items():
            axes.plot([100 * p.sparsity for p in points], [p.speedup for p in points], "o-", label=label)
        axes.axhline(1, color="grey", linestyle="--", linewidth=1, label="dense")
        axes.set(xlabel="sparsity (%)", ylabel="speed-up over dense", ylim=(0, None))
        axes.set_title(self.title.replace("$", r"\$"), fontsize="medium", wrap=True)
        axes.grid(alpha=0.3)
        axes.legend(title="block (out x in)")
        figure.savefig(path)

    def _lines(self) -> dict[str, list[Point]]:
        lines: dict[str, list[Point]] = {}
        for point in self.points:
            lines.setdefault("{}x{}".format(*point.block), []).append(point)
        return lines


def sweep(
    model: nn.Module | Sequence[int],
    sample_inputs: Any = None,
    *,
    sparsities: Iterable[float] = SPARSITIES,
    blocks: Iterable[tuple[int, int]] = BLOCKS,
    max_trials: int | None = None,
    time_budget: float | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    on_point: Callable[[Point], object] = lambda point: None,
) -> Sweep:
    """Prune copies of a dense model by magnitude, tune each, and time it in turn with the original.

    Args:
        model: A module, or a linear layer's shape as `(rows, in_features, out_features)`.
        sample_inputs: As for `tune`. A shape needs none.
        blocks: `(out, in)` sizes of the blocks that are kept or dropped whole. `(1, 1)` is unstructured.
        time_budget: Seconds to tune each copy for.
        on_point: Called with each result as it is measured.
    """
    levels = sorted({float(proportion(sparsity, "sparsity")) for sparsity in sparsities})
    shapes = list(dict.fromkeys(_block(block) for block in blocks))
    if not levels or not shapes:
        raise ValueError("sweep needs at least one sparsity and one block shape")
    if isinstance(model, tuple | list):
        if sample_inputs is not None:
            raise ValueError("a layer's shape takes no sample_inputs: its first size is the number of rows")
        model, sample_inputs = random_layer(model)
    dense = require_module(model)
    weight = next(dense.parameters(), None)
    if weight is None:
        raise ValueError(f"{type(dense).__name__} has no weights to prune")
    device = open_device(weight.device)

    points = []
    for block in shapes:
        for sparsity in levels:
            pruned = _copy(dense)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "prune passed over")  # each call leaves the other's layers
                masks = prune(pruned, sparsity, score_shaper=_ragged(block))
                masks |= prune(pruned, sparsity, score_shaper=_ragged(block), types=nn.Conv2d)
            if not masks:
                raise ValueError(f"{type(dense).__name__} has no linear layer or convolution to prune")
            report = tune(
                pruned,
                sample_inputs,
                masks=masks,
                max_trials=max_trials,
                time_budget=time_budget,
                cache_dir=cache_dir,
            )
            if report.interrupted:  # a half-tuned copy's time would mislead
                raise KeyboardInterrupt
            samples = [Sample(each, sample_inputs) for each in (dense, pruned)]
            with samples[0].undisturbed(), samples[1].undisturbed():
                times = duel(samples[0].time, samples[1].time, _TIMING_SECONDS)
            dense_ms, tuned_ms = (1e3 * seconds for seconds in times)
            kernels = tuple(sorted({layer.kernel for layer in report.layers} - {DENSE}))
            untuned = sum(layer.rows is not None and layer.tuned_ms is None for layer in report.layers)
            points.append(Point(sparsity, (block.height, block.width), dense_ms, tuned_ms, kernels, untuned))
            on_point(points[-1])
    count = device.signature.get("threads")
    threads = f", {count} thread{'s' * (count != 1)}" if count else ""
    dtype = str(weight.dtype).removeprefix("torch.")
    return Sweep(f"{_name(dense, sample_inputs)}, {dtype}, {device.signature['device']}{threads}", points)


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


def _copy(model: nn.Module) -> nn.Module:
    try:
        return copy.deepcopy(model)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"sweep prunes copies of the model, and this one cannot be copied ({error!s:.100}). If a weight "
            "is computed, make it plain first with torch.nn.utils.prune.remove or remove_weight_norm"
        ) from error


def _block(block: Any) -> Blocks:
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise ValueError(f"each of blocks must be a pair such as (4, 1), not {block!r}")
    return Blocks(*block)


def _ragged(blocks: Blocks) -> ScoreShaper:
    """`blocks` for any shape: those at the edges may be partial."""

    def shaper(score: Tensor) -> Shaped:
        rows, columns = score.shape
        fitted = Blocks(min(blocks.height, max(rows, 1)), min(blocks.width, max(columns, 1)))
        padded = nn.functional.pad(score, (0, -columns % fitted.width, 0, -rows % fitted.height))
        sums, restore = fitted(padded)
        return sums, lambda mask: restore(mask)[:rows, :columns]

    return shaper


def _name(model: nn.Module, sample_inputs: Any) -> str:
    if type(model) is nn.Linear and isinstance(sample_inputs, Tensor):
        return f"{model.in_features} to {model.out_features}, {sample_inputs[..., 0].numel()} rows"
    return type(model).__name__


def _mark(point: Point) -> str:
    return "?" if point.untuned else "" if point.kernels else "*"


def _percent(sparsity: float) -> str:
    return f"{100 * sparsity:.4g}%"
