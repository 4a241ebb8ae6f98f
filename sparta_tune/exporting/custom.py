"""A region as a custom operator: its tensors, the checks on their shapes, and its kernels' launches in C."""

import hashlib
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends.cpu import Launch, Scratch
from sparta_tune.backends.cpu.formula import Formula, Operand, Size, Turn
from sparta_tune.exporting.choices import Choice, Ladder
from sparta_tune.graph.region import Region
from sparta_tune.ops import Problem
from sparta_tune.ops.chain import Chain
from sparta_tune.ops.conv_chain import Stages

FREE = -1
_LINE = 64
_ROWS = Formula("in[0].shape[0]")


class Input(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    """`FREE` stands for any size."""


class _Form(NamedTuple):
    """What a primitive's operator takes and gives."""

    inputs: list[Input]
    outputs: list[tuple[Size, ...]]
    fits: list[Formula]
    rows: Size
    operands: Sequence[Any]
    """For its plans' `run`."""
    sizes: dict[str, Formula] = {}  # noqa: RUF012
    """The variables that the formulas name."""


class Variant(NamedTuple):
    """All but `most_rows` and the kernels' keys are C."""

    most_rows: int
    scratch: str
    stop: str
    step: str
    launches: list[tuple[str, str, list[str]]]
    """Each one's kernel, threads and arguments."""


@dataclass
class Operator:
    """Its last input is `constants`, and its last output the kernels' scratch."""

    kind: str
    inputs: list[Input]
    outputs: list[list[str]] = field(default_factory=list)
    sizes: dict[str, str] = field(default_factory=dict)
    fits: str = "1"
    rows: str = ""
    sets: list[tuple[list[str], list[Variant]]] = field(default_factory=list)
    """The targets that each needs, and its variants."""
    constants: bytearray = field(default_factory=lambda: bytearray(_LINE))
    kernels: dict[str, bytes] = field(default_factory=dict)
    _places: dict[bytes, int] = field(default_factory=dict)

    def in_c(self, value: Any) -> str:
        if isinstance(value, Formula):
            return value.text.format(*map(self.in_c, value.operands))
        if isinstance(value, Scratch):
            return f"(scratch + {self.in_c(value.offset)})"
        if isinstance(value, Operand):
            return self.in_c(value.address)
        if isinstance(value, Tensor | np.ndarray):
            return f"(constants + {self._place(value)})"
        return f"{int(value)}LL"

    def _place(self, array: Tensor | np.ndarray) -> int:
        content = (
            array.flatten().view(torch.uint8).numpy() if isinstance(array, Tensor) else array
        ).tobytes()
        if (key := hashlib.sha256(content).digest()) not in self._places:
            self._places[key] = len(self.constants)
            self.constants += content + bytes(_LINE + -len(content) % _LINE)
        return self._places[key]


def operator(
    region: Region,
    problem: Problem,
    stored: Sequence[Tensor],
    ladders: list[Ladder],
    mask: torch.dtype | None,
) -> Operator:
    """`mask` is the dtype of an attention's, if it has one."""
    if problem.op == "dense_attention":
        form = _attention(region.settings, mask)
    else:
        form = (_chain if problem.op == "chain" else _convolutions)(problem)
    found = Operator(problem.op, list(form.inputs))
    found.outputs = [[found.in_c(size) for size in shape] for shape in form.outputs]
    found.sizes = {name: found.in_c(size) for name, size in form.sizes.items()}
    found.fits, found.rows = " && ".join(map(found.in_c, form.fits)) or "1", found.in_c(form.rows)
    for ladder in ladders:
        variants = [_variant(found, _launches(region, stored, form, one), one, most) for one, most in ladder]
        found.sets.append((sorted({one.instructions for one, _ in ladder}), variants))
    found.inputs.append(Input(torch.uint8, (len(found.constants),)))
    return found


def outgrown(region: Region) -> ValueError:
    return ValueError(f"the weights of {region.name} have changed since it was tuned: tune the model again")


def _launches(region: Region, stored: Sequence[Tensor], form: _Form, choice: Choice) -> list[Launch]:
    kernel, launches, outputs = choice.kernel(), list[Launch](), iter(range(len(form.outputs)))
    packed = [region.packed(kernel, stored)] if stored else []
    if packed and packed[0] is None:
        raise outgrown(region)

    def empty(shape: Sequence[Size], *, dtype: torch.dtype, device: torch.device) -> Operand:
        return Operand.contiguous(Formula(f"out[{next(outputs)}]"), dtype, shape)

    kernel.run(empty, *packed, *form.operands, launch=launches.append)
    return launches


def _variant(found: Operator, launches: Sequence[Launch], choice: Choice, most: int) -> Variant:
    def argument(value: Any) -> str:
        if isinstance(value, float):
            return f"{{REAL, {struct.unpack('q', struct.pack('d', value))[0]}LL}}"
        return f"{{INTEGER, {found.in_c(value)}}}"

    found.kernels[key := hashlib.sha256(choice.binary).hexdigest()[:16]] = choice.binary
    given = [value for launch in launches for value in launch.arguments.values()]
    scratch = next(value.size for value in given if isinstance(value, Scratch))
    stop, step = next(filter(None, map(_loop, given)), (1, 1))
    calls = [
        (key, found.in_c(launch.arguments["threads"]), list(map(argument, launch.arguments.values())))
        for launch in launches
    ]
    return Variant(most, found.in_c(scratch), found.in_c(stop), found.in_c(step), calls)


def _loop(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Turn):
        return value.operands
    return next(filter(None, map(_loop, value.operands)), ()) if isinstance(value, Formula) else ()


def _size(number: int, axis: int) -> Formula:
    return Formula(f"in[{number}].shape[{axis}]")


def _operand(number: int, given: Input) -> Operand:
    shape = [_size(number, axis) if size == FREE else size for axis, size in enumerate(given.shape)]
    return Operand.contiguous(Formula(f"in[{number}].address"), given.dtype, shape)


def _equal(one: Size, other: Size) -> Formula:
    return Formula("({0} == {1})", (one, other))


def _by_rows(inputs: Sequence[tuple[int, ...]], outputs: Sequence[tuple[int, ...]]) -> _Form:
    """For tensors with these sizes after their first axis, which they share."""
    given = [Input(torch.float32, (FREE, *sizes)) for sizes in inputs]
    fits = [_equal(_size(number, 0), _ROWS) for number in range(1, len(given))]
    operands = [_operand(number, one) for number, one in enumerate(given)]
    return _Form(given, [(_ROWS, *sizes) for sizes in outputs], fits, _ROWS, operands)


def _chain(problem: Problem) -> _Form:
    chain = Chain.of(problem.params)
    return _by_rows(
        *([(chain.steps[i].width,) for i in own] for own in (chain.indices("input"), chain.outputs))
    )


def _convolutions(problem: Problem) -> _Form:
    chain = Stages.of(problem)
    images = chain.images(problem["height"], problem["width"])
    output = chain.stages[-1].outs, *images[-1]
    form = _by_rows([(chain.stages[0].ins, *images[0]), *[output] * chain.adds], [output])
    return form._replace(operands=[*form.operands, None][:2])


def _attention(settings: Any, mask: torch.dtype | None) -> _Form:
    """It takes packed queries, keys and values, their spans, and a mask that may be longer than those."""
    heads, kv_heads, dim, value_dim = settings.head_sizes
    splits = (heads, dim), (kv_heads, dim), (kv_heads, value_dim)
    inputs = [
        *(Input(torch.float32, (FREE, math.prod(own))) for own in splits),
        Input(torch.int64, (FREE, 4)),
    ]
    batch, queries, keys = _size(3, 0), Formula("queries"), Formula("keys")
    sizes = {
        "queries": Formula("longest(&in[3], 0, {0})", (_ROWS,)),
        "keys": Formula("longest(&in[3], 2, {0})", (_size(1, 0),)),
    }
    fits = [_equal(_size(1, 0), _size(2, 0)), queries > 0, keys > 0]
    tokens = [
        Operand(
            Formula(f"in[{at}].address"), torch.float32, (1, n, _size(at, 0), size), (0, size, n * size, 1)
        )
        for at, (n, size) in enumerate(splits)
    ]
    masks = None
    if mask is not None:
        inputs.append(Input(mask, (FREE,) * 4))
        whole = _operand(4, inputs[4])
        masks = Operand(whole.address, mask, (*whole.shape[:3], keys), whole.strides)
        least = batch, heads, queries
        fits += [_equal(size, 1) | (size >= own) for size, own in zip(whole.shape, least, strict=False)]
        fits.append(whole.shape[3] >= keys)
    spans = Operand(Formula("in[3].address"), torch.int64, (queries, keys, batch, 4), (0, 0, 4, 1))
    operands = *tokens, masks, settings.scale, settings.causal, settings.zeros, spans
    return _Form(inputs, [(_ROWS, heads * value_dim)], fits, batch, operands, sizes)
