"""What kind of Hugging Face model a module is, and what lies beside its weights where it came from."""

import warnings
from typing import Any

from torch import nn

from sparta_tune.model.pretrained.sentence_modules import SentenceModules


def is_from(library: str, kind: type, name: str = "") -> bool:
    """Whether the class derives from one of the library's, of that name if given. It imports nothing."""
    return any(
        base.__module__.partition(".")[0] == library and name in ("", base.__name__) for base in kind.__mro__
    )


def is_sentence_model(kind: Any) -> bool:
    """A `SentenceTransformer`, a `CrossEncoder` or one of their kin."""
    return isinstance(kind, type) and is_from("sentence_transformers", kind) and hasattr(kind, "tokenizer")


def is_transformer(module: nn.Module) -> bool:
    return is_from("transformers", type(module), "PreTrainedModel")


def transformer_in(model: nn.Module) -> Any:
    """The outermost model of transformers in it, or None."""
    return next(filter(is_transformer, model.modules()), None)


def hides_padding(model: nn.Module) -> bool:
    """Whether it is a sentence model that pools its transformer's tokens before anything else reads them."""
    modules = [type(module).__name__ for module in model.children()]
    return is_sentence_model(type(model)) and modules[:2] == ["Transformer", "Pooling"]


def tokenizer_of(model: nn.Module) -> Any:
    """Its own, or the one under the name that it was loaded by, or None."""
    own, name = getattr(model, "tokenizer", None), getattr(transformer_in(model), "name_or_path", "")
    if is_from("transformers", type(own)) or not name:
        return own if is_from("transformers", type(own)) else None
    import transformers

    try:
        # Given a config alone, transformers makes a tokenizer that knows no word.
        found = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return found if len(found) > len(found.all_special_ids) + 1 else None


def sentence_modules_of(model: Any) -> SentenceModules | None:
    """Those beside a model of transformers."""
    try:
        return SentenceModules(model.name_or_path) if is_transformer(model) and model.name_or_path else None
    except (OSError, ValueError) as error:  # its folder is gone, or the hub is out of reach
        message = (
            f"any pooling under {model.name_or_path!r} could not be read, and is left out: {error!s:.200}"
        )
        warnings.warn(message, stacklevel=2)
        return None
