"""Finding heads and neurons in the autograd graph, whatever a model's classes are called.

A sublayer is a linear layer, the reader, whose input comes from other linear layers, the writers, that feed
nothing else. Its groups are the smallest runs of the reader's inputs that share no row of any writer.
"""

import contextlib
import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.model.samples.sample import tensors_in
from sparta_tune.nn.foreign import is_conv1d

_ROUNDING = 0.05


@dataclass(frozen=True, eq=False)
class Sublayer:
    name: str
    reader: nn.Module
    writers: dict[nn.Module, Tensor]
    """With the group of each row, or -1 for a row that none reads."""
    groups: int
    size: int
    """The reader's inputs in a group: a head's width, or 1 for a neuron."""

    @property
    def layers(self) -> list[nn.Module]:
        return [*self.writers, self.reader]

    @property
    def unit(self) -> str:
        return "neurons" if self.size == 1 else "heads"


def matrix(layer: Any) -> Tensor:
    """A view of its weight as `(out, in)`."""
    weight: Tensor = layer.weight.detach()
    return weight.T if is_conv1d(layer) else weight


def linear_layers(model: nn.Module) -> dict[nn.Module, str]:
    """Those with a weight and a bias of their own, by name."""
    uses = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    return {
        module: name
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or is_conv1d(module)) and not hasattr(module, "to_linear")
        if (own := dict(module.named_parameters(recurse=False))).keys() - {"bias"} == {"weight"}
        if own["weight"].ndim == 2 and own["weight"].numel() and own["weight"].is_floating_point()
        if all(uses[id(parameter)] == 1 for parameter in own.values())
    }


@contextlib.contextmanager
def hooked(layers: Collection[nn.Module], hook: Callable[[Any, Tensor, Tensor], Any]) -> Iterator[None]:
    """`hook(layer, x, y)` follows each call, and may return another `y`."""

    def after(layer: nn.Module, args: Any, kwargs: Any, y: Tensor) -> Any:
        return hook(layer, next(iter([*args, *kwargs.values()])), y)

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(after, with_kwargs=True, prepend=True))
        yield


def find_sublayers(model: nn.Module, run: Callable[[], Any], layers: Collection[nn.Module]) -> list[Sublayer]:
    """In the order of `run`. They have only `layers` that it calls just once, as plain products."""
    calls: list[tuple[nn.Module, bool]] = []

    def note(layer: Any, x: Tensor, y: Tensor) -> None:
        with torch.autocast(x.device.type, enabled=False):
            is_plain = x.dtype is y.dtype is layer.weight.dtype and x.numel() > 0 and not x.is_nested
            expected = nn.functional.linear(x, matrix(layer), layer.bias) if is_plain else y
        calls.append((layer, is_plain and bool((y - expected).norm() <= _ROUNDING * y.norm())))

    with torch.no_grad(), hooked(layers, note):
        run()
    counts = Counter(layer for layer, _ in calls)
    usable = [layer for layer, is_plain in calls if is_plain and counts[layer] == 1]
    inputs: dict[nn.Module, Tensor] = {}
    leaves: dict[nn.Module, Tensor] = {}
    chance = torch.Generator().manual_seed(0)

    def stand_in(layer: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """With values at which no activation is flat and no softmax saturates."""
        inputs[layer] = x
        leaves[layer] = torch.rand(y.shape, generator=chance).add(0.1).to(y).requires_grad_()
        return leaves[layer].clone()

    with torch.enable_grad(), hooked(usable, stand_in):
        output = run()
    owners = {id(leaf): layer for layer, leaf in leaves.items()}
    sources = {layer: _sources([x], owners) for layer, x in inputs.items()}
    readers = Counter(writer for found in sources.values() for writer in found)
    readers.update(_sources(list(tensors_in(output)), owners))
    names, found = {module: name for name, module in model.named_modules()}, []
    for reader, writers in sources.items():
        if writers and all(readers[writer] == 1 for writer in writers):
            writers = [layer for layer in leaves if layer in writers]
            if split := _groups(inputs[reader], [leaves[writer] for writer in writers], chance):
                size, rows = split
                name = posixpath.commonpath([names[layer].replace(".", "/") for layer in (reader, *writers)])
                groups = inputs[reader].shape[-1] // size
                own = dict(zip(writers, rows, strict=True))
                found.append(Sublayer(name.replace("/", "."), reader, own, groups, size))
    return _named_apart(found, names)


def _named_apart(found: list[Sublayer], names: dict[nn.Module, str]) -> list[Sublayer]:
    """By the module that holds its layers, or by its reader where that does not tell it from the others."""
    counts = Counter(one.name for one in found)
    return [
        one if one.name and counts[one.name] == 1 else replace(one, name=names[one.reader]) for one in found
    ]


def _sources(tensors: list[Tensor], owners: dict[int, nn.Module]) -> list[nn.Module]:
    """The layers whose outputs they are computed from, with no other layer in between."""
    stack, seen, found = [t.grad_fn for t in tensors], set(), []
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
            if (key := id(getattr(node, "variable", None))) in owners:
                found.append(owners[key])
    return found


def _groups(x: Tensor, leaves: list[Tensor], chance: torch.Generator) -> tuple[int, list[Tensor]] | None:
    """The size of a group, and the group of each channel of each leaf."""
    width, noise = x.shape[-1], torch.randn(x.shape, generator=chance).to(x)

    def support(channels: Tensor) -> Tensor:
        gradients = torch.autograd.grad(x, leaves, noise * channels.to(x), retain_graph=True)
        return torch.cat([(g != 0).reshape(-1, g.shape[-1]).any(0) for g in gradients]).cpu()

    for size in (size for size in range(1, width // 2 + 1) if width % size == 0):
        group = torch.arange(width) // size
        owners = torch.zeros(sum(leaf.shape[-1] for leaf in leaves), dtype=torch.int64)
        for bit in range((width // size - 1).bit_length()):  # each row spells its group's number
            is_set = (group >> bit & 1).bool()
            ones, zeros = support(is_set), support(~is_set)
            if (ones & zeros).any():
                break
            owners += ones.long() << bit
        else:
            return size, list(owners.where(ones | zeros, -1).split([leaf.shape[-1] for leaf in leaves]))
    return None
