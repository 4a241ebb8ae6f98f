"""A Hugging Face text model with all that pruning it takes: batches cut from plain text, and a metric."""

import os
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.jobs.text_files import read_start
from sparta_tune.model.pretrained.sentence_modules import SentenceModules
from sparta_tune.model.samples.sample import Sample
from sparta_tune.pruning.batches import evaluating, run

Batch = dict[str, Tensor]

CALIBRATION_TOKENS = 12288
_JUDGED_TOKENS = 8192
_BATCH_TOKENS = 1024
_LENGTHS = {"language model": 256, "encoder": 64}
_HELD_OUT = 5
"""The last of this many parts of the text is only for the metric."""
_MOST_CHARACTERS = 2**22


def read_text(path: str | os.PathLike[str] | None) -> str:
    """The start of a text file, or the help topics that come with Python."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    return read_start(path, _MOST_CHARACTERS)


def class_of(name: str, modules: SentenceModules) -> Any:
    """The class of transformers that a text model was saved from."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    if config.is_encoder_decoder or getattr(kind, "main_input_name", "input_ids") != "input_ids":
        raise ValueError(
            f"{kind.__name__} does not run on text alone: "
            "give a module:function that returns the model and its sample inputs"
        )
    return transformers.AutoModel if modules.has_pooling else kind  # whatever head it began with


class TextModel:
    """A language model or an encoder, with or without a head. Code from its repository is never run."""

    def __init__(self, name: str, text: str, dtype: Any = "auto", device: str = "cpu") -> None:
        import transformers

        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        self._modules, self._device = SentenceModules(str(name)), device
        kind = class_of(name, self._modules)
        self._generates = issubclass(kind, transformers.GenerationMixin)
        length = _LENGTHS["language model" if self._generates else "encoder"]
        length = min(length, getattr(config, "max_position_embeddings", length))
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        windows = _windows(self.tokenizer, text, length)
        if len(windows) < _HELD_OUT:
            raise ValueError(f"the text is too short: it needs at least {_HELD_OUT * length} tokens")
        self.model = kind.from_pretrained(name, dtype=dtype, trust_remote_code=False).to(device).eval()
        cut, order = len(windows) - len(windows) // _HELD_OUT, torch.Generator().manual_seed(0)
        self._parts = [
            part[torch.randperm(len(part), generator=order)].to(device) for part in windows.split(cut)
        ]
        self.sample = self._batches(self._parts[0], _BATCH_TOKENS)[0]

    def calibration(self, tokens: int | None = CALIBRATION_TOKENS) -> list[Batch]:
        """From the first four fifths of the text. None takes all of that."""
        return self._batches(self._parts[0], tokens)

    def sample_of(self, rows: Sequence[int], tokens: int) -> Callable[[nn.Module], Any]:
        """A call for each count of rows, in sequences of at most `tokens`."""
        words, calls = self._parts[0].flatten(), []
        for count in rows:
            shape = max(1, count // tokens), min(count, tokens)
            ids = words[torch.arange(shape[0] * shape[1]) % len(words)].view(shape)
            calls.append({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        return lambda model: [model(**call) for call in calls]

    def heads(self) -> list[str]:
        """The layers on top, which are small or sensitive, and are best left dense."""
        base = self.model.base_model
        body = {m for name, m in base.named_modules() if not name.startswith("pooler")}
        return [name for name, m in self.model.named_modules() if isinstance(m, nn.Linear) and m not in body]

    def metric(self) -> Callable[[nn.Module], float]:
        """On the last fifth of the text. An encoder is compared with the model as it is now, once pooled."""
        batches = self._batches(self._parts[1], _JUDGED_TOKENS)

        def perplexity(model: nn.Module) -> float:
            losses = [_output(model, batch | {"labels": batch["input_ids"]}).loss.item() for batch in batches]
            mean = fmean(losses, [len(batch["input_ids"]) for batch in batches])
            return float(torch.tensor(mean, dtype=torch.float64).exp())

        if self._generates:
            return perplexity
        pool = self._modules.pool(self._device)

        @torch.no_grad()
        def embeddings(model: Any) -> Tensor:
            return torch.cat([pool(_output(model.base_model, batch)) for batch in batches])

        dense = embeddings(self.model)

        def cosine(model: nn.Module) -> float:
            return float(torch.cosine_similarity(embeddings(model), dense).mean())

        return cosine

    @staticmethod
    def _batches(windows: Tensor, tokens: int | None) -> list[Batch]:
        length = windows.shape[1]
        taken = windows[: tokens and max(1, tokens // length)]
        return [{"input_ids": ids} for ids in taken.split(_BATCH_TOKENS // length)]


def _output(model: nn.Module, batch: Batch) -> Any:
    with evaluating(model):
        return run(Sample(model, batch))


def _windows(tokenizer: Any, text: str, length: int) -> Tensor:
    """The text in rows of `length` tokens, each with the tokenizer's marks of a start and an end."""
    marked = tokenizer("a", return_special_tokens_mask=True)
    is_mark, ids = marked["special_tokens_mask"], marked["input_ids"]
    before, after = ids[: is_mark.index(0)], ids[len(ids) - is_mark[::-1].index(0) :]
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    step = length - len(before) - len(after)
    starts = range(0, len(tokens) - step + 1, step)
    return torch.tensor([[*before, *tokens[start : start + step], *after] for start in starts])
