"""What the attention kernels share: how work is dealt out among the threads.

Tensors are float32, with head sizes that are whole vectors. A unit is a tile of queries, or one query.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..signature import Signature
from ..tir.builder import Arguments, Array, Expr, Function, T, broadcast, ceildiv, lanes_of, let, loop
from ..tir.products import share, split
from ..tir.simd import clear, exp2, hold
from ..tir.stealing import Queues

TILED = "starts:int64 whole:int64 key_list:int32 bits:uint16"
SCATTERED = "starts:int64 key_list:int32"


def signature(gradient: bool, layout: str) -> Signature:
    """The arguments of a kernel whose mask has this `layout`.

    `parts` counts the runs of units in a batch item; for the gradient, the copies of `dk` and `dv`, which the
    plan adds up. Each head has `units`, and `mask_stride` of them lie between one head's mask and the next.
    `span` is the most keys whose scores are held at a time.
    """
    return Signature(
        "grad q k v out lse dq dk dv" if gradient else "q k v out lse",
        "scale:real key_mask scratch batch threads parts shares:int32",
        "heads kv_heads queries keys dim value_dim units mask_stride span worker_size",
        layout,
    )


@dataclass(frozen=True)
class Unit:
    index: Expr
    """Its number in the mask's layout."""
    place: Expr
    """Its number in its head."""
    query: Expr
    """The row of the head's first query, counting through the batch."""
    key: Expr
    """The row of the head's first key."""
    padding: Expr
    """Where the batch item's row of `key_mask` starts."""


def buffers(call: Arguments, worker: Expr, **sizes: Expr) -> list[Array]:
    """Arrays of these sizes, one after another in the worker's scratch memory."""
    arrays, start = [], worker * call.worker_size
    for name, size in sizes.items():
        arrays.append(Function.array(call.scratch + start * 4, "float32", name))
        start = start + size
    return arrays


def _unit(call: Arguments, item: Expr, head: Expr, place: Expr) -> Unit:
    kv_head = T.truncdiv(head * call.kv_heads, call.heads)
    return Unit(
        index=let(head * call.mask_stride + place, "unit"),
        place=place,
        query=let((item * call.heads + head) * call.queries, "query"),
        key=let((item * call.kv_heads + kv_head) * call.keys, "key"),
        padding=let(item * call.keys, "padding"),
    )


@contextmanager
def forward_units(call: Arguments, worker: Expr, queues: Queues | None = None) -> Iterator[Unit]:
    """The units of a worker's equal share of the parts, or of those that it takes from `queues`."""
    (shares,) = call.arrays("shares")
    with queues.tasks(worker) if queues else share(call.batch * call.parts, worker, call.threads) as task:
        item, part = split(task, call.parts)
        with loop(let(shares[part]), let(shares[part + 1]), "unit") as number:
            yield _unit(call, item, *split(number, call.units))


@contextmanager
def backward_units(call: Arguments, worker: Expr, dk: Array, dv: Array) -> Iterator[tuple[Unit, Expr]]:
    """Each unit, and the first row of `dk` and `dv` that it adds to, which no other worker touches."""
    group = let(T.truncdiv(call.heads, call.kv_heads), "group")
    with share(call.batch * call.kv_heads * call.parts, worker, call.threads) as task:
        index, part = split(task, call.parts)
        item, kv_head = split(index, call.kv_heads)
        own = let((part * call.batch * call.kv_heads + index) * call.keys, "own")
        clear(dk, own * call.dim, call.keys * call.dim)
        clear(dv, own * call.value_dim, call.keys * call.value_dim)
        # Taking the units in turn evens out masks whose rows grow, such as a causal one.
        with loop(group, name="head") as head, loop(let(ceildiv(call.units - part, call.parts))) as turn:
            yield _unit(call, item, let(kv_head * group + head), let(turn * call.parts + part)), own


def log_sum_exp(top: Expr, total: Expr) -> Expr:
    """From a row's largest score in base 2 and its sum of weights, which is 0 if the row is empty."""
    logarithm = T.call_pure_extern("float32", "logf", T.max(total, T.float32(1)))
    return T.Select(total == T.float32(0), T.float32(0), top * T.float32(math.log(2)) + logarithm)


def probability(shifted: Expr) -> Expr:
    """From a score less its row's log-sum-exp, in base 2. Rounding may have left that above zero."""
    zero, shifted = broadcast(0.0, lanes_of(shifted)), hold(shifted)
    return exp2(T.Select(shifted > zero, zero, shifted))
