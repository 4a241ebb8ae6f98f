"""Small inputs for a transformers encoder, made from its config alone."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_TOKENS = 16
_FRAMES = 64
_AUDIO_SAMPLES = 4000


def guesses(model: Any) -> Iterator[dict[str, Tensor]]:
    """Keyword arguments that the model may accept, the likeliest first. They need not suit it."""
    takes = inspect.signature(model.forward).parameters
    made = {
        name: [torch.ones(shape, dtype=_dtype(model, name), device=model.device) for shape in options]
        for name, options in _shapes(model.config)
        if name in takes and options
    }
    for name, tensors in made.items():
        yield from ({name: tensor} for tensor in tensors)
    if len(made) > 1:
        yield {name: tensors[0] for name, tensors in made.items()}


def _dtype(model: Any, name: str) -> torch.dtype:
    dtype: torch.dtype = torch.int64 if name == "input_ids" else model.dtype
    return dtype


def _shapes(config: Any) -> Iterator[tuple[str, list[tuple[int, ...]]]]:
    yield "input_ids", [(1, min(_TOKENS, _number(config, "max_position_embeddings") or _TOKENS))]
    spectrogram = (1, _number(config, "max_length"), _number(config, "num_mel_bins"))
    yield "input_values", [spectrogram if all(spectrogram) else (1, _AUDIO_SAMPLES)]
    yield "past_values", [(1, _number(config, "context_length"), _number(config, "num_input_channels"))]
    width = _number(config, "feature_projection_input_dim", "num_mel_bins", "input_feat_per_channel")
    frames = 2 * _number(config, "max_source_positions") or _FRAMES
    yield "input_features", [(1, _FRAMES, width), (1, width, frames)] if width else []
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None) or 224
    image = (_number(vision, "num_channels") or 3, *([side] * 2 if isinstance(side, int) else side))
    video = (1, _number(vision, "num_frames") or 2, *image)
    yield "pixel_values", [(1, *image), video]
    yield "pixel_values_videos", [video]


def _number(config: Any, *names: str) -> int:
    """The first of these settings that the config has, or 0."""
    return next((value for name in names if isinstance(value := getattr(config, name, None), int)), 0)
