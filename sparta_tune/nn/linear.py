"""A linear layer with a mask on its weight, its input or its output."""

import copy
import weakref
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from sparta_tune.masks import Mask, as_mask
from sparta_tune.nn.foreign import is_conv1d
from sparta_tune.nn.given_masks import SharingLayer, require_no_bypass
from sparta_tune.nn.matmul import SparseMatMul
from sparta_tune.runtime.linear import Linear
from sparta_tune.runtime.weights import DenseWeight

_HOOK: Any = "sparta_tune"
_FULL: "weakref.WeakValueDictionary[tuple[int, ...], Mask]" = weakref.WeakValueDictionary()


def weight_and_bias(module: Any, weight: str = "weight", bias: str = "bias") -> tuple[Any, Any]:
    """The two attributes. Most often both are parameters, and `Module.__getattr__` can be spared."""
    parameters = module._parameters
    if weight in parameters and bias in parameters:
        return parameters.get(weight), parameters.get(bias)
    return parameters.get(weight) if weight in parameters else getattr(module, weight), getattr(module, bias)


def is_linear_class(owner: type) -> bool:
    """Whether this is nn.Linear or Hugging Face's Conv1D itself."""
    return owner is nn.Linear or (owner.__name__ == "Conv1D" and owner.__module__.startswith("transformers"))


def require_linear(layer: Any, wrapper: str) -> None:
    if not isinstance(layer, nn.Linear) and not is_conv1d(layer):
        raise TypeError(f"{wrapper} takes an nn.Linear or a Conv1D, not {type(layer).__name__}")
    owner = next(cls for cls in type(layer).__mro__ if "forward" in vars(cls))
    if not is_linear_class(owner):
        raise TypeError(f"{wrapper} computes a plain linear layer, but {owner.__name__} has its own forward")


def zeros_mask(weight: Tensor) -> Mask:
    """All zeros is how some layers start, and says nothing about pruning."""
    found = Mask.from_nonzeros(weight)
    return found if found.nnz else full_mask(*found.shape)


def full_mask(*shape: int) -> Mask:
    """The mask that keeps everything. Layers of one shape share it, for as long as one has it."""
    return _FULL.get(shape) or _FULL.setdefault(shape, Mask(torch.ones((), dtype=torch.bool).expand(shape)))


def weight_mask_of(mask: Any, weight: Tensor, what: str) -> Mask:
    checked = as_mask(mask, what=what)
    if checked.shape != tuple(weight.shape):
        raise ValueError(f"{what} has shape {checked.shape}, but the weight has shape {tuple(weight.shape)}")
    return checked


