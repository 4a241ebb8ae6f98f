"""A Hugging Face model, compressed as it is read.

Transformers does the loading, with its own renaming and tying of tensors. It is given a stand-in for each
matrix, which takes next to no memory, and each is then exchanged for its tensor or its compressed layer.
"""

import contextlib
import copy
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune import checkpoints
from sparta_tune.backends.cpu import release_freed_memory
from sparta_tune.checkpoints import Compressed, Entry
from sparta_tune.model.compressing import compression
from sparta_tune.model.compressing.compact import require_layout, warn_of_left
from sparta_tune.model.layers.precision import Precision, Precisions
from sparta_tune.model.pretrained import attention, saved_attention
from sparta_tune.model.pretrained.completeness import require_whole
from sparta_tune.nn.foreign import is_conv1d

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_REFUSED = (
    "adapter_kwargs",
    "device_map",
    "gguf_file",
    "output_loading_info",
    "quantization_config",
    "state_dict",
    "variant",
)
_FORMATS = (
    None,
    "dense",
    "sparse-bitmask",
    "sparse-24-bitmask",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
)


def require_options(precisions: Precisions, layout: str, kwargs: dict[str, Any]) -> None:
    require_layout(layout, bool(precisions))
    if refused := [name for name in _REFUSED if kwargs.pop(name, None)]:
        raise ValueError(f"sparta_tune.from_pretrained does not take {refused[0]}; it loads onto the CPU")


def loaded(
    auto_class: Any, folder: Path, precision: Precision, layout: str | None, kwargs: dict[str, Any]
) -> Any:
    """With no `layout`, only the layers that were saved compressed are."""
    precisions = Precisions(precision)
    if (folder / "adapter_config.json").is_file():
        raise ValueError(
            f"{os.fspath(folder)!r} holds an adapter, which from_pretrained does not apply: load "
            "the base from a folder without it, then call peft.PeftModel.from_pretrained(model, adapter)"
        )
    entries = checkpoints.entries(folder)
    config, options = _config(folder, kwargs, entries)
    patterns = saved_attention.taken(config, entries)
    skeleton = _skeleton(auto_class, config, kwargs.get("trust_remote_code"))
    precisions.require_matches(
        [name for name, module in skeleton.named_modules() if compression.is_linear(module)]
    )
    if skeleton.can_generate() and not options.get("generation_config"):
        options["generation_config"] = _generation_config(folder)
    with torch.no_grad():
        model, places, new = _loaded(skeleton, entries, options)
        compressor = compression.Compressor(model, layout or "bitmap", precisions)
        for name, module in model.named_modules():
            if f"{name}.weight" in new and compression.is_linear(module):
                compressor.leave(module, "it is not in the checkpoint, and has yet to be trained")
        # The largest first, while there is the most room for it.
        for (module, attribute), name in sorted(places.items(), key=lambda item: -getattr(*item[0]).numel()):
            _fill(compressor, module, attribute, name, entries[name].read(), bool(layout))
            release_freed_memory()
        if layout:
            compressor.add_the_rest()
    compression.swap(model, compressor.swaps)
    warn_of_left("from_pretrained", compressor.left)
    if patterns:
        attention.use_saved_patterns(model, patterns)
    model.name_or_path = model.config.name_or_path = os.fspath(folder)
    return model


def folder_of(name_or_folder: str | os.PathLike[str], kwargs: dict[str, Any], whole_with: str) -> Path:
    """From the hub, it fetches the weights and configs, or everything if there is a file `whole_with`."""
    from huggingface_hub import snapshot_download

    hub = {name: kwargs.pop(name) for name in _HUB_OPTIONS if name in kwargs}
    subfolder = kwargs.pop("subfolder", "")
    if Path(name_or_folder).is_dir():
        return Path(name_or_folder, subfolder)
    if not isinstance(name_or_folder, str) or name_or_folder.startswith((".", os.sep)):
        raise FileNotFoundError(f"there is no folder {os.fspath(name_or_folder)!r}")
    for weights in ("model*.safetensors*", "pytorch_model*.bin*"):
        patterns = [
            str(Path(subfolder, name)) for name in ("*config.json", "[a-z]*_*.py", weights, whole_with)
        ]
        folder = Path(snapshot_download(name_or_folder, allow_patterns=patterns, **hub), subfolder)
        if (folder / whole_with).is_file():
            return Path(snapshot_download(name_or_folder, **hub), subfolder)
        if any(folder.glob(weights)):
            break
    return folder


