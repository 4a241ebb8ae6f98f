"""Running a module as a captured graph, where that is sure to give what its own `forward` does.

Dynamo traces the whole call as one graph, and its guards decide whether a later call may use it. A call that
no graph serves is traced, a bounded number of times, or else runs unfused.
"""

import builtins
import contextlib
import functools
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, cast

from torch import is_grad_enabled, nn
from torch.compiler import is_compiling
from torch.fx import GraphModule

from sparta_tune.graph.guards import Chooser, is_traceable
from sparta_tune.graph.nodes import STORED
from sparta_tune.graph.region import Region
from sparta_tune.graph.rewrite import rewrite
from sparta_tune.runtime import dispatch, library
from sparta_tune.runtime.saved import require_readable, versioned
from sparta_tune.torch_internals import dynamo, has_global_hooks, is_transformed, may_autocast

MOST_TRACES = 8
_HARMLESS_HOOKS = ("sparta_tune.nn.", "transformers.utils.output_capturing")
"""The modules of hooks that keep no state of their own from call to call."""
_tracing = threading.RLock()


def _entry(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (forward(*args, **kwargs),) if is_compiling() else None


class Capture:
    """Stands in a module's `forward` attribute while it is attached."""

    __name__ = "forward"

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.regions: dict[Hashable, Region] = {}
        self.inner: Callable[..., Any] | None = None
        """What the attribute held before."""
        self.on_failure: Callable[[Capture, str], None] | None = None
        """Told why a trace failed, in place of a warning."""
        self.reset()

    def reset(self) -> None:
        """Drop the graphs. Dynamo keeps them on a function's code and globals, so a capture has its own."""
        scope = {"__name__": __name__, "__builtins__": builtins.__dict__, "is_compiling": is_compiling}
        self._entry = types.FunctionType(_entry.__code__.replace(), scope)
        self._choose = Chooser(self._entry).choose
        self._failed: set[Hashable] = set()
        self.traces = 0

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

    def detach(self) -> None:
        own = vars(self.module)
        if own.get("forward") is self:
            del own["forward"]
            own.update({"forward": self.inner} if self.inner else {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return (
                self.inner(*args, **kwargs)
                if self.inner
                else type(self.module).forward(self.module, *args, **kwargs)
            )
        forward = self.__wrapped__
        if is_grad_enabled() or may_autocast() or is_transformed() or has_global_hooks():
            return forward(*args, **kwargs)
        run = self._choose(forward, args, kwargs) if self.traces else None
        found = run(forward, args, kwargs) if run else self._trace(forward, args, kwargs)
        return found[0] if found else forward(*args, **kwargs)

    def _trace(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = (*map(_kind, args), *((name, _kind(value)) for name, value in kwargs.items()))
        if self.traces > MOST_TRACES or kind in self._failed or dispatch.observers:
            return None
        if not is_traceable(args, kwargs):
            return None
        if why := _obstacle(self.module, self.name):
            return self._fail(kind, why) if self.on_failure else None
        with _tracing:
            if run := self._choose(forward, args, kwargs):  # which another thread has traced meanwhile
                return run(forward, args, kwargs)
            self.traces += 1
            if self.traces > MOST_TRACES:
                return self._fail(kind, f"it has been traced {MOST_TRACES} times, which is the limit")
            # Dynamo's cache holds its backend where the garbage collector cannot see.
            backend = functools.partial(Capture._backend, cast(Capture, weakref.proxy(self)))
            try:
                with library.capturing():
                    return dynamo().trace(self._entry, backend, forward, args, kwargs)
            except dynamo().failures as error:  # raised before any of the call has run
                cause = getattr(error, "inner_exception", None) or error
                why = f"its graph breaks ({str(cause).strip().partition(chr(10))[0]})"
        if self.on_failure:
            return self._fail(kind, why)
        found = (forward(*args, **kwargs),)  # a bad input raises here, and does not rule out its kind
        self._fail(kind, why)
        return found

    def _fail(self, kind: Hashable, why: str) -> Any:
        self._failed.add(kind)
        if self.on_failure:
            self.on_failure(self, why)
        else:
            warnings.warn(
                f"{self.name or 'the model'} runs unfused for this kind of call: {why}", stacklevel=4
            )

    def _backend(self, graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        tensors = (*self.module.named_parameters(self.name), *self.module.named_buffers(self.name))
        names = {id(tensor): name for name, tensor in tensors}
        for node, value in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
            if id(value) in names:
                node.meta[STORED] = names[id(value)]
        rewrite(graph, self.regions)
        return graph.forward

    def __getstate__(self) -> dict[str, Any]:
        regions = list(self.regions.values())
        return versioned(module=self.module, name=self.name, inner=self.inner, regions=regions)

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_readable(state["format"])
        Capture.__init__(self, state["module"], state["name"])
        self.inner, self.regions = state["inner"], {region.key: region for region in state["regions"]}


def _kind(value: Any) -> Any:
    return value if isinstance(value, bool) else type(value)


def _obstacle(root: nn.Module, name: str) -> str:
    """Why a graph of `root` would not do what Python does on each call, if so."""
    for own, module in root.named_modules(prefix=name):
        hooks = (
            () if module is root else (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        )
        if any(not str(getattr(hook, "__module__", "")).startswith(_HARMLESS_HOOKS) for hook in hooks):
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
