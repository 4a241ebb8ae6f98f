"""Finding the weights to prune, and zeroing them by a mask initialiser."""

import contextlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

from sparta_tune.nn.foreign import is_conv1d
from sparta_tune.sparsifiers.checks import proportion, require_values
from sparta_tune.sparsifiers.initialisers import InitMethod, Sparsity, from_zeros, make_init_method
from sparta_tune.sparsifiers.shapers import ScoreShaper

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")

Types = type[nn.Module] | Iterable[type[nn.Module]]
Address = tuple[torch.device, int]


@dataclass(frozen=True, eq=False)
class Target:
    """A weight to prune, under the name of its mask."""

    name: str
    module: nn.Module
    weight: torch.Tensor

    @property
    def count(self) -> int:
        """Of its matrices: a mixture stacks one for each expert."""
        return len(self.weight) if self._is_stack else 1

    @property
    def _is_stack(self) -> bool:
        return self.weight.ndim == 3 and not hasattr(self.module, "kernel_size")

    def matrix(self) -> torch.Tensor:
        """The weight as `(out, in)`, once it is checked. Stacked matrices are one above the other."""
        if nn.parameter.is_lazy(self.weight):
            raise ValueError("its weight is not initialised: run the model once first")
        weight = self.weight.detach()
        if not weight.is_floating_point() or weight.layout != torch.strided:
            raise ValueError(f"expected a dense floating weight, got {weight.dtype} as {weight.layout}")
        require_values(weight, "weight")
        oriented = self._turned(weight)
        if self._is_stack:
            return oriented.flatten(0, 1)
        return oriented.flatten(1) if oriented.ndim > 2 else oriented

    def stored(self, matrix: torch.Tensor) -> torch.Tensor:
        """The inverse of `matrix`."""
        oriented = matrix.reshape(self._turned(self.weight).shape)
        return self._turned(oriented.to(self.weight.device)).contiguous()

    def write(self, values: torch.Tensor) -> None:
        with torch.inference_mode(self.weight.is_inference()), torch.no_grad():
            self.weight.copy_(values)

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"layer {self.name!r}: {error}") from error

    def _turned(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._is_stack:
            return tensor.mT if getattr(self.module, "is_transposed", False) else tensor
        stores_inputs_first = is_conv1d(self.module) or getattr(self.module, "transposed", False) is True
        return tensor.transpose(0, 1) if stores_inputs_first else tensor


def prune(
    model: nn.Module,
    sparsity: Sparsity,
    method: str | InitMethod = "topk",
    score_shaper: ScoreShaper | None = None,
    *,
    types: Types | None = None,
    exclude: str | Iterable[str] = (),
) -> dict[str, torch.Tensor]:
    """`sparsify.prune`, for the methods that read only the weights."""
    initialiser = make_init_method(method)
    if initialiser is not from_zeros:
        proportion(sparsity, "sparsity")
    owners = find_targets(model, types, exclude, "name their types, or exclude them")
    masks = {
        owner: mask_of(owner, initialiser, sparsity, score_shaper) for owner in dict.fromkeys(owners.values())
    }
    for owner, mask in masks.items():
        # Not multiplied by the mask, which would turn a dropped infinity into NaN.
        owner.write(owner.weight.detach().where(mask, owner.weight.new_zeros(())))
    return {target.name: masks[owner] for target, owner in owners.items()}


def find_targets(
    model: nn.Module, types: Types | None, exclude: str | Iterable[str], advice: str
) -> dict[Target, Target]:
    """Each weight to prune, with its owner: the first of the layers that share it.

    `advice` says what to do where most weights are in layers of other types.
    """
    owners: dict[Target, Target] = {}
    first_use: dict[Address, Target] = {}
    excluded, protected = _protected(model, [exclude] if isinstance(exclude, str) else list(exclude))
    for target in _targets(model, _classes(types), excluded, protected):
        first = owners[target] = first_use.setdefault(_address(target.weight), target)
        if first is not target and _view(first.weight) != _view(target.weight):
            raise ValueError(
                f"layers {first.name!r} and {target.name!r} hold different views of one weight, "
                "so they cannot be pruned apart: exclude them"
            )
    if types is None or not owners:  # whoever names types has chosen to leave the others
        _warn_if_most_is_left(model, [target.weight for target in first_use.values()], protected, advice)
    return owners


def _view(weight: torch.Tensor) -> tuple[object, ...]:
    return weight.shape, weight.stride()


def _warn_if_most_is_left(
    model: nn.Module, pruned: list[torch.Tensor], protected: set[Address], advice: str
) -> None:
    """Embeddings do not count, as they are looked up and never multiplied."""
    seen = protected | set(map(_address, pruned))
    left: Counter[str] = Counter()
    for module in model.modules():
        for weight in [] if isinstance(module, _EMBEDDINGS) else module.parameters(recurse=False):
            if not nn.parameter.is_lazy(weight) and weight.ndim > 1 and _address(weight) not in seen:
                seen.add(_address(weight))
                left[type(module).__name__] += weight.numel()
    done = sum(weight.numel() for weight in pruned if not nn.parameter.is_lazy(weight))
    if left.total() > done:
        warnings.warn(
            f"prune passed over {left.total() / (left.total() + done):.0%} of the model's weights, in "
            f"{', '.join(name for name, _ in left.most_common(3))}: {advice}",
            stacklevel=5,
        )


def _classes(types: Types | None) -> tuple[type, ...] | None:
    if types is None:
        return None
    classes = (types,) if isinstance(types, type | str) else tuple(types)
    if not all(isinstance(cls, type) for cls in classes):
        raise TypeError(f"types must be module classes such as nn.Linear, got {types!r}")
    return classes


def _address(weight: torch.Tensor) -> Address:
    # Weights are also tied through `.data`, which leaves two parameters on one buffer.
    has_buffer = not nn.parameter.is_lazy(weight) and weight.layout == torch.strided and weight.data_ptr()
    return weight.device, weight.data_ptr() if has_buffer else id(weight)


def _protected(model: nn.Module, exclude: list[str]) -> tuple[set[nn.Module], set[Address]]:
    """The excluded modules, and every weight that is excluded or tied to an embedding."""
    modules: set[nn.Module] = set()
    weights: set[Address] = set()
    for pattern in exclude:
        named_modules = model.named_modules(remove_duplicate=False)
        named_weights = model.named_parameters(remove_duplicate=False)
        roots = [module for name, module in named_modules if fnmatchcase(name, pattern)]
        parameters = [weight for name, weight in named_weights if fnmatchcase(name, pattern)]
        if not roots and not parameters:
            children = [name for name, _ in model.named_children()]
            raise ValueError(f"exclude: {pattern!r} matches nothing in a model whose children are {children}")
        modules.update(module for root in roots for module in root.modules())
        weights.update(map(_address, parameters))
    weights.update(_address(weight) for module in modules for weight in module.parameters(recurse=False))

    owners = defaultdict(list)
    for module in model.modules():
        for weight in module.parameters(recurse=isinstance(module, _EMBEDDINGS)):
            owners[_address(weight)].append(module)
    for address, users in owners.items():
        if len(users) > 1 and any(isinstance(user, _EMBEDDINGS) for user in users):
            weights.add(address)
    return modules, weights


def _targets(
    model: nn.Module, classes: tuple[type, ...] | None, excluded: set[nn.Module], protected: set[Address]
) -> Iterator[Target]:
    for name, module in model.named_modules():
        if classes is None:
            wanted = isinstance(module, nn.Linear | nn.MultiheadAttention) or is_conv1d(module)
        else:
            wanted = isinstance(module, classes)
        if not wanted or module in excluded:
            continue
        if isinstance(module, nn.MultiheadAttention):
            present = [field for field in _PROJECTIONS if getattr(module, field) is not None]
            fields = {f"{name}.{field}" if name else field: field for field in present}
        elif not hasattr(module, "weight") and (own := _matrices(module)):
            fields = {f"{name}.{field}" if name else field: field for field in own}
        else:
            fields = {name: "weight"}
        parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        for key, field in fields.items():
            if isinstance(module, nn.Linear) and hasattr(module, "to_linear"):  # a BitmapLinear
                raise ValueError(f"layer {name!r} is compressed: prune first, or prune its to_linear()")
            if field not in parameters:
                raise ValueError(
                    f"layer {name!r} ({type(module).__name__}) has no parameter {field!r} to zero. If it is "
                    "computed, make it plain first with torch.nn.utils.prune.remove or "
                    "torch.nn.utils.parametrize.remove_parametrizations, or exclude the layer"
                )
            if _address(parameters[field]) not in protected:
                yield Target(key, module, parameters[field])


def _matrices(module: nn.Module) -> list[str]:
    """Of a module that names its weights in its own way, such as an LSTM or a mixture's stacked experts."""
    own = module.named_parameters(recurse=False)
    return [field for field, weight in own if weight.ndim > 1 and "bias" not in field]


def mask_of(
    target: Target, initialiser: InitMethod, sparsity: Sparsity, shaper: ScoreShaper | None
) -> torch.Tensor:
    with target.named_in_errors():
        whole = target.matrix()
        masks = [
            _checked(initialiser(matrix, sparsity, shaper, matrix.device), matrix)
            for matrix in (whole.chunk(target.count) if target.count > 1 else [whole])
        ]
    return target.stored(torch.cat(masks) if len(masks) > 1 else masks[0])


def _checked(mask: object, matrix: torch.Tensor) -> torch.Tensor:
    if not isinstance(mask, torch.Tensor) or mask.dtype != torch.bool or mask.shape != matrix.shape:
        found = f"{mask.dtype} {tuple(mask.shape)}" if isinstance(mask, torch.Tensor) else type(mask).__name__
        raise ValueError(f"the initialiser returned {found}, expected torch.bool {tuple(matrix.shape)}")
    return mask
