"""Running a module as a captured graph, where that is sure to give what its own `forward` does.

A call that no trace serves is traced, a bounded number of times, or else runs unfused.
"""

import contextlib
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import is_grad_enabled, nn
from torch.compiler import is_compiling

from sparta_tune.graph.region import Region
from sparta_tune.graph.trace import Call, Scope, Trace, Untraceable, likeness
from sparta_tune.runtime import dispatch
from sparta_tune.runtime.attachment import Attachment, give_own_attachments
from sparta_tune.runtime.saved import require_readable, versioned
from sparta_tune.torch_internals import has_global_hooks, is_transformed, may_autocast

MOST_TRACES = 8
IDLE_HOOKS = "transformers.utils.output_capturing"
_HARMLESS_HOOKS = ("sparta_tune.nn.", IDLE_HOOKS)
"""The modules of hooks that keep no state of their own from call to call."""
_tracing = threading.Lock()


class Tuning(Protocol):
    """What `tune` and `load` add to a capture while they run the model."""

    def ignores_grad_mode(self, capture: "Capture", call: Call) -> bool:
        """Told of each call that is about to be traced: whether gradients being on changes no result."""

    def failed(self, capture: "Capture", why: str) -> None: ...


class _Failure(NamedTuple):
    """A trace that has just failed."""

    why: str
    kind: Hashable


