"""The thing to optimize: a torch model, a sentence model or a pipeline, and how each is given text."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from sparta_tune.model.pretrained import origin
from sparta_tune.model.samples.calls import Call, plain
from sparta_tune.model.samples.sample import Sample, is_pipeline, require_module

Text = str | tuple[str, str]
_MOST_CHARACTERS = 1 << 15
"""Of a text that are tokenised, since the model reads only its first tokens."""
_MOST_TOKENS = 512
"""Where the tokenizer and the model name no limit, or a higher one."""


class Subject:
    def __init__(self, given: Any) -> None:
        self.given = given
        """What `metric` takes."""
        self.model: Any = given.model if is_pipeline(given) else require_module(given)
        self._is_sentence = origin.is_sentence_model(type(self.model))
        self.tuned: nn.Module = (self._is_sentence and origin.transformer_in(self.model)) or self.model
        """The part that gets the kernels. A sentence model's folder can then be opened as a plain one too."""
        self.skips_padding = origin.hides_padding(self.model)
        self._takes_pairs = origin.is_from("sentence_transformers", type(self.model), "CrossEncoder")
        self.splits_pairs = self._is_sentence and not self._takes_pairs

    @property
    def pooling(self) -> str:
        modules = origin.sentence_modules_of(self.model)
        return modules.mode if modules else "mean"

    @functools.cached_property
    def _tokenizer(self) -> Any:
        found = getattr(self.given, "tokenizer", None) if is_pipeline(self.given) else None
        if (found := found or origin.tokenizer_of(self.model)) is None:
            raise ValueError(
                f"batches holds texts, but no tokenizer was found for this {type(self.model).__name__}: "
                'pass tokenizer(texts, padding=True, return_tensors="pt") for each batch'
            )
        return found

    def tokenised(self, texts: Sequence[Text]) -> list[Call]:
        """One batch, or a call for each text where the tokenizer cannot pad."""
        cut = [
            t[:_MOST_CHARACTERS] if isinstance(t, str) else [p[:_MOST_CHARACTERS] for p in t] for t in texts
        ]
        if self._takes_pairs and any(isinstance(text, str) for text in cut):
            raise ValueError(
                "a CrossEncoder scores pairs, so batches must hold (query, passage) pairs of texts"
            )
        if self._is_sentence:
            prompt = self.model.prompts.get(self.model.default_prompt_name)
            features = (getattr(self.model, "preprocess", None) or self.model.tokenize)(
                cut, **{"prompt": prompt} if prompt else {}
            )
            return [Call("", (self._placed(features),), {})]
        config = getattr(origin.transformer_in(self.model), "config", None)
        limits = (
            self._tokenizer.model_max_length,
            getattr(config, "max_position_embeddings", 0) or _MOST_TOKENS,
        )
        options = {"truncation": True, "max_length": min(*limits, _MOST_TOKENS), "return_tensors": "pt"}
        pads = self._tokenizer.pad_token is not None
        found = [
            self._tokenizer(part, padding=pads, **options) for part in ([cut] if pads else [[t] for t in cut])
        ]
        return [Call("", (), self._taken(self.model, self._placed(features))) for features in found]

    def sample(self, calls: list[Call], texts: Sequence[Text]) -> Any:
        """What `tune` takes to make `calls` of the model, which came from `texts` if there are any."""
        if texts and is_pipeline(self.given) and all(isinstance(text, str) for text in texts):
            calls = self._calls_of_pipeline(texts) or calls
        if self.tuned is not self.model:
            calls = [self._inner(call) for call in calls]
        return lambda model: [call(model) for call in calls]

    def given_sample(self, inputs: Any) -> Any:
        """What `tune` takes for the user's own `sample_inputs`."""
        if self.tuned is self.model:
            return inputs
        sample = Sample(self.model, inputs)
        with sample.undisturbed():
            sample.run()
        return self.sample(sample.calls, ())

    def _calls_of_pipeline(self, texts: Sequence[Text]) -> list[Call]:
        """It adds arguments of its own, and a trace serves only the arguments that it was made with."""
        batches = [list(texts), list(texts[:1])]
        sample = Sample(self.model, lambda _: [self.given(own, batch_size=len(own)) for own in batches])
        try:
            with sample.undisturbed():
                sample.run()
        except Exception:  # its task takes more than texts
            return []
        return sample.calls if len(sample.calls) == len(batches) else []

    def _inner(self, call: Call) -> Call:
        """A sentence model's call of its transformer."""
        (features, *_) = *call.args, *call.kwargs.values()
        return Call("", (), self._taken(self.tuned, features) | {"return_dict": True})

    def _placed(self, features: Any) -> dict[str, Any]:
        device = next(self.model.parameters()).device
        return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in plain(features).items()}

    @staticmethod
    def _taken(model: nn.Module, features: dict[str, Any]) -> dict[str, Any]:
        """The tensors among them that its `forward` takes."""
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        return {k: v for k, v in features.items() if isinstance(v, Tensor) and (takes_any or k in parameters)}
