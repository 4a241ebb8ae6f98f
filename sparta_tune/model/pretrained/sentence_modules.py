"""What Sentence Transformers keeps beside a model's weights: its pooling, and the modules after that."""

import importlib.util
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Pool = Callable[[Any], Tensor]
"""From a transformer's output on texts with no padding to their embeddings."""

_LIST = "modules.json"
_SETTINGS = (_LIST, "config_sentence_transformers.json", "sentence_bert_config.json")


class SentenceModules:
    """Those of a folder or a hub name. A plain checkpoint has none, and is pooled by its mean."""

    def __init__(self, name: str) -> None:
        self._name, self._files = name, _read(name, _SETTINGS)
        listed = json.loads(self._files.get(_LIST, b"[]"))
        self._kinds = [module["type"].rpartition(".")[2] for module in listed]
        self._folders = [module["path"] for module in listed]
        for folder in filter(None, self._folders):
            if Path(folder).is_absolute() or ".." in Path(folder).parts:
                raise ValueError(f"{_LIST} names {folder!r}, which is outside of the model's folder")
        if patterns := [f"{each}/{below}" for each in self._folders if each for below in ("*", "**/*")]:
            self._files |= _read(name, patterns)

    @property
    def has_pooling(self) -> bool:
        return "Pooling" in self._kinds

    @property
    def mode(self) -> str:
        """The tokens that the pooling reads: the "first", the "last", or else all, as by their "mean"."""
        modes = str(self._modes()) if self.has_pooling else ""
        return "first" if "cls" in modes else "last" if "lasttoken" in modes else "mean"

    @property
    def is_plain(self) -> bool:
        """Whether the transformer and `mode` say all that it does, up to an embedding's length."""
        return not self.has_pooling or self._is_mean() or (self._only_pools() and self.mode != "mean")

    def whole(self, device: str) -> Any:
        if not importlib.util.find_spec("sentence_transformers"):
            raise ImportError(f"the pooling of {self._name} needs `pip install sentence-transformers`")
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(self._name, device=device, trust_remote_code=False)

    def pool(self, device: str) -> Pool:
        if not self.has_pooling or self._is_mean():
            return lambda output: output[0].float().mean(1)
        modules = nn.Sequential(*list(self.whole("cpu"))[1:]).to(device, torch.float32).eval()

        def pool(output: Any) -> Tensor:
            tokens = output[0].float()
            features = {"token_embeddings": tokens, "attention_mask": torch.ones_like(tokens[..., 0]).long()}
            if output.hidden_states:
                features["all_layer_embeddings"] = [each.float() for each in output.hidden_states]
            embeddings: Tensor = modules(features)["sentence_embedding"]
            return embeddings

        return pool

    def save(self, folder: Path) -> None:
        for file, content in self._files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content)

    def _is_mean(self) -> bool:
        """Up to the embedding's length, which a cosine does not see."""
        means = {"pooling_mode_mean_tokens": True}, {"pooling_mode": "mean"}
        return self._only_pools() and self._modes() in means

    def _only_pools(self) -> bool:
        modes = [mode for own in self._modes().values() for mode in (own if isinstance(own, list) else [own])]
        return self._kinds[1:] in (["Pooling"], ["Pooling", "Normalize"]) and len(modes) == 1

    def _modes(self) -> dict[str, Any]:
        config = json.loads(self._files[f"{self._folders[self._kinds.index('Pooling')]}/config.json"])
        return {key: value for key, value in config.items() if key.startswith("pooling_mode") and value}


def _read(name: str, patterns: Sequence[str]) -> dict[str, bytes]:
    """The model's files that match, by their paths in its folder."""
    from huggingface_hub import snapshot_download

    wanted = [*patterns, "config.json"]  # or the hub warns that nothing matches
    root = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=wanted))
    paths = [path for pattern in patterns for path in root.glob(pattern) if path.is_file()]
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
