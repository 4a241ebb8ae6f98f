"""What `optimize` returns."""

import os
from dataclasses import dataclass, field

from sparta_tune.model.report import Report, aligned, milliseconds


@dataclass(frozen=True)
class Candidate:
    name: str
    quality: float
    """Over the dense model's, less an allowance for being one of several."""
    ms: float
    """For the sample inputs."""
    is_served: bool
    """Whether it was tuned, timed and judged as it would run. Otherwise its time is an estimate."""
    is_chosen: bool = False


@dataclass(frozen=True)
class Kept:
    """What is left of one sublayer."""

    name: str
    unit: str
    """"heads" or "neurons"."""
    kept: int
    total: int
    pattern: str = "dense"
    """Of the weights that are left: also "1x4" or "unstructured"."""
    sparsity: float = 0.0
    precision: str | None = None


@dataclass(frozen=True)
class OptimizeReport(Report):
    """The fields of `Report` are those of the last `tune`, whose `error` is against the pruned weights."""

    quality: float = 1.0
    """The chosen candidate's."""
    keep: float = 1.0
    terms: str = ""
    """What `quality` measures."""
    candidates: list[Candidate] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    rebuild_index: bool | None = None
    """For embeddings: whether those that the dense model made should be made again."""
    seconds: float = 0.0

    def __str__(self) -> str:
        return self.summary() + "\n\nprint(report.table()) lists the kernels." * bool(
            self.layers or self.regions
        )

    def summary(self) -> str:
        times = f"{milliseconds(self.tuned_ms)} ms, against {milliseconds(self.dense_ms)} dense"
        summary = [
            f"The model runs {self.speedup or 1:.2f}x as fast ({times}), at a quality of {self.quality:.4f}.",
            f"Quality is {self.terms}. It had to be {self.keep:g}, and the search took {self.seconds:.0f} s.",
            *self.notes,
        ]
        tables = [self._candidates(), *([self._kept()] if self.kept else [])]
        return "\n\n".join("\n".join(lines) for lines in (summary, *tables))

    def _candidates(self) -> list[str]:
        rows = [
            [
                one.name,
                f"{one.quality:.4f}",
                "~" * (not one.is_served) + milliseconds(one.ms),
                "~" * (not one.is_served) + f"{(self.dense_ms or one.ms) / one.ms:.2f}x",
                "chosen" if one.is_chosen else "below keep" * (one.quality < self.keep),
            ]
            for one in self.candidates
        ]
        legend = ["~ marks an estimate, whose quality is from before it was quantised and fused."]
        headings = ["candidate", "quality", "ms", "speed-up", ""]
        return aligned([headings, *rows], "<>>><") + legend * (not all(c.is_served for c in self.candidates))

    def _kept(self) -> list[str]:
        rows = [
            [
                one.name,
                f"{one.kept} of {one.total}",
                one.unit,
                "" if not one.kept else one.pattern + f", {one.sparsity:.0%} sparse" * bool(one.sparsity),
                (one.precision or "full") if one.kept else "",
            ]
            for one in self.kept
        ]
        return aligned([["sublayer", "keeps", "", "weights", "precision"], *rows], "<><<<")

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the candidates' quality against their speed, in the format that the suffix names."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4.5), dpi=150, layout="constrained")
        axes = figure.subplots()
        kinds = {
            "estimated": ([c for c in self.candidates if not c.is_served], "o", "none"),
            "tuned and timed": ([c for c in self.candidates if c.is_served and not c.is_chosen], "o", "C0"),
            "chosen": ([c for c in self.candidates if c.is_chosen], "*", "C1"),
        }
        for label, (own, marker, fill) in kinds.items():
            points = [((self.dense_ms or one.ms) / one.ms, one.quality) for one in own]
            style = {
                "marker": marker,
                "facecolors": fill,
                "edgecolors": "C0",
                "s": 200 if marker == "*" else 40,
            }
            axes.scatter([x for x, _ in points], [y for _, y in points], label=label, **style)
            for one, point in zip(own, points, strict=True):
                if one.is_served:
                    axes.annotate(one.name, point, (4, 6), textcoords="offset points", fontsize="small")
        axes.axhline(self.keep, color="grey", linestyle="--", linewidth=1, label="keep")
        axes.set(xlabel="speed-up over dense", ylabel="quality over dense")
        axes.margins(0.15)
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(path)
