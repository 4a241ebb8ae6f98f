"""The kernel of `panels.py`: threads take tasks, and run their instructions.

In a team, a thread has its own tasks, whose buffers stay in its cache. It takes another's only after a wait,
so that any number of threads, even one, gets through.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sparta_tune.backends.cpu import InstructionSet
from sparta_tune.ops.chain import MOST_TENSORS

from ..product.kernel import product_ir
from ..product.kinds import KINDS
from ..signature import Signature
from ..tir.builder import Array, Expr, T, ceildiv, function, integer, let, loop, registers, when, workers
from ..tir.stealing import STEALING_IR
from .instructions_kernel import INSTRUCTIONS, Instruction, Panel
from .products_kernel import LOADS, ROUNDINGS, multiply
from .program import CODES, FIELDS, TURN

TENSORS = [f"tensor_{number}" for number in range(MOST_TENSORS)]
SIGNATURE = Signature(
    "packed scratch",
    *TENSORS,
    "rows threads panels team",
    "code:int64 turns:int64 turn_count size indices:uint8",
)
"""`team` threads share a panel and its `size` bytes of scratch. Those start with `COUNTERS` bytes, and a
flag for each task."""
COUNTERS = 256
_WAITING_IR = """
declare i32 @sched_yield()
; The count, once it is at least %least. With %brief, it gives up after a few microseconds.
define i64 @sparta_wait(ptr %counter, i64 %least, i64 %brief) alwaysinline {
start:
  br label %look
look:
  %looks = phi i32 [0, %start], [%more, %again], [0, %rest]
  %done = load atomic i64, ptr %counter acquire, align 8
  %ready = icmp sge i64 %done, %least
  br i1 %ready, label %end, label %again
again:
  %more = add i32 %looks, 1
  %long = icmp ugt i32 %more, 10000
  br i1 %long, label %tired, label %look
tired:
  %enough = icmp sgt i64 %brief, 0
  br i1 %enough, label %end, label %rest
rest:
  %status = call i32 @sched_yield()
  br label %look
end:
  ret i64 %done
}
define void @sparta_finish(ptr %counter) alwaysinline {
  %done = atomicrmw add ptr %counter, i64 1 release
  ret void
}"""
_DONE = COUNTERS // 16
"""Where the count of finished tasks is, in a cache line apart from that of taken ones."""


def build(isa: InstructionSet, vectors: int, products: str, dtype: str, is_lone: bool) -> Any:
    """`products` has the number of each kind, and its members. A lone layer needs few of the instructions."""
    members = {int(kind): int(count) for kind, count in (one.split(":") for one in products.split())}
    forms, lanes = [KINDS[kind].form for kind in members], isa.lanes
    llvm = STEALING_IR + _WAITING_IR + product_ir(isa, forms)
    rounds = [form.name for form in forms if form.precision]
    emitters: dict[str, Any] = {name: LOADS[name] for name in LOADS if name.removeprefix("load_") in rounds}
    names = (
        [*INSTRUCTIONS, *rounds]
        if not is_lone
        else ["store", "fill", *([] if emitters else ["load", *rounds])]
    )
    emitters |= {name: (INSTRUCTIONS | ROUNDINGS)[name] for name in names}
    with function() as f:
        given = f.arguments(SIGNATURE)
        is_alone = given.team == 1
        with loop(T.Select(is_alone, integer(1), given.panels), name="team") as team:
            counters = f.array(given.scratch + team * given.size, "int64", "counters")
            counters[0], counters[_DONE] = integer(0), integer(0)
            with loop(T.truncdiv(given.turn_count, 2), name="task") as task:
                counters[_flag(task)] = integer(0)
        with workers(given.threads, llvm=llvm) as worker:
            team = let(T.Select(is_alone, worker, T.truncmod(worker, given.panels)), "team")
            own = let(given.scratch + team * given.size, "own")
            buffers = let(own + COUNTERS + 64 * given.turn_count, "buffers")
            counters = f.array(T.Select(is_alone, given.scratch, own), "int64", "counters")
            (code,), tensors = given.arrays("code"), registers(len(TENSORS), "tensors", "int64")
            for number, name in enumerate(TENSORS):
                tensors[number] = getattr(given, name)
            with (
                _tasks(given, counters, worker) as (number, first, end),
                loop(first, end, "instruction") as at,
            ):
                top, rows = _rows(given, lanes, let(T.Select(is_alone, number, team)))
                panel = Panel(isa, vectors, dtype, tensors, top, rows, let(ceildiv(rows, lanes), "used"))
                now = Instruction(code, let(at * len(FIELDS)), buffers, given.indices, given.packed)
                which = now["code"]
                for name, emit in emitters.items():
                    with when(which == CODES.index(name)):
                        emit(panel, now)
                for kind, count in members.items():
                    with when(which == CODES.index("multiply") + kind):
                        multiply(panel, now, KINDS[kind], count)
    return f.schedule()


def _flag(task: Expr) -> Expr:
    return COUNTERS // 8 + 16 * task


@contextmanager
def _tasks(given: Any, counters: Array, worker: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
    """A loop over what this worker gets to run: the panel if it is alone, and the task's instructions."""
    is_alone, (turns,), done = given.team == 1, given.arrays("turns"), counters.address(_DONE)
    state = registers(2, "state", "int64")  # the panel or the turn, and whether its task is taken

    def take(counter: Expr) -> Expr:
        return T.call_extern("int64", "sparta_take", counters.address(counter))

    def wait(least: Expr, brief: bool) -> Expr:
        return let(T.call_extern("int64", "sparta_wait", done, least, integer(int(brief))), "done")

    state[0], state[1] = T.if_then_else(is_alone, take(0), integer(0)), integer(0)
    with T.While(state[0] < T.Select(is_alone, given.panels, given.turn_count)):
        number = let(state[0], "number")
        at = let(T.Select(is_alone, integer(0), number * len(TURN)))
        first, end, task, stage, stage_end, is_others = (
            let(turns[at + i], name) for i, name in enumerate(TURN)
        )
        with when(given.team > 1):
            state[1] = integer(1)
            is_own = T.truncmod(task - stage, given.team) == T.truncdiv(worker, given.panels)
            with (
                when(T.Or(is_others == 1, is_own)),
                when(wait(stage, brief=False) < stage_end),
                when(wait(stage_end * is_others, brief=True) < stage_end),
            ):
                state[1] = take(_flag(task))
        with when(state[1] == 0):
            yield number, first, end
            T.evaluate(T.call_extern("void", "sparta_finish", done))
        state[0] = T.if_then_else(is_alone, take(0), number + 1)


def _rows(given: Any, lanes: int, panel: Expr) -> tuple[Expr, Expr]:
    """A panel's first row, and how many it has. Vectors of rows are shared out evenly."""
    vectors = ceildiv(given.rows, lanes)
    top, bottom = (let(ceildiv(vectors * edge, given.panels) * lanes) for edge in (panel, panel + 1))
    return top, let(T.min(bottom, given.rows) - top, "rows")
