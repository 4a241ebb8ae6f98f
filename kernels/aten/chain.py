"""A chain as dense products. `compact` leaves out the channels that are constant, or that nothing reads."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from sparta_tune.backends import Device, Work
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from sparta_tune.ops.chain import Chain, Stored, evaluate, matrix, unstacked
from sparta_tune.ops.propagation import shrunk

from .base import GEMM_EFFICIENCY, DenseFamily


def _work(problem: Problem, chain: Chain, masks: dict[int, Mask]) -> Work:
    entries = sum(mask.shape[0] * mask.shape[1] for mask in masks.values())
    return Work(
        flops=2 * problem.rows * entries,
        bytes=(entries + problem.rows * sum(step.width for step in chain.steps)) * problem.dtype.itemsize,
        fill=min(1.0, problem.mask.nnz / entries),
        efficiency=GEMM_EFFICIENCY,
    )


def _packed(problem: Problem, masks: dict[int, Mask], stored: Sequence[Stored]) -> list[Stored]:
    own = [Stored(*(t if t is None else t.to(problem.dtype, copy=True) for t in pair)) for pair in stored]
    return [
        pair._replace(weight=matrix(masks[i], pair.weight)) if i in masks else pair
        for i, pair in enumerate(own)
    ]


def _runner(chain: Chain) -> Any:
    def run(empty: Empty, stored: list[Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        values = evaluate(chain, stored, inputs, lambda index, x: linear(x, *stored[index]))
        return tuple(values[index] for index in chain.outputs)

    return run


class DenseChain(DenseFamily):
    op = "chain"

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        chain = Chain.of(problem.params)
        return _work(problem, chain, unstacked(chain, problem.mask))

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        chain = Chain.of(problem.params)

        def pack(values: Tensor) -> list[Stored]:
            masks = unstacked(chain, problem.mask)
            return _packed(problem, masks, chain.split(masks, values))

        return Plan(_runner(chain), pack)


class CompactChain(Family[Device]):
    name = "compact"
    op = "chain"

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        small = shrunk(Chain.of(problem.params), problem.mask)
        return [{}] if small.chain != small.whole else []

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        small = shrunk(Chain.of(problem.params), problem.mask)
        return _work(problem, small.chain, small.masks)

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        small = shrunk(Chain.of(problem.params), problem.mask)
        return Plan(_runner(small.chain), lambda values: _packed(problem, small.masks, small.stored(values)))


FAMILIES = [DenseChain(), CompactChain()]
