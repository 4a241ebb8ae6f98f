"""A thin layer over TVM's IR builder: arguments, flat arrays, loops and blocks."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..signature import REAL, Signature


class _Lazy:
    """A module of TVM's. A serving process reads kernels' signatures, and must not load the compiler."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self._module), name)


tvm, tirx, T, _ir = map(_Lazy, ["tvm", "tvm.tirx", "tvm.tirx.script.builder", "tvm.script.ir_builder"])
Expr = Any

_UNBOUNDED = 1 << 40
_FLOATS = ("float32", "float16", "bfloat16")


def integer(value: Expr) -> Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


def ceildiv(a: Expr, b: Expr) -> Expr:
    return T.truncdiv(a + (b - 1), b)


def let(value: Expr, name: str = "v") -> Expr:
    """Evaluate once, here. An expression that reads memory is otherwise read again at each use."""
    return _ir.IRBuilder.name(name, T.Bind(value))


def broadcast(value: Expr, lanes: int) -> Expr:
    scalar = tirx.const(value, "float32") if isinstance(value, int | float) else value
    return scalar if lanes == 1 else tirx.Broadcast(scalar, lanes)


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


@dataclass(frozen=True)
class Array:
    """Flat memory. Reading gives float32 for any float dtype, and a scalar of any integer dtype as int64."""

    buffer: Any
    dtype: str

    def load(self, index: Expr, lanes: int = 1) -> Expr:
        value = self.buffer[_span(index, lanes)]
        if self.dtype == "bfloat16":  # held as uint16: TVM's own bfloat16 casts convert the bits as a number
            bits = value.astype(vector_type("uint32", lanes)) << _bits(16, lanes)
            return T.reinterpret(vector_type("float32", lanes), bits)
        if self.dtype in _FLOATS:
            return value.astype(vector_type("float32", lanes))
        return integer(value) if lanes == 1 else value

    def store(self, index: Expr, value: Expr) -> None:
        lanes = lanes_of(value)
        if self.dtype == "bfloat16":
            value = _round_to_bfloat16(let(value), lanes)
        else:
            value = value.astype(vector_type(self.dtype, lanes))
        T.buffer_store(self.buffer, value, [_span(index, lanes)])

    __getitem__ = load
    __setitem__ = store

    def address(self, index: Expr = 0) -> Expr:
        return T.address_of(self.buffer[integer(index)])

    def prefetch(self, index: Expr, level: int = 2) -> None:
        """Start fetching a line into cache `level`. Any address is harmless."""
        hints = [T.int32(0), T.int32(4 - level), T.int32(1)]
        T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", self.address(index), *hints))


def _span(index: Expr, lanes: int) -> Expr:
    return integer(index) if lanes == 1 else tirx.Ramp(integer(index), integer(1), lanes)


def _bits(value: int, lanes: int) -> Expr:
    return broadcast(tirx.const(value, "uint32"), lanes)


def _round_to_bfloat16(value: Expr, lanes: int) -> Expr:
    bits = T.reinterpret(vector_type("uint32", lanes), value)
    odd = (bits >> _bits(16, lanes)) & _bits(1, lanes)
    rounded = (bits + odd + _bits(0x7FFF, lanes)) >> _bits(16, lanes)
    is_nan = (bits & _bits(0x7FFFFFFF, lanes)) > _bits(0x7F800000, lanes)
    return tirx.Select(is_nan, _bits(0x7FC0, lanes), rounded).astype(vector_type("uint16", lanes))


class Arguments:
    """A kernel's arguments, as attributes."""

    def __init__(self, signature: Signature) -> None:
        self._kinds = signature.kinds
        self._values = {
            name: T.arg(name, tirx.Var(name, "float32" if kind == REAL else "int64"))
            for name, kind in signature.kinds.items()
        }

    def __getattr__(self, name: str) -> Expr:
        return self._values[name]

    def arrays(self, names: str, dtype: str = "") -> list[Array]:
        """The memory at these addresses, of `dtype` or else as declared. Call it inside `workers`."""
        return [Function.array(self._values[name], dtype or self._kinds[name]) for name in names.split()]


