"""The kernel of `panels.py`: threads take tasks, and run their instructions.

A thread waits only for tasks that others have already taken, so any number of threads, even one, gets
through.
"""

from typing import Any

from ..spmm.int8.dot_kernel import dot_ir
from ..tir.builder import (
    OPAQUE_IR,
    ROLLED_IR,
    Expr,
    T,
    ceildiv,
    function,
    integer,
    let,
    loop,
    registers,
    when,
    workers,
)
from ..tir.pieces import pieces_ir
from ..tir.stealing import STEALING_IR
from .instructions_kernel import INSTRUCTIONS, Instruction, Panel
from .panels import COUNTERS, SIGNATURE, TENSORS
from .products import KINDS
from .products_kernel import ROUNDINGS, multiply
from .program import CODES, FIELDS

_WAITING_IR = """
declare i32 @sched_yield()
define void @sparta_wait(ptr %counter, i64 %least) alwaysinline {
start:
  br label %look
look:
  %looks = phi i32 [0, %start], [%more, %again], [0, %rest]
  %done = load atomic i64, ptr %counter acquire, align 8
  %ready = icmp sge i64 %done, %least
  br i1 %ready, label %end, label %again
again:
  %more = add i32 %looks, 1
  %long = icmp ugt i32 %more, 20000
  br i1 %long, label %rest, label %look
rest:
  %status = call i32 @sched_yield()
  br label %look
end:
  ret void
}
define void @sparta_finish(ptr %counter) alwaysinline {
  %done = atomicrmw add ptr %counter, i64 1 release
  ret void
}"""
_DONE = COUNTERS // 16
"""Where the count of finished tasks is, in a cache line apart from that of taken ones."""


def build(lanes: int, vectors: int, vector_registers: int, kinds: list[int], dot: str, dtype: str) -> Any:
    forms = {KINDS[kind].form for kind in kinds}
    llvm = STEALING_IR + ROLLED_IR + OPAQUE_IR + _WAITING_IR
    llvm += dot_ir(dot, lanes).replace("@sparta_dot(", "@sparta_dot_bytes(") if dot else ""
    llvm += pieces_ir("float32", True) if "pairs" in forms else ""
    with function() as f:
        given = f.arguments(SIGNATURE)
        is_alone = given.team == 1
        with loop(T.Select(is_alone, integer(1), given.panels), name="team") as team:
            counters = f.array(given.scratch + team * given.size, "int64", "counters")
            counters[0], counters[_DONE] = integer(0), integer(0)
        with workers(given.threads, llvm=llvm) as worker:
            team = let(T.Select(is_alone, worker, T.truncmod(worker, given.panels)), "team")
            own = let(given.scratch + team * given.size, "own")
            counters = f.array(T.Select(is_alone, given.scratch, own), "int64", "counters")
            code, tasks = given.arrays("code tasks", "int64")
            tensors = registers(len(TENSORS), "tensors", "int64")
            for number, name in enumerate(TENSORS):
                tensors[number] = getattr(given, name)
            ticket = registers(1, "ticket", "int64")
            ticket[0] = T.call_extern("int64", "sparta_take", counters.address())
            with T.While(ticket[0] < T.Select(is_alone, given.panels, given.task_count)):
                task = let(T.Select(is_alone, integer(0), ticket[0]), "task")
                top, rows = _rows(given, lanes, let(T.Select(is_alone, ticket[0], team)))
                panel = Panel(
                    lanes, vectors, dtype, dot, tensors, top, rows, let(ceildiv(rows, lanes), "used")
                )
                T.evaluate(T.call_extern("void", "sparta_wait", counters.address(_DONE), tasks[3 * task + 2]))
                with loop(let(tasks[3 * task]), let(tasks[3 * task + 1]), "instruction") as at:
                    now = Instruction(
                        code, let(at * len(FIELDS)), own + COUNTERS, given.indices, given.packed
                    )
                    which = let(code[at * len(FIELDS)], "which")
                    for name, emit in (
                        INSTRUCTIONS | {n: r for n, r in ROUNDINGS.items() if n in forms}
                    ).items():
                        with when(which == CODES.index(name)):
                            emit(panel, now)
                    for kind in kinds:
                        with when(which == CODES.index("multiply") + kind):
                            multiply(panel, now, KINDS[kind], KINDS[kind].members(vectors, vector_registers))
                T.evaluate(T.call_extern("void", "sparta_finish", counters.address(_DONE)))
                ticket[0] = T.call_extern("int64", "sparta_take", counters.address())
    return f.schedule()


def _rows(given: Any, lanes: int, panel: Expr) -> tuple[Expr, Expr]:
    """A panel's first row, and how many it has. Vectors of rows are shared out evenly."""
    vectors = ceildiv(given.rows, lanes)
    top, bottom = (let(ceildiv(vectors * edge, given.panels) * lanes) for edge in (panel, panel + 1))
    return top, let(T.min(bottom, given.rows) - top, "rows")
