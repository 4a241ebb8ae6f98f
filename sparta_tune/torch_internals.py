"""The private names of torch that the package uses. Where one is missing, its feature is off."""

import contextlib
import copy
import functools
import warnings
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as nn_module


def _find(path: str, default: Any = None) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return default


def _never(*arguments: Any) -> bool:
    return False


def _always(*arguments: Any) -> bool:
    return True


# What is watching a call.
is_tracing: Callable[[], bool] = _find("_C._is_tracing", torch.jit.is_tracing)
is_under_functorch: Callable[[], bool] = _find("_C._are_functorch_transforms_active", _never)
dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack", _never)
may_autocast: Callable[[], bool] = _find("_C._is_any_autocast_enabled", _always)


def is_transformed() -> bool:
    """Whether torch.jit.trace, torch.func, forward AD or a dispatch mode is watching: none sees a kernel."""
    is_dual = getattr(forward_ad, "_current_level", -1) >= 0
    return bool(is_tracing() or is_under_functorch() or dispatch_modes() or is_dual)


_allows_tangents = _find("_C._is_fwd_grad_enabled", _always)


def is_inference() -> bool:
    """Whether gradients are off, other than inside an autograd function such as a checkpoint's."""
    if torch.is_grad_enabled():
        return False
    return torch.compiler.is_compiling() or _allows_tangents() or torch.is_inference_mode_enabled()


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Compute on real tensors in the middle of an export or a trace, and leave nothing in its graph."""
    trace = _find("_C._get_tracing_state", _never)()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_find("utils._python_dispatch._disable_current_modes", contextlib.nullcontext)())
        stack.enter_context(_find("_C.DisableTorchFunction", contextlib.nullcontext)())
        if trace:
            torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
            stack.callback(torch._C._set_tracing_state, trace)  # type: ignore[attr-defined]
        yield


def watching_operators(after: Callable[[Any, Any, Any, Any], None]) -> contextlib.AbstractContextManager[Any]:
    """Calls `after(operator, args, kwargs, output)` for each of the operators that others are made of."""
    from torch.utils._python_dispatch import TorchDispatchMode  # which torch documents

    class Watcher(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if not hasattr(operator, "_schema"):
                return operator(*args, **kwargs)
            # Autograd takes composite operators apart, and inference tensors go past it.
            if any(isinstance(x, Tensor) and x.is_inference() for x in leaves(args)):
                with self:
                    if (output := operator.decompose(*args, **kwargs)) is not NotImplemented:
                        return output
            after(operator, args, kwargs, output := operator(*args, **kwargs))
            return output

    return Watcher()


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """With the defaults of those that a call leaves out."""
    declared = operator._schema.arguments
    defaults = {each.name: each.default_value for each in declared if each.has_default_value()}
    return defaults | dict(zip((each.name for each in declared), args, strict=False)) | kwargs


def real_tensor(tensor: Any) -> Any:
    """The parameter that a fake tensor stands for during an export. Any other tensor is its own."""
    try:
        made = tensor.fake_mode.fake_tensor_converter.meta_converter
        pairs = list(made.describer.lookup_tensor.items())
        return next((real for real, key in pairs if made.tensor_memo.get(key) is tensor), tensor)
    except AttributeError:
        return tensor


without_subclasses = _find("_C.DisableTorchFunctionSubclass")


def apply_directly(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` without its Python half, which serves only torch.func and takes microseconds."""
    apply: Callable[..., Tensor] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


# A tensor's memory.
has_storage: Callable[[Tensor], bool] = _find("_C._has_storage", _always)
is_zero_tensor: Callable[[Tensor], bool] = _find("Tensor._is_zerotensor", _never)
is_copy_on_write: Callable[[Tensor], bool] = _find("_C._is_cow_tensor", _never)
lazy_clone: Callable[[Tensor], Any] = _find("_lazy_clone", _never)
swap_memory: Callable[[Any, Any], Any] | None = _find("UntypedStorage._swap_data_ptr_")
_storage_start: Callable[[Tensor], int] = _find("_C._data_address", lambda t: t.untyped_storage().data_ptr())
_storage_address, _storage_users = _find("_C._storage_address"), _find("_C._storage_Use_Count")


def _read_address(tensor: Tensor) -> int:
    return _storage_start(tensor) + int(tensor.storage_offset()) * tensor.itemsize


read_address: Callable[[Tensor], int] = _find("Tensor.const_data_ptr", _read_address)
"""`data_ptr()` for memory that will only be read, which does not count as a write to it."""


def is_only_user(tensor: Tensor) -> bool:
    """Whether nothing else refers to this tensor's storage."""
    return bool(_storage_address and _storage_users and _storage_users(_storage_address(tensor)) == 1)


def storage_key(holder: Tensor | torch.UntypedStorage) -> int:
    """Equal for a storage and each tensor on it."""
    if isinstance(holder, Tensor):
        return int(_storage_address(holder)) if _storage_address else 0
    return int(getattr(holder, "_cdata", 0))


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors use the storage, or 0 if torch does not tell. Its Python object is one more user."""
    key = storage_key(storage)
    return int(_storage_users(key)) - 1 if _storage_users and key else 0


def is_held_from_cpp(tensor: Tensor) -> bool:
    """Whether anything but its Python object may refer to the tensor."""
    return not hasattr(tensor, "_use_count") or tensor._use_count() > 1


_TensorGuards = _find("_C._dynamo.guards.TensorGuards")


def likeness_test(*tensors: Tensor) -> Callable[..., bool]:
    """A quick test for as many tensors with the same class, kind, dtype, device, shape and strides."""
    try:
        sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
        guards = _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    except TypeError:
        return _never
    test: Callable[..., bool] = guards.check
    return test


def version_counter(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def memory_format(tensor: Tensor) -> torch.memory_format:
    """The layout that torch's own convolution takes a tensor to have."""
    from torch._prims_common import suggest_memory_format

    return suggest_memory_format(tensor)


