"""`save` and `from_pretrained`."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

import sparta_tune
from sparta_tune.graph.capture import captures
from sparta_tune.model.api import load_as_saved
from sparta_tune.model.fleet import Fleet, Need, Targets
from sparta_tune.model.folders import manifest, recipe, staging, weights
from sparta_tune.model.folders.manifest import Manifest, Tuned
from sparta_tune.model.layers import discovery
from sparta_tune.model.layers.precision import Precision, Precisions
from sparta_tune.model.pretrained import loading
from sparta_tune.model.samples.sample import Sample, is_pipeline, require_module
from sparta_tune.ops import Problem
from sparta_tune.runtime.layer import Layer
from sparta_tune.store import Cache


def save(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    targets: Targets = None,
    tokenizer: Any = None,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> None:
    """Write a folder with the weights, any tokenizer and pooling, the kernels and how they were tuned.

    `from_pretrained` opens it, or `load(model, cache_dir=folder)` for a plain torch model. `folder` is new,
    empty or one that was saved before, and after an error it is as it was. `tokenizer` is by default the
    model's own, or the one under the name that it was loaded by.

    `targets` names the instruction sets to hold kernels for besides this machine's own, such as "avx2" or
    "neon+dot": by default AVX2. They are tuned now, and kept in `cache_dir` too.
    """
    fleet = Fleet(targets, Cache(cache_dir))
    pipeline, model = (model, model.model) if is_pipeline(model) else (None, require_module(model))
    device = str(next(model.parameters(), torch.zeros(())).device)
    library, options = weights.library_of(model), weights.options_of(model)
    saved = Manifest(
        sparta_tune.__version__, library, type(model).__name__, device, options, _tuned(model), {}
    )
    with staging.staged(Path(folder).expanduser()) as new:
        weights.write(model, pipeline, tokenizer, new)
        weights.require_same(model, new, saved)
        _write_kernels(model, saved.tuned, new, fleet, progress)
        saved.write(new)


def _tuned(model: nn.Module) -> list[Tuned]:
    """The outermost modules that were."""
    found: list[Tuned] = []
    for name, module in model.named_modules():
        if (own := recipe.of(module)) and not any(
            f"{name}.".startswith(f"{t.name}.".lstrip(".")) for t in found
        ):
            if obstacle := own.obstacle or _refusal(module, own):
                raise ValueError(
                    f"{name or 'the model'} cannot be saved with its kernels, as {obstacle}. Save its "
                    "weights as usual, and give load its sample and the cache"
                )
            precisions = {site.name: site.operator.slots[0].precision for site in discovery.sites(module)}
            found.append(
                Tuned(name, type(module).__name__, precisions if any(precisions.values()) else {}, own)
            )
    if not found and (captures(model) or any(s.operator.slots[0].active for s in discovery.sites(model))):
        raise ValueError("the model's kernels are from an earlier release: call load on it, and then save it")
    return found


def _refusal(module: nn.Module, own: recipe.Recipe) -> str:
    sample = Sample(module, own.sample(next(module.parameters(), torch.zeros(())).device))
    try:
        with sample.undisturbed():
            sample.run()
    except Exception as error:
        return f"it does not run on other values of its sample's shapes ({error!r:.200})"
    return ""


def _write_kernels(
    model: nn.Module, tuned: list[Tuned], folder: Path, fleet: Fleet, progress: bool | None
) -> None:
    cache, smoothing, needs = Cache(folder), {}, dict[Problem, Need]()
    found: list[Any] = []
    for index, own in enumerate(tuned):
        module = model.get_submodule(own.name)
        sites = discovery.sites(module)
        regions = [region for capture in captures(module) for region in capture.regions.values()]
        fused = {layer.slot for region in regions if region.slot.active for layer in region.layers}
        slots = [(site.name, slot) for site in sites for slot in site.operator.slots]
        for name, slot in [*slots, *((region.name, region.slot) for region in regions)]:
            found += slot.bindings
            on_cpu = [binding for binding in slot.bindings if binding.device.type == "cpu"]
            needs |= {binding.problem: Need(name, binding.winner, slot in fused) for binding in on_cpu}
        for site in sites:
            if isinstance(site.operator, Layer) and (factors := site.operator.weight.smoothing) is not None:
                smoothing[f"{index}/{site.name}"] = factors
    found += [outcome for own in fleet.winners(needs, progress).values() for outcome in own.values()]
    for one in found:
        cache.put_winner(one.winner)
        if one.winner.binary and one.binary:
            cache.put_binary(one.winner.binary, one.binary)
    if cache.unwritten:
        raise OSError(f"the kernels could not be written to {folder}")
    weights.write_tensors(smoothing, folder / manifest.SMOOTHING)


def from_pretrained(
    auto_class: Any,
    name_or_folder: str | os.PathLike[str],
    *,
    precision: Precision = None,
    layout: str = "bitmap",
    **kwargs: Any,
) -> Any:
    """Open a folder of `save` as it was saved, tuned and fused, or compress another checkpoint.

    For a folder of `save`, `auto_class` may also be `SentenceTransformer` or `CrossEncoder`.

    Otherwise it is `compress(auto_class.from_pretrained(name_or_folder, **kwargs))`, but never holds the
    dense model. It reads dense checkpoints with zeros, what `save_pretrained` wrote of a compressed model,
    whose layers keep the form that they were saved in, and the bitmask checkpoints of compressed-tensors. The
    model is on the CPU. `precision` and `layout` are `compress`'s.
    """
    loading.require_options(Precisions(precision), layout, kwargs)
    folder = loading.folder_of(name_or_folder, kwargs, whole_with=manifest.NAME)
    if (saved := manifest.read(folder)) is None:
        model = loading.loaded(auto_class, folder, precision, layout, kwargs)
        model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
        return model
    if precision is not None:
        raise ValueError(f"{folder} remembers its own precision, so leave that out")
    saved.require_whole(folder)
    model = weights.opened(auto_class, folder, saved, **kwargs)
    load_as_saved(model, folder, saved)
    return model
