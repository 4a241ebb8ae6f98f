"""Fusing without a search or a race: each region of one primitive is bound to a compiled kernel."""

import functools
from dataclasses import replace

import torch

import sparta_tune
from sparta_tune.backends import open_device
from sparta_tune.families import families
from sparta_tune.graph import search
from sparta_tune.graph.capture import Capture, captures
from sparta_tune.graph.trace import Scope
from sparta_tune.store import Winner, winner_key


@functools.cache
def _binary(source):
    return open_device("cpu").compile(source)


def fuse(model, op, *inputs, has_towers=False, skip_padding=False, **options):
    """Returns the regions. With no `op`, they are those of every primitive."""
    sparta_tune.tune(model, inputs, time_budget=0, **options)
    Capture(model, "", True, Scope(has_towers, skip_padding)).attach()
    with search.recording() as calls, torch.no_grad():
        model(*inputs)
    device, calls = open_device("cpu"), [call for call in calls if op in (None, call.problem.op)]
    for call in calls:
        problem = call.problem
        family = next(f for f in families(problem.op, "cpu").values() if f.layout_version and not f.precision)
        config = next(iter(family.configs(problem, device)))
        source = family.source(problem, config, device)
        winner = Winner(
            winner_key(problem, device), family.name, config, problem.rows, 2.0, 1.0, source.digest
        )
        winner = replace(winner, profile=[[1, 1.0, 2.0]], layout_version=family.layout_version)
        call.fused.region.slot.bind(problem, call.device, winner, _binary(source))
    return [call.fused.region for call in calls]


def run_fused(model, *inputs, regions):
    """The model's result, from a call in which so many regions ran a kernel."""
    for capture in captures(model):
        for region in capture.regions.values():
            region.slot.last = None
    with torch.no_grad():
        found = model(*inputs)
    ran = [region.slot.last for capture in captures(model) for region in capture.regions.values()]
    assert sum(kernel is not None for kernel in ran) == regions
    return found
