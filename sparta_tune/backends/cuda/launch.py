"""Launching kernels on torch's current stream, and keeping their long-lived operands safe there."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from sparta_tune.backends.cuda.driver import Context, CudaError
from sparta_tune.torch_internals import raw_stream, read_address

MOST_BLOCKS = 2**31 - 1
_MOST_PARAMETERS = 48
_LEGACY_STREAM = 1
"""Torch's default stream by name. As 0 it would follow a setting of `cuda.bindings`."""

_IN_GRAPHS: "set[Resident]" = set()
"""A captured graph holds bare addresses, and nothing says when it dies: what it reads is never freed."""


class Streams:
    """Torch's streams on one device."""

    def __init__(self, index: int) -> None:
        self._index = index
        self.handle: Callable[[], int] = functools.partial(raw_stream, index)
        """The current stream's driver handle, without the microseconds that a `Stream` object costs."""

    def current(self) -> Any:
        return torch.cuda.current_stream(self._index)

    def share(self, tensor: Tensor, home: Any) -> None:
        """Make the current stream wait for `home`, and the allocator wait for it before reusing `tensor`."""
        current = self.current()
        current.wait_stream(home)
        tensor.record_stream(current)


class Resident:
    """A tensor that outlives the call that made it, and so may be read on other streams and by graphs."""

    def __init__(self, tensor: Tensor, context: Context, streams: Streams) -> None:
        self._tensor, self.address = tensor, read_address(tensor)
        self._context, self._streams = context, streams
        self._home = streams.current()
        self.ready_on = {streams.handle()}

    def prepare(self, stream: int, capturing: bool) -> None:
        """Make it safe to read in work that is about to be queued on `stream`, the current one."""
        # A capture cannot wait for work outside it, and need not: `torch.cuda.graph` synchronizes first.
        if capturing:
            _IN_GRAPHS.add(self)
        elif stream not in self.ready_on:
            self._streams.share(self._tensor, self._home)
            self.ready_on.add(stream)

    def get(self) -> Tensor:
        """The tensor, for a torch operation on the current stream."""
        stream = self._streams.handle()
        with self._context.entered():
            self.prepare(stream, self._context.is_capturing(stream))
        return self._tensor


Argument = Tensor | Resident | int | float | None


class _Parameters(threading.local):
    """Where a thread lays out a kernel's parameters, which the driver copies before its launch returns."""

    def __init__(self) -> None:
        words = (ctypes.c_longlong * _MOST_PARAMETERS)()
        places = (ctypes.addressof(words) + 8 * at for at in range(_MOST_PARAMETERS))
        self._pointers = (ctypes.c_void_p * _MOST_PARAMETERS)(*places)
        self.place = memoryview(words).cast("B"), ctypes.addressof(self._pointers)


_parameters = _Parameters()


def _word(argument: Argument) -> int:
    if isinstance(argument, float):
        return int(struct.unpack("q", struct.pack("d", argument))[0])
    return argument.address if isinstance(argument, Resident) else int(argument or 0)


