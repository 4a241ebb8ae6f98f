"""Where a tuned model's time goes."""

import contextlib
import functools
from collections import defaultdict
from typing import Any

from torch import nn
from torch.autograd.profiler import record_function

from sparta_tune.graph.capture import captures
from sparta_tune.model.binding.survey import Survey
from sparta_tune.model.layers.discovery import kind_of
from sparta_tune.runtime.dispatch import Kernel
from sparta_tune.torch_internals import is_profiling, profiling

KERNELS, DENSE_LAYERS, THE_REST = "kernels", "dense layers", "everything else"
_LEAST_SHARE = 0.01


def time_split(survey: Survey) -> dict[str, float]:
    """The shares of one run. Inside torch's own transformer modules, a dense product counts as the rest."""
    clock, spent = survey.sample.clock, {KERNELS: 0.0, DENSE_LAYERS: 0.0}
    entered: list[tuple[float, float]] = []

    def timed(run: Any, *operands: Any, **recording: Any) -> Any:
        start = clock()
        result = run(*operands, **recording)
        spent[KERNELS] += clock() - start
        return result

    def before(*_: Any) -> None:
        entered.append((clock(), spent[KERNELS]))

    def after(*_: Any) -> None:
        start, kernels = entered.pop()
        if kernels == spent[KERNELS] and not entered:
            spent[DENSE_LAYERS] += clock() - start

    for _ in range(2 * bool(captures(survey.model))):
        survey.sample.run()  # which makes its plans
    runs = [run for capture in captures(survey.model) for trace in capture.traces for run in trace.runs]
    with contextlib.ExitStack() as stack:
        kernel: Any
        for kernel in (*_kernels(survey), *(plan.runner for run in runs for plan in run.plans)):
            stack.callback(setattr, kernel, "run", kernel.run)
            kernel.run = functools.partial(timed, kernel.run)
        for layer in () if captures(survey.model) else _layers(survey):  # a hook would undo fusion
            stack.enter_context(layer.register_forward_pre_hook(before))
            stack.enter_context(layer.register_forward_hook(after))
        for _ in range(2):
            spent.update(dict.fromkeys(spent, 0.0))
            survey.sample.run()
            if survey.sample.seconds > 0.05:  # a short run needs one to warm up
                break
    shares = {part: seconds / survey.sample.seconds for part, seconds in spent.items()}
    return shares | {THE_REST: max(0.0, 1 - sum(shares.values()))}


def in_torch(survey: Survey) -> dict[str, float]:
    """The operators that a fused model leaves to torch, each with its share of a run, the largest first."""
    if (
        not captures(survey.model)
        or any(task.device.type != "cpu" for task in survey.tasks)
        or is_profiling()
    ):
        return {}
    spent: dict[str, float] = defaultdict(float)
    forwards = {capture.module for capture in captures(survey.model)}
    with contextlib.ExitStack() as stack, profiling() as events:
        for module in forwards:  # which leaves out the copies that a run of the sample makes
            stack.enter_context(module.register_forward_pre_hook(lambda *_: _mark("start")))
            stack.enter_context(module.register_forward_hook(lambda *_: _mark("stop")))
        survey.sample.run()
    depth, end = 0, 0.0
    for name, start, length in sorted(events, key=lambda event: event[1]):
        depth += {"start": 1, "stop": -1}.get(name, 0)
        if depth and start >= end and name.startswith("aten::"):
            spent[name.removeprefix("aten::")] += length
            end = start + length
    shares = {
        name: length / 1e6 / survey.sample.seconds
        for name, length in sorted(spent.items(), key=lambda one: -one[1])
    }
    return {name: share for name, share in shares.items() if share >= _LEAST_SHARE}


def _mark(name: str) -> None:
    with record_function(name):
        pass


def _kernels(survey: Survey) -> set[Kernel]:
    regions = [region.slot for capture in captures(survey.model) for region in capture.regions.values()]
    return {b.kernel for slot in (*survey.slots, *regions) for b in slot.bindings if not b.kernel.is_dense}


def _layers(survey: Survey) -> list[nn.Module]:
    """Those that may run dense, but for any whose hook would switch off a fused path."""
    modules = list(survey.model.modules())
    fused = (nn.TransformerEncoderLayer, nn.MultiheadAttention)
    inside = {layer for parent in modules if isinstance(parent, fused) for layer in parent.modules()}
    held = {site.module for site in survey.sites}
    return [module for module in modules if (module in held or kind_of(module)) and module not in inside]