class SparseLinear(SharingLayer):
    """`linear` with one of its tensors masked, sharing its parameters. True means keep.

    With no mask, the weight's zeros are the mask. A weight's mask has the weight's stored shape. An input's
    or an output's has the shape of that tensor's last axes.
    """

    _kept: Tensor

    def __init__(
        self, linear: nn.Module, *, weight_mask: Any = None, input_mask: Any = None, output_mask: Any = None
    ) -> None:
        super().__init__()
        require_linear(linear, "SparseLinear")
        masks = {"weight_mask": weight_mask, "input_mask": input_mask, "output_mask": output_mask}
        given = [name for name, mask in masks.items() if mask is not None]
        if len(given) > 1:
            raise ValueError(f"SparseLinear takes one mask, but got {' and '.join(given)}")
        self.masked = given[0] if given else "weight_mask"
        self.transposed = is_conv1d(linear)
        mask = masks[self.masked]
        self.weight, kept = shared_weight(linear, "SparseLinear")
        self.register_parameter("bias", linear.bias)  # type: ignore[arg-type]
        self.out_features, self.in_features = self.weight.shape[:: -1 if self.transposed else 1]
        if kept is not None and self.masked != "weight_mask":
            raise ValueError(
                f"SparseLinear takes one mask, but got {self.masked} and a layer that is being pruned"
            )
        self._pruned = kept
        self.operator: Linear | None = None
        self.matmul: SparseMatMul | None = None
        self.set_mask(mask if mask is not None else kept)
        self.train(linear.training)

    @property
    def mask(self) -> Mask:
        return self.operator.weight.stored_mask if self.operator else self._activation_mask

    def set_mask(self, mask: Any) -> None:
        """Replace the mask. The next call is right at once, and the next `tune` starts from the old winners.

        None stands for the weight's zeros.
        """
        if self.masked == "weight_mask":
            self._set_weight_mask(mask)
            return
        checked = as_mask(mask, what=self.masked)
        width = self.in_features if self.masked == "input_mask" else self.out_features
        if checked.shape[-1] != width:
            raise ValueError(f"{self.masked} has shape {checked.shape}, but its last axis must be {width}")
        matrix = checked.reshape(checked.matrix_shape)
        if self.matmul is not None:
            self.matmul.set_mask(matrix)
        elif self.masked == "input_mask":
            self.matmul = SparseMatMul(a_mask=matrix, transpose_b=not self.transposed)
        else:
            self.matmul = SparseMatMul(out_mask=matrix, transpose_b=not self.transposed)
        self._activation_mask = checked
        self._forward_pre_hooks[_HOOK] = _stay_unfused
        if self.masked == "output_mask":
            self.register_buffer("_kept", checked.to_dense(self.weight.device), persistent=False)

    def _set_weight_mask(self, mask: Any) -> None:
        found = chosen_mask(mask, self.weight, self._pruned)
        operator = Linear.on_dense(
            found, imposed=mask is not None, transposed=self.transposed, name="a SparseLinear"
        )
        require_no_bypass([cast(DenseWeight, operator.weight)], self.weight, self.readers)
        if self.operator is not None:
            operator.start_from(self.operator)
        self.operator = operator
        self._guard_mask()

    def _guard_mask(self) -> None:
        if self.operator is not None and not self.operator.weight.is_readable_as_is(self.weight):
            self._forward_pre_hooks[_HOOK] = _stay_unfused

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._guard_mask()

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        operator = self.operator
        if operator is not None:
            return operator.call(input, weight, bias, self.training)
        assert self.matmul is not None
        mask = self._activation_mask
        if input.shape[-mask.ndim :] != (*mask.shape[:-1], self.in_features):
            raise ValueError(
                f"an input of shape {tuple(input.shape)} does not fit {self.masked} of shape {mask.shape} "
                f"on a layer with {self.in_features} inputs"
            )
        x = input.reshape(*input.shape[: -mask.ndim], mask.matrix_shape[0], self.in_features)
        y: Tensor = self.matmul(x, weight).reshape(*input.shape[:-1], self.out_features)
        if bias is None:
            return y
        bias = bias.to(y.dtype)
        return y + (bias if self.masked == "input_mask" else torch.where(self._kept, bias, 0))

    def __copy__(self) -> Self:
        """It shares the parameters. A mask on the input or output lies in a child and a buffer of its own."""
        other = type(self).__new__(type(self))
        vars(other).update(self.__getstate__(), _buffers=dict(self._buffers), _modules=dict(self._modules))
        if self.matmul is not None:
            other.matmul = copy.copy(self.matmul)
        return other

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, {self.masked}={self.mask.sparsity:.1%} sparse"
        )


def chosen_mask(mask: Any, weight: Tensor, pruned: Mask | None) -> Mask:
    """The given mask, within that which a tool has `pruned` to; or, for None, the weight's non-zeros."""
    if mask is not None:
        found = weight_mask_of(mask, weight, "weight_mask")
        return found if pruned is None else found & pruned
    return zeros_mask(weight)


def shared_weight(linear: Any, sharer: str) -> tuple[nn.Parameter, Mask | None]:
    """The parameter to share, and the mask that torch.nn.utils.prune has left on it."""
    if not isinstance(linear.bias, nn.Parameter | None):
        raise ValueError(
            f"{sharer} shares its layer's bias, but this one is computed by a pruning hook or a "
            "parametrization; pass the layer to sparta_tune.tune() as it is"
        )
    if isinstance(linear.weight, nn.Parameter):
        return linear.weight, None
    if hasattr(linear, "weight_orig") and hasattr(linear, "weight_mask"):
        return linear.weight_orig, as_mask(linear.weight_mask, what="the layer's weight_mask")
    raise ValueError(
        f"{sharer} shares its layer's weight, but this one is computed by a parametrization; "
        "pass the layer to sparta_tune.tune() as it is"
    )


def _stay_unfused(module: nn.Module, args: Any) -> None:
    """nn.TransformerEncoderLayer reads its layers' weights, and so bypasses a mask, unless one has a hook."""
