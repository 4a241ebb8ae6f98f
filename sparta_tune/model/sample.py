"""Running a model on its sample inputs without leaving a trace, on the model or on the inputs."""

import contextlib
import functools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparta_tune.model.snapshot import Snapshot
from sparta_tune.runtime.tensors import has_memory
from sparta_tune.torch_internals import map_tensors

_SHORT_SECONDS = 0.005
_PIPELINE = (
    "for a pipeline, pass its model and a function that runs it: tune(pipe.model, lambda _: pipe(texts))"
)


class Sample:
    """Inside `with sample.undisturbed()`, each `sample.run()` starts from the same state."""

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
        self._inputs: Snapshot | None = None
        self._reset: Callable[[], None] = lambda: None
        self._gpus: list[int] = []

    @property
    def is_function(self) -> bool:
        return self._function is not None

    def run(self) -> list[Tensor]:
        """Copies of the tensors in the model's output."""
        with self._calling() as output:
            self.outputs = [leaf.detach().clone() for leaf in tensors_in(output)]
            return self.outputs

    def call(self) -> Any:
        """The model's output as it is, with its graph."""
        with self._calling() as output:
            return output

    @contextlib.contextmanager
    def _calling(self) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            if self._inputs is None:
                self._inputs = Snapshot()
                self._inputs.add(self._arguments)
                if self._function:
                    stack.enter_context(_noting_arguments(self.model, self._inputs))
            stack.callback(self._reset)
            stack.callback(self._inputs.restore)
            # A tensor that is passed twice stays one tensor: nn.MultiheadAttention looks for that.
            args, kwargs = map_tensors(functools.cache(torch.clone), self._arguments)
            start = self.clock()
            output = self._function(self.model) if self._function else self.model(*args, **kwargs)
            self.seconds = self.clock() - start
            yield output

    def rejection(self, error: Exception) -> ValueError:
        """For an error in the first run."""
        hint = "; they run without gradients, even with backward=True" * ("require grad" in str(error))
        return ValueError(
            f"the model rejected {self.name}: {type(error).__name__}: {error}{hint or self._hint}"
        )

    def time(self) -> float:
        """Seconds for a run. A short one is repeated, as the first after a change finds the caches cold."""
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
        """Without gradients; afterwards, buffers, modes and random states are as they were."""
        model, buffers, outer = self.model, Snapshot(), self._reset
        modes = [(module, module.training) for module in model.modules()]
        for module, _ in modes:
            buffers.add(module._buffers)
        self._gpus = sorted({t.device.index for t in (*model.parameters(), *model.buffers()) if t.is_cuda})
        python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        gpus = {gpu: torch.cuda.get_rng_state(gpu) for gpu in self._gpus}

        def reset(thorough: bool = False) -> None:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(cpu)
            for gpu, state in gpus.items():
                torch.cuda.set_rng_state(state, gpu)
            for module, training in modes:
                vars(module)["training"] = training
            buffers.restore(thorough)

        self._reset = reset
        try:
            with torch.no_grad(), _eager():
                yield
        finally:
            self._reset = outer
            reset(thorough=True)


def require_module(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        hint = f"; {_PIPELINE}" if _is_pipeline(model) else ""
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}{hint}")
    return model


def _is_pipeline(thing: Any) -> bool:
    return not isinstance(thing, nn.Module) and isinstance(getattr(thing, "model", None), nn.Module)


def _hint(inputs: Any) -> str:
    if _is_pipeline(inputs):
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


@contextlib.contextmanager
def _noting_arguments(model: nn.Module, inputs: Snapshot) -> Iterator[None]:
    """Adds to `inputs` whatever a function passes to the model, or to one of its parts."""
    depth = 0

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal depth
        for argument in () if depth else (*args, *kwargs.values()):
            inputs.add(argument)
        depth += 1

    def after(*_: Any) -> None:
        nonlocal depth
        depth -= 1

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            # Torch's own layers change no argument but a tensor, and a hook would stop their fused paths.
            if not type(module).forward.__module__.startswith("torch.") and not isinstance(
                module, torch.jit.ScriptModule
            ):
                stack.enter_context(module.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(after, always_call=True))
        yield


def _eager() -> contextlib.AbstractContextManager[Any]:
    """Keeps a compiled model from compiling again for each step of tuning."""
    return (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else contextlib.nullcontext()
    )