class Launch:
    """A kernel with its block shape. `launch.queue(blocks, *arguments)` queues it on the current stream.

    Every kernel parameter is a pointer, an `i64` or a `double`. The first, which callers leave out, is the
    number of the grid's first block, so that work too large for one grid can take several. Then come the
    `fixed` ones, which are no bare tensors and are converted only once.
    """

    def __init__(
        self, module: "Module", name: str, threads: int, shared_bytes: int, fixed: Sequence[Argument]
    ) -> None:
        self._context, self._stream = module.context, module.streams.handle
        self._function, self._launch = module.function(name), module.context.api.cuLaunchKernel
        self._name, self._threads, self._shared_bytes = name, threads, shared_bytes
        self._residents = [argument for argument in fixed if isinstance(argument, Resident)]
        self._words = [0, *map(_word, fixed)]
        self._pack: Callable[..., None] | None = None
        self._ready_on: dict[int, Any] = {}
        """The streams that may read the fixed arguments, as the bindings take them."""

    def queue(self, blocks: int, *arguments: Any) -> None:
        if not self._context.is_current():
            with self._context.entered():
                return self.queue(blocks, *arguments)
        stream = self._stream()
        capturing = stream != 0 and self._context.is_capturing(stream)
        handle = self._ready_on.get(stream)
        if capturing or handle is None:
            handle = self._prepare(stream, capturing)
        words = self._words.copy()
        for argument in arguments:
            kind = type(argument)
            if kind is Tensor or kind is Parameter:
                words.append(read_address(argument))
            elif kind is int:
                words.append(argument)
            elif kind is Resident:
                if capturing or stream not in argument.ready_on:
                    argument.prepare(stream, capturing)
                words.append(argument.address)
            elif argument is None:
                words.append(0)
            else:
                words.append(read_address(argument) if isinstance(argument, Tensor) else _word(argument))
        if self._pack is None:
            self._pack = struct.Struct(f"{len(words)}q").pack_into
        memory, pointers = _parameters.place
        threads, shared = self._threads, self._shared_bytes
        while blocks > 0:
            grid = blocks if blocks < MOST_BLOCKS else MOST_BLOCKS
            self._pack(memory, 0, *words)
            (status,) = self._launch(self._function, grid, 1, 1, threads, 1, 1, shared, handle, pointers, 0)
            if status:
                raise self._refusal(status, grid)
            words[0] += grid
            blocks -= grid

    def queue_rows(self, blocks: int, weight: Any, x: Tensor, bias: Any, y: Tensor, rows: int) -> None:
        """`queue` for a layer's kernel, without its loops where nothing is new since the last call."""
        stream, context = self._stream(), self._context
        handle, is_packed = self._ready_on.get(stream), type(weight) is Resident
        if (
            handle is None
            or self._pack is None
            or blocks > MOST_BLOCKS
            or type(bias) is Resident
            or (is_packed and stream not in weight.ready_on)
            or not context.is_current()
            or (stream and context.is_capturing(stream))
        ):
            return self.queue(blocks, weight, x, bias, y, rows)
        memory, pointers = _parameters.place
        first = weight.address if is_packed else read_address(weight)
        third = 0 if bias is None else read_address(bias)
        self._pack(memory, 0, *self._words, first, read_address(x), third, read_address(y), rows)
        threads, shared = self._threads, self._shared_bytes
        (status,) = self._launch(self._function, blocks, 1, 1, threads, 1, 1, shared, handle, pointers, 0)
        if status:
            raise self._refusal(status, blocks)

    def _refusal(self, status: Any, blocks: int) -> CudaError:
        return CudaError(
            f"{self._name} failed to launch with {status.name} ({blocks} blocks of {self._threads} threads, "
            f"{self._shared_bytes} bytes of shared memory)"
        )

    def _prepare(self, stream: int, capturing: bool) -> Any:
        for resident in self._residents:
            resident.prepare(stream, capturing)
        handle = self._context.api.CUstream(stream or _LEGACY_STREAM)
        if not capturing:
            self._ready_on[stream] = handle
        return handle


class Module:
    """A cubin loaded into a context. It is never unloaded, since a captured graph may still run it."""

    def __init__(self, cubin: bytes, context: Context, streams: Streams, shared_limit: int) -> None:
        self.context, self.streams, self._shared_limit = context, streams, shared_limit
        self._functions: dict[str, Any] = {}
        with context.entered():
            self._handle = context.call("cuModuleLoadData", cubin)

    def function(self, name: str) -> Any:
        if name not in self._functions:
            call, kinds = self.context.call, self.context.api.CUfunction_attribute
            with self.context.entered():
                function = call("cuModuleGetFunction", self._handle, name.encode())
                static = call("cuFuncGetAttribute", kinds.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
                # The device's limit, not this plan's need: plans for other masks share the function.
                dynamic = kinds.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call("cuFuncSetAttribute", function, dynamic, self._shared_limit - static)
            self._functions[name] = function
        return self._functions[name]

    def launcher(
        self,
        name: str,
        threads: int,
        shared_bytes: int = 0,
        fixed: Sequence[Argument] = (),
        *,
        by_rows: bool = False,
    ) -> Callable[..., None]:
        """`Launch.queue`, or `queue_rows`, for one of the module's kernels."""
        if shared_bytes > self._shared_limit:
            raise ValueError(
                f"{name} needs {shared_bytes} bytes of shared memory, and the GPU has {self._shared_limit}"
            )
        launch = Launch(self, name, threads, shared_bytes, fixed)
        return launch.queue_rows if by_rows else launch.queue