def _config(folder: Path, kwargs: dict[str, Any], entries: dict[str, Entry]) -> tuple[Any, dict[str, Any]]:
    """The config with the dtype settled, and the keywords that are not the config's."""
    from transformers import AutoConfig

    asked = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None) or "auto"
    config, options = kwargs.pop("config", None), kwargs
    if config is None:
        config, options = AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **kwargs)
        options.pop("name_or_path", None)
    config = copy.deepcopy(config)
    for name in ("quantization_config", "compression_config"):
        if described := vars(config).pop(name, None):
            _require_readable(name, dict(described), entries)
    dtype = config.dtype if asked == "auto" else asked
    if dtype is None:
        vectors = (entry.read() for entry in sorted(entries.values(), key=lambda entry: entry.ndim))
        dtype = next(t.dtype for t in vectors if isinstance(t, Compressed) or t.is_floating_point())
    config.dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if not isinstance(config.dtype, torch.dtype) or not config.dtype.is_floating_point:
        raise ValueError(f'dtype is {dtype!r}, expected a floating-point dtype or "auto"')
    return config, options


def _generation_config(folder: Path) -> Any:
    """As in transformers, the model's config stands in for a file that is absent or unreadable."""
    from transformers import GenerationConfig

    with contextlib.suppress(OSError):
        return GenerationConfig.from_pretrained(folder)
    with contextlib.suppress(OSError):
        return GenerationConfig.from_pretrained(folder, "config.json", _from_model_config=True)
    return None


def _require_readable(name: str, described: dict[str, Any], entries: dict[str, Entry]) -> None:
    if described.get("transform_config"):
        raise ValueError(
            f"the config's {name} has a transform_config, whose rotations sparta_tune cannot apply"
        )
    method = described.get("quant_method", "compressed-tensors")
    formats = [described.get("format"), (described.get("sparsity_config") or {}).get("format")]
    unknown = [method] if method != "compressed-tensors" else [one for one in formats if one not in _FORMATS]
    odd = [key for key, entry in entries.items() if entry.ndim > 1 and not key.endswith(".weight")]
    odd += [key for key in entries if key.endswith(".weight_scale")]
    if unknown or any(key.endswith((".weight_scale", ".weight_packed")) for key in odd):
        what = f"{(unknown or formats)[0]!r}, by the config's {name}"
        raise ValueError(
            f"{odd[0] if odd else 'the checkpoint'} is stored as {what}; sparta_tune reads dense weights, "
            "its own layers, sparse-bitmask and sparse-24-bitmask"
        )


def _skeleton(auto_class: Any, config: Any, trust_remote_code: bool | None) -> Any:
    """The model with no memory: it tells the class, the ties and which layers are transposed."""
    from transformers import PreTrainedModel

    if not (isinstance(auto_class, type) and hasattr(auto_class, "from_pretrained")):
        raise TypeError(f"auto_class must be a class such as AutoModelForCausalLM, not {auto_class!r:.60}")
    with torch.device("meta"):
        if issubclass(auto_class, PreTrainedModel):
            return auto_class(copy.deepcopy(config))
        return auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)  # type: ignore[attr-defined]


Places = dict[tuple[nn.Module, str], str]
"""The entry that each module's parameter is still to get."""