class Function:
    """The kernel being built. Its arguments are passed in the order in which they are declared."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def arguments(self, signature: Signature) -> Arguments:
        """Declare all the arguments. The plan calls the kernel through the same `signature`."""
        return Arguments(signature)

    @staticmethod
    def array(address: Expr, dtype: str, name: str = "") -> Array:
        """The memory at a byte address. Call it inside `workers`, so that each thread has the pointer."""
        held = "uint16" if dtype == "bfloat16" else dtype
        name = name or str(getattr(address, "name", "memory"))
        pointer = T.handle(held)
        T.Bind(T.reinterpret(pointer.ty, address), var=pointer)
        buffer = T.decl_buffer((integer(_UNBOUNDED),), held, data=pointer, align=tvm.DataType(held).bits // 8)
        return Array(_ir.IRBuilder.name(name, buffer), dtype)

    def schedule(self) -> Any:
        """A schedule of the finished function."""
        return tvm.s_tir.Schedule(self._builder.get())


@contextmanager
def function() -> Iterator[Function]:
    with _ir.IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_name("kernel")
        yield Function(builder)


@contextmanager
def workers(count: Expr, llvm: str = "", name: str = "worker") -> Iterator[Expr]:
    """A top-level loop whose iterations torch's threads share. `llvm` is IR that defines extern calls.

    It is parallel from the start: that workers write apart depends on the mask, which no schedule sees.
    """
    with T.parallel(integer(0), count, annotations={"pragma_import_llvm": llvm} if llvm else None) as index:
        _ir.IRBuilder.name("worker", index)
        with block(name):
            yield index


@contextmanager
def block(name: str) -> Iterator[None]:
    """An opaque block: the blocks inside it may use the variables of the loops around it."""
    with T.sblock(name):
        T.reads()
        T.writes()
        yield


@contextmanager
def loop(start: Expr, stop: Expr = None, name: str = "i") -> Iterator[Expr]:
    start, stop = (0, start) if stop is None else (start, stop)
    with T.serial(integer(start), integer(stop)) as index:
        yield _ir.IRBuilder.name(name, index)


ROLLED_IR = """
define void @sparta_rolled() alwaysinline {
  call void asm sideeffect "", ""() memory(inaccessiblemem: readwrite) nounwind willreturn
  ret void
}"""


@contextmanager
def rolled() -> Iterator[None]:
    """Keeps LLVM from unrolling the loop around it: a remainder is one more branch to mispredict."""
    T.evaluate(T.call_extern("void", "sparta_rolled"))
    yield


OPAQUE_IR = """
define i64 @sparta_opaque(i64 %value) alwaysinline {
  %same = call i64 asm "", "=r,0"(i64 %value) memory(none) nounwind willreturn
  ret i64 %same
}"""


def opaque(value: Expr) -> Expr:
    """An integer in a register of its own. LLVM would load adjacent ones as a vector, and pick it apart."""
    return let(T.call_extern("int64", "sparta_opaque", value))


def sweep(count: Expr, lanes: int, body: Callable[[Expr, int], None]) -> None:
    """Emit `body(index, lanes)` over `count` elements: by whole vectors, and then one at a time."""
    whole = let(T.truncdiv(count, lanes), "whole")
    with loop(whole) as vector:
        body(vector * lanes, lanes)
    with loop(whole * lanes, count) as index:
        body(index, 1)


def registers(size: int, name: str = "acc", dtype: str = "float32") -> Array:
    """A small array on the stack. LLVM keeps it in registers if every index is a constant."""
    buffer = T.alloc_buffer((integer(size),), dtype, annotations={"disable_lower_builtin": True})
    return Array(_ir.IRBuilder.name(name, buffer), dtype)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def otherwise(condition: Expr) -> Any:
    return when(tirx.Not(condition))


def vectorize(schedule: Any, name: str, lanes: int, unrolled: int = 0) -> None:
    """Cut a block's innermost loop into unrolled vectors, and unroll `unrolled` loops around it."""
    *outer, innermost = schedule.get_loops(schedule.get_sblock(name))
    vector, lane = schedule.split(innermost, [None, lanes])
    schedule.vectorize(lane)
    for around in [*outer[len(outer) - unrolled :], vector]:
        schedule.unroll(around)
