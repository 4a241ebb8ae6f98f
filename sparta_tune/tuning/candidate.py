"""A candidate: one family with one config, for one problem."""

import json
from dataclasses import asdict, dataclass

from sparta_tune.backends import Device
from sparta_tune.families import Config, families
from sparta_tune.ops import Problem
from sparta_tune.store import Trial, describe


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
    found = []
    for family in families(problem.op, device.torch_device.type).values():
        if not problem.allows(family.precision_for(problem)):
            continue
        for config in family.configs(problem, device):
            work = family.work(problem, config, device)
            amounts = {feature: _short(amount) for feature, amount in asdict(work).items()}
            estimate = _short(max(1e-6, device.estimate(work, problem.dtype)))
            found.append(Trial(name, described, family.name, config, amounts, estimate))
    return found


def _short(value: float) -> float:
    return float(f"{value:.4g}")
