"""A run of fused kernels as data, for inputs of one shape, and what runs it with one call out of Python."""

import functools
import hashlib
import json
import os
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends import Unavailable
from sparta_tune.backends.cpu import open_device, recycling_empty, scratch
from sparta_tune.runtime.tensors import has_memory, resolved
from sparta_tune.torch_internals import read_address

FORMAT = 1
WORKSPACE = "workspace"
"""The buffer that has the kernels' scratch and the values between them."""
_MOST_KEPT = 128 << 20
"""Bytes of workspace that stay with a thread."""
_INTEGER, _REAL = 1, 3
"""TVM's numbers for the types of arguments."""
_CPU = torch.device("cpu")


class Address(NamedTuple):
    buffer: str
    offset: int
    """In bytes."""

    def __str__(self) -> str:
        return f"{self.buffer}+{self.offset}" if self.offset else self.buffer


class View(NamedTuple):
    """A tensor in a buffer. The offset and the strides count its elements."""

    buffer: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.buffer}: {_name(self.dtype)} {list(self.shape)}, strides {list(self.strides)}"


class Step(NamedTuple):
    region: str
    kernel: str
    """Its key among the plan's kernels."""
    arguments: Mapping[str, int | float | Address]
    """In the order that the kernel takes them."""


@dataclass(frozen=True, eq=False)
class FusedPlan:
    """Call it with tensors like `inputs`. It makes the buffers of `outputs`, and gives `results`."""

    target: str
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    results: tuple[View, ...]
    workspace: int
    """Bytes."""
    steps: tuple[Step, ...]
    constants: Mapping[str, Tensor] = field(repr=False)
    """The packed weights and their indices, by buffer."""
    kernels: Mapping[str, bytes] = field(repr=False)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if len(inputs) != len(self.inputs):
            raise ValueError(f"the plan takes {len(self.inputs)} tensors, and was given {len(inputs)}")
        for x, view in zip(inputs, self.inputs, strict=True):
            if not (has_memory(x) and x.is_cpu):
                raise ValueError(f"{view.buffer} must be an ordinary tensor on the CPU")
            if (found := View(view.buffer, x.dtype, tuple(x.shape), x.stride())) != view:
                raise ValueError(f"the plan was given {found}, and is for {view}")
        return self.runner.run([resolved(x).detach() for x in inputs])

    @functools.cached_property
    def runner(self) -> "Runner":
        return Runner(self)

    def __str__(self) -> str:
        size = sum(constant.nbytes for constant in self.constants.values())
        lines = [
            f"A plan for {self.target}, with {size:,} bytes of constants and {self.workspace:,} of workspace"
        ]
        lines += [f"takes {view}" for view in self.inputs]
        for step in self.steps:
            arguments = ", ".join(f"{name}={value}" for name, value in step.arguments.items() if value != 0)
            lines.append(f"{step.region}\n    {step.kernel}({arguments})")
        return "\n".join([*lines, *(f"gives {view}" for view in self.results)])

    def save(self, path: str | os.PathLike[str]) -> None:
        """As safetensors: the constants and the kernels as bytes, and all else as JSON in the metadata."""
        from safetensors.torch import save_file

        own = {
            name: getattr(self, name)
            for name in ("target", "inputs", "outputs", "results", "workspace", "steps")
        }
        text = json.dumps({"format": FORMAT, **own}, default=_name)
        tensors = {name: _as_bytes(constant) for name, constant in self.constants.items()}
        tensors |= {
            key: torch.frombuffer(bytearray(code), dtype=torch.uint8) for key, code in self.kernels.items()
        }
        save_file(tensors, path, {"plan": text, "digest": _digest(text, tensors)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "FusedPlan":
        """The file holds native code: open only one that you trust."""
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(path, "pt") as file:
                notes = file.metadata() or {}
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            own = json.loads(notes["plan"])
        except (SafetensorError, KeyError, ValueError) as error:
            raise ValueError(f"{os.fspath(path)} is not a saved plan, or is damaged: {error!r}") from None
        if own.get("format") != FORMAT:
            raise ValueError(
                f"{os.fspath(path)} is of format {own.get('format')}, and this release reads {FORMAT}"
            )
        if notes.get("digest") != _digest(notes["plan"], tensors):
            raise ValueError(f"{os.fspath(path)} is damaged: its digest does not match")
        inputs, outputs, results = (
            tuple(
                View(name, getattr(torch, dtype), (*shape,), (*strides,), at)
                for name, dtype, shape, strides, at in own[kind]
            )
            for kind in ("inputs", "outputs", "results")
        )
        steps = tuple(
            Step(region, key, {n: Address(*a) if isinstance(a, list) else a for n, a in arguments.items()})
            for region, key, arguments in own["steps"]
        )
        kernels = {key: tensors.pop(key).numpy().tobytes() for key in {step.kernel for step in steps}}
        return cls(own["target"], inputs, outputs, results, own["workspace"], steps, tensors, kernels)


class Runner:
    """Turns a plan into the table that `backends/cpu/runner.ll` reads. It trusts its inputs."""

    def __init__(self, plan: FusedPlan) -> None:
        device = open_device(_CPU)
        if plan.target not in device.targets:
            raise Unavailable(f"the plan's kernels are for {plan.target}, and this is {device.target}")
        self._workspace, self._outputs, self._constants = plan.workspace, plan.outputs, plan.constants
        names = [view.buffer for view in (*plan.inputs, *plan.outputs)]
        self._results = [
            (names.index(view.buffer), view in plan.outputs and view not in plan.results[:at], view)
            for at, view in enumerate(plan.results)
        ]
        # The first base is zero: for numbers, and for constants, whose addresses are known by now.
        bases = {name: (position, 0) for position, name in enumerate([WORKSPACE, *names], 2)}
        bases |= {name: (1, constant.data_ptr()) for name, constant in plan.constants.items()}
        addresses = {key: device.load(code, "address")() for key, code in plan.kernels.items()}
        table: list[int] = []
        for step in plan.steps:
            table += addresses[step.kernel], len(step.arguments)
            for value in step.arguments.values():
                if isinstance(value, Address):
                    position, start = bases[value.buffer]
                    table += _INTEGER, position, start + value.offset
                elif isinstance(value, float):
                    table += _REAL, 1, *struct.unpack("q", struct.pack("d", value))
                else:
                    table += _INTEGER, 1, value
        self._table = np.array([*table, 0], np.int64)
        self._run = functools.partial(
            device.load(next(iter(plan.kernels.values())), "run"), self._table.ctypes.data, 0
        )

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = [
            *inputs,
            *[recycling_empty(view.shape, dtype=view.dtype, device=_CPU) for view in self._outputs],
        ]
        own = (
            torch.empty(self._workspace, dtype=torch.uint8, device=_CPU)
            if self._workspace > _MOST_KEPT
            else None
        )
        self._run(scratch(self._workspace) if own is None else own.data_ptr(), *map(read_address, tensors))
        return [tensors[at] if is_whole else _part(tensors[at], view) for at, is_whole, view in self._results]


def _part(tensor: Tensor, view: View) -> Tensor:
    return tensor.as_strided(view.shape, view.strides, tensor.storage_offset() + view.offset)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _digest(text: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(f"{name} {len(tensors[name])}".encode())
        digest.update(tensors[name].numpy().data)
    return digest.hexdigest()