# Strided nested tensors, by which nn.TransformerEncoder drops padding.
def nested_sizes(x: Tensor) -> Tensor:
    return x._nested_tensor_size()


def nested_rows(x: Tensor) -> Tensor:
    """The rows of all the matrices in a nested tensor, as one matrix."""
    return x.contiguous().values().view(-1, x.size(-1))


def nested_like(x: Tensor, rows: Tensor) -> Tensor:
    """The inverse of `nested_rows`, for `rows` of any width."""
    sizes = nested_sizes(x).clone()
    sizes[:, 1] = rows.shape[1]
    strides, offsets = torch._nested_compute_contiguous_strides_offsets(sizes)
    return torch._nested_view_from_buffer(rows.reshape(-1), sizes, strides, offsets)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """A copy of nested containers, Hugging Face's among them, with `function` of each tensor."""
    from torch.utils._pytree import tree_map_only

    def mapped(thing: Any) -> Any:
        if isinstance(thing, Tensor):
            return function(thing)
        own = copy.copy(thing)
        own.data = map_tensors(function, thing.data)
        return own

    return tree_map_only((Tensor, UserDict), mapped, tree)


def leaves(tree: Any) -> list[Any]:
    from torch.utils._pytree import tree_leaves

    return [
        leaf
        for one in tree_leaves(tree)
        for leaf in (leaves(one.data) if isinstance(one, UserDict) else [one])
    ]


assert_async: Callable[[Tensor, str], Any] = _find("_assert_async", _never)
raw_stream: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
"""The driver's handle of a GPU's current stream."""
matmul_precision: Callable[[], str] = functools.partial(
    _find("_C._get_fp32_precision_getter", lambda *_: torch.backends.cuda.matmul.fp32_precision),
    "cuda",
    "matmul",
)
"""`torch.backends.cuda.matmul.fp32_precision`, at a fraction of the cost."""


# Dynamo, for fusion.
_GLOBAL_HOOKS = [
    getattr(nn_module, f"_global_{kind}_hooks", True)
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def size_hint(size: Any) -> int:
    """A symbolic size's value in the traced call, which asking for adds no guard. 0 if it depends on data."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def is_same_size(a: Any, b: Any) -> bool:
    """Whether two traced sizes are equal in every call. Asking adds no guard."""
    if not (isinstance(a, int | torch.SymInt) and isinstance(b, int | torch.SymInt)):
        return False
    first, second = (size if isinstance(size, int) else size.node.expr for size in (a, b))
    return bool(first == second)


def size_at(size: Any, chosen: Any) -> Any:
    """A traced size where some others have the values that `chosen` pairs them with."""
    if not isinstance(size, torch.SymInt):
        return size
    pairs = [(own.node.expr, value) for own, value in chosen if isinstance(own, torch.SymInt)]
    found = size.node.expr.subs([(symbol, value) for symbol, value in pairs if symbol.is_Symbol])
    if not found.is_Integer:
        raise RuntimeError(f"{size} depends on other sizes")
    return int(found)


def fixed_by(number: Any, size: Any) -> float | None:
    """A traced number's value, if it is the same in each call that has the same `size`."""
    if isinstance(number, torch.SymInt | torch.SymFloat):
        known = size.node.expr.free_symbols if isinstance(size, torch.SymInt) else set()
        number = number.node.hint if number.node.expr.free_symbols <= known else None
    return float(number) if isinstance(number, int | float) else None


def is_plain_fake(value: Any) -> bool:
    """Whether a traced value stands for a tensor, and not for a subclass that wraps others."""
    return type(value) is _find("_subclasses.FakeTensor")


grad_mode_setter = _find("_C._set_grad_enabled")
dict_version: Callable[[Any], int] = _find("_C._dynamo.guards.dict_version")
"""It changes with every change to the dict."""


# The profiler.
is_profiling: Callable[[], bool] = _find("autograd._profiler_enabled", _always)


@contextlib.contextmanager
def profiling() -> Iterator[list[tuple[str, float, float]]]:
    """Afterwards the list has each event's name, start and microseconds. Kineto would print to stderr."""
    from torch.autograd.profiler_legacy import profile

    events: list[tuple[str, float, float]] = []
    with warnings.catch_warnings(action="ignore", category=FutureWarning), profile() as profiler:
        yield events
    events += [(one.name, one.time_range.start, one.cpu_time_total) for one in profiler.function_events]


# Instructions and operators.
def request_amx() -> bool:
    """Whether this process may use AMX from now on."""
    return bool(_find("cpu._init_amx", _never)())


def softmax_backward(grad: Tensor, y: Tensor) -> Tensor:
    """Along the last axis."""
    if fused := _find("_softmax_backward_data"):
        return fused(grad, y, -1, y.dtype)
    return y * (grad - (grad * y).sum(-1, keepdim=True))


def onednn_linear() -> tuple[Any, Any] | None:
    """oneDNN's operators that pack a linear layer's weight, and that multiply by the packed one."""
    pack, multiply = (
        _find(f"ops.mkldnn.{name}.default") for name in ("_reorder_linear_weight", "_linear_pointwise")
    )
    return (pack, multiply) if pack and multiply else None
