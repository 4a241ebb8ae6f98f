"""A saved folder's weights, as the model's own library reads them, with its tokenizer and pooling."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sparta_tune.model.folders import manifest
from sparta_tune.model.folders.manifest import SENTENCE, TORCH, TRANSFORMERS, Manifest
from sparta_tune.model.pretrained import loading, origin


def library_of(model: nn.Module) -> str:
    return (
        SENTENCE
        if origin.is_sentence_model(type(model))
        else TRANSFORMERS
        if origin.is_transformer(model)
        else TORCH
    )


def options_of(model: Any) -> dict[str, Any]:
    """What decides a model's graph, and is not in its config's file."""
    attention = getattr(model.config, "_attn_implementation", None) if origin.is_transformer(model) else None
    return {"attn_implementation": attention} if attention in ("eager", "sdpa") else {}


def write(model: Any, pipeline: Any, tokenizer: Any, folder: Path) -> None:
    library = library_of(model)
    if library == SENTENCE:
        model.save_pretrained(str(folder), create_model_card=False)
        return
    if library == TORCH:
        write_tensors(model.state_dict(), folder / manifest.WEIGHTS)
    else:
        (pipeline or model).save_pretrained(folder)
        if modules := origin.sentence_modules_of(model):
            modules.save(folder)
    tokenizer = getattr(pipeline, "tokenizer", None) if tokenizer is None else tokenizer
    if (tokenizer := origin.tokenizer_of(model) if tokenizer is None else tokenizer) is not None:
        tokenizer.save_pretrained(folder)
    elif library == TRANSFORMERS and model.name_or_path and model.main_input_name == "input_ids":
        warnings.warn(
            f"there is no tokenizer under {model.name_or_path!r}: give save its tokenizer=", stacklevel=3
        )


def write_tensors(tensors: Mapping[str, Any], path: Path) -> None:
    if odd := [name for name, value in tensors.items() if not isinstance(value, Tensor)]:
        raise ValueError(f"{odd[0]} in the model's state_dict is no tensor, and only tensors can be saved")
    path.parent.mkdir(exist_ok=True)
    own = {
        name: tensor.detach().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    safetensors.torch.save_file(own, path)


def opened(kind: Any, folder: Path, saved: Manifest, **options: Any) -> Any:
    """The model that the folder holds, with no kernels yet."""
    if saved.library == TORCH:
        raise ValueError(
            f"{folder} holds a plain torch model: build a {saved.kind}, and call "
            "sparta_tune.load(model, cache_dir=folder)"
        )
    device = saved.device if torch.cuda.is_available() else "cpu"
    if origin.is_sentence_model(kind):
        return kind(str(folder), **{"device": device, **options}).eval()
    return loading.loaded(kind, folder, None, None, {**saved.options, **options}).to(device)


def require_same(model: nn.Module, folder: Path, saved: Manifest) -> None:
    """A model that was changed by hand may not be the one that its config describes."""
    if saved.library != TORCH:
        advice = "Wrap it in a torch.nn.Module of your own, which is saved as its state_dict"
        try:
            ours, theirs = model.state_dict(), _state_in(folder, saved, model)
        except Exception as error:
            raise ValueError(f"the model would not open again: {error!s:.300}. {advice}") from error
        for name in sorted(ours.keys() | theirs.keys()):
            if not (name in ours and name in theirs and _is_equal(ours[name], theirs[name])):
                raise ValueError(f"the model would open again with another {name}. {advice}")


@contextlib.contextmanager
def taken(model: nn.Module, folder: Path, saved: Manifest) -> Iterator[None]:
    """The model has the folder's weights, and after an error its own again."""
    if saved.library == TORCH:
        state = safetensors.torch.load_file(folder / manifest.WEIGHTS)
    elif library_of(model) == TORCH:
        raise ValueError(f"{folder} holds a {saved.kind}, not a {type(model).__name__}: use from_pretrained")
    else:
        state = _state_in(folder, saved, model)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name in state.keys() & before.keys():
        if state[name].dtype != before[name].dtype and state[name].is_floating_point():
            raise ValueError(
                f"{name} was saved in {state[name].dtype}, but the model's is {before[name].dtype}"
            )
    try:
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            raise ValueError(f"the model is not like the {saved.kind} in {folder}: {error!s:.400}") from None
        yield
    except BaseException:
        model.load_state_dict(before)
        raise


def _state_in(folder: Path, saved: Manifest, model: nn.Module) -> dict[str, Tensor]:
    """A repository's own code may run again, where the model is made of it."""
    is_remote = any(type(module).__module__.startswith("transformers_modules.") for module in model.modules())
    state: dict[str, Tensor] = opened(type(model), folder, saved, trust_remote_code=is_remote).state_dict()
    return state


def _is_equal(one: Tensor, other: Tensor) -> bool:
    is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return is_alike and (torch.equal(one.cpu(), other.cpu()) or bool(((one == other) | (one != one)).all()))
