"""SpMM families for tests of the tuner, in place of the real ones, on a clock that never varies.

`$TEST_FAMILIES` lists those that offer configs. In the worker, a call takes the time that its family charges.
"""

import os
import sys
import time
from dataclasses import replace

import torch

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu
from sparta_tune.families import DENSE, Family, Plan, _package_families
from sparta_tune.ops.spmm import weight_strip

REAL = {f.name: f for kind in ("aten", "cpu") for f in _package_families(kind) if f.op == "spmm"}
DENSE_MS = 20.0
BEST_TILE = {"height": 8, "width": 4}
_charged = [1.0]


def _charged_time(self, call, repeats):
    call()
    return _charged * repeats


if sys.argv[0].endswith("bench.py"):
    Cpu.time = _charged_time


class Plain(Family):
    """The masked dense product, which `spoil(y, x, empty)` may then get wrong."""

    op = "spmm"

    def __init__(self, name, ms, spoil=lambda y, x, empty: y):
        self.name, self.ms, self.spoil = name, ms, spoil

    def configs(self, problem, device):
        return self.space() if self.name in [DENSE, *os.environ["TEST_FAMILIES"].split(",")] else []

    def space(self):
        return [{}]

    def cost(self, config):
        return self.ms

    def work(self, problem, config, device):
        return Work(flops=self.ms * 1e8, bytes=0)

    def plan(self, problem, config, device, kernel):
        def run(empty, weight, x, bias):
            _charged[0] = self.cost(config)
            return self.spoil(torch.nn.functional.linear(x, weight, bias), x, empty)

        return Plan(run, lambda values: weight_strip(problem.mask, values, 0, problem.mask.shape[0]))


class Tiled(Plain):
    """36 configs in a bowl around `BEST_TILE`, which the estimate knows nothing of."""

    def space(self):
        return [{"height": 1 << h, "width": 1 << w} for h in range(6) for w in range(6)]

    def cost(self, config):
        steps = [config[knob].bit_length() - best.bit_length() for knob, best in BEST_TILE.items()]
        return self.ms * (1 + 0.08 * sum(step * step for step in steps))


class NeedsCorner(Plain):
    """Wrong for a mask that drops its first entry."""

    def plan(self, problem, config, device, kernel):
        plan = super().plan(problem, config, device, kernel)
        return replace(plan, run=lambda *operands: plan.run(*operands) + ~problem.mask.to_dense()[0, 0])


class Uncompilable(Plain):
    def source(self, problem, config, device):
        return Source('{"module": "math", "function": "no_such_kernel", "constants": {}}')


class Unrenderable(Plain):
    def source(self, problem, config, device):
        raise ValueError("no such template")


class Native(Plain):
    """A real kernel. `$TEST_SOURCE` edits its source: "wrong" gives the one for another dtype."""

    real = REAL["few_rows"]

    def configs(self, problem, device):
        offered = super().configs(problem, device)
        return list(self.real.configs(replace(problem, rows=1), device))[: len(offered)]

    def source(self, problem, config, device):
        edit = os.environ.get("TEST_SOURCE")
        problem = replace(problem, dtype=torch.bfloat16) if edit == "wrong" else problem
        source = self.real.source(replace(problem, rows=1), config, device)
        return replace(source, options=(edit,)) if edit else source

    def plan(self, problem, config, device, kernel):
        plan = self.real.plan(replace(problem, rows=1), config, device, kernel)

        def run(*operands):
            _charged[0] = self.ms
            return plan.run(*operands)

        return Plan(run, plan.pack)


def _one_entry_off(y, x, empty):
    y[-1, -1] += 0.01
    return y


def _skip_last_tile(y, x, empty):
    out = empty(y.shape, dtype=y.dtype, device=y.device)
    out[:, :-4] = y[:, :-4]
    return out


_recycled = {}


def _leave_in_memory(y, x, empty):
    _recycled[y.shape] = y
    return y


def _take_from_memory(y, x, empty):
    """As when the allocator hands out the last candidate's output, and the kernel writes nothing."""
    return _recycled[y.shape].clone()


def _change_input(y, x, empty):
    x[0, 0] = 0
    return y


def _hang(y, x, empty):
    if marker := os.environ.get("TEST_HANG_MARKER"):
        with open(marker, "w") as file:
            file.write(str(os.getpid()))
    time.sleep(600)


FAMILIES = [
    *(Plain(name, 1) for name in REAL if name != DENSE),
    Plain(DENSE, DENSE_MS),
    Plain("good", 5),
    Plain("slow", 30),
    Plain("level", DENSE_MS * 0.98),
    Tiled("tiled", 2),
    Native("native", 3),
    NeedsCorner("needs_corner", 3),
    Plain("wrong", 0.1, _one_entry_off),
    Plain("wrong_at_one_row", 0.1, lambda y, x, empty: y + (len(x) == 1)),
    Plain("skips", 6, _skip_last_tile),
    Plain("leaves", 4, _leave_in_memory),
    Plain("takes", 4.5, _take_from_memory),
    Plain("scribbles", 0.1, _change_input),
    Plain("raises", 0.1, lambda y, x, empty: 1 / 0),
    Plain("exits", 0.1, lambda y, x, empty: os._exit(7)),
    Plain("hangs", 0.2, _hang),
    Plain("hangs_last", 9, lambda y, x, empty: _hang(y, x, empty) if y.shape[1] == 13 else y),
    Uncompilable("uncompilable", 0.1),
    Unrenderable("unrenderable", 0.1),
]
