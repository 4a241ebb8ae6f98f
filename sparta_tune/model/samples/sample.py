"""Running a model on its sample inputs without leaving a trace, on the model or on the inputs."""

import contextlib
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparta_tune.graph.capture import captures
from sparta_tune.model.samples.calls import Call, plain
from sparta_tune.model.samples.random_states import RandomStates
from sparta_tune.model.samples.snapshot import Snapshot
from sparta_tune.runtime.tensors import has_memory
from sparta_tune.torch_internals import map_tensors

_COPIED_PARAMETERS = 16 << 20
"""Bytes. A write to any other parameter is seen, but cannot be undone."""
_PLANNING_SHOWS = 1.0
"""Seconds. After a change, a fused model's first run makes its plans again."""
_SHORT_SECONDS = 0.005
_PIPELINE = (
    "for a pipeline, pass its model and a function that runs it: tune(pipe.model, lambda _: pipe(texts))"
)


class Sample:
    """Each run ends with the model, its inputs and the random states as they were when it began."""

    def __init__(self, model: nn.Module, inputs: Any, name: str = "sample_inputs") -> None:
        self.name = name
        """What errors call the inputs."""
        self.model, self.seconds = require_module(model), 0.0
        """How long the last run took."""
        self.outputs: list[Tensor] = []
        self._hint = _hint(inputs)
        self._function: Callable[[nn.Module], Any] | None = None
        self._arguments: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
        if isinstance(inputs, Tensor | list | tuple):
            self._arguments = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs), {}
        elif isinstance(inputs, Mapping):
            self._arguments = (), dict(inputs)
        elif callable(inputs):
            self._function = inputs
        else:
            raise TypeError(
                f"{name} must be a tensor, a list or tuple of arguments, a mapping of keyword "
                f"arguments or a function that takes the model, not {type(inputs).__name__}{self._hint}"
            )
        self._inputs, self._random = Snapshot(), RandomStates()
        self._inputs.add(self._arguments)
        self._gpus = sorted({t.device.index for t in (*model.parameters(), *model.buffers()) if t.is_cuda})
        self._written: set[int] | None = None
        """The ids of the model's tensors that a run writes. The first run finds them."""
        self.calls = [] if self._function else [Call("", *self._arguments)]
        """What the model is given. A function's are those of its first run, to the outermost modules."""
        self._returns_floats = False
        self._callees: list[nn.Module] | None = None
        """The outermost modules that a function calls, if it returns no floats itself."""
        self._tokens: list[list[Tensor]] = []
        """The integer arguments of each such call in the first run."""

    @property
    def is_function(self) -> bool:
        return self._function is not None

    def run(self) -> list[Tensor]:
        """Copies of the tensors in the output, or in the model's own if a function returns no floats."""
        with self._calling() as (output, own):
            found = copies_in(output) or copies_in(getattr(output, "__dict__", None))
            self._returns_floats = bool(floating(found))
            self.outputs = found if self._returns_floats else own or found
            return self.outputs

    def call(self) -> Any:
        """The output as it is, with its graph."""
        with self._calling() as (output, _):
            return output

    @contextlib.contextmanager
    def _calling(self) -> Iterator[tuple[Any, list[Tensor]]]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.isolated())
            stack.callback(self._inputs.restore)
            own = stack.enter_context(self._following_calls()) if self._function else []
            # A tensor that is passed twice stays one tensor: nn.MultiheadAttention looks for that.
            args, kwargs = map_tensors(functools.cache(torch.clone), self._arguments)
            start = self.clock()
            output = self._function(self.model) if self._function else self.model(*args, **kwargs)
            self.seconds = self.clock() - start
            yield output, own

    @contextlib.contextmanager
    def isolated(self, *arguments: Any) -> Iterator[None]:
        """Around any run of the model or its parts. Puts back its state, `arguments` and the random states.

        Of the model's state it is all or none, since a table and the length that it was made for must agree.
        It is none where a run initialises a lazy module or rewrites a large parameter, as a first call would.
        """
        written, small = self._written, set() if self._written is not None else _small_parameters(self.model)

        def copies(tensor: Tensor) -> bool:
            if written is not None:
                return id(tensor) in written
            return id(tensor) in small or not isinstance(tensor, nn.Parameter)

        state, given = Snapshot(copies, thorough=written is None), Snapshot()
        given.add(arguments)
        state.add_model(self.model)
        try:
            with self._random.kept(self._gpus):
                yield
        finally:
            given.restore()
            self._written = {*(self._written or ()), *map(id, state.lost() or state.restore())}

    @contextlib.contextmanager
    def _following_calls(self) -> Iterator[list[Tensor]]:
        """Notes what a function passes to the model or its parts, and gives the floats that they return.

        Those end where the tokens differ from the first run's, as a generated text may at some point.
        """
        is_first, callees = self._callees is None, list[nn.Module]()
        names = {module: name for name, module in self.model.named_modules()} if is_first else {}
        outputs: list[Tensor] = []
        tokens: list[list[Tensor]] = []
        depth, is_comparable = 0, True

        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            nonlocal depth, is_comparable
            depth += 1
            if depth == 1:
                callees.append(module)
                if is_first:
                    self.calls.append(Call(names[module], *plain((args, kwargs))))
                for argument in (*args, *kwargs.values()) if is_first else ():
                    self._inputs.add(argument)
                tokens.append([t.clone() for t in tensors_in((args, kwargs)) if not t.is_floating_point()])
                at = slice(len(tokens) - 1, len(tokens))
                is_comparable = is_first or (is_comparable and _are_equal(tokens[at], self._tokens[at]))

        def after(module: nn.Module, args: Any, output: Any) -> None:
            nonlocal depth
            depth -= 1
            if is_comparable and not depth:
                outputs.extend(floating(copies_in(output)))

        with contextlib.ExitStack() as stack:
            for module in _hookable(self.model) if self._callees is None else self._callees:
                stack.enter_context(module.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(after, always_call=True))
            yield outputs
        if is_first:  # A hook on a part of another would keep that one from being fused.
            inner = {part for module in set(callees) for part in module.modules() if part is not module}
            self._callees = [] if self._returns_floats else list(set(callees) - inner)
            self._tokens = [own for own, module in zip(tokens, callees, strict=True) if module not in inner]

    def rejection(self, error: Exception) -> ValueError:
        """For an error in the first run."""
        hint = "; they run without gradients, even with backward=True" * ("require grad" in str(error))
        return ValueError(
            f"the model rejected {self.name}: {type(error).__name__}: {error}{hint or self._hint}"
        )

    def time(self) -> float:
        """Seconds for a run. A short one is repeated, as the first after a change finds the caches cold."""
        self.run()
        if self.seconds < _PLANNING_SHOWS and captures(self.model):
            self.run()
        if self.seconds > _SHORT_SECONDS:
            return self.seconds
        return statistics.median((self.run(), self.seconds)[1] for _ in range(3))

    def clock(self) -> float:
        """Seconds, once the model's GPUs have caught up."""
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Without gradients or compiling. It also undoes what reading a computed weight does to buffers."""
        buffers = Snapshot()
        for module in self.model.modules():
            if "parametrizations" in module._modules or module._forward_pre_hooks:
                buffers.add(list(module.buffers()))
        try:
            with self._random.kept(self._gpus), torch.no_grad(), _eager():
                yield
        finally:
            buffers.restore()


def require_module(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        hint = f"; {_PIPELINE}" if is_pipeline(model) else ""
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}{hint}")
    return model


def is_pipeline(thing: Any) -> bool:
    return not isinstance(thing, nn.Module) and isinstance(getattr(thing, "model", None), nn.Module)


def _hint(inputs: Any) -> str:
    if is_pipeline(inputs):
        return f"; {_PIPELINE}"
    parts = inputs if isinstance(inputs, list | tuple) else [inputs]
    if parts and all(isinstance(part, str) for part in parts):
        return '; for texts, pass tokenizer(texts, padding=True, return_tensors="pt") instead'
    return ""


def tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, np.ndarray) and output.dtype in (np.float16, np.float32, np.float64):
        yield torch.from_numpy(output.copy())
    elif isinstance(output, Tensor):
        yield from output.unbind() if output.is_nested else [output] * has_memory(output)
    elif isinstance(output, Mapping | list | tuple):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from tensors_in(part)
    elif hasattr(output, "__dataclass_fields__"):
        yield from tensors_in([getattr(output, name) for name in output.__dataclass_fields__])


def floating(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [t for t in tensors if t.is_floating_point() and t.numel()]


def copies_in(output: Any) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors_in(output)]


def _are_equal(ones: list[Any], others: list[Any]) -> bool:
    a, b = list(tensors_in(ones)), list(tensors_in(others))
    return len(ones) == len(others) and len(a) == len(b) and all(map(torch.equal, a, b))


def _small_parameters(model: nn.Module) -> set[int]:
    ordered = sorted(filter(has_memory, model.parameters()), key=Tensor.numel)
    totals = itertools.accumulate(parameter.nbytes for parameter in ordered)
    return {id(one) for one, total in zip(ordered, totals, strict=True) if total <= _COPIED_PARAMETERS}


def _hookable(model: nn.Module) -> list[nn.Module]:
    """A hook inside torch's encoder layer would stop its fused path."""
    layers = [module for module in model.modules() if isinstance(module, nn.TransformerEncoderLayer)]
    inside = {part for layer in layers for part in layer.modules()} - {model}
    return [m for m in model.modules() if m not in inside and not isinstance(m, torch.jit.ScriptModule)]


def _eager() -> contextlib.AbstractContextManager[Any]:
    """Keeps a compiled model from compiling again for each step of tuning."""
    return (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else contextlib.nullcontext()
    )
