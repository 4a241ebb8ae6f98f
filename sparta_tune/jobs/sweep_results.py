"""What `sweep` returns, as a table, a plot and JSON."""

import math
import os
from dataclasses import asdict, dataclass, field
from typing import Any

_NOTES = {
    "*": "Every layer stayed dense.",
    "?": "Some layers were not tuned, as the time ran out or no search could run, so this may be too low.",
}
_WIDE = 20
"""A metric that spans this ratio, as perplexity can, is plotted on a log scale."""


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
    precision: str | None = None
    metric: float | None = None
    run: int | None = None
    """The 4 of 2:4."""

    @property
    def speedup(self) -> float:
        return self.dense_ms / self.tuned_ms

    @property
    def pattern(self) -> str:
        if self.run:
            return f"{round(self.run * (1 - self.sparsity))}:{self.run}"
        return "{}x{}".format(*self.block)


@dataclass(frozen=True)
class Sweep:
    title: str
    points: list[Point]
    unpruned: list[Point] = field(default_factory=list)
    """The dense model in each precision."""
    dense_metric: float | None = None
    metric_name: str = "metric"

    def to_dict(self) -> dict[str, Any]:
        """What was not asked for is left out. A metric that is not finite, which JSON lacks, is None."""
        document = {"format": 1, "title": self.title, "points": list(map(_entry, self.points))}
        if self.unpruned:
            document["unpruned"] = list(map(_entry, self.unpruned))
        if self.dense_metric is not None:
            document |= {"dense_metric": _finite(self.dense_metric), "metric_name": self.metric_name}
        return document

    def __str__(self) -> str:
        is_grid = self.dense_metric is None and not self.unpruned and not any(p.run for p in self.points)
        marks = set(map(_mark, [*self.points, *self.unpruned]))
        notes = [f"{mark} {note}" for mark, note in _NOTES.items() if mark in marks]
        return "\n".join([*(self._grid() if is_grid else self._list()), *notes])

    def _grid(self) -> list[str]:
        lines = self._lines()
        rows = [["block", *(_percent(point.sparsity) for point in next(iter(lines.values())))]]
        rows += [[label, *map(_speedup, points)] for label, points in lines.items()]
        table = ["".join([f"{first:<8}", *(f"{cell:>9}" for cell in cells)]) for first, *cells in rows]
        return [f"Speed-up over dense, by sparsity: {self.title}", *table]

    def _list(self) -> list[str]:
        rows: list[list[Any]] = [["dense", "0%", "-", "1.00x", self.dense_metric]]
        for label, point in [*(("dense", p) for p in self.unpruned), *((p.pattern, p) for p in self.points)]:
            rows.append(
                [label, _percent(point.sparsity), point.precision or "-", _speedup(point), point.metric]
            )
        headings = ["pattern", "sparsity", "precision", "speed-up"]
        lines = ["{:<8}{:>9}{:>11}{:>10}".format(*row) for row in [headings, *rows]]
        if self.dense_metric is not None:
            cells = [self.metric_name, *(f"{row[-1]:.4g}" for row in rows)]
            width = 2 + max(map(len, cells))
            lines = [f"{line}{cell:>{width}}" for line, cell in zip(lines, cells, strict=True)]
        return [f"Against dense: {self.title}", *lines]

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw a line for each pattern and precision, in the format that the suffix names."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4.5), dpi=150, layout="constrained")
        axes = figure.subplots()
        (self._plot_speed if self.dense_metric is None else self._plot_quality)(axes)
        axes.set_title(self.title.replace("$", r"\$"), fontsize="medium", wrap=True)
        axes.grid(alpha=0.3)
        axes.legend(title="block (out x in)")
        figure.savefig(path)

    def _plot_speed(self, axes: Any) -> None:
        for label, points in self._lines().items():
            axes.plot([100 * p.sparsity for p in points], [p.speedup for p in points], "o-", label=label)
        axes.axhline(1, color="grey", linestyle="--", linewidth=1, label="dense")
        for point, style in zip(self.unpruned, (":", "-."), strict=False):
            axes.axhline(point.speedup, color="grey", linestyle=style, label=f"dense {point.precision}")
        axes.set(xlabel="sparsity (%)", ylabel="speed-up over dense", ylim=(0, None))

    def _plot_quality(self, axes: Any) -> None:
        for label, points in self._lines().items():
            axes.plot([p.speedup for p in points], [p.metric for p in points], "o-", label=label)
            for p in points:
                axes.annotate(_percent(p.sparsity), (p.speedup, p.metric), (4, 4), textcoords="offset points")
        axes.plot(1, self.dense_metric, "k*", markersize=10, label="dense")
        for point, style in zip(self.unpruned, ("ks", "kD"), strict=False):
            axes.plot(point.speedup, point.metric, style, label=f"dense {point.precision}")
        values = [self.dense_metric or 0, *(p.metric or 0 for p in self.points)]
        scale = "log" if min(values) >= 1 and max(values) > _WIDE * min(values) else "linear"
        axes.set(xlabel="speed-up over dense", ylabel=self.metric_name, yscale=scale)

    def _lines(self) -> dict[str, list[Point]]:
        lines: dict[str, list[Point]] = {}
        for point in self.points:
            lines.setdefault(" ".join(filter(None, [point.pattern, point.precision])), []).append(point)
        return lines

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Sweep("", [])) | state)  # one from an earlier release has fewer fields


def _entry(point: Point) -> dict[str, Any]:
    entry = {key: value for key, value in asdict(point).items() if value is not None}
    return (
        entry
        | {"speedup": point.speedup}
        | ({} if point.metric is None else {"metric": _finite(point.metric)})
    )


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _mark(point: Point) -> str:
    return "?" if point.untuned else "" if point.kernels else "*"


def _speedup(point: Point) -> str:
    return f"{_mark(point)}{point.speedup:.2f}x"


def _percent(sparsity: float) -> str:
    return f"{100 * sparsity:.4g}%"
