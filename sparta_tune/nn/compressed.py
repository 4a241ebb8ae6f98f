"""What `CsrLinear` and `BitmapLinear` share: their `weight` means nothing without their pattern.

Torch's tools take a layer for its parameters and buffers, and would pair one layer's values with another's
pattern, or treat the vector as a matrix. Each such use is refused here.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from sparta_tune.masks import Mask
from sparta_tune.nn.linear import weight_and_bias
from sparta_tune.runtime.linear import Linear

_OWNER = "sparta_tune_pattern"
"""The attribute in which a parameter has the digest of the pattern that its values are for."""
_STEP = 16
"""Between the values of a fingerprint, so that the rounding in a moving average of buffers does not count."""


class CompressedLinear(nn.Module, ABC):
    pattern_keys: ClassVar[tuple[str, ...]]
    """What a state_dict holds besides the values and the bias."""
    operator: Linear
    weight: Tensor
    _version_seen: int

    @abstractmethod
    def _pattern(self) -> tuple[Tensor, ...]:
        """The tensors of `pattern_keys`."""

    def _digest(self) -> str:
        """Of all that the result depends on, besides parameters."""
        return self.mask.digest

    @property
    def mask(self) -> Mask:
        return self.operator.weight.mask

    @property
    def nnz(self) -> int:
        return self.mask.nnz

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        self._require_own(weight)
        return self.operator.call(input, weight, bias, self.training)

    def _require_own(self, weight: Any) -> None:
        if is_compiling():
            return
        if (owner := getattr(weight, _OWNER, None)) != self._owner:
            if owner is not None:
                raise self._refusal("the weight")
            if "weight" in getattr(self, "parametrizations", ()):
                raise self._no_matrix("parametrize")
        fingerprint = self._buffers["_fingerprint"]
        assert fingerprint is not None
        if fingerprint is not self._checked:
            if not self._is_own(fingerprint):
                raise self._refusal("the buffers")
        elif not self._ranks_agree and (self.training or fingerprint._version != self._version_seen):
            self._require_unchanged(fingerprint)

    def _refusal(self, what: str) -> ValueError:
        return ValueError(
            f"this {type(self).__name__} was given {what} of one with another pattern or other int8 values; "
            "only load_state_dict changes those"
        )

    def _is_own(self, fingerprint: Tensor) -> bool:
        """Under vmap, every member of the batch must be."""
        found = torch.func.debug_unwrap(fingerprint).reshape(-1, len(self._code)).tolist()
        return all([int(value) // _STEP for value in row] == self._code for row in found)

    def _require_unchanged(self, fingerprint: Tensor) -> None:
        """DistributedDataParallel and AveragedModel copy parameters and buffers, but never a pattern."""
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not has_ranks and fingerprint._version == self._version_seen:
            return
        if self._is_own(fingerprint):
            self._version_seen = fingerprint._version
            self._ranks_agree = has_ranks and self._version_seen > 0  # or each step would wait for a GPU
        elif has_ranks:
            raise RuntimeError(
                f"this {type(self).__name__} has rank 0's values but another pattern; "
                "load one checkpoint on every rank before wrapping the model in DistributedDataParallel"
            )
        else:
            raise self._refusal("the buffers")

    def _identify(self) -> None:
        """The last step of making or loading one."""
        self._owner = self._digest()
        self._code = list(bytes.fromhex(self._owner)[:8])
        self._mark()

    def _mark(self) -> None:
        with torch.inference_mode(False):
            values = [_STEP * part + _STEP // 2 for part in self._code]
            self._checked = torch.tensor(values, device=self.weight.device)
        self.register_buffer("_fingerprint", self._checked, persistent=False)
        self._ranks_agree, self._version_seen = False, 0
        setattr(self.weight, _OWNER, self._owner)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._mark()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("_digest", None)  # a number, up to format 2
        super().__setstate__(state)
        if "_code" in state:
            self._mark()
        else:
            self._identify()

    def __setattr__(self, name: str, value: Any) -> None:
        """`functional_call` sets the keys of a state_dict that are neither parameters nor buffers."""
        if name in self.pattern_keys and name != "header":
            own, given = self._pattern()[self.pattern_keys.index(name)], torch.func.debug_unwrap(value)
            if value.shape != own.shape or not (given.cpu() == own).all():
                raise self._refusal(f"the {name}")
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """The first step of torch's pruning. Its older spectral norm has taken the weight out by then."""
        if name == "weight_orig":
            if not hasattr(self, "weight"):
                self._parameters["weight"] = param
            raise self._no_matrix("prune")
        super().register_parameter(name, param)

    def _no_matrix(self, verb: str) -> ValueError:
        return ValueError(
            f"a {type(self).__name__}'s weight is the vector of its kept values, and no matrix: "
            f"{verb} before compress(), or {verb} the layer's to_linear()"
        )

    @abstractmethod
    def _matrix(self) -> Tensor:
        """The dense weight, as a new tensor."""

    def to_linear(self) -> nn.Linear:
        """A new dense layer with this weight, which shares the bias."""
        layer = nn.Linear(self.mask.shape[1], self.mask.shape[0], bias=False, device="meta")
        layer.weight, layer.bias = nn.Parameter(self._matrix()), self.bias  # type: ignore[assignment]
        return layer.train(self.training)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, part in zip(self.pattern_keys, self._pattern(), strict=True):
            destination[prefix + key] = part


def resize(parameter: Tensor, values: Tensor) -> None:
    """It keeps its identity, for an optimizer. Autograd forgets its length only when its dtype changes."""
    parameter.grad = None
    parameter.data = values.new_empty(0, dtype=torch.complex64)
    parameter.data = values


def check_bias(bias: Any, outs: int) -> None:
    if not isinstance(bias, Tensor) or bias.layout is not torch.strided:
        raise TypeError(f"the bias must be a dense tensor or None, not {getattr(bias, 'layout', type(bias))}")
    if bias.shape != (outs,):
        raise ValueError(f"the bias has shape {tuple(bias.shape)}, expected ({outs},)")


def check_saved_bias(bias: Any, outs: int, has_bias: bool) -> None:
    if bias is not None:
        if not has_bias:
            raise ValueError("the checkpoint has a bias, and the layer has none")
        check_bias(bias, outs)
