"""A linear layer's weight gradient at its mask: a dot product over the rows for each kept entry.

A task is a chunk of weight rows by a `span` of columns. It goes through the activations `height` rows at a
time, transposing that piece of x into a panel and the output gradient a strip at a time, so that each dot
product reads whole vectors. A group is `members` entries of one weight row, whose sums are reduced together.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, scratch, tir_source
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.ops import Problem

from ..batched import DTYPES, dtype_name, offsets_of, segments, whole_pages
from ..product import slices
from ..signature import Signature
from ..tir import T, broadcast, ceildiv, function, let, loop, workers
from ..tir.products import Products, share, split
from ..tir.simd import clear
from ..tir.transposes import to_panel

_LINE = 16
"""Floats in a cache line: the unit of the 16-bit offsets into the panel."""
_STRIP = 16
"""Weight rows whose output gradients are transposed at once."""
_SIGNATURE = Signature(
    "grad x out scratch rows threads",
    "bounds:int32 lists:int32 owners:uint8 columns:uint16 firsts:int32 counts:uint8",
    "ins outs span chunks strips height worker_size",
)


def build(lanes: int, members: int, dtype: str) -> Any:
    products = Products(lanes)
    with function() as f:
        given = f.arguments(_SIGNATURE)
        rows, threads, ins, outs = given.rows, given.threads, given.ins, given.outs
        span, chunks, strips, height = given.span, given.chunks, given.strips, given.height
        with workers(threads) as worker:
            grad, x, out = given.arrays("grad x out", dtype)
            bounds, lists, firsts = given.arrays("bounds lists firsts")
            owners, counts, columns = given.arrays("owners counts columns")
            own = let(given.scratch + worker * given.worker_size * 4, "own")
            # A power of two would put the same part of each column in one set.
            pitch = let(height + _LINE, "pitch")
            strip = f.array(own, "float32", "strip")
            panel = f.array(own + _STRIP * pitch * 4, "float32", "panel")
            sums = f.array(own + (_STRIP + span) * pitch * 4, "float32", "sums")

            def transposed(source: Any, corner: Any, stride: Any, tall: Any, wide: Any, target: Any) -> None:
                vectors = let(ceildiv(tall, lanes))
                to_panel(lanes, source, corner, stride, tall, wide, target, pitch, vectors)
                with loop(tall, vectors * lanes) as repeated, loop(wide) as column:
                    target[column * pitch + repeated] = broadcast(0, 1)

            with share(ceildiv(ins, span) * chunks, worker, threads) as task:
                run, chunk = split(task, chunks)
                top, bottom = let(bounds[chunk], "top"), let(bounds[chunk + 1], "bottom")
                first, last = let(lists[task * strips]), let(lists[(task + 1) * strips])
                clear(sums, 0, (last - first) * members)
                with loop(ceildiv(rows, height), name="piece") as piece:
                    row = let(piece * height, "row")
                    tall = let(T.min(rows - row, height), "tall")
                    depth = let(ceildiv(tall, lanes) * lanes, "depth")
                    transposed(
                        x, row * ins + run * span, ins, tall, let(T.min(span, ins - run * span)), panel
                    )
                    with loop(ceildiv(bottom - top, _STRIP), name="strip") as s:
                        left = let(top + s * _STRIP, "left")
                        transposed(
                            grad, row * outs + left, outs, tall, let(T.min(_STRIP, bottom - left)), strip
                        )
                        with loop(
                            let(lists[task * strips + s]), let(lists[task * strips + s + 1]), "group"
                        ) as g:
                            others = [columns[g * members + m] * _LINE for m in range(members)]
                            dots = products.dots(strip, let(owners[g] * pitch), panel, others, depth)
                            at = let((g - first) * members)
                            sums.store(at, sums.load(at, members) + dots)
                with loop(first, last, "group") as g, loop(let(counts[g])) as m:
                    out[firsts[g] + m] = sums[(g - first) * members + m]
    return products.schedule(f)


def _chunks(problem: Problem, config: Config, device: Cpu) -> int:
    """As few as keep every thread busy, since each transposes x again, and its sums within L2."""
    spans = -(-problem.mask.shape[1] // config["span"])
    rounds = -(-8 * problem.mask.nnz // (spans * device.threads * device.l2))
    return max(1, rounds) * device.threads // int(np.gcd(spans, device.threads))


class Dots(Family[Cpu]):
    name = "dots"
    layout_version = 1
    op = "weight_grad"

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        ins = problem.mask.shape[1]
        if problem.dtype not in DTYPES or not 0 < problem.mask.nnz <= slices.MOST_ENTRIES:
            return
        for height in sorted({min(h, -(-problem.rows // 16) * 16) for h in (128, 256, 512)}):
            fitting = [max(16, min(device.l2 // part, 1 << 20) // (4 * height)) for part in (8, 4, 2)]
            for span in sorted({-(-ins // (16 * -(-ins // most))) * 16 for most in fitting}):
                yield from (
                    {"members": m, "height": height, "span": span} for m in (4, 8) if m <= device.lanes
                )

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        outs, ins = problem.mask.shape
        spans, chunks = -(-ins // config["span"]), _chunks(problem, config, device)
        entries = problem.mask.nnz + min(problem.mask.nnz, outs * spans) * (config["members"] - 1) / 2
        vectors = -(-problem.rows // device.lanes)
        reductions = -(-problem.rows // config["height"]) * (4 + 24 / config["members"])
        cycles = entries * (vectors * max(0.6, device.lanes / 12) + reductions)
        cycles += (outs * spans + ins * chunks) * vectors * 8
        flops = 2 * entries * vectors * device.lanes
        return Work(
            flops=flops,
            bytes=problem.rows * (outs * spans + ins * chunks) * problem.dtype.itemsize,
            fill=2 * problem.mask.nnz * problem.rows / flops,
            efficiency=flops / (4 * device.lanes * cycles),
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        return tir_source(build, lanes=device.lanes, members=config["members"], dtype=dtype_name(problem))

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        mask, members, span, height = problem.mask, config["members"], config["span"], config["height"]
        outs, ins = mask.shape
        bounds = slices.chunk_bounds(mask, _chunks(problem, config, device), _STRIP)
        chunks, strips = len(bounds) - 1, -(-int(np.diff(bounds).max()) // _STRIP)
        edges = segments(mask, span)
        order = np.argsort(mask.indices[edges[:-1]] // span, kind="stable")
        begin, end = edges[:-1][order], edges[1:][order]
        segment = np.repeat(np.arange(len(begin)), -(-(end - begin) // members))
        firsts = begin[segment] + slices.ranks(segment, 0)[1] * members
        counts = np.minimum(members, end[segment] - firsts)
        columns = mask.indices[firsts[:, None] + np.minimum(np.arange(members), counts[:, None] - 1)] % span

        row = mask.row_indices()[firsts]
        chunk = np.searchsorted(bounds, row, side="right") - 1
        strip, owners = np.divmod(row - bounds[chunk], _STRIP)
        task = mask.indices[firsts] // span * chunks + chunk
        lists = offsets_of(np.bincount(task * strips + strip, minlength=-(-ins // span) * chunks * strips))
        size = whole_pages((_STRIP + span) * (height + _LINE) + int(np.bincount(task).max()) * members)
        call = _SIGNATURE.bind(
            kernel,
            bounds=bounds,
            lists=lists,
            owners=owners,
            columns=columns * (height // _LINE + 1),
            firsts=firsts,
            counts=counts,
            ins=ins,
            outs=outs,
            span=span,
            chunks=chunks,
            strips=strips,
            height=height,
            worker_size=size,
        )

        def run(empty: Empty, grad: Tensor, x: Tensor) -> Tensor:
            out, threads = empty((mask.nnz,), dtype=x.dtype, device=x.device), torch.get_num_threads()
            call(
                grad=grad.data_ptr(),
                x=x.data_ptr(),
                out=out.data_ptr(),
                scratch=scratch(4 * size * threads),
                rows=x.shape[0],
                threads=threads,
            )
            return out

        return Plan(run)


FAMILIES = [Dots()]
