"""A candidate: one family with one config, for one problem."""

import json
from dataclasses import dataclass

from sparta_tune.backends import Device
from sparta_tune.families import Config, Family, families
from sparta_tune.ops import Problem
from sparta_tune.store import Trial, Winner, describe


@dataclass(frozen=True)
class Built:
    """A candidate as the worker runs it."""

    family: str
    config: Config
    binary: bytes | None = None

    @property
    def identity(self) -> str:
        return json.dumps([self.family, self.config], sort_keys=True)


def candidates(problem: Problem, device: Device, name: str = "") -> list[Trial]:
    """Every legal config of every family whose precision is allowed, as trials that have no time yet."""
    described = describe(problem, device)
    return [
        Trial(name, described, family.name, config, *_cost(family, problem, config, device))
        for family in _allowed(problem, device)
        for config in family.configs(problem, device)
    ]


def candidate(problem: Problem, device: Device, name: str, winner: Winner) -> Trial:
    """An earlier winner of the problem's bucket, whose config need not be on offer at these very rows."""
    family = families(problem.op, device.torch_device.type)[winner.family]
    cost = _cost(family, problem, winner.config, device)
    return Trial(name, describe(problem, device), winner.family, winner.config, *cost)


def challengers(winner: Winner, problem: Problem, device: Device) -> list[str]:
    """The families that serve the problem, and that its winner never met."""
    new = [family for family in _allowed(problem, device) if family.name not in winner.rivals]
    return [family.name for family in new if any(True for _ in family.configs(problem, device))]


def _allowed(problem: Problem, device: Device) -> list[Family]:
    found = families(problem.op, device.torch_device.type).values()
    return [family for family in found if problem.allows(family.precision_for(problem))]


def _cost(family: Family, problem: Problem, config: Config, device: Device) -> tuple[dict[str, float], float]:
    work = family.work(problem, config, device)
    amounts = {feature: _short(amount) for feature, amount in vars(work).items()}
    return amounts, _short(max(1e-6, device.estimate(work, problem.dtype)))


def _short(value: float) -> float:
    return float(f"{value:.4g}")
