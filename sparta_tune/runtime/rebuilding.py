"""Whether a pickled winner's kernel still runs, and compiling it again where that is cheap."""

import functools
from dataclasses import replace

import torch

from sparta_tune.backends import Device, Source, Unavailable, open_device
from sparta_tune.families import DENSE, Family, families
from sparta_tune.ops import Problem, all_ops, mismatch
from sparta_tune.store.winner import Winner

_OUTDATED = "its kernels are from another version of sparta_tune"


def runnable(
    problem: Problem, device: torch.device, winner: Winner, binary: bytes | None
) -> tuple[Winner, bytes | None]:
    """The winner and binary to bind. Raises `Unavailable` where there are none."""
    if winner.family == DENSE:
        return winner, binary
    opened = open_device(device)
    if obstacle := winner.obstacle(opened):
        raise Unavailable(obstacle)
    family = families(problem.op, device.type).get(winner.family)
    if family and winner.is_current(family, problem, opened):
        return winner, binary
    if family is None or not opened.compiles_in_process:
        raise Unavailable(_OUTDATED)
    try:
        return _rebuilt(family, problem, opened, winner)
    except RuntimeError as error:
        raise Unavailable(f"{_OUTDATED}, and could not be compiled again: {error}") from error


def _rebuilt(family: Family, problem: Problem, device: Device, winner: Winner) -> tuple[Winner, bytes]:
    """From its config, and checked against float64 as any candidate is."""
    config, op = winner.config, all_ops()[problem.op]
    if config not in family.configs(replace(problem, rows=winner.rows), device):
        raise RuntimeError(f"{config} is no longer a config of {family.name}")
    source = family.source(problem, config, device)
    assert source
    binary = _compiled(device, source)
    with torch.no_grad(), torch.autocast(device.torch_device.type, enabled=False):
        plan = family.plan(problem, config, device, device.load(binary))
        first, *others = operands = op.sample(problem, torch.Generator(device.torch_device))
        poisoned = functools.partial(torch.full, fill_value=torch.nan)
        found = plan.run(poisoned, plan.pack(first) if op.packs_first else first, *others)
        expected = family.reference(problem, config, operands)
    if error := mismatch(problem, found, expected, family.tolerance(problem)):
        raise RuntimeError(error)
    return replace(winner, source=source.digest, binary=None), binary


@functools.lru_cache(maxsize=64)
def _compiled(device: Device, source: Source) -> bytes:
    device.compiler()
    return device.compile(source)
