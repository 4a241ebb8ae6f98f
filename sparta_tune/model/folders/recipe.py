"""How a module was tuned, kept on it as JSON so that `save` can write it down.

It has the shapes and masks of the sample's calls, but none of their words or values.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.model.samples.calls import Call, foreign_type

_KEY = "_sparta_tune_recipe"
_MOST_RUNS, _MOST_CALLS = 4096, 16
_MOST_SIZES = 4
"""More numbers in a list are data."""
_OPTIONS = re.compile("(modality|task|mode|type|method|strategy|reduction|pooling|implementation)$")
_PLACES = re.compile("(position|position_ids|lengths?|lens|sizes|shapes|thw)$")
"""The keywords of texts that are no data, and of integers that are none."""
_HIGHEST = 3
"""Of integers. That keeps masks, padding and the usual marks of a start and an end, and hides every word."""


@dataclass(frozen=True)
class Recipe:
    calls: list[Any]
    """Outlines."""
    rows: list[int]
    backward: bool
    fuse: bool
    skip_padding: bool
    obstacle: str = ""
    """Why the calls cannot be made again, if so."""

    def sample(self, device: torch.device) -> Any:
        """What `load` takes."""
        calls = [Call(*_filled(outline, device, {})) for outline in self.calls]
        return lambda model: [call(model) for call in calls]

    def with_keyword(self, name: str, value: Any) -> "Recipe":
        """None takes it out."""
        calls = []
        for module, args, kwargs, method in self.calls:
            others = {key: own for key, own in kwargs["dict"].items() if key != name}
            calls.append([module, args, {"dict": others | ({} if value is None else {name: value})}, method])
        return replace(self, calls=calls)


def of(module: nn.Module) -> Recipe | None:
    return Recipe(**json.loads(vars(module)[_KEY])) if _KEY in vars(module) else None


def put(module: nn.Module, recipe: Recipe | None) -> None:
    vars(module).pop(_KEY, None)
    vars(module).update({_KEY: json.dumps(asdict(recipe))} if recipe else {})


def made(
    model: Any, calls: list[Call], rows: Iterable[int], backward: bool, fuse: bool, skip_padding: bool
) -> Recipe:
    foreign = next(filter(None, (foreign_type(call.arguments) for call in calls)), None)
    if foreign and hasattr(model, "can_generate") and model.can_generate():  # that is its cache
        given = next((call.kwargs for call in calls if isinstance(call.kwargs.get("input_ids"), Tensor)), {})
        prompt = {
            name: given[name] for name in ("input_ids", "attention_mask") if given.get(name) is not None
        }
        if prompt and "input_ids" in prompt:
            options = {"min_new_tokens": 3, "max_new_tokens": 3}
            calls, foreign = [Call("", (), prompt | options, "generate")], None
    outlines = [
        json.dumps([call.module, *_outline(list(call.arguments), {}), call.method])
        for call in calls
        if not foreign
    ]
    distinct = list(map(json.loads, list(dict.fromkeys(outlines))[:_MOST_CALLS]))
    obstacle = f"its sample passes a {foreign.__name__}" if foreign else ""
    return Recipe(distinct, list(rows), backward, fuse, skip_padding, obstacle)


def _outline(value: Any, seen: dict[int, int], name: str = "") -> Any:
    """Text stays only where its keyword, `name`, is an option's. A tensor that comes twice has one number."""
    if isinstance(value, Tensor):
        return {"tensor": seen.setdefault(id(value), len(seen)), **_of_tensor(value.detach(), name)}
    if isinstance(value, list | tuple):
        is_data = len(value) > _MOST_SIZES
        parts = [min(part, _HIGHEST) if is_data and type(part) is int else part for part in value]
        found = [0.5 if is_data and type(part) is float else _outline(part, seen) for part in parts]
        return found if isinstance(value, list) else {"tuple": found}
    if hasattr(value, "items"):
        return {"dict": {str(key): _outline(own, seen, str(key)) for key, own in value.items()}}
    if isinstance(value, str) and not (_OPTIONS.search(name) and re.fullmatch("[a-z_]{1,20}", value)):
        return " ".join("a" * len(value.split()))
    return value


def _of_tensor(tensor: Tensor, name: str) -> dict[str, Any]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    found = {"shape": list(tensor.shape), "dtype": dtype, "is_cpu": tensor.is_cpu}
    if tensor.is_complex():
        return found
    flat = tensor.flatten()
    if tensor.is_floating_point():
        if len(flat[:_MOST_RUNS].unique()) > 2 or not ((flat == 0) | (flat == 1) | (flat < -9000)).all():
            return found
    elif tensor.dtype is not torch.bool and not _PLACES.search(name):
        flat = flat.long().clamp(max=_HIGHEST)
    values, counts = flat.unique_consecutive(return_counts=True)
    runs = (
        [values.tolist(), counts.tolist()]
        if len(values) <= _MOST_RUNS
        else [[flat.max().item()], [len(flat)]]
    )
    return found | {"runs": runs}


def _filled(outline: Any, device: torch.device, made: dict[int, Tensor]) -> Any:
    if isinstance(outline, list):
        return [_filled(part, device, made) for part in outline]
    if not isinstance(outline, dict):
        return outline
    if "tuple" in outline:
        return tuple(_filled(outline["tuple"], device, made))
    if "dict" in outline:
        return {key: _filled(own, device, made) for key, own in outline["dict"].items()}
    dtype = getattr(torch, outline["dtype"])
    if "runs" in outline:
        values, counts = outline["runs"]
        tensor = torch.tensor(values, dtype=dtype).repeat_interleave(torch.tensor(counts, dtype=torch.int64))
    else:
        tensor = torch.rand(outline["shape"], generator=torch.Generator().manual_seed(0)).to(dtype)
    return made.setdefault(
        outline["tensor"], tensor.view(outline["shape"]).to("cpu" if outline["is_cpu"] else device)
    )
