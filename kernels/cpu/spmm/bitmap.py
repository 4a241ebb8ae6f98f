"""SpMM for a few rows and a weight that is not very sparse: each vector is one column of adjacent outputs.

A slice is as many weight rows as a vector has lanes. For each column in which it keeps anything, it holds the
column and a bit for each lane, and the kept values follow one another in the model's own dtype. The kernel
spreads them over a vector, and uses that for `height` rows of x at once. Nothing is gathered, so it wins
where a vector keeps three entries or more: decoding at up to about 80% sparsity, or with blocks.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, InstructionSet, tir_source
from sparta_tune.families import Config, Family, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem

from .. import tir
from ..batched import DTYPES, dtype_name, offsets_of, whole_pages
from ..product import blocks, slices
from ..signature import Signature
from ..tir import T, let, loop
from ..tir.vectors import expand
from .call import CALL, spmm_run

_MOST_ROWS, _TALLEST = 16, 8
_LEAST_KEPT = 1.8
"""Entries in the average vector. With fewer, `few_rows` and `unstructured` always win."""
_AHEAD = 1024
"""How many values ahead the weight is prefetched."""
_SIGNATURE = Signature(
    CALL, "bounds:int32 starts:int32 firsts:int32 entries:uint16", "ins outs chunks worker_size"
)


def _ways(height: int) -> int:
    """Columns in a step, each with its own sums, so that no multiply-add waits for the one before."""
    return min(4, _TALLEST // height)


def build(isa: InstructionSet, height: int, dtype: str) -> Any:
    ways, lanes = _ways(height), isa.lanes
    with tir.function() as f:
        given = f.arguments(_SIGNATURE)
        rows, threads, ins, outs, chunks = given.rows, given.threads, given.ins, given.outs, given.chunks
        with tir.workers(threads, llvm=isa.ir("expand")) as worker:
            has_bias = given.bias != 0
            x, y, bias, values = given.arrays("x y bias values", dtype)
            bounds, starts, firsts, entries = given.arrays("bounds starts firsts entries")
            panel = f.array(given.scratch + worker * given.worker_size * 4, "float32", "panel")
            begin, end = (let(bounds[T.truncdiv(chunks * w, threads)]) for w in (worker, worker + 1))

            def multiply(s: tir.Expr) -> list[tir.Expr]:
                acc, at = tir.registers(ways * height * lanes), tir.registers(1, "at", "int64")
                for i in range(ways * height):
                    acc.store(i * lanes, tir.broadcast(0, lanes))
                at[0] = firsts[s]
                with loop(let(starts[s]), let(starts[s + 1]), "step") as step:
                    entries.prefetch(step * ways * 2 + _AHEAD, level=1)
                    for way in range(ways):
                        column, bits = (let(entries[(step * ways + way) * 2 + i]) for i in range(2))
                        if way % 2 == 0:
                            values.prefetch(at[0] + _AHEAD, level=1)
                        weights = let(expand(values.load(at[0], lanes), bits, lanes), "weights")
                        at[0] = at[0] + T.popcount(bits)
                        for r in range(height):
                            own, activation = (r * ways + way) * lanes, panel[column * height + r]
                            acc.store(own, acc.load(own, lanes) + weights * tir.broadcast(activation, lanes))
                parts = [acc.load(i * lanes, lanes) for i in range(ways * height)]
                return [sum(parts[r * ways + 1 : (r + 1) * ways], parts[r * ways]) for r in range(height)]

            with loop(tir.ceildiv(rows, height), name="group") as group:
                top = let(group * height, "top")
                if height == 1:
                    tir.sweep(ins, lanes, lambda i, n: panel.store(i, x.load(top * ins + i, n)))
                else:
                    corners = [let(T.min(top + r, rows - 1) * ins) for r in range(height)]
                    with loop(ins, name="column") as c:
                        for r, corner in enumerate(corners):
                            panel[c * height + r] = x[corner + c]
                with loop(begin, end, "slice") as s:
                    sums, left = tir.registers(height * lanes, "sums"), let(s * lanes, "left")
                    for r, total in enumerate(multiply(s)):
                        sums.store(r * lanes, total)
                    with loop(T.min(height, rows - top), name="row") as r:

                        def store(i: tir.Expr, n: int) -> None:
                            added = T.if_then_else(has_bias, bias.load(left + i, n), tir.broadcast(0, n))
                            y.store((top + r) * outs + left + i, sums.load(r * lanes + i, n) + added)

                        tir.sweep(let(T.min(lanes, outs - left)), lanes, store)
    return f.schedule()


def by_bitmaps(mask: Mask, lanes: int, ways: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each slice's first step, the `(column, bits)` entries, and where each kept value goes."""
    outs, ins = mask.shape
    firsts = np.append(mask.indptr[:-1:lanes], mask.nnz).astype(np.int32)
    # With a slice's rows run together, transposing twice is a stable counting sort by column.
    positions = np.arange(mask.nnz, dtype=np.int32)
    merged = scipy.sparse.csr_array((positions, mask.indices, firsts), (len(firsts) - 1, ins)).tocsc().tocsr()
    order, columns = merged.data, merged.indices
    opens = np.ones(mask.nnz + 1, dtype=bool)
    np.not_equal(columns[1:], columns[:-1], out=opens[1:-1])
    opens[firsts] = True
    edges = np.flatnonzero(opens)
    counts = np.diff(np.searchsorted(edges, firsts))
    starts = offsets_of(-(-counts // ways))

    bit = np.repeat((1 << np.arange(outs) % lanes).astype(np.uint16), mask.row_lengths())
    sums = np.zeros(mask.nnz + 1, dtype=np.uint16)  # they wrap around, and their differences are still right
    np.cumsum(bit.take(order), out=sums[1:])
    entries = np.zeros((starts[-1] * ways, 2), dtype=np.uint16)
    at = np.repeat(starts[:-1] * ways - offsets_of(counts)[:-1], counts) + np.arange(len(edges) - 1)
    entries[at, 0], entries[at, 1] = columns[edges[:-1]], np.diff(sums[edges])
    slots = np.empty(mask.nnz, dtype=np.int64)
    slots[order] = positions
    return starts, entries, slots


def _kept_per_vector(mask: Mask, lanes: int) -> float:
    return 1 / max(1 / lanes, blocks.blocks_per_entry(mask, lanes))


class Bitmap(Family[Cpu]):
    name = "bitmap"
    layout_version = 1
    op = "spmm"

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        mask = problem.mask
        if problem.rows > _MOST_ROWS or problem.dtype not in DTYPES or mask.shape[1] > 1 << 16:
            return []
        if not 0 < mask.nnz <= slices.MOST_ENTRIES or _kept_per_vector(mask, device.lanes) < _LEAST_KEPT:
            return []
        return [{"height": min(_TALLEST, problem.bucket)}]

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        mask, height = problem.mask, config["height"]
        vectors, passes = mask.nnz / _kept_per_vector(mask, device.lanes), -(-problem.rows // height)
        flops = 2 * vectors * device.lanes * height * passes
        return Work(
            flops=flops,
            bytes=mask.nnz * problem.dtype.itemsize + 4 * vectors,
            fill=2 * mask.nnz * problem.rows / flops,
            efficiency=height / (height + 7),  # spreading a vector takes as long as seven multiply-adds
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        return tir_source(build, isa=device.isa.using(), height=config["height"], dtype=dtype_name(problem))

    def plan_key(self, problem: Problem, config: Config, device: Cpu) -> None:
        return None

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        mask, (outs, ins), lanes = problem.mask, problem.mask.shape, device.lanes
        starts, entries, slots = by_bitmaps(mask, lanes, _ways(config["height"]))
        chunks, work = 4 * device.threads, starts + np.arange(len(starts))
        bounds = np.searchsorted(work, np.arange(chunks + 1) * work[-1] // chunks)
        worker_size = whole_pages(ins * config["height"])
        call = _SIGNATURE.bind(
            kernel,
            bounds=bounds,
            starts=starts,
            firsts=mask.indptr[:-1:lanes],
            entries=entries,
            ins=ins,
            outs=outs,
            chunks=chunks,
            worker_size=worker_size,
        )
        run = spmm_run(problem, call, worker_size)
        # The last vector is loaded whole.
        return Plan(run, slices.packer(slots, mask.nnz + lanes, problem.dtype), any_rank=True)


FAMILIES = [Bitmap()]
