"""What `tune` and `load` return."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

_HEADINGS = "layer", "pass", "input", "sparsity", "runs", "torch ms", "tuned ms", "speed-up", "note"
_REGION_HEADINGS = "region", *_HEADINGS[1:5], "unfused ms", "fused ms", *_HEADINGS[7:]
_UNITS = dict.fromkeys(("spmm", "bitmap_spmm", "chain", "weight_grad"), "{} row")
"""What the `rows` of these primitives count: tokens, in a text model. The others' are the batch."""
_LEAST_REPEATS = 3
_UNTUNED = {"dense": "plain torch", "unfused": "unfused"}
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
    """That of the model's worst output on the sample, tuned against untuned, by relative norm."""
    precisions: dict[str, str | None] = field(default_factory=dict)
    """What to give `load` as `precision`, for the same choices."""
    dense_ms: float | None = None
    tuned_ms: float | None = None
    time_split: dict[str, float] = field(default_factory=dict)
    """The shares of `tuned_ms` that go to "kernels", "dense layers" and "everything else"."""
    advice: list[str] = field(default_factory=list)
    """What to try next."""
    regions: list[LayerReport] = field(default_factory=list)
    """Each region of `fuse` and row bucket. `dense_ms` is its unfused form; `kernel` may be "unfused"."""
    in_torch: dict[str, float] = field(default_factory=dict)
    """With `fuse`, the operators that torch still runs, each with its share of `tuned_ms`."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        summary = [*self._summary(), *self.notes, *(f"Next: {step}" for step in self.advice)]
        return "\n".join([*summary, "", self.table(full=False)] if self.layers or self.regions else summary)

    def table(self, full: bool = True) -> str:
        """A line for each entry. Unless `full`, repeated layers share one, with their median figures."""
        layers, regions = _lines(self.layers, full), _lines(self.regions, full)
        text = aligned([_HEADINGS, *layers]) + ["", *aligned([_REGION_HEADINGS, *regions])] * bool(regions)
        if len(layers) + len(regions) < len(self.layers) + len(self.regions):
            text.append("Repeated layers share a line: print(report.table()) has each.")
        return "\n".join(text)

    def _summary(self) -> list[str]:
        names = {layer.name for layer in self.layers}
        sparse = {layer.name for layer in self.layers if layer.kernel != "dense"}
        if not (names or self.regions):
            return ["Nothing to speed up: the model has no pruned layer and no sparse module."]
        fused = {region.name for region in self.regions if region.kernel != "unfused"}
        if not (sparse or fused or (self.regions and (self.speedup or 0) > 1.05)):
            return ["Nothing was sped up: every layer stays in plain torch, for the reason beside it."]
        lines = []
        if self.speedup is not None:
            times = f": {milliseconds(self.tuned_ms)} ms, against {milliseconds(self.dense_ms)} dense" * bool(
                self.tuned_ms
            )
            lines.append(f"The whole model runs {self.speedup:.2f}x as fast{times}.")
        if self.time_split:
            parts = ", ".join(f"{part} {share:.0%}" for part, share in self.time_split.items())
            lines.append(f"Its time now goes to: {parts}.")
        if self.in_torch:
            parts = ", ".join(f"{name} {share:.0%}" for name, share in self.in_torch.items())
            lines.append(f"Torch still runs: {parts}.")
        if self.error is not None:
            lines.append(f"Its outputs are within {self.error:.1e} of the untuned model's, by relative norm.")
        lines.append(
            f"Tuned kernels run in {len(sparse)} of {len(names)} layers, after {self.trials} trials."
        )
        if self.regions:
            lines.append(
                f"Fused kernels run in {len(fused)} of {len({r.name for r in self.regions})} regions."
            )
        return lines

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Report([])) | state)  # one from an earlier release has fewer fields


def _lines(entries: list[LayerReport], full: bool) -> list[list[str]]:
    groups: dict[Any, list[LayerReport]] = defaultdict(list)
    for entry in entries:
        groups[_likeness(entry)].append(entry)
    lines = []
    for entry in entries:
        group = groups[_likeness(entry)]
        if full or len(group) < _LEAST_REPEATS:
            lines.append(_cells([entry]))
        elif entry is group[0]:
            lines.append(_cells(group))
    return lines


def aligned(rows: Sequence[Sequence[str]], sides: str = "<<>><>>><") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (zip(row, sides, widths, strict=True) for row in rows)
    return ["  ".join(f"{cell:{side}{width}}" for cell, side, width in row).rstrip() for row in cells]


def _likeness(layer: LayerReport) -> tuple[Any, ...]:
    """Equal for the same layer of different blocks, where the same became of each."""
    why = re.sub(r"\(.*?\)|[\d.]+", "", layer.reason)
    place = _NUMBER.sub("*", layer.name), layer.shape, layer.rows, layer.direction, layer.op
    return *place, layer.kernel in _UNTUNED, layer.precision, why


def _cells(group: list[LayerReport]) -> list[str]:
    first = group[0]
    dense, tuned = (
        median(times) if (times := [ms for layer in group if (ms := getattr(layer, name))]) else None
        for name in ("dense_ms", "tuned_ms")
    )
    return [
        (first.name or "(model)") if len(group) == 1 else f"{_shared_name(group)} x{len(group)}",
        first.direction if first.direction == "forward" else f"{first.direction} {first.op}",
        "-"
        if first.rows is None
        else _UNITS.get(first.op, "batch of {}").format(first.rows)
        + "s" * (first.op in _UNITS and first.rows != 1),
        f"{median(layer.sparsity for layer in group):.1%}",
        in_words([layer.kernel for layer in group], first.precision),
        "-" if dense is None else f"{dense:.3f}",
        "-" if tuned is None else f"{tuned:.3f}",
        f"{dense / tuned:.1f}x" if dense and tuned else "-",
        "; ".join(filter(None, ["cached" * all(layer.cached for layer in group), first.reason])),
    ]


def in_words(families: list[str], precision: str | None = None) -> str:
    """What runs, so that no one takes the family `dense_int8` for the untuned `dense`."""
    if families[0] in _UNTUNED:
        return _UNTUNED[families[0]]
    return f"{precision or 'tuned'} kernel ({', '.join(dict.fromkeys(families))})"


def _shared_name(group: list[LayerReport]) -> str:
    """With a star for each number in which the names differ."""
    places = zip(*(_NUMBER.findall(layer.name) for layer in group), strict=True)
    numbers = iter([found[0] if len(set(found)) == 1 else "*" for found in places])
    return _NUMBER.sub(lambda _: next(numbers), group[0].name) or "(model)"


def milliseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