def _loaded(
    skeleton: Any, entries: dict[str, Entry], options: dict[str, Any]
) -> tuple[Any, Places, set[str]]:
    """The model with its stand-ins, and the names of the parameters that transformers has made anew."""
    config, ties = skeleton.config, skeleton.all_tied_weights_keys
    known = dict(skeleton.named_parameters(remove_duplicate=False))
    own = {name: _own_name(name, known, skeleton.base_model_prefix) for name in entries}
    # A head that was tied before it was compressed is tied again by transformers, and then swapped.
    heads = {name for name in entries if entries[name].layout == "compressed" and own[name] in ties}
    later = {name for name, entry in entries.items() if entry.ndim == 2} - heads
    later -= {name for name in later if own[name] in {*ties, *ties.values()}}
    state = {name: _owned(entries[name].read(), config.dtype) for name in entries.keys() - later - heads}
    for name in later:
        shape, layer = entries[name].shape(), own[name].rpartition(".")[0]
        if entries[name].layout == "compressed" and own[name] and is_conv1d(skeleton.get_submodule(layer)):
            shape = shape[::-1]
        if own[name] and shape != known[own[name]].shape and not options.get("ignore_mismatched_sizes"):
            raise ValueError(f"{name} has shape {shape}, but the model's is {tuple(known[own[name]].shape)}")
        state[name] = _stand_in(shape, config.dtype)
    while True:
        model, notes = type(skeleton).from_pretrained(
            None,
            config=config,
            state_dict=dict(state),
            dtype=config.dtype,
            output_loading_info=True,
            **options,
        )
        require_whole(model, notes["missing_keys"], notes["unexpected_keys"])
        names = {_view(state[name]): name for name in later}
        places = {
            (module, attribute): names[_view(parameter)]
            for module in model.modules()
            for attribute, parameter in module.named_parameters(recurse=False)
            if _view(parameter) in names
        }
        # What did not arrive as it was, transformers has converted, or has no use for: it gets the real one.
        converted = later - set(places.values()) - set(notes["unexpected_keys"])
        if not converted:
            places |= {(model.get_submodule(own[n].rpartition(".")[0]), "weight"): n for n in heads}
            return model, places, {*notes["missing_keys"], *(name for name, *_ in notes["mismatched_keys"])}
        del model, places
        state |= {name: _owned(entries[name].read(), None, name) for name in converted}
        later -= converted


def _stand_in(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """With strides of zero, reordering its rows would give the same view, and so would go unnoticed."""
    return torch.zeros(shape[0] + 2 * shape[1], dtype=dtype).as_strided(shape, (1, 2))


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _own_name(name: str, known: dict[str, Any], prefix: str) -> str:
    """The model's name for a checkpoint's tensor, or "" where only transformers' renaming could tell."""
    return next(
        (one for one in (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")) if one in known), ""
    )


def _owned(tensor: Tensor | Compressed, dtype: torch.dtype | None, name: str = "") -> Tensor:
    """A copy that does not hold its file open. Only a matrix is converted: a vector may need its width."""
    if isinstance(tensor, Compressed):
        raise ValueError(
            f"{name or 'a tied weight'} is a compressed layer's, and the model has no such layer"
        )
    return tensor.to(dtype if tensor.dim() == 2 and tensor.is_floating_point() else None, copy=True)


def _fill(
    compressor: compression.Compressor,
    module: Any,
    attribute: str,
    name: str,
    saved: Tensor | Compressed,
    compresses: bool,
) -> None:
    stand_in = getattr(module, attribute)
    is_layer = attribute == "weight" and compression.is_linear(module)
    if isinstance(saved, Compressed):
        shape = tuple(stand_in.shape[:: -1 if is_conv1d(module) else 1])
        if not is_layer or saved.mask.shape != shape:
            found = f"a {type(module).__name__} of {shape}"
            raise ValueError(f"{name} is a compressed layer of {saved.mask.shape}, but the model has {found}")
        compressor.swaps[module] = compression.saved_layer(module, saved)
    elif not saved.is_floating_point():
        raise ValueError(f"{name} is {saved.dtype}, a layout that sparta_tune does not read")
    elif not (compresses and is_layer and compressor.add(module, saved.to(stand_in.dtype))):
        stand_in.data = saved.to(stand_in.dtype, copy=True)
