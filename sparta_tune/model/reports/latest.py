"""What a model's latest call ran."""

from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from sparta_tune.families import DENSE
from sparta_tune.graph.capture import captures
from sparta_tune.graph.search import UNFUSED
from sparta_tune.graph.trace import Trace
from sparta_tune.model.layers import discovery
from sparta_tune.model.report import in_words
from sparta_tune.model.samples.sample import require_module
from sparta_tune.runtime.dispatch import Kernel
from sparta_tune.runtime.plan import FusedPlan


@dataclass(frozen=True)
class LastCall:
    layers: dict[str, str]
    """Each tuned layer's kernel, which may be that of its region, or "dense"."""
    regions: dict[str, str]
    """Each region's kernel, or "unfused"."""
    notes: list[str]
    """Why a fused model, or a part of it, ran its own code."""
    plans: list[FusedPlan] = field(default_factory=list)
    """One for each run of fused kernels that went without Python between them."""

    def __str__(self) -> str:
        kinds = {"layers": self.layers, "regions": self.regions}
        counts = {kind: Counter(found.values()).most_common() for kind, found in kinds.items() if found}
        lines = [
            f"Of {len(kinds[kind])} {kind if len(kinds[kind]) > 1 else kind[:-1]}, "
            + ", ".join(f"{n} ran {_article(in_words([kernel]))}" for kernel, n in found)
            + "."
            for kind, found in counts.items()
        ]
        return "\n".join([*lines, *self.notes]) or "The model is not tuned."


def last_call(model: nn.Module) -> LastCall:
    """The kernels that the latest call ran, on any thread. A layer that it skipped shows its own last."""
    sites = discovery.sites(require_module(model))
    ran = {site.operator: _name(site.operator.slots[0].last, DENSE) for site in sites}
    regions, notes, plans = {}, [], list[FusedPlan]()
    for capture in captures(model):
        if isinstance(trace := capture.last, Trace):
            plans += [run.last for run in trace.runs if run.last]
            for region in trace.regions:
                regions[region.name] = kernel = _name(region.slot.last, UNFUSED)
                ran |= dict.fromkeys(region.layers if kernel != UNFUSED else (), kernel)
        else:
            regions |= {region.name: UNFUSED for region in capture.regions.values()}
            notes.append(f"{capture.name or 'The model'} ran unfused: {trace}.")
    return LastCall({site.name: ran[site.operator] for site in sites}, regions, notes, plans)


def _article(words: str) -> str:
    return f"a {words}" if words.endswith(")") else words


def _name(kernel: Kernel | None, otherwise: str) -> str:
    return otherwise if kernel is None or kernel.is_dense else kernel.family
