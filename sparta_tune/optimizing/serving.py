"""Putting a candidate into the model itself and tuning it, and putting the model back as it was."""

import contextlib
import functools
import gc
import os
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import torch
from torch import nn

from sparta_tune.backends.cpu import release_freed_memory
from sparta_tune.graph.capture import captures
from sparta_tune.model import Report, restore, tune
from sparta_tune.model.folders import recipe
from sparta_tune.model.layers import discovery
from sparta_tune.model.layers.patch import patch_of
from sparta_tune.model.samples.sample import Sample
from sparta_tune.optimizing.subject import Subject
from sparta_tune.pruning.structure.anatomy import Anatomy
from sparta_tune.pruning.structure.cut import Cut
from sparta_tune.pruning.targets import Target


@contextlib.contextmanager
def starting_plain(model: nn.Module) -> Iterator[None]:
    """The model runs in eval mode with no kernels. After an error, it has its modes and kernels again."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            undo.callback(recipe.put, module, recipe.of(module))
        for capture in captures(model):
            capture.detach()
            undo.callback(capture.attach)
        for slot in (slot for site in discovery.sites(model) for slot in site.operator.slots):
            undo.callback(slot.set_bindings, slot.bindings)
            for name in ("precision", "is_for_inference"):
                undo.callback(setattr, slot, name, getattr(slot, name))
        for patch in filter(None, map(patch_of, model.modules())):
            if any(operator.weight.imposed for _, operator in patch.each()):
                raise ValueError(
                    f"{patch.name or 'the model'} has a mask from tune(masks=...), which pruning it again "
                    "would lose: set the masked weights to zero, and call sparta_tune.restore(model)"
                )
            undo.callback(patch.switch, patch.operators)
        undo.callback(restore, model)
        restore(model)
        model.eval()
        yield
        undo.pop_all()


class Serving:
    """As a context, it gives the model its own weights back after an error."""

    def __init__(
        self,
        subject: Subject,
        anatomy: Anatomy,
        sample: Any,
        skip_padding: bool,
        cache_dir: str | os.PathLike[str] | None,
        max_trials: int,
    ) -> None:
        self._subject, self._sample = subject, sample
        self._weights = [
            weight for layer in anatomy.dense.parts for weight in layer.parameters(recurse=False)
        ]
        self._originals: IO[bytes] | None = None
        """Only while the model has other weights. They wait on disk, as tuning needs the memory."""
        self._tune = functools.partial(
            tune,
            subject.tuned,
            sample,
            fuse=True,
            skip_padding=skip_padding or subject.skips_padding,
            cache_dir=cache_dir,
            max_trials=max_trials,
            progress=False,
        )
        self.dense_ms = self._time()

    def __enter__(self) -> "Serving":
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind is not None:
            self.untouched()
        elif self._originals:
            self._originals.close()

    def untouched(self) -> None:
        restore(self._subject.model)
        if self._originals:
            self._originals.seek(0)
            for weight, values in zip(self._weights, torch.load(self._originals), strict=True):
                Target("", self._subject.model, weight).write(values)
            self._originals.close()
            self._originals = None
        gc.collect()  # traces refer to themselves, and hold packed weights
        release_freed_memory()

    def serve(
        self, cut: Cut | None, lowest: str | None, raised: dict[nn.Module, Any], seconds: float
    ) -> Report:
        """None is the unpruned model. Layers compute in the `lowest` precision, but for those `raised`."""
        self.untouched()
        if cut:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            torch.save([weight.detach() for weight in self._weights], file)
            file.flush()
            self._originals = file
            cut.write()
        named = {
            name: raised[layer] for name, layer in self._subject.tuned.named_modules() if layer in raised
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the model stays dense")  # its report says so
            report = self._tune(
                precision={"*": lowest, **named} if named else lowest, time_budget=max(0, seconds)
            )
        if report.interrupted:
            raise KeyboardInterrupt
        speedup = report.speedup or self.dense_ms / self._time()
        return replace(report, speedup=speedup, dense_ms=self.dense_ms, tuned_ms=self.dense_ms / speedup)

    def _time(self) -> float:
        sample = Sample(self._subject.tuned, self._sample)
        with sample.undisturbed():
            try:
                first = sample.time()
            except Exception as error:
                raise sample.rejection(error) from error
            return 1e3 * statistics.median(sample.time() for _ in range(1 if first > 0.3 else 3))
