"""Whether a checkpoint held the whole model. Transformers fills what it lacks with random weights."""

from collections.abc import Collection
from typing import Any

from sparta_tune.model.compressing.compression import is_linear

_OPTIONAL = ("pooler", "masked_spec_embed")
"""Parts of a base model that many of its tasks leave out."""


def require_whole(model: Any, missing: Collection[str], unexpected: Collection[str]) -> None:
    """Only the head for another task may be new, and no linear layer may have a tensor that goes unread."""
    prefix = f"{model.base_model_prefix}."
    is_same_task = type(model).__name__ in (model.config.architectures or ())

    def may_be_new(name: str) -> bool:
        if name.removeprefix(prefix).partition(".")[0] in _OPTIONAL:
            return True
        return not (is_same_task or model.base_model is model or name.startswith(prefix))

    layers = {name.removeprefix(prefix) for name, module in model.named_modules() if is_linear(module)}
    new = {name.removeprefix(prefix).removesuffix(".weight") for name in missing if may_be_new(name)}
    for name in sorted(unexpected):
        *path, _ = name.removeprefix(prefix).split(".")
        *outer, own = ["", *(".".join(path[: count + 1]) for count in range(len(path)))]
        # A head that had layers inside it may give way to a single one of the same name.
        if own in layers or (layers - new).intersection(outer):
            raise ValueError(
                f"{name} is part of a layout that sparta_tune does not read, or of a damaged one"
            )
    if lost := sorted(name for name in missing if not may_be_new(name)):
        more = f" and {len(lost) - 1} more tensors" * (len(lost) > 1)
        raise ValueError(
            f"the checkpoint lacks {lost[0]}{more}, which would be random. If that is meant, load the model "
            "with transformers and compress() it"
        )