class Capture(Attachment):
    """Stands in a module's `forward` attribute while it is attached."""

    __name__ = "forward"

    def __init__(self, module: nn.Module, name: str, is_for_inference: bool, scope: Scope) -> None:
        self.module, self.name, self.is_for_inference = module, name, is_for_inference
        """Whether calls in eval mode run fused with gradients enabled too."""
        self.scope = scope
        self.regions: dict[Hashable, Region] = {}
        self.inner: Callable[..., Any] | None = None
        """What the attribute held before."""
        self.tuning: Tuning | None = None
        self.traces: list[Trace] = []
        self.attempts = 0
        self.last: Trace | str = "it has not been called"
        """What the latest call ran, or why that was the module's own code."""
        self._failed: dict[Hashable, str] = {}

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this."""
        return self.inner or types.MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> types.CodeType:
        """torch.export asks for it."""
        return self.__wrapped__.__code__

    def attach(self) -> None:
        own = vars(self.module)
        self.inner, own["forward"] = own.get("forward"), self
        self.follow_copies()

    def detach(self) -> None:
        if vars(self.module).get("forward") is self:
            self._step_aside(self.module)

    def move_to(self, replica: nn.Module) -> None:
        if vars(replica).get("forward") is not self:  # another library has wrapped it
            return self.leave(replica)
        self._step_aside(replica)
        give_own_attachments(replica)
        capture = Capture(replica, self.name, self.is_for_inference, self.scope)
        capture.regions = dict(self.regions)
        capture.attach()

    def _step_aside(self, module: nn.Module) -> None:
        self.leave(module)
        vars(module).update({"forward": self.inner} if self.inner else {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return (
                self.inner(*args, **kwargs)
                if self.inner
                else type(self.module).forward(self.module, *args, **kwargs)
            )
        forward, learning = self.__wrapped__, is_grad_enabled()
        trace = self._choose((forward, args, kwargs), learning)
        if isinstance(trace, _Failure):
            return self._after_failure(trace, (forward, args, kwargs))
        self.last = trace
        if isinstance(trace, Trace):
            try:
                return trace.run(forward, args, kwargs)
            except Exception as error:  # The module's own code may catch it. Nothing has been changed yet.
                self.last = f"its graph raised {type(error).__name__}"
                torch.set_grad_enabled(learning)
        return forward(*args, **kwargs)

    def _choose(self, call: Call, learning: bool) -> Trace | str | _Failure:
        if learning and not self.is_for_inference:
            return "gradients are enabled, and it was tuned for training"
        if learning and self.module.training:
            return "gradients are enabled, and it is in training mode; call eval()"
        if may_autocast() or is_transformed() or has_global_hooks():
            return "autocast, a transform of torch's or a global hook is on"
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(learning):
                like: Call = likeness(call, {})
                latest_first = sorted(self.traces, key=lambda trace: trace is not self.last)
                known = next((trace for trace in latest_first if trace.serves(like, learning)), None)
                found = known or self._trace(call, like, learning)
            if isinstance(found, Trace) and found.misreads(call, like):
                return "it calls as_strided, and an argument is a slice"
            return found
        except Untraceable as error:
            return str(error)

    def _trace(self, call: Call, like: Call, learning: bool) -> Trace | str | _Failure:
        kind = learning, *map(_kind, call[1]), *((name, _kind(value)) for name, value in call[2].items())
        if kind in self._failed or dispatch.observers:
            return self._failed.get(kind, "it is being tuned")
        if why := _obstacle(self.module, self.name):
            return _Failure(why, kind) if self.tuning else why
        if self.attempts >= MOST_TRACES:
            return _Failure(f"it has been traced {MOST_TRACES} times, which is the limit", kind)
        may_share = self.tuning and self.tuning.ignores_grad_mode(self, call)
        if not _tracing.acquire(blocking=bool(self.tuning)):
            return "another thread is tracing"
        try:
            self.attempts += 1
            trace = self._for_both_modes(like) if may_share else None
            trace = trace or Trace(self.module, self.name, like, self.regions, self.scope)
        except Untraceable as error:
            return _Failure(str(error), kind)
        finally:
            _tracing.release()
        self.traces = [*self.traces, trace]
        return trace

    def _for_both_modes(self, like: Call) -> Trace | None:
        """Only a trace with gradients shows where the module stops them."""
        with contextlib.suppress(Untraceable), torch.enable_grad():
            regions = dict(self.regions)
            if not (trace := Trace(self.module, self.name, like, regions, self.scope)).has_subgraphs:
                self.regions, trace.grad_modes = regions, {True, False}
                return trace
        return None

    def _after_failure(self, failure: _Failure, call: Call) -> Any:
        (forward, args, kwargs), self.last = call, failure.why
        if self.tuning:
            self._failed[failure.kind] = failure.why
            self.tuning.failed(self, failure.why)
            return forward(*args, **kwargs)
        # A bad input raises here, and so does not rule out its kind. Nor does a call that sets something up.
        before = _attributes(self.module)
        found = forward(*args, **kwargs)
        if _attributes(self.module) == before:
            self._failed[failure.kind] = failure.why
            name = self.name or "the model"
            warnings.warn(f"{name} runs unfused for this kind of call: {failure.why}", stacklevel=3)
        return found

    def __getstate__(self) -> dict[str, Any]:
        own = {name: vars(self)[name] for name in ("module", "name", "inner", "is_for_inference")}
        return versioned(**own, scope=tuple(self.scope), regions=list(self.regions.values()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_readable(state["format"])
        scope = Scope(*state.get("scope", [False]))
        Capture.__init__(self, state["module"], state["name"], state.get("is_for_inference", False), scope)
        self.inner, self.regions = state["inner"], {region.key: region for region in state["regions"]}
        if "is_for_inference" not in state:  # up to format 2
            self.follow_copies()


def _kind(value: Any) -> Any:
    return value if isinstance(value, bool) else type(value)


def _attributes(root: nn.Module) -> int:
    return sum(len(vars(module)) for module in root.modules())


def _obstacle(root: nn.Module, name: str) -> str:
    """Why a graph of `root` would not do what Python does on each call, if so."""
    for own, module in root.named_modules(prefix=name):
        kinds = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks
        hooks = [hook for kind in (*kinds, module._backward_hooks) for hook in kind.values()]
        owners = [str(getattr(hook, "__module__", "")) for hook in hooks]
        if module is not root and not all(owner.startswith(_HARMLESS_HOOKS) for owner in owners):
            return f"{own} has a hook"
        if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
            return (
                "nn.TransformerEncoder drops padding only outside a graph, so its layers are fused one by one"
            )
    return ""


def captures(model: nn.Module) -> list[Capture]:
    """Those that are attached."""
    found = (vars(module).get("forward") for module in model.modules())
    return [forward for forward in found if isinstance(forward, Capture)]


@contextlib.contextmanager
def unfused(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for capture in captures(model):
            capture.detach()
            stack.callback(capture.attach)
        yield
