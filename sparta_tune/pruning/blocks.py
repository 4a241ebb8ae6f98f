"""Running a model one block at a time, without knowing its code.

Each run starts at the top and ends after the block of interest. The blocks before that in its list are not
computed: each hands back the saved output of the last of them. That is right where each block feeds only the
next, which the caller has to check. Only one block's outputs are held for each list. In a model that feeds
its own output back, as `generate` does, they are from when fewer blocks were pruned.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sparta_tune.model.samples.sample import Sample
from sparta_tune.pruning.batches import run
from sparta_tune.torch_internals import map_tensors


@dataclass(frozen=True, eq=False)
class Block:
    name: str
    module: nn.Module
    chain: tuple[nn.Module, ...]
    """The members of its list up to itself, or itself alone."""


def find_blocks(module: nn.Module, layers: Collection[nn.Module], name: str = "") -> Iterator[Block]:
    """The members of module lists that hold any of `layers`, and each such layer outside of those."""
    if module in layers or isinstance(module, nn.MultiheadAttention):
        yield Block(name, module, (module,))
        if isinstance(module, nn.MultiheadAttention):
            return
    children = dict(module.named_children())
    for index, (key, child) in enumerate(children.items(), 1):
        path, count = f"{name}.{key}".lstrip("."), sum(part in layers for part in child.modules())
        is_most = count > max(1, len(layers) / 2)  # such as a whole encoder between a stem and a head
        if count and isinstance(module, nn.ModuleList | nn.Sequential) and not is_most:
            yield Block(path, child, tuple(children.values())[:index])
        elif count:
            yield from find_blocks(child, layers, path)


class _Finished(BaseException):
    """Ends a run early, past any `except Exception` in the model."""


class Replay:
    """Runs of one batch through one version of the model."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._saved: dict[nn.Module, tuple[Block, list[Any]]] = {}
        """By the first member of each list."""

    def run(self, until: Block, calls: int, saving: Block | None = None) -> None:
        """Stop once `until` has been called `calls` times. Later runs skip `saving`, and its chain."""
        outputs, left = [], calls

        def save(module: nn.Module, args: Any, output: Any) -> None:
            outputs.append(map_tensors(torch.clone, output))

        def count(*_: Any) -> None:
            nonlocal left
            if not (left := left - 1):
                raise _Finished

        with contextlib.ExitStack() as stack, contextlib.suppress(_Finished):
            for block, saved in self._saved.values():
                for module in block.chain:
                    stack.enter_context(_answering(module, saved))
            if saving:
                stack.enter_context(saving.module.register_forward_hook(save, prepend=True))
            stack.enter_context(until.module.register_forward_hook(count))
            run(self._sample)
        if saving and outputs:
            self._saved[saving.chain[0]] = saving, outputs

    def forget(self) -> None:
        self._saved.clear()


@contextlib.contextmanager
def _answering(module: nn.Module, outputs: list[Any]) -> Iterator[None]:
    """Have the module's calls return copies of `outputs` in turn."""
    own, answers = vars(module), map(functools.partial(map_tensors, torch.clone), outputs)
    before = own.get("forward")
    try:
        own["forward"] = lambda *args, **kwargs: next(answers)
        yield
    finally:
        own.pop("forward", None)
        if before is not None:
            own["forward"] = before
