"""From what was tried to the report."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from sparta_tune.model import Report
from sparta_tune.model.fusion.fusing import UNFUSED_CALLS
from sparta_tune.optimizing.judge import Judge, Verdict
from sparta_tune.optimizing.report import Candidate, Kept, OptimizeReport
from sparta_tune.optimizing.search import Attempt
from sparta_tune.pruning.structure.allocation import Form
from sparta_tune.pruning.structure.anatomy import Anatomy
from sparta_tune.pruning.structure.answers import EMBEDDINGS

_PATTERNS = {0: "dense", 1: "unstructured", 4: "1x4"}
_MOST_NAMED = 4


@dataclass(frozen=True, eq=False)
class Tried:
    """A candidate that was in the model itself, tuned."""

    attempt: Attempt | None
    """None for the unpruned model."""
    precision: str | None
    report: Report
    verdict: Verdict

    @property
    def price(self) -> float:
        return self.attempt.price if self.attempt else 1.0


def report_of(
    best: Tried | None,
    tried: Sequence[Tried],
    attempts: Sequence[Attempt],
    judge: Judge,
    anatomy: Anatomy,
    dense_ms: float,
    keep: float,
) -> OptimizeReport:
    """With no `best`, the model is untouched."""
    tuned = best.report if best else Report([], speedup=1.0, dense_ms=dense_ms, tuned_ms=dense_ms)
    candidates = [Candidate("untouched", 1.0, dense_ms, True, best is None)]
    for number, attempt in enumerate([None, *attempts]):
        name = f"round {number}, {attempt.steps or 'no'} steps" if attempt else "unpruned"
        served = [one for one in tried if one.attempt is attempt]
        for one in served:
            label, ms = f"{name}, {one.precision or 'full precision'}", one.report.tuned_ms or dense_ms
            candidates.append(Candidate(label, judge.quality(one.verdict), ms, True, one is best))
        if attempt and not served:
            candidates.append(
                Candidate(name, judge.quality(attempt.verdict), _estimate(attempt, tried), False)
            )
    rebuild, notes = _index(best, keep) if EMBEDDINGS in anatomy.answers.kinds else (None, [])
    if best and best.attempt and (left := anatomy.left_alone):
        more = f" and {len(left) - _MOST_NAMED} more" * (len(left) > _MOST_NAMED)
        notes.append(
            f"Not pruned, as they have no heads or neurons to lose: {', '.join(left[:_MOST_NAMED])}{more}."
        )
    if best is None:
        reasons = [layer.reason for layer in tried[0].report.layers if layer.reason][:1]
        notes += [
            ": ".join(["The model is untouched, as nothing was both faster and good enough", *reasons]) + "."
        ]
    own = {one.name: getattr(tuned, one.name) for one in fields(Report)}
    found = OptimizeReport(
        **own,
        quality=judge.quality(best.verdict) if best else 1.0,
        keep=keep,
        terms=judge.terms,
        candidates=candidates,
        kept=_kept(best, anatomy),
        rebuild_index=rebuild,
    )
    return replace(found, notes=[*notes, *(note for note in tuned.notes if note != UNFUSED_CALLS)], advice=[])


def _estimate(attempt: Attempt, tried: Sequence[Tried]) -> float:
    """On the line through the times of the largest and the smallest that were tuned."""
    small, large = (pick(tried, key=lambda one: one.price) for pick in (min, max))
    top, bottom = large.report.tuned_ms or 0.0, small.report.tuned_ms or 0.0
    slope = (top - bottom) / (large.price - small.price) if large.price > small.price else 0.9 * top
    return top - min(max(slope, 0.0), 0.99 * top) * (1 - attempt.price)


def _index(best: Tried | None, keep: float) -> tuple[bool, list[str]]:
    found = 1.0 if best is None else best.verdict.with_index
    if found is not None and found >= keep:
        return False, [f"An index made with the dense model can be kept: its order agrees to {found:.4f}."]
    reason = "" if found is None else f": with this model's embeddings, its order agrees only to {found:.4f}"
    return True, [f"Rebuild any index that was made with the dense model{reason}."]


def _kept(best: Tried | None, anatomy: Anatomy) -> list[Kept]:
    found = []
    for sublayer in anatomy.sublayers:
        form = best.attempt.forms[sublayer] if best and best.attempt else Form(sublayer.groups)
        chosen = best.report.precisions if best else {}
        precision = next(
            (own for name, own in chosen.items() if _ends(anatomy.names[sublayer.reader], name)), None
        )
        pattern = _PATTERNS[form.run]
        found.append(
            Kept(
                sublayer.name, sublayer.unit, form.groups, sublayer.groups, pattern, form.sparsity, precision
            )
        )
    return found


def _ends(name: str, inner: str) -> bool:
    """The tuned module may be a part of the model."""
    return f".{name}".endswith(f".{inner}")
