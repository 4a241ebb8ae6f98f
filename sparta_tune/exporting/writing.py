"""An export's three files, each of which is run before it is kept."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparta_tune.exporting import choices, standard
from sparta_tune.exporting.checking import Checker, Mismatch
from sparta_tune.exporting.files import File, Rounding
from sparta_tune.exporting.interface import Interface
from sparta_tune.exporting.library import Library
from sparta_tune.exporting.outline import Outline
from sparta_tune.exporting.report import Tensors, Written
from sparta_tune.graph.capture import captures
from sparta_tune.model.fleet import Fleet
from sparta_tune.model.layers import discovery
from sparta_tune.nn import BitmapLinear
from sparta_tune.store import Cache

STANDARD, TUNED, LIBRARY = "model.onnx", "tuned.onnx", "kernels.so"
_EXACT, _LEAST_ROUNDED = 1e-3, 0.05
"""The limit on a file's error where nothing is rounded, and the least on its median where something is."""
_OVER_NOISE, _MOST = 3, 0.5
"""That median may be so many times the tuned model's error. One short call may be far off, up to the most."""


@torch.no_grad()
def write(
    interface: Interface, library: Library, fleet: Fleet, cache: Cache, progress: bool | None, folder: Path
) -> Written:
    model, notes = interface.model, list[str]()
    skip_padding = any(capture.scope.skip_padding for capture in captures(model))
    outline = Outline(interface, skip_padding)
    checker, graph = Checker(interface, outline, skip_padding), outline.exported()
    ladders = choices.choose(model, outline.calls, fleet, cache, progress)
    problems = {call.fused.region: call.problem for call in outline.calls}
    precisions = _precisions(model)
    near = min(_OVER_NOISE * checker.noise, _MOST / 2)
    rounded = max(near, _LEAST_ROUNDED)

    def error(name: str, rounding: Rounding, usual: float) -> float:
        path, is_tuned = folder / name, name == TUNED
        limits = (usual, _MOST) if rounding or (is_tuned and precisions) else (_EXACT, _EXACT)
        File(graph, problems, rounding, ladders if is_tuned else {}, library).write(outline.gaps, path)
        if not is_tuned:
            return checker.error(path, None, "", *limits)
        if not (folder / LIBRARY).exists():
            library.build(folder / LIBRARY)
        targets = ["", *(fleet.targets if any(len(own) > 1 for own in ladders.values()) else ())]
        return max(checker.error(path, folder / LIBRARY, target, *limits) for target in targets)

    def most_rounded(name: str) -> float:
        with_tables = near if name == TUNED else rounded  # Standard layers are the coarser.
        tries = [(Rounding.TABLES, with_tables, "embeddings")] * bool(standard.large_lookups(graph.graph))
        tries.append((Rounding.LAYERS, rounded, "standard layers"))
        for rounding, usual, what in tries if "int8" in precisions else ():
            with contextlib.suppress(Mismatch):
                return error(name, rounding, usual)
            notes.append(f"The {what} of {name} are in float32, since int8 took it too far from the model.")
        return error(name, Rounding.NOTHING, rounded)

    if "int8" in precisions:  # Rounding would hide a small difference in what the graph computes.
        error(STANDARD, Rounding.NOTHING, _EXACT)
    errors = {"torch": checker.noise} | {name: most_rounded(name) for name in (STANDARD, TUNED)}
    if not discovery.sites(model) and not captures(model):
        notes.append("The model is not tuned, so its layers have no kernels: call tune or optimize first.")
    if any(isinstance(module, BitmapLinear) for module in model.modules()):
        notes.append("Its bitmap layers are written dense, in float32: export it before it is compressed.")
    if not outline.is_dynamic(0):
        notes.append("The model's code fixes the size of its batch.")
    inputs, outputs = ([*map(_described, own)] for own in (graph.graph.inputs, graph.graph.outputs))
    regions = {region.name: region in ladders for region in problems}
    return Written(inputs, outputs, library.targets, regions, errors, notes)


def _precisions(model: nn.Module) -> set[str]:
    sites = discovery.sites(model)
    stored = any(
        ("storage", "int8") in getattr(getattr(s.operator, "weight", None), "params", ()) for s in sites
    )
    return {slot.precision for site in sites for slot in site.operator.slots if slot.precision} | (
        {"int8"} if stored else set()
    )


def _described(value: Any) -> Tensors:
    shape = [size if isinstance(size, int) else size.value or "?" for size in value.shape or ()]
    return Tensors(value.name, str(value.dtype.numpy()), shape)
