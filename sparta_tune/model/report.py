"""What `tune` and `load` return."""

import re
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

_HEADINGS = "layer", "pass", "rows", "sparsity", "kernel", "dense ms", "tuned ms", "speed-up", "note"
_LEAST_REPEATS = 3
_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True)
class LayerReport:
    """One layer, row bucket and pass."""

    name: str
    rows: int | None
    """None for a layer that the sample inputs never reached."""
    direction: str
    sparsity: float
    kernel: str = "dense"
    config: dict[str, Any] = field(default_factory=dict)
    dense_ms: float | None = None
    tuned_ms: float | None = None
    cached: bool = False
    reason: str = ""
    op: str = "spmm"
    precision: str | None = None
    """What the kernel computes in, where that is less than the layer's dtype."""
    shape: tuple[int, ...] = ()
    """Of its mask."""

    @property
    def speedup(self) -> float | None:
        return self.dense_ms / self.tuned_ms if self.dense_ms and self.tuned_ms else None


@dataclass(frozen=True)
class Report:
    layers: list[LayerReport]
    trials: int = 0
    """Sparse candidates measured by this call."""
    speedup: float | None = None
    """The whole model on its sample inputs, dense over tuned, measured in turn."""
    notes: list[str] = field(default_factory=list)
    log: str | None = None
    """The file that holds this call's trials."""
    interrupted: bool = False
    """Whether Ctrl-C ended the call."""
    error: float | None = None
    """The model's floating outputs on the sample, tuned against untuned, by relative norm."""
    precisions: dict[str, str | None] = field(default_factory=dict)
    """What to give `load` as `precision`, for the same choices."""
    dense_ms: float | None = None
    tuned_ms: float | None = None
    time_split: dict[str, float] = field(default_factory=dict)
    """The shares of `tuned_ms` that go to "kernels", "dense layers" and "everything else"."""
    advice: list[str] = field(default_factory=list)
    """What to try next."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        summary = [*self._summary(), *self.notes, *(f"Next: {step}" for step in self.advice)]
        return "\n".join([*summary, "", self.table(full=False)] if self.layers else summary)

    def table(self, full: bool = True) -> str:
        """A line for each entry. Unless `full`, repeated layers share one, with their median figures."""
        groups: dict[Any, list[LayerReport]] = defaultdict(list)
        for layer in self.layers:
            groups[_likeness(layer)].append(layer)
        lines = []
        for layer in self.layers:
            group = groups[_likeness(layer)]
            if full or len(group) < _LEAST_REPEATS:
                lines.append(_cells([layer]))
            elif layer is group[0]:
                lines.append(_cells(group))
        rows = [list(_HEADINGS), *lines]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        text = [
            "  ".join(
                f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>><>>><", widths, strict=True)
            )
            for row in rows
        ]
        more = ["Repeated layers share a line: print(report.table()) has each."] * (
            len(lines) < len(self.layers)
        )
        return "\n".join([*map(str.rstrip, text), *more])

    def _summary(self) -> list[str]:
        names = {layer.name for layer in self.layers}
        sparse = {layer.name for layer in self.layers if layer.kernel != "dense"}
        if not names:
            return ["Nothing to speed up: the model has no pruned layer and no sparse module."]
        if not sparse:
            return ["Nothing was sped up: every layer stays dense, for the reason beside it."]
        lines = []
        if self.speedup is not None:
            times = f": {_ms(self.tuned_ms)} ms, against {_ms(self.dense_ms)} dense" * bool(self.tuned_ms)
            lines.append(f"The whole model runs {self.speedup:.2f}x as fast{times}.")
        if self.time_split:
            parts = ", ".join(f"{part} {share:.0%}" for part, share in self.time_split.items())
            lines.append(f"Its time now goes to: {parts}.")
        if self.error is not None:
            lines.append(f"Its outputs are within {self.error:.1e} of the untuned model's, by relative norm.")
        return [
            *lines,
            f"Tuned kernels run in {len(sparse)} of {len(names)} layers, after {self.trials} trials.",
        ]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Report([])) | state)  # one from an earlier release has fewer fields


def _likeness(layer: LayerReport) -> tuple[Any, ...]:
    """Equal for the same layer of different blocks, where the same became of each."""
    why = re.sub(r"\(.*?\)|[\d.]+", "", layer.reason)
    place = _NUMBER.sub("*", layer.name), layer.shape, layer.rows, layer.direction, layer.op
    return *place, layer.kernel == "dense", layer.precision, why


def _cells(group: list[LayerReport]) -> list[str]:
    first = group[0]
    dense, tuned = (
        median(times) if (times := [ms for layer in group if (ms := getattr(layer, name))]) else None
        for name in ("dense_ms", "tuned_ms")
    )
    return [
        (first.name or "(model)") if len(group) == 1 else f"{_shared_name(group)} x{len(group)}",
        first.direction if first.direction == "forward" else f"{first.direction} {first.op}",
        "-" if first.rows is None else str(first.rows),
        f"{median(layer.sparsity for layer in group):.1%}",
        ", ".join(dict.fromkeys(layer.kernel for layer in group)),
        "-" if dense is None else f"{dense:.3f}",
        "-" if tuned is None else f"{tuned:.3f}",
        f"{dense / tuned:.1f}x" if dense and tuned else "-",
        "; ".join(filter(None, ["cached" * all(layer.cached for layer in group), first.reason])),
    ]


def _shared_name(group: list[LayerReport]) -> str:
    """With a star for each number in which the names differ."""
    places = zip(*(_NUMBER.findall(layer.name) for layer in group), strict=True)
    numbers = iter([found[0] if len(set(found)) == 1 else "*" for found in places])
    return _NUMBER.sub(lambda _: next(numbers), group[0].name) or "(model)"


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
