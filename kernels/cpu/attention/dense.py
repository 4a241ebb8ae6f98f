"""Dense attention that reads the projections' outputs where they lie, and writes the next one's input.

A worker packs one head's keys, transposed, and its values. A task takes `tile` queries through them, `span`
keys at a time with an online softmax. Keys lie along a vector's lanes, so a mask is read as it is stored.
Keys that no query of a task keeps, at the end of a padded or causal row, are skipped.

`packed_bfloat16` is the same kernel on AVX512-BF16: a word of its operands is a pair of bfloat16 values.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, Launch, Scratch, tir_source
from sparta_tune.backends.cpu.formula import choose, threads_for
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.ops import Operands, Problem

from ..batched import DTYPES, round_up, whole_pages
from ..engines import engine_source, engines, rate, rounded_tolerance
from ..tir.stealing import QUEUE_FLOATS
from .dense_kernel import ADDITIVE, BOOLEAN, MEMBERS, NO_MASK, SIGNATURE, Shape, build

LARGEST_HEAD = 256
_LEAST_SHARED = 1 << 17
"""Multiply-adds that repay waking other threads."""


def _along_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _readable(mask: Tensor, keys: int) -> Tensor:
    """As bytes or float32, with adjacent keys. What was broadcast stays so."""
    if mask.dtype in (torch.bool, torch.float32) and mask.shape[-1] == keys and mask.stride(-1) == 1:
        return mask
    own = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    own = own if mask.dtype is torch.bool else own.float()
    return own.expand(*own.shape[:-1], keys).contiguous()


class Packed(Family[Cpu]):
    name = "packed"
    op = "dense_attention"
    layout_version = 3

    def _shape(self, problem: Problem, device: Cpu) -> Shape:
        return Shape(device.lanes, device.registers // 8, problem["dim"], problem["value_dim"], 1)

    def _rate(self, device: Cpu) -> float:
        return 1.0

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        if problem.dtype not in DTYPES or max(problem["dim"], problem["value_dim"]) > LARGEST_HEAD:
            return []
        tiles = (48, 96) if problem["queries"] > 48 else (48,)
        spans = (128, 256, 512) if problem["keys"] > 256 else (256,)
        return [{"tile": tile, "span": span} for tile in tiles for span in spans]

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        queries, keys, heads = problem["queries"], problem["keys"], problem.rows * problem["heads"]
        width, tasks = problem["dim"] + problem["value_dim"], heads * -(-queries // config["tile"])
        flops = 2 * heads * width * round_up(queries, MEMBERS) * round_up(keys, device.lanes)
        return Work(
            flops=flops / (1 + problem["causal"]),
            bytes=heads * width * (queries + keys) * problem.dtype.itemsize / 2,
            imbalance=round_up(tasks, device.threads) / tasks,
            efficiency=1 / (1.1 / self._rate(device) + 16 / width + 8 / min(keys, config["span"])),
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        dtype = str(problem.dtype).removeprefix("torch.")
        return tir_source(build, dtype=dtype, **vars(self._shape(problem, device)))

    def plan_key(self, problem: Problem, config: Config, device: Cpu) -> None:
        return None

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        shape, most, span, heads = (
            self._shape(problem, device),
            config["tile"],
            config["span"],
            problem["heads"],
        )
        sizes = most * shape.deep, most * (span + shape.lanes), most * shape.wide, most * 4 * shape.lanes
        scores_at, sums_at, rows_at, packed_at = itertools.accumulate(sizes)
        call = SIGNATURE.bind(
            kernel,
            heads=heads,
            group=heads // problem["kv_heads"],
            span=span,
            scores_at=scores_at,
            sums_at=sums_at,
            rows_at=rows_at,
            packed_at=packed_at,
        )
        panel, per_key, value_dim = shape.panel, 1 + shape.deep + shape.wide // shape.step, shape.value_dim

        def run(
            empty: Empty,
            q: Tensor,
            k: Tensor,
            v: Tensor,
            *options: Any,
            launch: Callable[[Launch], None] = Launch.run,
        ) -> Tensor:
            (mask, scale, causal, zeros), spans = options[:4], options[4] if options[4:] else None
            q, k, v = _along_rows(q), _along_rows(k), _along_rows(v)
            (batch, _, queries, dim), keys = q.shape, k.shape[2]
            out: Tensor = empty((batch, queries, heads, value_dim), dtype=q.dtype, device=q.device)
            kind, tokens = NO_MASK, queries
            if spans is not None:
                queries, keys, batch, _ = spans.shape
            if mask is not None:
                mask = _readable(mask, keys).expand(batch, heads, queries, keys)
                kind = BOOLEAN if mask.dtype is torch.bool else ADDITIVE
            by_q, by_k, by_v = q.stride(), k.stride(), v.stride()
            by_mask = (0, 0, 0) if mask is None else mask.stride()
            threads = choose(batch * heads * queries * keys * dim > _LEAST_SHARED, threads_for(q), 1)
            worker_size = whole_pages(packed_at + round_up(keys, panel) * per_key + QUEUE_FLOATS)
            described = call.launch(
                q=q,
                q_batch=by_q[0] * (spans is None),
                q_head=by_q[1],
                q_token=by_q[2],
                k=k,
                k_batch=by_k[0] * (spans is None),
                k_head=by_k[1],
                k_token=by_k[2],
                v=v,
                v_batch=by_v[0] * (spans is None),
                v_head=by_v[1],
                v_token=by_v[2],
                mask=0 if mask is None else mask,
                mask_batch=by_mask[0],
                mask_head=by_mask[1],
                mask_token=by_mask[2],
                mask_kind=kind,
                causal=int(causal),
                scale=float(scale),
                least=float(zeros),
                out=out,
                scratch=Scratch(4 * worker_size * threads),
                worker_size=worker_size,
                threads=threads,
                spans=0 if spans is None else spans,
                tokens=tokens,
                batch=batch,
                queries=queries,
                keys=keys,
                tile=round_up(-(-queries // -(-queries // most)), MEMBERS),
            )
            launch(described)
            return out

        return Plan(run, records=True)


class PackedBfloat16(Packed):
    name = "packed_bfloat16"
    precision = "bfloat16"
    layout_version = 3

    def _shape(self, problem: Problem, device: Cpu) -> Shape:
        return Shape(16, 4, problem["dim"], problem["value_dim"], 2)

    def _rate(self, device: Cpu) -> float:
        return rate("avx512", device)

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        return super().configs(problem, device) if "avx512" in engines(problem, device) else []

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        return engine_source(build, problem, "avx512", device, **vars(self._shape(problem, device)))

    def reference(self, problem: Problem, config: Config, operands: Operands) -> tuple[Tensor, ...]:
        return super().reference(problem, config, (*(t.bfloat16() for t in operands[:3]), *operands[3:]))

    def tolerance(self, problem: Problem) -> float:
        return rounded_tolerance(problem)  # the softmax's weights are rounded too


FAMILIES = [Packed(), PackedBfloat16()]
