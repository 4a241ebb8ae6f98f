"""SpMM for one to a few rows, as in decoding: each vector lane is a weight row, and gathers from x.

The weight is sliced ELLPACK with 16-bit columns and values in the model's own dtype, since reading it is
the whole cost. Rows are sorted by length within a chunk, so there is little padding. `gathers` picks the
gather instruction over separate loads, which are faster on many CPUs.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, tir_source
from sparta_tune.families import Config, Family, Plan
from sparta_tune.ops import Problem

from .. import tir
from ..batched import DTYPES, dtype_name, whole_pages
from ..product import slices
from ..signature import Signature
from ..tir import T, let, loop
from ..tir.vectors import gather, gather_ir, vector_of
from .call import CALL, spmm_run

_MOST_ROWS = 4
_AHEAD = 512
"""How many entries ahead the weight is prefetched."""
_SIGNATURE = Signature(
    CALL, "bounds:int32 lists:int32 starts:int32 targets:uint16", "columns:uint16 ins outs chunks worker_size"
)


def build(lanes: int, gathers: bool, dtype: str) -> Any:
    with tir.function() as f:
        given = f.arguments(_SIGNATURE)
        rows, threads, ins, outs, chunks = given.rows, given.threads, given.ins, given.outs, given.chunks
        with tir.workers(threads, llvm=gather_ir(lanes)) as worker:
            has_bias = given.bias != 0
            x, y, bias, values = given.arrays("x y bias values", dtype)
            bounds, lists, starts, targets, columns = given.arrays("bounds lists starts targets columns")
            own = f.array(given.scratch + worker * given.worker_size * 4, "float32", "own")
            first, last = (let(T.truncdiv(chunks * w, threads)) for w in (worker, worker + 1))
            with loop(first, last, "chunk") as chunk, loop(rows, name="row") as row:
                left = let(bounds[chunk], "left")
                width = let(bounds[chunk + 1] - left, "width")
                source, first_column = (x, let(row * ins)) if dtype == "float32" else (own, 0)
                if dtype != "float32":
                    with tir.when(T.Or(rows > 1, chunk == first)):
                        tir.sweep(ins, lanes, lambda i, n: own.store(i, x.load(row * ins + i, n)))
                tir.sweep(width, lanes, lambda i, n: own.store(ins + i, tir.broadcast(0, n)))
                with loop(let(lists[chunk]), let(lists[chunk + 1]), "slice") as s, tir.block("slice"):
                    acc = tir.registers(lanes)
                    acc.store(0, tir.broadcast(0, lanes))
                    with loop(let(starts[s]), let(starts[s + 1]), "step") as step:
                        values.prefetch(step * lanes + _AHEAD, level=1)
                        columns.prefetch(step * lanes + _AHEAD, level=1)
                        if gathers:
                            taken = gather(
                                source.address(first_column), columns.load(step * lanes, lanes), lanes
                            )
                        else:
                            taken = vector_of(
                                [source[first_column + columns[step * lanes + i]] for i in range(lanes)]
                            )
                        acc.store(0, acc.load(0, lanes) + values.load(step * lanes, lanes) * taken)
                    base = let(s * lanes, "base")
                    with loop(lanes, name="lane") as lane, T.sblock("scatter"):
                        lane = T.axis.spatial(tir.integer(lanes), lane)
                        own[ins + targets[base + lane]] = acc[lane]
                at = let(row * outs + left, "at")
                with tir.when(has_bias):
                    tir.sweep(
                        width,
                        lanes,
                        lambda i, n: y.store(at + i, own.load(ins + i, n) + bias.load(left + i, n)),
                    )
                with tir.otherwise(has_bias):
                    tir.sweep(width, lanes, lambda i, n: y.store(at + i, own.load(ins + i, n)))
    schedule = f.schedule()
    schedule.unroll(schedule.get_loops(schedule.get_sblock("scatter"))[0])
    return schedule


def _chunks(problem: Problem, config: Config, device: Cpu) -> int:
    return -(-problem.mask.shape[0] // (config["chunk"] * device.threads)) * device.threads


class FewRows(Family[Cpu]):
    name = "few_rows"
    layout_version = 1
    op = "spmm"

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        outs, ins = problem.mask.shape
        if problem.rows > _MOST_ROWS or problem.dtype not in DTYPES or not outs or not 0 < ins <= 1 << 16:
            return []
        ways = [{"lanes": lanes, "gathers": False} for lanes in (4, 8) if lanes <= device.lanes]
        ways += [{"lanes": device.lanes, "gathers": True}] if device.lanes > 4 else []
        chunks = {_chunks(problem, {"chunk": chunk}, device): chunk for chunk in (2048, 256)}
        return [{"chunk": chunk} | way for chunk in chunks.values() for way in ways]

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        mask = problem.mask
        padding = config["lanes"] * int(mask.row_lengths().max()) / 2 * _chunks(problem, config, device)
        entries = mask.nnz + padding + 2 * mask.shape[0]
        return Work(
            flops=2 * entries * problem.rows,
            bytes=entries * (2 + problem.dtype.itemsize),
            fill=mask.nnz / entries,
            efficiency=0.4 / device.lanes,  # x is loaded at nearly one lane a cycle
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        return tir_source(build, lanes=config["lanes"], gathers=config["gathers"], dtype=dtype_name(problem))

    def plan_key(self, problem: Problem, config: Config, device: Cpu) -> None:
        return None

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        outs, ins = problem.mask.shape
        bounds = slices.chunk_bounds(problem.mask, _chunks(problem, config, device), 16)
        layout = slices.by_rows(problem.mask, bounds, ins, config["lanes"], stride=1)
        worker_size = whole_pages(ins + int(np.diff(bounds).max()) + 1)
        call = _SIGNATURE.bind(
            kernel,
            bounds=bounds,
            lists=layout.lists,
            starts=layout.starts,
            targets=layout.targets,
            columns=layout.offsets,
            ins=ins,
            outs=outs,
            chunks=len(bounds) - 1,
            worker_size=worker_size,
        )
        pack = slices.packer(layout.slots, layout.size, problem.dtype)
        return Plan(spmm_run(problem, call, worker_size), pack, any_rank=True)


FAMILIES = [FewRows()]
